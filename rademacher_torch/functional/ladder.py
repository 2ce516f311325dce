"""Fits a growing class on validation batches and on the ladder of training samples, within a budget of work.

A fit at the ceiling stays true while the class only grows. A fit below it stays true while the class remains inside
the ball that was searched, so a fit too costly to repeat at every check is given a somewhat larger ball.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.data.examples import Examples
from rademacher_torch.fitting.problem import Plan, Problem
from rademacher_torch.fitting.schedule import cycle_work
from rademacher_torch.fitting.search import MEMORIZED, Progress, Search
from rademacher_torch.fitting.start import SearchStart
from rademacher_torch.fitting.steps import Ball
from rademacher_torch.functional.complexity import standard_error
from rademacher_torch.functional.curve import Curve, ladder_sizes
from rademacher_torch.results import Estimate
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.random_state import derive_seed, seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import named_tensors
from rademacher_torch.signs import draw_signs

_HEADROOM = 1.4
_RENEW = 1.1  # a larger ball is fitted anew once the class is this close to its surface
_PAIRED_UP_TO = 1024
_USEFUL = 0.15  # the highest complexity worth settling before a larger sample is tried
_DOUBLINGS_AHEAD = 3
_FEWEST_CYCLES, _CYCLES_IN_SMALL_RUNS = 3, 4  # for a batch
_CREDIT = 8  # checks' worth of work that a batch may borrow, so that the first check has a value


@dataclass
class Fit:
    """One sample's fit, as plain data.

    Attributes:
        radii: Of the ball that was searched.
        fixed: A checksum of the frozen weights and buffers, which are part of the class too.
        enlarged: The ball was larger than the class.
    """

    size: int
    radii: dict[str, float]
    fixed: float
    enlarged: bool = False
    value: float = 0.0
    converged: bool = False
    work: float = 0.0

    @property
    def at_ceiling(self) -> bool:
        return self.value >= MEMORIZED * LOSS_CEILING

    def covers(self, radii: dict[str, float], margin: float = 1.0) -> bool:
        return radii.keys() == self.radii.keys() and all(margin * radii[n] <= self.radii[n] for n in radii)

    def holds(self, radii: dict[str, float], fixed: float) -> bool:
        if self.at_ceiling:
            return self.enlarged or all(radii.get(name, -1) >= radius for name, radius in self.radii.items())
        return self.fixed == fixed and self.covers(radii)

    def estimate(self) -> Estimate:
        stderr = standard_error(torch.tensor([self.value]), LOSS_CEILING, self.size)
        return Estimate(max(self.value, 0.0), stderr, LOSS_CEILING, self.size, self.size, "fitted", self.converged)


@dataclass
class Ladder:
    """What carries over from one check to the next.

    Attributes:
        batches: The latest fit of each validation batch, by its number.
        rungs: The latest finished fit of each training sample, by its size.
        pending: The unfinished fit, which goes on from ``progress``.
        savings: Work for the ladder that was granted and not yet spent.
        batch_savings: The same for the batches. It is negative after borrowing.
    """

    batches: dict[int, Fit] = field(default_factory=dict)
    rungs: dict[int, Fit] = field(default_factory=dict)
    pending: Fit | None = None
    progress: Progress | None = None
    memorized: int = 0
    savings: float = 0.0
    batch_savings: float = 0.0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Ladder":
        ladder = cls(**state)
        ladder.batches, ladder.rungs = ({k: Fit(**v) for k, v in state[part].items()} for part in ("batches", "rungs"))
        ladder.pending = ladder.progress = None
        if state["pending"] is not None and "deltas" in state["progress"]:  # a released search begins again
            ladder.pending, ladder.progress = Fit(**state["pending"]), Progress(**state["progress"])
        return ladder


def _draws(problem: Problem) -> int:
    """Opposite signs cancel most of a small sample's noise, and a small model fits both at nearly the cost of one."""
    return 2 if len(problem.examples) <= _PAIRED_UP_TO and problem.stack >= 8 else 1


