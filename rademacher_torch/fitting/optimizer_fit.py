"""The optimizer fit: the user's own optimizer takes the place of the supremum. docs/optimizer.md has the method."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from rademacher_torch.data.fingerprints import Fingerprints, scramble
from rademacher_torch.data.kept import KeptSample
from rademacher_torch.data.record import Flags
from rademacher_torch.fitting.criterion import Criterion
from rademacher_torch.fitting.shadow_optimizer import ShadowOptimizer, decay_factors, followed_weights
from rademacher_torch.losses import per_example
from rademacher_torch.runtime.cost import Cost
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.replica import FULL_PRECISION, ModelReplica
from rademacher_torch.runtime.training_log import Progress, TrainingLog

Values = npt.NDArray[np.float64]

STATISTICS_ROWS = 128  # from which BatchNorm takes new statistics
_LOSS_SCALE = 1024.0  # keeps gradients in half precision from vanishing
_FEWEST_RANDOM_LABELS = 4
_ROWS_FOR_A_RANDOM_LABEL = 8
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SIGNS, _RANDOM_LABELS, _LABEL_SEEDS = range(3)


def uniform(fingerprints: Fingerprints, seed: int, stream: int) -> Values:
    """A number in [0, 1) for each row, which survives shuffling, resuming and the number of ranks."""
    return (scramble(scramble(fingerprints, seed), stream) >> np.uint64(11)) / 2**53


@dataclass(frozen=True)
class Signs:
    """Each row's part in the fit.

    Attributes:
        is_plus: The replica trains on it.
        is_random: It has random labels where it is trained on, and is scored on those.
        seeds: Of those labels. 0 for the other rows.
    """

    is_plus: Flags
    is_random: Flags
    seeds: Fingerprints

    @classmethod
    def of(cls, fingerprints: Fingerprints, seed: int, plus_share: float, random_share: float) -> "Signs":
        """``random_share`` of each sign get random labels, and at least a few if those can be spared."""
        is_plus = uniform(fingerprints, seed, _SIGNS) < plus_share
        draws = uniform(fingerprints, seed, _RANDOM_LABELS)
        is_random = draws < random_share
        for rows in (np.flatnonzero(is_plus), np.flatnonzero(~is_plus)) if random_share else ():
            fewest = min(_FEWEST_RANDOM_LABELS, len(rows) // _ROWS_FOR_A_RANDOM_LABEL)
            is_random[rows[np.argsort(draws[rows])[:fewest]]] = True
        seeds = scramble(scramble(fingerprints, seed), _LABEL_SEEDS) | np.uint64(1)
        return cls(is_plus, is_random, seeds * is_random)

    @property
    def is_true_plus(self) -> Flags:
        return self.is_plus & ~self.is_random


def advantage(changes: Values, is_trained: Flags, is_control: Flags) -> tuple[float, float]:
    """How much more the loss fell on the trained rows than on the others, and the standard error of that."""
    trained = changes[is_trained]
    control = changes[is_control]
    variances = [part.var(ddof=1) / len(part) if len(part) > 1 else 1.0 for part in (trained, control)]
    return float(control.mean() - trained.mean()), math.sqrt(sum(variances))


class OptimizerFit:
    """A replica that holds the checked weights plus an offset, within ``with_offset``.

    Args:
        replica: In float32 or wider, and possibly under the user's autocast.
        offset: On the host, by name. It is the only state between checks, and is replaced and never changed.
    """

    def __init__(
        self,
        replica: ModelReplica,
        criterion: Criterion,
        log: TrainingLog,
        offset: dict[str, Tensor],
        cost: Cost,
        ranks: DistributedContext,
    ) -> None:
        self.offset = offset
        self._replica = replica
        self._criterion = criterion
        self._log = log
        self._cost = cost
        self._ranks = ranks
        self._weights = dict(replica.model.named_parameters())
        self._checked: dict[str, Tensor] = {}

    @contextmanager
    def with_offset(self, done: Progress | None = None, shrinking: float = 1.0) -> Iterator[None]:
        """The offset shrinks, and decays as in the steps that were ``done``. Afterwards the replica is as it was."""
        model = self._replica.model
        followed = followed_weights(self._log)
        decays = {} if done is None else decay_factors(self._log, done)
        offset = {
            n: part for n, part in self.offset.items() if n in self._weights and part.shape == self._weights[n].shape
        }
        flags = [(weight, weight.requires_grad) for weight in model.parameters()]
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        try:
            for name, weight in self._weights.items():
                if name in followed or name in offset:
                    self._checked[name] = weight.data  # never written to, as it may be the live model's memory
                    weight.data = self._checked[name].clone()
                if name in offset:
                    weight.data.add_(offset[name].to(weight), alpha=shrinking * decays.get(name, 1.0))
                weight.requires_grad_(name in followed)
            yield
        finally:
            model.zero_grad()
            for name, checked in self._checked.items():
                self._weights[name].data = checked
            self._checked = {}
            for weight, flag in flags:
                weight.requires_grad_(flag)
            for buffer, value in buffers:
                buffer.copy_(value)

    def train(
        self, sample: KeptSample, signs: Signs, done: Progress, epochs: float, batch_size: float, seed: int
    ) -> None:
        """Passes over the + rows as often as training passed over its own in the steps that were ``done``."""
        plus = np.flatnonzero(signs.is_plus)
        passes = max(1, round(epochs))
        optimizer = ShadowOptimizer(self._log, self._replica.model, done, epochs / passes)
        generator = np.random.default_rng(seed)
        with self._in_training_modes():
            for _ in range(passes if len(plus) else 0):
                order = sample.shuffled(plus, generator)
                for rows in np.array_split(order, max(1, round(len(order) / batch_size))):
                    self._step(optimizer, sample.select(rows), signs.seeds[rows], batch_size)
        self._replica.model.zero_grad()
        self.offset = {name: (self._weights[name].detach() - checked).cpu() for name, checked in self._checked.items()}

    def renew_statistics(self, sample: KeptSample, signs: Signs) -> None:
        """Running statistics that belong to other weights would hide what was fitted."""
        modules = dict(self._replica.model.named_modules())
        norms = [modules[name] for name in self._log.training_modules if isinstance(modules.get(name), _BATCH_NORMS)]
        plus = np.flatnonzero(signs.is_plus)[:STATISTICS_ROWS]
        if not norms or len(plus) < 2:
            return
        momenta = [norm.momentum for norm in norms]
        seen = 0
        try:
            for batch, count in sample.select(plus).examples.counted_batches(self._cost.fast_batch):
                seen += count
                for norm in norms:
                    vars(norm).update(training=count > 1, momentum=count / seen)
                with torch.no_grad():
                    self._replica(batch)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                vars(norm).update(training=False, momentum=momentum)

    @torch.no_grad()
    def losses(self, sample: KeptSample, seeds: Fingerprints) -> tuple[Values, Values]:
        """Each row's bounded loss on its own labels, and on random ones where it has a seed."""
        parts = []
        for _, rows in self._ranks.share(np.array_split(np.arange(len(sample)), self._ranks.size)):
            for outputs, targets, own_seeds in self._outputs(sample.select(rows), seeds[rows], self._cost.fast_batch):
                own = self._criterion.task.score(outputs, targets)[:, 0]
                other = (
                    self._criterion.bounded_on_random_labels(outputs, targets, own_seeds) if own_seeds.any() else own
                )
                parts.append(torch.stack([own, other], 1))
        found = torch.cat(parts).cpu().double().numpy() if parts else np.empty((0, 2))
        both = np.concatenate(self._ranks.gather(found))
        return both[:, 0], both[:, 1]

    def shares_by_layer(self, sample: KeptSample, signs: Signs) -> dict[str, float]:
        """Each module's part of the advantage, to first order, with the gradient taken halfway along the offset."""
        is_control = ~signs.is_plus
        factors = is_control / is_control.sum() - signs.is_true_plus / signs.is_true_plus.sum()
        for name, checked in self._checked.items():
            self._weights[name].data.lerp_(checked, 0.5)
            self._weights[name].requires_grad_()
        for outputs, targets, own in self._outputs(sample, factors, self._pass_size):
            losses = per_example(self._criterion.task.loss, outputs, targets)
            if losses.requires_grad:
                losses.backward(torch.from_numpy(own).to(losses.dtype).to(losses.device))
        parts = {}
        for name, checked in self._checked.items():
            weight = self._weights[name]
            if weight.grad is not None:
                parts[name] = ((weight.data - checked) * weight.grad).sum()
        by_layer: dict[str, float] = {}
        for name, part in zip(parts, torch.stack(list(parts.values())).tolist() if parts else [], strict=True):
            layer = name.rpartition(".")[0] or name
            by_layer[layer] = by_layer.get(layer, 0.0) + part
        positive = {layer: part for layer, part in by_layer.items() if 0 < part < math.inf}
        return {layer: part / sum(positive.values()) for layer, part in positive.items()}

    @property
    def _pass_size(self) -> int:
        return min(self._cost.largest_batch, self._log.batch_size or self._cost.fast_batch)

    def _passes_for(self, rows: int) -> int:
        """Rounding leaves a step up to half as large again, for which an accelerator may have no room."""
        passes = max(1, round(rows / self._pass_size))
        if self._replica.device.type == "cpu":
            return passes
        return max(passes, math.ceil(rows / self._cost.largest_batch))

    def _outputs(
        self, sample: KeptSample, per_row: npt.NDArray[Any], size: int
    ) -> Iterator[tuple[Tensor, Tensor, npt.NDArray[Any]]]:
        first = 0
        for batch, count in sample.examples.counted_batches(size) if len(sample) else ():
            yield *self._replica(batch), per_row[first : first + count]
            first += count

    def _step(self, optimizer: ShadowOptimizer, sample: KeptSample, seeds: Fingerprints, batch_size: float) -> None:
        """Each row weighs as much as a training example does. The ranks divide the rows among them."""
        weights = list(optimizer.weights.values())
        scale = 1.0 if self._replica.precision is FULL_PRECISION else _LOSS_SCALE
        for weight in weights:
            weight.grad = None
        own = np.array_split(np.arange(len(sample)), self._ranks.size)[self._ranks.rank]
        with self._ranks.staying_in_step():
            for rows in np.array_split(own, self._passes_for(len(own))):
                for outputs, targets, own_seeds in self._outputs(sample.select(rows), seeds[rows], len(rows)):
                    loss = self._criterion.mean(outputs, targets, own_seeds, batch_size)
                    if loss.requires_grad:
                        (loss * (scale * len(outputs) / batch_size)).backward()
        self._ranks.sum_gradients(weights)
        with self._ranks.staying_in_step():
            for gradient in (weight.grad for weight in weights if weight.grad is not None and scale != 1):
                gradient.div_(scale).nan_to_num_(0.0, 0.0, 0.0)
            optimizer.step()

    @contextmanager
    def _in_training_modes(self) -> Iterator[None]:
        """Those of the real training. Batch statistics need several rows, and must not wait for other ranks."""
        modules = dict(self._replica.model.named_modules())
        switched = [modules[name] for name in self._log.training_modules if name in modules]
        switched = [module for module in switched if not module.training and not isinstance(module, nn.SyncBatchNorm)]
        hooks = [
            each.register_forward_pre_hook(_train_unless_alone) for each in switched if isinstance(each, _BATCH_NORMS)
        ]
        for module in switched:
            module.training = True
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for module in switched:
                module.training = False


def _train_unless_alone(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    norm.training = len(inputs[0]) > 1
