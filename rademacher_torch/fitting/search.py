"""The search: annealed cycles of growing length, until the ceiling or a plateau."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.schedule import Cycle, cycle_steps, cycle_work
from rademacher_torch.fitting.stacking import Mode, Stack
from rademacher_torch.fitting.start import SearchStart
from rademacher_torch.fitting.steps import ProjectedMuon
from rademacher_torch.runtime.random_state import derive_seed

MEMORIZED = 0.99  # of the ceiling
_CEILING = 0.9995
_PLATEAU = 0.006  # of the ceiling, gained by one cycle
_PLATEAU_OF_SCORES = 0.002  # of the value
_FEWEST_STEPS = 128  # in the last cycle
_STALLS = 5
_MOST_STEPS, _MOST_CYCLES = 2**15, 100


@dataclass
class Progress:
    """A search between two cycles, as plain data. Every tensor has a leading dimension of draws.

    Attributes:
        deltas: Where the next cycle starts, relative to the ball's centre.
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
    """Fits a stack of draws of ``noise``. It counts as converged at a share ``enough`` of the ceiling."""

    def __init__(
        self,
        search_start: SearchStart,
        noise: Tensor,
        seed: int,
        enough: float = _CEILING,
        progress: Progress | None = None,
    ) -> None:
        problem = self._problem = search_start.problem
        self._search_start, self._seed, self._enough = search_start, seed, enough
        self._objective = problem.plan.objective
        self._noise = noise.to(problem.replica.device, problem.replica.dtype)
        self.work = problem.plan.cost.evaluation(len(problem.examples))
        if progress is None:
            self.progress = self._begin()
        else:  # buffers may have moved since, so the value is taken again
            deltas = {name: delta.to(problem.own[name], copy=True) for name, delta in progress.deltas.items()}
            self.progress = replace(
                progress, deltas=deltas, values=problem.values(deltas), stalls=progress.stalls.clone()
            )

    @property
    def gains(self) -> Tensor:
        return self._gains(self.progress.values, self._noise)

    @property
    def converged(self) -> bool:
        """Also where a draw could still climb, but is too near the ceiling for that to matter."""
        return bool((self.gains[self._active()] >= MEMORIZED * self._objective.ceiling).all())

    @property
    def exhausted(self) -> bool:
        return self.progress.cycle >= _MOST_CYCLES or cycle_steps(self._problem, self.progress.level) > _MOST_STEPS

    def run(self, work: float, until: Callable[[], bool] = lambda: False) -> None:
        """Runs whole cycles while they fit into ``work``, which counts from the search's creation."""
        with _denormals_flushed():
            while (active := self._active()).numel() and not self.exhausted and not until():
                if self.work + cycle_work(self._problem, self.progress.level, len(active)) > work:
                    return
                self.run_cycle(active)

    def _gains(self, values: Tensor, noise: Tensor) -> Tensor:
        return self._objective.gains(values, noise).nan_to_num(-math.inf, -math.inf).cpu()

    def _active(self) -> Tensor:
        shares, stalls = self.gains / self._objective.ceiling, self.progress.stalls
        long_enough = cycle_steps(self._problem, self.progress.level) > _FEWEST_STEPS and self.progress.cycle > 2
        done = (shares >= self._enough) | ((stalls >= _STALLS) & long_enough) | ((stalls >= 1) & (shares >= MEMORIZED))
        return (~done & bool(self._problem.own)).nonzero().flatten()

    def _begin(self) -> Progress:
        deltas, values = self._search_start.origin
        values = values.repeat(len(self._noise), 1)
        if self._search_start.head is not None:
            found = self._problem.values(self._search_start.head.solve(deltas, self._noise))
            better = (self._gains(found, self._noise) > self._gains(values, self._noise)).to(values.device)
            values[better] = found[better]
        deltas = {name: delta.expand(len(values), *delta.shape[1:]) for name, delta in deltas.items()}
        return Progress(deltas, values, torch.zeros(len(values), dtype=torch.long))

    def run_cycle(self, active: Tensor) -> None:
        """One cycle for the draws numbered in ``active``."""
        problem, progress = self._problem, self.progress
        self.work += cycle_work(problem, progress.level, len(active))
        before, noise = self.gains[active], self._noise[active]
        deltas = {name: delta[active].contiguous() for name, delta in progress.deltas.items()}
        stalled = progress.stalls[active] > 0
        cycle = Cycle.plan(problem, progress.cycle, progress.level, before / self._objective.ceiling, stalled)
        self._descend(cycle, deltas, noise, self._mode(deltas, noise, before))

        found = problem.values(deltas)
        after = self._gains(found, noise)
        is_bounded = self._objective.ceiling < math.inf
        plateau = _PLATEAU * self._objective.ceiling if is_bounded else _PLATEAU_OF_SCORES * after.abs()
        stalls = ~(after > before + plateau) & (cycle.steps >= _FEWEST_STEPS // 4)
        is_same = ((after - before).abs() < 0.7 * plateau) & (after != before)  # an exact repeat is a stuck count
        progress.stalls[active] = (progress.stalls[active] + 1 + is_same) * stalls
        progress.values[active[after > before]] = found[after > before]
        progress.last_gain = float((after - before).nan_to_num(0.0, 0.0, 0.0).max().clamp_min(0))
        # At first the best value may belong to a solved head, which is no place to go on from.
        kept = (after > before) | ((progress.cycle < 3) & after.isfinite())
        for name, delta in deltas.items():
            progress.deltas[name] = progress.deltas[name].index_put((active[kept],), delta[kept]).contiguous()
        # Longer cycles serve a steady climb. Once it stalls, more restarts serve better.
        is_climbing = cycle.steps < _FEWEST_STEPS or bool((~stalled & ~stalls).any())
        progress.cycle, progress.level = progress.cycle + 1, progress.level + (1.0 if is_climbing else 0.25)

    def _descend(self, cycle: Cycle, deltas: Stack, noise: Tensor, mode: Mode) -> None:
        optimizer, is_first = (
            ProjectedMuon(self._problem.ball, self._search_start.sizes, mode.bfloat16),
            self.progress.cycle == 0,
        )
        self._search_start.whiten(optimizer, deltas, same_weights=is_first)
        if is_first:
            optimizer.recentre(deltas, [layer.weight for layer in self._search_start.first_layers])
        if cycle.shakes:
            optimizer.shake(deltas, cycle.shakes, derive_seed(self._seed, self.progress.cycle))
        for step in range(cycle.steps):
            if step and step % max(16, cycle.steps // 8) == 0:
                self._search_start.whiten(optimizer, deltas, same_weights=False)
            optimizer.step(
                deltas, self._problem.descents(deltas, noise, step, cycle.phase(step), mode), cycle.rate(step)
            )

    def _mode(self, deltas: Stack, noise: Tensor, gains: Tensor) -> Mode:
        """A long cycle leaves bfloat16 once the fit is finer than it can resolve."""
        mode = self._problem.fast_mode(len(noise))
        if mode.bfloat16 and self.progress.cycle >= 3:
            rough = self._gains(self._problem.values(deltas, mode), noise)
            if ((gains - rough).abs() > 2 * _PLATEAU * gains.abs().clamp_min(min(1.0, self._objective.ceiling))).any():
                return replace(mode, bfloat16=False)
        return mode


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
    objective, search_start, found, converged = problem.plan.objective, SearchStart(problem), [], True
    for number, stack in enumerate(noise.split(problem.stack)):
        search = Search(search_start, stack, derive_seed(seed, number))
        search.run(work * len(stack))
        found.append(search.progress.values)
        converged &= search.converged
    # Every function found is in the class, so it may serve the other draws too.
    functions, noise = torch.cat(found), noise.to(found[0])
    gains = torch.stack([objective.gains(functions, draw).nan_to_num(-math.inf, -math.inf).max() for draw in noise])
    return gains.cpu(), converged and bool(gains.isfinite().all())
