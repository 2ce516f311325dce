"""Proposes roundings of the change from the start. Nothing here affects validity: every proposal is counted in full."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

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
_LEVEL_RATE = 0.1
_LOG_STEP_RATE = 0.01
_MAX_LOSS = 100.0
_NATS_PER_VALUE = 2  # about what the code spends on an entry's sign and size


def plain_roundings(changes: Mapping[str, Tensor]) -> Iterator[Proposal]:
    for multiple in PLAIN_STEPS:
        steps = {name: multiple * _root_mean_square(change) for name, change in changes.items()}
        yield {name: RoundedChange.nearest(changes[name] / step, math.log(step)) for name, step in steps.items()}


@dataclass(frozen=True)
class _RoundedWeight:
    """A weight of the replica that is set to ``start + exp(log_step) * round(levels)``."""

    weight: Tensor
    start: Tensor
    levels: Tensor
    log_step: Tensor

    @classmethod
    def from_change(cls, weight: Tensor, start: Tensor, change: Tensor) -> "_RoundedWeight":
        step = _root_mean_square(change) / 2
        return cls(weight.requires_grad_(), start.to(change), change / step, change.new_tensor(math.log(step)))

    @torch.no_grad()
    def write_weight(self) -> None:
        torch.addcmul(self.start, self.levels.round(), self.log_step.exp(), out=self.weight)

    def take_gradient(self, price: float) -> None:
        """Passes the weight's gradient straight through the rounding, and adds that of the code's length."""
        gradient = torch.zeros_like(self.weight) if self.weight.grad is None else self.weight.grad
        self.weight.grad = None
        by_level = gradient.nan_to_num(0.0, 0.0, 0.0) * self.log_step.exp()
        self.log_step.grad = (by_level * self.levels.round()).sum()
        by_length = _code_length_gradient(self.levels)
        # Fused Adam needs the gradient in the layout of its tensor.
        self.levels.grad = torch.add(by_level, by_length, alpha=price, out=torch.empty_like(self.levels))

    def change(self) -> RoundedChange:
        return RoundedChange.nearest(self.levels, float(self.log_step))


class FineTuning:
    """Trains the rounded copy on cross-entropy plus code length, with gradients passed straight through the rounding.

    Each tensor is ``start + step * round(levels)``, and both are learned. The price of code rises in stages, so the
    proposals run from accurate to short.
    """

    def __init__(
        self, replica: ModelReplica, start: Mapping[str, Tensor], changes: Mapping[str, Tensor], class_dim: int | None
    ) -> None:
        self._replica = replica
        self._loss = ClippedCrossEntropy(_MAX_LOSS, class_dim=class_dim)
        self._weights = {
            name: _RoundedWeight.from_change(replica.model.get_parameter(name), start[name], change)
            for name, change in changes.items()
        }
        levels = [weight.levels for weight in self._weights.values()]
        log_steps = [weight.log_step for weight in self._weights.values()]
        self._optimizer = torch.optim.Adam([{"params": levels}, {"params": log_steps}], fused=True)

    def proposals(self, examples: Examples, steps: int, on_step: Callable[[], object]) -> Iterator[Proposal]:
        groups = _endless_groups(examples)
        for stage, price in enumerate(PRICES):
            length = (stage + 1) * steps // len(PRICES) - stage * steps // len(PRICES)
            for done in range(length):
                # The rate falls to zero, so that weights which hover between two levels settle.
                rate = min(1.0, 2 * (1 - done / length))
                self._step(next(groups), price / len(examples), rate)
                on_step()
            if length:
                yield {name: weight.change() for name, weight in self._weights.items()}

    def _step(self, batches: list[tuple[Batch, int]], price: float, rate: float) -> None:
        for weight in self._weights.values():
            weight.write_weight()
        self._backward(batches)
        for weight in self._weights.values():
            weight.take_gradient(price)
        self._replica.model.zero_grad()  # also of the weights that never changed
        levels, log_steps = self._optimizer.param_groups
        levels["lr"] = rate * _LEVEL_RATE
        log_steps["lr"] = rate * _LOG_STEP_RATE
        self._optimizer.step()

    def _backward(self, batches: list[tuple[Batch, int]]) -> None:
        examples = sum(count for _, count in batches)
        for batch, count in batches:
            loss = self._loss(*run_batch(self._replica, batch, count)).sum() * (_MAX_LOSS / examples)
            if not loss.requires_grad:
                raise ValueError("The outputs have no gradient, which the search needs. Pass steps=0 to only round.")
            loss.backward()  # reentrant checkpointing refuses torch.autograd.grad


def _code_length_gradient(levels: Tensor) -> Tensor:
    """Of ``cost * log(1 + 2|level|) / log 3``: nothing for level 0, ``cost`` for level 1, and slow growth beyond.

    ``cost`` is about what the code spends on an entry: its position at the present density, and two nats for the rest.
    """
    magnitudes = levels.abs()
    density = (magnitudes.clamp_max(1).sum() + 0.5) / (levels.numel() + 1)
    cost = _NATS_PER_VALUE - density.log()
    return levels.sign().div_(magnitudes.add_(0.5)).mul_(cost / math.log(3))


def _endless_groups(examples: Examples) -> Iterator[list[tuple[Batch, int]]]:
    """The batches for one step after another, none larger than the user's own."""
    wanted = min(EXAMPLES_PER_STEP, len(examples))
    group = []
    held = 0
    while True:
        for batch, count in examples.counted_batches(min(examples.batch_size, wanted)):
            group.append((batch, count))
            held += count
            if held >= wanted:
                yield group
                group = []
                held = 0


def _root_mean_square(change: Tensor) -> float:
    return float(change.cpu().double().square().mean().sqrt())
