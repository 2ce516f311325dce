"""One annealed cycle: its length, its price, and how the rate and the surrogate change along it."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.fitting.objectives import Phase
from rademacher_torch.fitting.problem import Problem

WARM_UP_CYCLES = 3  # too short to tell what the class can do

_SMALL_SAMPLE = 256
_FIRST_STEPS_IF_SMALL = 4
_FIRST_STEPS = 16
_SETUP_STEPS = 4  # what whitening and shaking cost, in steps
_STAGES = 16  # of a long cycle. The layers are whitened anew before each.

_RATE = 0.3  # of the radius, in the first step of a short cycle
_SHORT_CYCLE = 24  # steps; a longer one starts at a lower rate
_MOMENTUM = 0.88
_MOST_MOMENTUM = 0.97
_MOMENTUM_CYCLE = 64  # steps; a longer one averages over more gradients
_FIRST_SHAKE = 0.01
_CYCLES_AHEAD = 3  # like the last one, within which the ceiling counts as in reach
_GIVING_UP = 4  # out of reach, the pull falls with this power of the value

_SHARPENING = 5  # how much the surrogate's sharpness grows along a cycle
_SEPARATING_SHARPENING = 30
_LONG_CYCLE = 32  # steps; a longer one has time to end on a tighter surrogate

# A finishing cycle goes on where the last one ended, and pulls hard at the few examples that are left.
_FINISHING_RATE = 0.085
_FINISHING_PULL = 4.0
_FINISHING_SHARPNESS = 5.0


@dataclass(frozen=True)
class _Style:
    """What differs between free weights, which grow along a cycle and can usually fit most examples, and a ball.

    Attributes:
        hold: The share of a cycle for which the rate stays at its first value.
        first_pull: In the first cycle, before anything is known about the class.
        shortest_stage: In steps.
    """

    hold: float
    first_pull: float
    shortest_stage: int


_FREE = _Style(hold=0.3, first_pull=1.0, shortest_stage=8)
_IN_BALL = _Style(hold=0.0, first_pull=0.5, shortest_stage=16)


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
        hold: The share of the steps for which the rate stays at ``first_rate``. It then falls to zero.
        pull: The first weight of the examples that are far off.
        separates: 1 for the draws that look for a perfect fit with a thin margin, as a perceptron would.
        shake: By how many full steps the weights are disturbed first.
    """

    steps: int
    stage_steps: int
    first_rate: float
    hold: float
    pull: Tensor
    separates: Tensor
    shake: float = 0.0
    first_sharpness: float = 1.0

    @classmethod
    def plan(cls, problem: Problem, number: int, level: float, shares: Tensor, stalled: Tensor, gain: float) -> "Cycle":
        """After a stall, two remedies take turns.

        ``shares`` are the draws' best values and ``gain`` is the last cycle's, both as shares of the ceiling.
        """
        style = _style(problem)
        steps = cycle_steps(problem, level)
        all_stalled = bool(stalled.all())

        rate = _RATE * _slowing(steps)
        if all_stalled and len(problem.minibatches) > 1:  # the gradient's noise may be what holds it back
            rate /= 2

        pull = torch.full_like(shares, style.first_pull) if number == 0 else _pull(shares)
        separates = torch.zeros_like(stalled)
        if number % 2 == 1:
            separates = stalled & (pull > 0)
        if number >= WARM_UP_CYCLES:  # where some examples must be given up, pulling at them costs others
            is_in_reach = shares + _CYCLES_AHEAD * gain > 1
            pull = pull.where(is_in_reach, pull * shares.clamp(0, 1) ** _GIVING_UP)

        shake = 0.0
        if number == 0:
            shake = _FIRST_SHAKE
        elif all_stalled and not separates.all():
            shake = 1.0
        return cls(
            steps=steps,
            stage_steps=_stage_steps(steps, style),
            first_rate=rate,
            hold=style.hold,
            pull=_column(pull, problem),
            separates=_column(separates, problem),
            shake=shake,
        )

    @classmethod
    def finishing(cls, problem: Problem, level: float, draws: int) -> "Cycle":
        steps = cycle_steps(problem, level)
        return cls(
            steps=steps,
            stage_steps=_stage_steps(steps, _style(problem)),
            first_rate=_FINISHING_RATE * _slowing(steps),
            hold=0.0,
            pull=_column(torch.full((draws,), _FINISHING_PULL), problem),
            separates=_column(torch.zeros(draws), problem),
            first_sharpness=_FINISHING_SHARPNESS,
        )

    @property
    def momentum(self) -> float:
        forgetting = (1 - _MOMENTUM) * min(1.0, math.sqrt(_MOMENTUM_CYCLE / self.steps))
        return min(1 - forgetting, _MOST_MOMENTUM)

    def stages(self) -> list[range]:
        edges = [*range(0, self.steps, self.stage_steps), self.steps]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def rate(self, step: int) -> float:
        left = 1 - step / self.steps
        return self.first_rate * min(1.0, left / (1 - self.hold))

    def phase(self, step: int) -> Phase:
        done = step / self.steps
        extra_time = max(0.0, math.sqrt(self.steps / _LONG_CYCLE) - 1)
        sharpness = (self.first_sharpness + _SHARPENING * done) * (1 + extra_time * done**2)
        return Phase(
            progress=done,
            pull=self.separates.add(self.pull, alpha=1 - done),
            sharpness=sharpness + (sharpness * _SEPARATING_SHARPENING * done) * self.separates,
        )


def _style(problem: Problem) -> _Style:
    return _FREE if all(map(problem.ball.is_free, problem.own)) else _IN_BALL


def _pull(shares: Tensor) -> Tensor:
    """Pulling at every example pays while most can be fitted: from a quarter of the ceiling, and fully from three."""
    return (2 * shares - 0.5).clamp(0, 1)


def _slowing(steps: int) -> float:
    return min(1.0, math.pow(_SHORT_CYCLE / steps, 0.25))


def _stage_steps(steps: int, style: _Style) -> int:
    return max(style.shortest_stage, steps // _STAGES)


def _column(per_draw: Tensor, problem: Problem) -> Tensor:
    """Narrowed on the host, as not every device has float64."""
    return per_draw.to(problem.replica.dtype).to(problem.replica.device)[:, None]
