"""`certify_rounded`: a certificate on the error rate of any architecture, by counting bits."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from rademacher_torch.arguments import check_count, check_delta
from rademacher_torch.bounds import error_count, finite_class_bound, holdout_error_bound
from rademacher_torch.certificates import conditions
from rademacher_torch.certificates.coding import decode, encode
from rademacher_torch.certificates.hidden_state import bits_of, check_extra_state, unverified_tensors
from rademacher_torch.certificates.search import PLAIN_STEPS, FineTuning, Proposal, plain_roundings
from rademacher_torch.data.reading import Data
from rademacher_torch.losses import ZeroOne
from rademacher_torch.results import IID_ASSUMPTIONS, WITHIN_EXAMPLES, Bound
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.copying import unwrap
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.task import Task
from rademacher_torch.runtime.weights import Weights, check_finite_weights, named_tensors, weights_checksum

MOST_DEFAULT_STEPS = 4000
_SHARE_OF_A_TRAINED_START = 0.9
_OF_THE_COPY = "It certifies the rounded copy in `.model`, not the original."
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True, kw_only=True)
class RoundedBound(Bound):
    """A bound with the rounded ``model`` that it certifies, and the ``message`` of bits that was counted for it."""

    model: nn.Module = field(repr=False, compare=False)
    message: str = field(repr=False)


def certify_rounded(
    model: nn.Module,
    data: Data,
    *,
    start: Weights,
    start_independent: bool = False,
    delta: float = 0.05,
    predict: Predict | None = None,
    steps: int | None = None,
    rows_recur: bool = False,
    progress: bool = True,
) -> RoundedBound:
    """A limit on the error rate of a rounded copy, ``.model``, that holds with probability ``1 - delta``.

    The copy's change from ``start`` is made sparse, rounded and written in a prefix code, whose length enters the
    finite-class bound. Nothing is claimed for ``model`` itself.

    Args:
        data: The training examples: a DataLoader, a Dataset or a pair ``(x, y)``.
        start: The state dict from before training.
        start_independent: Your statement that ``start`` was chosen without these examples. It is required.
        delta: The probability with which the bound may fail.
        predict: ``predict(model, batch) -> (logits, labels)``, for batches other than ``(x, y)``.
        steps: Of fine-tuning the copy, on 256 examples each. By default one for each example, up to 4,000.
        rows_recur: Your statement that equal rows are separate draws. Otherwise repeats do not count as examples.
        progress: Show a progress bar.
    """
    conditions.checked_start(model, start, start_independent)
    options = conditions.Options(predict, rows_recur)
    return round_and_certify(model, data, start, check_delta(delta), options, steps, progress, is_trained_start=False)


def round_and_certify(
    model: nn.Module,
    data: Data,
    start: Weights,
    delta: float,
    options: conditions.Options,
    steps: int | None,
    progress: bool,
    is_trained_start: bool,
) -> RoundedBound:
    """For an independent ``start``. One that was trained is a strong candidate itself, and gets most of delta."""
    with isolated():
        replica = ModelReplica(model, options.predict).in_full_precision()
        check_finite_weights(replica.model)
        initial, changed = conditions.checked_start(model, start, start_independent=True)
        check_extra_state(unwrap(model), start)
        sample = conditions.CheckedSample.read(replica, model, data, options, cache=True)
        examples = sample.examples
        steps = min(len(examples), MOST_DEFAULT_STEPS) if steps is None else check_count("steps", steps, 0)
        hidden_bits = bits_of(unverified_tensors(replica, next(examples[:2].batches()), start))
        judge = _Judge(replica, sample, initial, delta, hidden_bits, is_trained_start)
        if not changed & judge.shapes.keys():
            raise ValueError(
                "No certificate: every weight equals the start, as if it had been copied after training. Pass the "
                "state dict from before training. If the model has never seen these examples, use holdout_bound."
            )
        flags = {weight: weight.requires_grad for weight in replica.model.parameters()}
        with tqdm(total=steps + len(PLAIN_STEPS), desc="certify_rounded", disable=not progress, leave=False) as bar:
            original_error, _ = judge.error_rate()
            changes = _changes_at_start_buffers(replica.model, initial)
            judge.consider({})
            tuning = FineTuning(replica, initial, changes, sample.class_dim)
            for proposal in tuning.proposals(examples, steps, bar.update):
                bar.set_postfix(bound=judge.consider(proposal))
            for proposal in plain_roundings(changes):
                bar.set_postfix(bound=judge.consider(proposal))
                bar.update()
        message, bound = judge.best()
        judge.load(message)
        replica.model.zero_grad()
        for weight, flag in flags.items():
            weight.requires_grad_(flag)
    error, gap = bound.terms.values()
    theorem = "Finite class, by code length: kl(Lhat, L) <= (bits ln 2 + ln(1/delta)) / n"
    if is_trained_start and not judge.has_positions:
        theorem = "Finite class, by code length: the exact binomial tail"
    if is_trained_start:
        theorem += ", with 0.9 delta for the start, and 0.1 delta / 2^bits for any other model"
    own_assumptions = (conditions.INDEPENDENT_START, conditions.COMPLETE_STATE)
    return RoundedBound(
        terms={"training error of the rounded model": error, "bits and confidence": gap},
        theorem=theorem,
        delta=delta,
        n=bound.n,
        certified=True,
        assumptions=(*IID_ASSUMPTIONS, *sample.assumptions, *own_assumptions),
        notes=(_OF_THE_COPY, WITHIN_EXAMPLES) if judge.has_positions else (_OF_THE_COPY,),
        details={"bits": len(message) + hidden_bits, "training error of the original": original_error},
        checksum=weights_checksum(replica.model),
        model=replica.model,
        message=message,
    )


class _Judge:
    """Bounds the models that messages decode to. It never sees weights that did not pass through the code.

    Args:
        hidden_bits: What it takes to write down the tensors that are neither in the start nor in a message.
    """

    def __init__(
        self,
        replica: ModelReplica,
        sample: conditions.CheckedSample,
        start: Weights,
        delta: float,
        hidden_bits: int,
        is_trained_start: bool,
    ) -> None:
        self.shapes = {name: weight.shape for name, weight in replica.model.named_parameters()}
        self.has_positions = False
        self._replica = replica
        self._sample = sample
        self._start = start
        self._delta = delta
        self._hidden_bits = hidden_bits
        self._is_trained_start = is_trained_start
        self._bounds: dict[str, Bound] = {}

    def consider(self, proposal: Proposal) -> float:
        """Returns the best value so far. A proposal that is too long to beat it is never run."""
        signs = sum(int(change.levels.count_nonzero()) for change in proposal.values())
        if self._could_win(signs):
            message = encode(proposal, self.shapes)
            if message not in self._bounds and self._could_win(len(message)):
                self.load(message)
                self._bounds[message] = self._bound(*self.error_rate(), len(message), is_start=not signs)
        return self.best()[1].value

    def best(self) -> tuple[str, Bound]:
        return min(self._bounds.items(), key=lambda item: item[1].value)

    @torch.no_grad()
    def load(self, message: str) -> None:
        tensors = named_tensors(self._replica.model)
        conditions.overwrite(tensors, self._start)
        for name, change in decode(iter(message), self.shapes).items():
            tensors[name] += change.values().to(tensors[name])

    @torch.no_grad()
    def error_rate(self) -> tuple[float, int]:
        """The larger of the rates with and without the repeats, and the number of distinct examples with labels."""
        sample = self._sample
        task = Task(ZeroOne(class_dim=sample.class_dim), classes=2)
        parts = []
        for batch, count in sample.examples.counted_batches():
            outputs, targets = conditions.run_batch(self._replica, batch, count)
            conditions.check_data_if_not_finite(outputs, batch)
            task.loss(outputs, targets)  # refuses bad labels
            parts.append(task.score(outputs, targets)[:, [1, 2]])
        errors, label_counts = torch.cat(parts).cpu().double().numpy().T
        self.has_positions = bool(label_counts.max() > 1)
        errors = np.where(sample.is_seen, 1.0, errors)
        is_labelled = label_counts > 0
        is_distinct = is_labelled & sample.is_first
        if not is_distinct.any():
            raise ValueError(conditions.NO_LABELS)
        return float(max(errors[is_labelled].mean(), errors[is_distinct].mean())), int(is_distinct.sum())

    def _could_win(self, bits: int) -> bool:
        if not self._bounds:
            return True
        best = self.best()[1]
        return self._bound(0.0, best.n, bits).value < best.value

    def _bound(self, error: float, n: int, bits: float, is_start: bool = False) -> Bound:
        if self._is_trained_start:
            bits = (
                -math.log2(_SHARE_OF_A_TRAINED_START) if is_start else bits - math.log2(1 - _SHARE_OF_A_TRAINED_START)
            )
        bits += self._hidden_bits
        if self._is_trained_start and not self.has_positions:
            return holdout_error_bound(error_count(error, n), n, self._delta, bits * math.log(2))
        return finite_class_bound(error, n, bits=bits, delta=self._delta, method="kl")


@torch.no_grad()
def _changes_at_start_buffers(model: nn.Module, start: Weights) -> dict[str, Tensor]:
    """Puts the buffers back to the start, where they cost no bits, and returns each parameter's change.

    BatchNorm's statistics move into its weight and bias, which leaves its function as it was.
    """
    norms: list[Any] = [
        m for m in model.modules() if isinstance(m, _BATCH_NORMS) and m.affine and m.track_running_stats
    ]
    trained = [(norm, norm.running_mean.clone(), norm.running_var.clone()) for norm in norms]
    parameters = dict(model.named_parameters())
    conditions.overwrite({name: t for name, t in named_tensors(model).items() if name not in parameters}, start)
    for norm, mean, variance in trained:
        norm.bias += norm.weight * (norm.running_mean - mean) / (variance + norm.eps).sqrt()
        norm.weight *= ((norm.running_var + norm.eps) / (variance + norm.eps)).sqrt()
    changes = {name: p - start[name].to(p) for name, p in parameters.items() if p.is_floating_point()}
    return {name: change for name, change in changes.items() if change.any()}
