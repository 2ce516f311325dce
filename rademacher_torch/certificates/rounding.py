"""`certify_rounded`: a certificate on the error rate of any architecture, by counting bits."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from rademacher_torch.arguments import check_count, check_delta
from rademacher_torch.bounds import finite_class_bound
from rademacher_torch.certificates import conditions
from rademacher_torch.certificates.coding import decode, encode
from rademacher_torch.certificates.search import PLAIN_STEPS, FineTuning, Proposal, plain_roundings
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.reading import Data
from rademacher_torch.losses import ZeroOne
from rademacher_torch.results import IID_ASSUMPTIONS, Bound
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import Weights, check_finite_weights, named_tensors

MOST_DEFAULT_STEPS = 4000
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
    progress: bool = True,
) -> RoundedBound:
    """A limit on the error rate of a rounded copy, ``.model``, that holds with probability ``1 - delta``.

    The copy's change from ``start`` is made sparse, rounded and written in a prefix code, whose length enters the
    finite-class bound. Nothing is claimed for ``model`` itself.

    Args:
        data: The training examples: a DataLoader, a Dataset or a pair ``(x, y)``.
        start: The state dict from before training.
        start_independent: Your statement that ``start`` was chosen without these examples. It is required.
        predict: ``predict(model, batch) -> (logits, labels)``, for batches other than ``(x, y)``.
        steps: Of fine-tuning the copy, on 256 examples each. By default one for each example, up to 4,000.
        progress: Show a progress bar.
    """
    delta = check_delta(delta)
    with isolated():
        replica = ModelReplica(model, predict).in_full_precision()
        check_finite_weights(replica.model)
        initial, changed = conditions.checked_start(model, start, start_independent)
        examples = conditions.read_sample(data, cache=True)
        steps = min(len(examples), MOST_DEFAULT_STEPS) if steps is None else check_count("steps", steps, 0)
        judge = _Judge(replica, examples, initial, conditions.check_classifier(replica, examples, model), delta)
        if not changed & judge.shapes.keys():
            raise ValueError(
                "No certificate: every weight equals the start, as if it had been copied after training. Pass the "
                "state dict from before training. If the model has never seen these examples, use holdout_bound."
            )
        flags = {weight: weight.requires_grad for weight in replica.model.parameters()}
        with tqdm(total=steps + len(PLAIN_STEPS), desc="certify_rounded", disable=not progress, leave=False) as bar:
            original_error = judge.error_rate()
            changes = _changes_at_start_buffers(replica.model, initial)
            judge.consider({})
            tuning = FineTuning(replica, initial, changes, judge.class_dim)
            for proposal in tuning.proposals(examples, steps, bar.update):
                bar.set_postfix(bound=judge.consider(proposal))
            for proposal in plain_roundings(changes):
                bar.set_postfix(bound=judge.consider(proposal))
                bar.update()
        message, bound = judge.best()
        judge.load(message)
        for weight, flag in flags.items():
            weight.requires_grad_(flag)
    error, gap = bound.terms.values()
    return RoundedBound(
        terms={"training error of the rounded model": error, "bits and confidence": gap},
        theorem="Finite class, by code length: kl(Lhat, L) <= (bits ln 2 + ln(1/delta)) / n",
        delta=delta,
        n=len(examples),
        certified=True,
        assumptions=(*IID_ASSUMPTIONS, conditions.INDEPENDENT_START, conditions.COMPLETE_STATE),
        notes=("It certifies the rounded copy in `.model`, not the original.",),
        details={"bits": len(message), "training error of the original": original_error},
        model=replica.model,
        message=message,
    )


class _Judge:
    """Bounds the models that messages decode to. It never sees weights that did not pass through the code."""

    def __init__(
        self, replica: ModelReplica, examples: Examples, start: Weights, class_dim: int | None, delta: float
    ) -> None:
        self._replica, self._examples, self._start, self._delta = replica, examples, start, delta
        self.class_dim = class_dim
        self.shapes = {name: weight.shape for name, weight in replica.model.named_parameters()}
        self._bounds: dict[str, Bound] = {}

    def consider(self, proposal: Proposal) -> float:
        """Returns the best value so far. A proposal that is too long to beat it is never run."""
        signs = sum(int(change.levels.count_nonzero()) for change in proposal.values())
        if self._could_win(signs):
            message = encode(proposal, self.shapes)
            if message not in self._bounds and self._could_win(len(message)):
                self.load(message)
                self._bounds[message] = self._bound(self.error_rate(), len(message))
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
    def error_rate(self) -> float:
        loss, total = ZeroOne(class_dim=self.class_dim), 0.0
        for batch, count in self._examples.counted_batches():
            outputs, targets = conditions.run_batch(self._replica, batch, count)
            conditions.check_data_if_not_finite(outputs, batch)
            total += float(loss(outputs, targets).double().sum())
        return total / len(self._examples)

    def _could_win(self, bits: int) -> bool:
        return not self._bounds or self._bound(0.0, bits).value < self.best()[1].value

    def _bound(self, error: float, bits: int) -> Bound:
        return finite_class_bound(error, len(self._examples), bits=bits, delta=self._delta, method="kl")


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
