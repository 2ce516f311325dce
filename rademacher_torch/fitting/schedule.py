"""One annealed cycle: its length, its price, and how the rate and the surrogate change along it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.fitting.objectives import Phase
from rademacher_torch.fitting.problem import Problem

_RATE = 0.3  # of the radius, in the first step of a short cycle


def cycle_steps(problem: Problem, level: float) -> int:
    first = 4 if len(problem.examples) <= 256 else max(16, len(problem.chunks))
    return int(first * 2**level)


def cycle_work(problem: Problem, level: float, draws: int) -> float:
    step = problem.step_overhead + draws * problem.step_work
    return (cycle_steps(problem, level) + 4) * step + draws * problem.plan.cost.evaluation(len(problem.examples))


@dataclass(frozen=True)
class Cycle:
    """The tensors have shape (draws, 1).

    Attributes:
        shakes: By how many full steps the weights are disturbed first.
        pull: The first weight of the examples that are far off.
        separates: 1 for the draws that look for a perfect fit with a thin margin, as a perceptron would.
    """

    steps: int
    first_rate: float
    shakes: float
    pull: Tensor
    separates: Tensor

    @classmethod
    def plan(cls, problem: Problem, number: int, level: float, shares: Tensor, stalled: Tensor) -> "Cycle":
        """``shares`` are the draws' best values as shares of the ceiling. After a stall, two remedies take turns."""
        steps, all_stalled = cycle_steps(problem, level), bool(stalled.all())
        has_gradient_noise = len(problem.chunks) > 1
        rate = _RATE * min(1.0, (24 / steps) ** 0.25) * (0.5 if all_stalled and has_gradient_noise else 1.0)
        pull = (2 * shares - 0.5).clamp(0, 1) if number else torch.full_like(shares, 0.5)
        separates = stalled & (pull > 0) & (number % 2 == 1)
        shakes = 0.01 if number == 0 else float(all_stalled and not separates.all())
        place = (problem.replica.device, problem.replica.dtype)
        return cls(steps, rate, shakes, pull.to(*place)[:, None], separates.to(*place)[:, None])

    def rate(self, step: int) -> float:
        return self.first_rate * (1 - step / self.steps)

    def phase(self, step: int) -> Phase:
        done = step / self.steps
        longer = max(0.0, (self.steps / 32) ** 0.5 - 1)  # a long cycle has time to end on a tighter surrogate
        sharpness = (1 + 5 * done) * (1 + longer * done**2) * (1 + 30 * done * self.separates)
        return Phase(done, self.pull * (1 - done) + self.separates, sharpness)
