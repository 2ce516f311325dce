"""The search: annealed cycles of growing length, until the ceiling or a plateau."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rademacher_torch.fitting.objectives import Objective
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.schedule import WARM_UP_CYCLES, Cycle, cycle_steps, cycle_work
from rademacher_torch.fitting.stacking import Mode, Stack
from rademacher_torch.fitting.start import SearchStart
from rademacher_torch.fitting.steps import ProjectedMuon
from rademacher_torch.runtime.random_state import derive_seed

MEMORIZED = 0.99  # of the ceiling
_CEILING = 0.9995
_PLATEAU = 0.006  # of the ceiling, gained by one cycle
_PLATEAU_OF_SCORES = 0.002  # of the value
_SAME_VALUE = 0.7  # of the plateau
_STALLS = 5  # in a row make a plateau
_FEWEST_STEPS = 128  # in the last cycle
_FEWEST_STEPS_TO_STALL = 32
_SLOW_GROWTH = 0.25  # doublings of the cycle's length, after a stall
_LARGEST_FINISHED_GAP = 0.3  # of the ceiling
_GAP_OF_EQUAL_LENGTH = 0.11  # takes a finishing cycle as long as the last one. The length goes as the gap's root.
_SHORTEST_FINISH = 0.5  # of the last cycle
_MOST_STEPS = 2**15
_MOST_CYCLES = 100


@dataclass
class Progress:
    """A search between two cycles, as plain data. Every tensor has a leading dimension of draws.

    Attributes:
        deltas: Where the next cycle starts, relative to the ball's centre. Only these are on the model's device.
        values: ``f(x_i)`` of the best member of the class found so far.
        stalls: The cycles in a row that gained next to nothing. One that found the same value again counts twice,
            as the landscape is then smooth.
        level: How often the cycle's length has doubled.
        last_gain: The most that a draw gained in the latest cycle.
    """

    deltas: Stack
    values: Tensor
    stalls: Tensor
    cycle: int = 0
    level: float = 0.0
    last_gain: float = 0.0


class Search:
    """Fits a stack of draws of ``noise``. A draw stops on a plateau, or at a share ``enough`` of the ceiling.

    Attributes:
        work: What the search has cost since its creation.
    """

    def __init__(
        self,
        start: SearchStart,
        noise: Tensor,
        seed: int,
        enough: float = _CEILING,
        progress: Progress | None = None,
    ) -> None:
        problem = start.problem
        self._problem = problem
        self._objective = problem.plan.objective
        self._start = start
        self._noise = noise.cpu().to(problem.replica.dtype)
        self._seed = seed
        self._enough = enough
        self.work = problem.plan.cost.evaluation(len(problem.examples))
        self.progress = self._begin() if progress is None else self._resume(progress)

    @property
    def gains(self) -> Tensor:
        return _gains(self._objective, self.progress.values, self._noise)

    @property
    def converged(self) -> bool:
        """Whether each draw is too near the ceiling for more to matter, or on a plateau that can be believed.

        A class with more free weights than examples can usually fit any labels, so its plateau is the search's fault.
        """
        is_settled = self._shares() >= min(MEMORIZED, self._enough)
        if not self._problem.is_overparameterized:
            is_settled |= self._is_finished()
        return bool(is_settled.all())

    @property
    def exhausted(self) -> bool:
        """Whether more work is of no use, though the search may not have converged.

        It has then reached its limits, or a plateau that cannot be believed.
        """
        if self.progress.cycle >= _MOST_CYCLES or self._next_steps() > _MOST_STEPS:
            return True
        return bool(self._is_finished().all()) and not self.converged

    def run(self, work: float, until: Callable[[], bool] = lambda: False) -> None:
        """Runs whole cycles while they fit into ``work``, which counts from the search's creation."""
        with _denormals_flushed():
            while True:
                active = (~self._is_finished()).nonzero().flatten()
                if len(active) == 0 or self.exhausted or until():
                    return
                if self.work + cycle_work(self._problem, self.progress.level, len(active)) > work:
                    return
                level = self.progress.level
                self.run_cycle(active)
                self._finish(level, work)

    def run_cycle(self, active: Tensor) -> None:
        """One cycle for the draws numbered in ``active``."""
        problem = self._problem
        progress = self.progress
        self.work += cycle_work(problem, progress.level, len(active))
        stalled = progress.stalls[active] > 0
        gain = progress.last_gain / self._objective.ceiling
        cycle = Cycle.plan(problem, progress.cycle, progress.level, self._shares()[active], stalled, gain)
        before = self.gains[active]
        deltas = self._deltas(active)
        self._descend(cycle, deltas, active)
        # At first the best value may belong to a solved head, which is no place to go on from.
        after = self._keep(deltas, active, even_if_worse=progress.cycle < WARM_UP_CYCLES)
        self._advance(cycle, active, before, after)

    def _finish(self, level: float, work: float) -> None:
        """After a cycle at ``level`` that gained more than is left, gentle ones often reach the ceiling sooner."""
        if self._objective.ceiling == math.inf:
            return
        gain = self.progress.last_gain / self._objective.ceiling
        while True:
            gaps = 1 - self._shares()
            is_near = (gaps > 0) & (gaps <= min(gain, _LARGEST_FINISHED_GAP))
            active = (is_near & ~self._is_finished()).nonzero().flatten()
            if len(active) == 0:
                return
            length = math.sqrt(float(gaps[active].max()) / _GAP_OF_EQUAL_LENGTH)
            own_level = level + math.log2(max(length, _SHORTEST_FINISH))
            price = cycle_work(self._problem, own_level, len(active))
            if self.work + price > work:
                return
            self.work += price
            deltas = self._deltas(active)
            self._descend(Cycle.finishing(self._problem, own_level, len(active)), deltas, active)
            self._keep(deltas, active, even_if_worse=False)
            gaps_left = 1 - self._shares()
            gain = float((gaps - gaps_left)[active].max())

    def _deltas(self, active: Tensor) -> Stack:
        return {name: delta[active].contiguous() for name, delta in self.progress.deltas.items()}

    def _shares(self) -> Tensor:
        return self.gains / self._objective.ceiling

    def _next_steps(self) -> int:
        return cycle_steps(self._problem, self.progress.level)

    def _is_finished(self) -> Tensor:
        """For each draw, whether it needs no more cycles."""
        shares = self._shares()
        stalls = self.progress.stalls
        if not self._problem.own:
            return torch.ones_like(stalls, dtype=torch.bool)
        is_finished = (shares >= self._enough) | ((shares >= MEMORIZED) & (stalls > 0))
        if self._next_steps() > _FEWEST_STEPS and self.progress.cycle >= WARM_UP_CYCLES:
            is_finished |= stalls >= _STALLS
        return is_finished

    def _begin(self) -> Progress:
        draws = len(self._noise)
        deltas, values = self._start.origin
        values = values.repeat(draws, 1)
        if self._start.head is not None:
            solved = self._problem.values(self._start.head.solve(deltas, self._noise))
            better = _gains(self._objective, solved, self._noise) > _gains(self._objective, values, self._noise)
            values[better] = solved[better]
        deltas = {name: delta.expand(draws, *delta.shape[1:]) for name, delta in deltas.items()}
        return Progress(deltas, values, torch.zeros(draws, dtype=torch.long))

    def _resume(self, progress: Progress) -> Progress:
        """Buffers may have moved since, so the value is taken again."""
        deltas = {name: delta.to(self._problem.own[name], copy=True) for name, delta in progress.deltas.items()}
        stalls = progress.stalls.to("cpu", copy=True)
        return replace(progress, deltas=deltas, values=self._problem.values(deltas), stalls=stalls)

    def _descend(self, cycle: Cycle, deltas: Stack, active: Tensor) -> None:
        problem = self._problem
        mode = self._mode(deltas, active)
        noise = self._noise[active].to(problem.replica.device)
        is_first = self.progress.cycle == 0
        optimizer = ProjectedMuon(problem.ball, self._start.sizes, cycle.momentum, mode.bfloat16)
        self._start.whiten(optimizer, deltas, same_weights=is_first)
        if is_first:
            optimizer.recentre(deltas, [layer.weight for layer in self._start.first_layers])
        if cycle.shake:
            optimizer.shake(deltas, cycle.shake, derive_seed(self._seed, self.progress.cycle))
        for number, stage in enumerate(cycle.stages()):
            if number > 0:
                self._start.whiten(optimizer, deltas, same_weights=False)
            for step in stage:  # nothing in here waits for the device
                descents = problem.descents(deltas, noise, step, cycle.phase(step), mode)
                optimizer.step(deltas, descents, cycle.rate(step))

    def _mode(self, deltas: Stack, active: Tensor) -> Mode:
        """A long cycle leaves bfloat16 once the fit is finer than it can resolve."""
        mode = self._problem.fast_mode(len(active))
        if not mode.bfloat16 or self.progress.cycle < WARM_UP_CYCLES:
            return mode
        exact = self.gains[active]
        rough = _gains(self._objective, self._problem.values(deltas, mode), self._noise[active])
        scale = exact.abs().clamp_min(min(1.0, self._objective.ceiling))
        if ((exact - rough).abs() > 2 * _PLATEAU * scale).any():
            return replace(mode, bfloat16=False)
        return mode

    def _keep(self, deltas: Stack, active: Tensor, even_if_worse: bool) -> Tensor:
        """Keeps the values that improved, and the weights to go on from. Returns the gains of ``deltas``."""
        progress = self.progress
        found = self._problem.values(deltas)
        gains = _gains(self._objective, found, self._noise[active])
        improved = gains > self.gains[active]
        progress.values[active[improved]] = found[improved]
        kept = gains.isfinite() if even_if_worse else improved
        for name, delta in deltas.items():
            progress.deltas[name] = progress.deltas[name].index_put((active[kept],), delta[kept]).contiguous()
        return gains

    def _advance(self, cycle: Cycle, active: Tensor, before: Tensor, after: Tensor) -> None:
        """Decides from a cycle's gains how long the next one is."""
        progress = self.progress
        progress.last_gain = float((after - before).nan_to_num(0.0, 0.0, 0.0).max().clamp_min(0))
        old_stalls = progress.stalls[active]
        new_stalls = self._count_stalls(cycle, old_stalls, before, after)
        progress.stalls[active] = new_stalls
        # Longer cycles serve a steady climb. Once it stalls, more restarts serve better.
        is_climbing = ((old_stalls == 0) & (new_stalls == 0)).any()
        if is_climbing or cycle.steps < _FEWEST_STEPS:
            progress.level += 1
        else:
            progress.level += _SLOW_GROWTH
        progress.cycle += 1

    def _count_stalls(self, cycle: Cycle, stalls: Tensor, before: Tensor, after: Tensor) -> Tensor:
        if cycle.steps < _FEWEST_STEPS_TO_STALL:
            return torch.zeros_like(stalls)
        if self._objective.ceiling < math.inf:
            plateau = torch.full_like(after, _PLATEAU * self._objective.ceiling)
        else:
            plateau = _PLATEAU_OF_SCORES * after.abs()
        has_gained = after > before + plateau
        # An exact repeat is a count of examples that is stuck, and no sign of a smooth landscape.
        is_same = ((after - before).abs() < _SAME_VALUE * plateau) & (after != before)
        return torch.where(has_gained, 0, stalls + torch.where(is_same, 2, 1))


def _gains(objective: Objective, values: Tensor, noise: Tensor) -> Tensor:
    """Weights that overflowed lose to any others."""
    return objective.gains(values, noise).nan_to_num(nan=-math.inf, posinf=-math.inf)


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Saturated surrogates give denormal numbers, which are slow on a CPU. The setting can only be read by trying."""
    was_flushing = bool(torch.tensor(1e-40, dtype=torch.float32).mul(0.5) == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def fit(problem: Problem, noise: Tensor, seed: int, work: float) -> tuple[Tensor, bool]:
    """The best gain on each draw of noise, each given ``work``, and whether all converged."""
    start = SearchStart(problem)
    found = []
    converged = True
    for number, stack in enumerate(noise.split(problem.stack)):
        search = Search(start, stack, derive_seed(seed, number))
        # The first pass is not counted: with a frozen trunk it may cost more than all the steps.
        search.run(search.work + work * len(stack))
        found.append(search.progress.values)
        converged = converged and search.converged
    # Every function found is in the class, so it may serve the other draws too.
    functions = torch.cat(found)
    gains = torch.stack([_gains(problem.plan.objective, functions, draw).max() for draw in noise.to(functions)])
    return gains, converged and bool(gains.isfinite().all())