class Climb:
    """One check's work on a ``Ladder``."""

    def __init__(
        self, ladder: Ladder, replica: ModelReplica, plan: Plan, ball: Ball, seed: int, ranks: DistributedContext
    ) -> None:
        self._ladder, self._replica, self._plan, self._ball = ladder, replica, plan, ball
        self._seed, self._ranks = seed, ranks
        fixed = [t for t in named_tensors(replica.model).values() if not t.requires_grad]
        checksum = sum(float(torch.linalg.vector_norm(t.float()).nan_to_num(0.0, 0.0)) for t in fixed)
        self._fixed = ranks.gather(float(checksum))[0]

    def fit_batches(self, batches: list[Examples], work: float, every: bool) -> list[Estimate]:
        """Fits the first batches until ``work`` is spent, or ``every`` one. Each rank takes its own."""
        ladder, known = self._ladder, self._ladder.batches
        stale = [n for n, batch in enumerate(batches) if not self._holds(known.get(n), len(batch))]
        problem = Problem(self._replica, self._plan, self._ball, batches[0])
        cycles = _CYCLES_IN_SMALL_RUNS if every else _FEWEST_CYCLES
        price = 1.1 * sum(cycle_work(problem, level, _draws(problem)) for level in range(cycles))
        ladder.batch_savings = 0.0 if every else ladder.batch_savings + work
        for first in range(0, len(stale), self._ranks.size):
            if not every and ladder.batch_savings < max(0.0, price - _CREDIT * work):
                break
            limit = max(price, work / len(stale) if every else ladder.batch_savings / self._ranks.size)
            wave = self._ranks.share(stale[first : first + self._ranks.size])
            for fits in self._ranks.gather({n: self._fit_batch(n, batches[n], limit) for _, n in wave}):
                known.update(fits)
                ladder.batch_savings -= 0.0 if every else sum(fit.work for fit in fits.values())
        current = [known[n] for n, batch in enumerate(batches) if self._holds(known.get(n), len(batch))]
        self._ladder.memorized = max(
            [self._ladder.memorized, *(fit.size for fit in current if fit.at_ceiling and fit.size == len(batches[0]))]
        )
        return [fit.estimate() for fit in current]

    def climb(self, train: Examples, batch_size: int, grant: float) -> Curve:
        """Spends the savings on the ladder, and returns the fits that hold for the class as it is now."""
        ladder, sizes = self._ladder, ladder_sizes(4 * batch_size, len(train))
        ladder.savings += grant
        ladder.rungs = {size: fit for size, fit in ladder.rungs.items() if size in sizes}
        if (pending := ladder.pending) is not None:
            is_outgrown = pending.enlarged and not pending.covers(self._ball.radii)
            if is_outgrown or pending.size not in sizes or pending.radii.keys() != self._ball.radii.keys():
                ladder.pending = ladder.progress = None
        finished: set[int] = set()
        while (fit := ladder.pending or self._next_fit(sizes, grant, finished)) and self._advance(
            fit, train, grant < math.inf
        ):
            ladder.rungs[fit.size] = fit
            finished |= {fit.size} if self._holds(fit, fit.size) else set()
            if fit.at_ceiling and not fit.enlarged:
                ladder.memorized = max(ladder.memorized, fit.size)
        if fit is None:  # nothing to save up for
            ladder.savings = min(ladder.savings, 0.0 if grant == math.inf else grant)
        fits = {size: fit for size, fit in ladder.rungs.items() if self._holds(fit, size)}
        if ladder.pending is not None:
            fits.setdefault(ladder.pending.size, ladder.pending)
        return Curve(fits[size].estimate() for size in sorted(fits))

    def _holds(self, fit: Fit | None, size: int) -> bool:
        return fit is not None and fit.size == size and fit.holds(self._ball.radii, self._fixed)

    def _search(self, problem: Problem, stream: tuple[int, int], progress: Progress | None = None) -> Search:
        signs = draw_signs(1, len(problem.examples), seeded(self._seed, *stream))
        signs = torch.cat([signs, -signs])[: _draws(problem) if progress is None else len(progress.values)]
        return Search(SearchStart(problem), signs, derive_seed(self._seed, *stream), MEMORIZED, progress)

    def _fit_batch(self, number: int, batch: Examples, work: float) -> Fit:
        problem = Problem(self._replica, self._plan, self._ball, batch)
        search = self._search(problem, (0, number))
        search.run(work)
        value = float(search.gains.mean())
        return Fit(len(batch), self._ball.radii, self._fixed, False, value, search.converged, search.work)

    def _next_fit(self, sizes: list[int], grant: float, finished: set[int]) -> Fit | None:
        """First the sample that carries the bound, then a larger one, then the smallest that is not yet memorized."""
        rungs, radii = self._ladder.rungs, self._ball.radii
        top = rungs.get(max(rungs, default=0))
        wanted = [size for size in sizes if top is None or size > top.size][:1]
        if top is not None and not (wanted and (top.at_ceiling or not top.converged)):
            is_worn = top.enlarged and not top.at_ceiling and not top.covers(radii, _RENEW)
            wanted = [top.size] * (is_worn or not self._holds(top, top.size)) + wanted
        if wanted := [size for size in wanted if size not in finished]:
            enlarged = top is not None and not top.at_ceiling and top.work > grant / (2 if top.converged else 16)
            factor = _HEADROOM if enlarged else 1.0
            return Fit(wanted[0], {name: factor * radius for name, radius in radii.items()}, self._fixed, enlarged)
        size = next((size for size in sizes if size > self._ladder.memorized), None)
        if size is None or size in finished or size not in rungs:
            return None
        # A fit that holds below the ceiling has settled that this sample is not memorized.
        is_settled = self._holds(rungs[size], size) and not rungs[size].at_ceiling
        return (
            None if is_settled or (size == max(rungs) and not rungs[size].at_ceiling) else Fit(size, radii, self._fixed)
        )

    def _advance(self, fit: Fit, train: Examples, is_on_budget: bool) -> bool:
        """Runs the cycles that the savings pay for, and says whether the fit is finished."""
        ladder = self._ladder
        problem = Problem(
            self._replica, self._plan, replace(self._ball, radii=fit.radii), train[: fit.size], self._ranks
        )
        level = 0 if ladder.progress is None else ladder.progress.level
        if ladder.savings < cycle_work(problem, level, _draws(problem)) + self._plan.cost.evaluation(fit.size):
            return False
        search = self._search(problem, (1, fit.size), ladder.progress)

        def is_pointless() -> bool:
            """Too high for a useful bound and out of reach of the ceiling, so a larger sample will say more."""
            value, may_skip = float(search.gains.mean()), is_on_budget and fit.size < len(train)
            reach = value + _DOUBLINGS_AHEAD * search.progress.last_gain
            return may_skip and search.progress.cycle >= 4 and _USEFUL < value <= reach < MEMORIZED * LOSS_CEILING

        search.run(ladder.savings, is_pointless)
        ladder.savings -= search.work
        fit.value, fit.converged, fit.fixed = float(search.gains.mean()), search.converged, self._fixed
        fit.work += search.work
        is_finished = search.converged or search.exhausted or is_pointless()
        ladder.pending, ladder.progress = (None, None) if is_finished else (fit, search.progress)
        return is_finished
