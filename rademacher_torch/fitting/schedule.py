"""One annealed cycle: its length, its price, and how the rate and the surrogate change along it."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.fitting.objectives import Phase
from rademacher_torch.fitting.problem import Problem

_SMALL_SAMPLE = 256
_FIRST_STEPS_IF_SMALL = 4
_FIRST_STEPS = 16
_SETUP_STEPS = 4  # what whitening and shaking cost, in steps
_STAGES = 8  # of a long cycle. The layers are whitened anew before each.
_SHORTEST_STAGE = 16

_RATE = 0.3  # of the radius, in the first step of a short cycle
_SHORT_CYCLE = 24  # steps; a longer one starts at a lower rate
_FIRST_PULL = 0.5
_FIRST_SHAKE = 0.01

_SHARPENING = 5  # how much the surrogate's sharpness grows along a cycle
_SEPARATING_SHARPENING = 30
_LONG_CYCLE = 32  # steps; a longer one has time to end on a tighter surrogate


def cycle_steps(problem: Problem, level: float) -> int:
    if len(problem.examples) <= _SMALL_SAMPLE:
        first = _FIRST_STEPS_IF_SMALL
    else:
        first = max(_FIRST_STEPS, len(problem.minibatches))
    return int(first * 2**level)


def cycle_work(problem: Problem, level: float, draws: int) -> float:
    steps = cycle_steps(problem, level) + _SETUP_STEPS
    return steps * problem.step_size.work(draws) + draws * problem.step_size.evaluation


@dataclass(frozen=True)
class Cycle:
    """The tensors have shape (draws, 1).

    Attributes:
        shake: By how many full steps the weights are disturbed first.
        pull: The first weight of the examples that are far off.
        separates: 1 for the draws that look for a perfect fit with a thin margin, as a perceptron would.
    """

    steps: int
    first_rate: float
    shake: float
    pull: Tensor
    separates: Tensor

    @classmethod
    def plan(cls, problem: Problem, number: int, level: float, shares: Tensor, stalled: Tensor) -> "Cycle":
        """``shares`` are the draws' best values as shares of the ceiling. After a stall, two remedies take turns."""
        steps = cycle_steps(problem, level)
        all_stalled = bool(stalled.all())

        rate = _RATE * min(1.0, (_SHORT_CYCLE / steps) ** 0.25)
        if all_stalled and len(problem.minibatches) > 1:  # the gradient's noise may be what holds it back
            rate /= 2

        # Pulling at every example pays while most can be fitted: from a quarter of the ceiling, and fully from three.
        pull = (2 * shares - 0.5).clamp(0, 1)
        if number == 0:
            pull = torch.full_like(shares, _FIRST_PULL)
        separates = torch.zeros_like(stalled)
        if number % 2 == 1:
            separates = stalled & (pull > 0)

        shake = 0.0
        if number == 0:
            shake = _FIRST_SHAKE
        elif all_stalled and not separates.all():
            shake = 1.0
        return cls(steps, rate, shake, _column(pull, problem), _column(separates, problem))

    def stages(self) -> list[range]:
        length = max(_SHORTEST_STAGE, self.steps // _STAGES)
        edges = [*range(0, self.steps, length), self.steps]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def rate(self, step: int) -> float:
        return self.first_rate * (1 - step / self.steps)

    def phase(self, step: int) -> Phase:
        done = step / self.steps
        extra_time = max(0.0, math.sqrt(self.steps / _LONG_CYCLE) - 1)
        sharpness = (1 + _SHARPENING * done) * (1 + extra_time * done**2)
        return Phase(
            progress=done,
            pull=self.pull * (1 - done) + self.separates,
            sharpness=sharpness * (1 + _SEPARATING_SHARPENING * done * self.separates),
        )


def _column(per_draw: Tensor, problem: Problem) -> Tensor:
    """Narrowed on the host, as not every device has float64."""
    return per_draw.to(problem.replica.dtype).to(problem.replica.device)[:, None]
