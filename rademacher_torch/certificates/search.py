"""Proposes roundings of the change from the start. Nothing here affects validity: every proposal is counted in full."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from rademacher_torch.certificates.coding import RoundedChange
from rademacher_torch.certificates.conditions import run_batch
from rademacher_torch.data.batches import Batch
from rademacher_torch.data.examples import Examples
from rademacher_torch.losses import ClippedCrossEntropy
from rademacher_torch.runtime.replica import ModelReplica

Proposal = dict[str, RoundedChange]

PLAIN_STEPS = (4.0, 2.0, 1.0, 0.5, 0.25)  # in units of each change's root mean square
PRICES = (1.0, 2.0, 4.0, 8.0, 16.0)  # of one nat of code, against one nat of cross-entropy summed over the examples
EXAMPLES_PER_STEP = 256
_LEVEL_RATE, _LOG_STEP_RATE = 0.1, 0.01
_MAX_LOSS = 100.0


def plain_roundings(changes: Mapping[str, Tensor]) -> Iterator[Proposal]:
    for multiple in PLAIN_STEPS:
        steps = {name: multiple * _root_mean_square(change) for name, change in changes.items()}
        yield {name: RoundedChange.nearest(changes[name] / step, math.log(step)) for name, step in steps.items()}


class FineTuning:
    """Trains the rounded copy on cross-entropy plus code length, with gradients passed straight through the rounding.

    Each tensor is ``start + step * round(levels)``, and both are learned. The price of code rises in stages, so the
    proposals run from accurate to short.
    """

    def __init__(
        self, replica: ModelReplica, start: Mapping[str, Tensor], changes: Mapping[str, Tensor], class_dim: int | None
    ) -> None:
        self._replica, self._names = replica, list(changes)
        self._loss = ClippedCrossEntropy(_MAX_LOSS, class_dim=class_dim)
        self._weights = [replica.model.get_parameter(name).requires_grad_() for name in changes]
        self._starts = [start[name].to(change) for name, change in changes.items()]
        steps = [_root_mean_square(change) / 2 for change in changes.values()]
        self._levels = [change / step for change, step in zip(changes.values(), steps, strict=True)]
        self._log_steps = [levels.new_tensor(math.log(step)) for levels, step in zip(self._levels, steps, strict=True)]
        self._optimizer = torch.optim.Adam([{"params": self._levels}, {"params": self._log_steps}], fused=True)

    def proposals(self, examples: Examples, steps: int, on_step: Callable[[], object]) -> Iterator[Proposal]:
        groups = _endless_groups(examples)
        for stage, price in enumerate(PRICES):
            length = (stage + 1) * steps // len(PRICES) - stage * steps // len(PRICES)
            for done in range(length):
                # The rate falls to zero, so that weights which hover between two levels settle.
                self._step(next(groups), price / len(examples), min(1.0, 2 * (1 - done / length)))
                on_step()
            if length:
                parts = zip(self._names, self._levels, self._log_steps, strict=True)
                yield {name: RoundedChange.nearest(levels, float(log_step)) for name, levels, log_step in parts}

    def _step(self, batches: list[tuple[Batch, int]], price: float, rate: float) -> None:
        with torch.no_grad():
            rounded = [levels.round() for levels in self._levels]
            parts = zip(self._weights, self._starts, rounded, self._log_steps, strict=True)
            for weight, start, integers, log_step in parts:
                torch.addcmul(start, integers, log_step.exp(), out=weight)
        gradients = self._loss_gradients(batches)
        for levels, log_step, integers, gradient in zip(self._levels, self._log_steps, rounded, gradients, strict=True):
            by_level = gradient.nan_to_num(0.0, 0.0, 0.0) * log_step.exp()
            log_step.grad = (by_level * integers).sum()
            levels.grad = torch.add(by_level, _code_length_gradient(levels), alpha=price, out=torch.empty_like(levels))
        for group, full_rate in zip(self._optimizer.param_groups, (_LEVEL_RATE, _LOG_STEP_RATE), strict=True):
            group["lr"] = rate * full_rate
        self._optimizer.step()

    def _loss_gradients(self, batches: list[tuple[Batch, int]]) -> list[Tensor]:
        examples = sum(count for _, count in batches)
        totals = [torch.zeros_like(weight) for weight in self._weights]
        for batch, count in batches:
            loss = self._loss(*run_batch(self._replica, batch, count)).sum() * (_MAX_LOSS / examples)
            if not loss.requires_grad:
                raise ValueError("The outputs have no gradient, which the search needs. Pass steps=0 to only round.")
            gradients = torch.autograd.grad(loss, self._weights, materialize_grads=True)
            totals = [total.add_(gradient) for total, gradient in zip(totals, gradients, strict=True)]
        return totals


def _code_length_gradient(levels: Tensor) -> Tensor:
    """Of ``cost * log(1 + 2|level|) / log 3``: nothing for level 0, ``cost`` for level 1, and slow growth beyond.

    ``cost`` is about what the code spends on an entry: its position at the present density, and two nats for the rest.
    """
    magnitudes = levels.abs()
    density = (magnitudes.clamp_max(1).sum() + 0.5) / (levels.numel() + 1)
    return levels.sign().div_(magnitudes.add_(0.5)).mul_((2 - density.log()) / math.log(3))


def _endless_groups(examples: Examples) -> Iterator[list[tuple[Batch, int]]]:
    """The batches for one step after another, none larger than the user's own."""
    wanted = min(EXAMPLES_PER_STEP, len(examples))
    group, held = [], 0
    while True:
        for batch, count in examples.counted_batches(min(examples.batch_size, wanted)):
            group.append((batch, count))
            held += count
            if held >= wanted:
                yield group
                group, held = [], 0


def _root_mean_square(change: Tensor) -> float:
    return float(change.double().square().mean().sqrt())
