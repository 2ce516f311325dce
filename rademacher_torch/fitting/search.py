"""The search: annealed cycles of doubling length, until the ceiling or a plateau."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rademacher_torch.access.guard import derive_seed
from rademacher_torch.fitting.head import solve_head
from rademacher_torch.fitting.objectives import Phase
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.stacking import Mode, Stack, unstack
from rademacher_torch.fitting.steps import Stepper
from rademacher_torch.fitting.whitening import Layer, Whitener, find_layers, input_rows, record_inputs

MEMORIZED = 0.99  # of the ceiling
_CEILING = 0.9995
_PLATEAU = 0.006  # of the ceiling, gained by a cycle twice as long as the last
_PLATEAU_OF_SCORES = 0.002  # of the value
_FEWEST_CYCLES = 4
_MOST_STEPS = 2**15
_RATE = 0.3


@dataclass
class Progress:
    """A search between two cycles, as plain data. Every tensor has a leading dimension of draws.

    Attributes:
        shifts: Where the next cycle starts, relative to the ball's centre.
        values: ``f(x_i)`` of the best member of the class found so far.
        stalls: How many cycles in a row have gained next to nothing.
    """

    shifts: Stack
    values: Tensor
    stalls: Tensor
    cycle: int = 0


class Search:
    """Fits a stack of draws of ``noise``. It counts as converged at a share ``enough`` of the ceiling."""

    def __init__(
        self, problem: Problem, noise: Tensor, seed: int, enough: float = _CEILING, progress: Progress | None = None
    ) -> None:
        self._problem, self._seed, self._enough = problem, seed, enough
        self._objective = problem.plan.objective
        self._noise = noise.to(problem.reader.device, problem.reader.dtype)
        self._layers = find_layers(problem.reader.model)
        self._fixed_whiteners: dict[Layer, Whitener] = {}
        self._sizes: dict[str, float] = {}
        self.work = problem.plan.cost.evaluation(len(problem.examples))
        if progress is None:
            self.progress = self._begin()
        else:  # buffers may have moved since, so the value is taken again
            shifts = {name: shift.to(problem.own[name], copy=True) for name, shift in progress.shifts.items()}
            self.progress = Progress(shifts, problem.values(shifts), progress.stalls.clone(), progress.cycle)

    @property
    def gains(self) -> Tensor:
        return self._gains(self.progress.values, self._noise)

    @property
    def converged(self) -> bool:
        return not self._active().numel()

    @property
    def exhausted(self) -> bool:
        return cycle_steps(self._problem, self.progress.cycle) > _MOST_STEPS

    def run(self, work: float) -> None:
        """Runs whole cycles while they fit into ``work``, which counts from the search's creation."""
        with _denormals_flushed():
            while (active := self._active()).numel() and not self.exhausted:
                if self.work + cycle_work(self._problem, self.progress.cycle) > work:
                    return
                self.run_cycle(active)

    def _gains(self, values: Tensor, noise: Tensor) -> Tensor:
        return self._objective.gains(values, noise).nan_to_num(-math.inf, -math.inf).cpu()

    def _active(self) -> Tensor:
        shares, stalls = self.gains / self._objective.ceiling, self.progress.stalls
        long_enough = self.progress.cycle >= _FEWEST_CYCLES
        done = (shares >= self._enough) | ((stalls >= 2) & long_enough) | ((stalls >= 1) & (shares >= MEMORIZED))
        return (~done & bool(self._problem.own)).nonzero().flatten()

    def _begin(self) -> Progress:
        problem, draws = self._problem, len(self._noise)
        shifts = {
            name: problem.ball.project(name, (weight - problem.ball.centre[name]).contiguous()[None])
            for name, weight in problem.own.items()
        }
        values = problem.values(shifts).repeat(draws, 1)
        shifts = {name: shift.expand(draws, *shift.shape[1:]) for name, shift in shifts.items()}
        if (solved := solve_head(problem, shifts, self._noise)) is not None:
            found = problem.values(solved)
            better = (self._gains(found, self._noise) > self._gains(values, self._noise)).to(values.device)
            values[better] = found[better]
        # Trained weights saturate the outputs, so a ball is searched from its centre.
        shifts = {name: shift * (problem.ball.radii[name] == math.inf) for name, shift in shifts.items()}
        return Progress(shifts, values, torch.zeros(draws, dtype=torch.long))

    def run_cycle(self, active: Tensor) -> None:
        """One cycle for the draws numbered in ``active``."""
        problem, progress = self._problem, self.progress
        self.work += cycle_work(problem, progress.cycle)
        before, noise = self.gains[active], self._noise[active]
        shifts = {name: shift[active].contiguous() for name, shift in progress.shifts.items()}
        steps, mode = cycle_steps(problem, progress.cycle), self._mode(shifts, noise, before)
        stalled = bool((progress.stalls[active] > 0).all())
        rate = _RATE * min(1.0, (24 / steps) ** 0.25) * (0.5 if stalled else 1.0)
        shares = before / self._objective.ceiling
        pull = (2 * shares - 0.5).clamp(0, 1).to(noise)[:, None] if progress.cycle else 0.5
        stepper = Stepper(problem.ball, self._sizes, mode.bfloat16)
        for step in range(steps):
            if step % max(16, steps // 8) == 0:
                self._whiten(stepper, shifts, same_weights=progress.cycle == step == 0)
            if step == 0 and (stalled or progress.cycle == 0):
                self._shake(stepper, shifts, 0.3 if stalled else 0.01)
            left = 1 - step / steps
            stepper.step(shifts, problem.descents(shifts, noise, step, Phase(1 - left, pull * left), mode), rate * left)

        found = problem.values(shifts)
        after = self._gains(found, noise)
        plateau = _PLATEAU * self._objective.ceiling if shares.any() else _PLATEAU_OF_SCORES * after.abs()
        progress.stalls[active] = (progress.stalls[active] + 1) * ~(after > before + plateau)
        progress.values[active[after > before]] = found[after > before]
        # The best value may belong to a solved head, which is no place to go on from.
        kept = (after > before) | ((progress.cycle < 3) & after.isfinite())
        for name, shift in shifts.items():
            progress.shifts[name] = progress.shifts[name].index_put((active[kept],), shift[kept]).contiguous()
        progress.cycle += 1

    def _mode(self, shifts: Stack, noise: Tensor, gains: Tensor) -> Mode:
        """A long cycle leaves bfloat16 once the fit is finer than it can resolve."""
        mode = self._problem.fast_mode(len(noise))
        if mode.bfloat16 and self.progress.cycle >= 3:
            rough = self._gains(self._problem.values(shifts, mode), noise)
            if ((gains - rough).abs() > 2 * _PLATEAU * gains.abs().clamp_min(min(1.0, self._objective.ceiling))).any():
                return replace(mode, bfloat16=False)
        return mode

    def _shake(self, stepper: Stepper, shifts: Stack, share: float) -> None:
        """Leaves saddles, such as weights that are all zero, and shallow optima."""
        generator = torch.Generator(self._noise.device).manual_seed(derive_seed(self._seed, self.progress.cycle))
        for name, shift in shifts.items():
            scale = share * stepper.length(name, shift) / shift[0].numel() ** 0.5
            self._problem.ball.project(
                name, shift.add_(torch.rand_like(shift).uniform_(-2, 2, generator=generator), alpha=scale)
            )

    def _whiten(self, stepper: Stepper, shifts: Stack, same_weights: bool) -> None:
        problem = self._problem
        weights = problem.ball.weights({name: shift[:1] if same_weights else shift for name, shift in shifts.items()})
        rows: dict[Layer, list[Tensor]] = {}
        fixed = set()
        for draw in unstack({name: weight.requires_grad_() for name, weight in weights.items()}):
            run = partial(problem.model.one, draw, problem.first.batch, problem.exact)
            for layer, inputs in record_inputs(self._layers, run).items():
                fixed |= set() if inputs.requires_grad else {layer}  # no weight comes before it
                if layer not in self._fixed_whiteners and not (layer in fixed and layer in rows):
                    rows.setdefault(layer, []).append(input_rows(layer.module, inputs))
        whiteners = {}
        for layer, parts in rows.items():
            is_free = layer.bias is not None and all(
                problem.ball.radii[n] == math.inf for n in (layer.weight, layer.bias)
            )
            whiteners[layer] = Whitener(torch.stack(parts), centred=is_free)
        self._fixed_whiteners |= {layer: whiteners[layer] for layer in fixed & whiteners.keys()}
        for layer, whitener in (whiteners | self._fixed_whiteners).items():
            stepper.whiten(layer, whitener)
        if not self._sizes:
            self._sizes.update(_free_sizes(problem.own, self._fixed_whiteners))


def _free_sizes(weights: Stack, first_layers: dict[Layer, Whitener]) -> dict[str, float]:
    """The norms that scale free steps: the weights' own, and at least what moves a layer's outputs by about 0.3."""
    floors = {name: 0.3 * math.sqrt(len(weight) if weight.dim() else 1) for name, weight in weights.items()}
    sizes = {name: max(float(weight.norm()), floors[name]) for name, weight in weights.items()}
    for layer, whitener in first_layers.items():  # these see the data, in whatever unit it has
        if (spread := float(whitener.spread.max())) > 0:
            sizes[layer.weight] = max(float(weights[layer.weight].norm()), floors[layer.weight] / spread)
            if layer.bias is not None:
                sizes[layer.bias] = max(sizes[layer.bias], sizes[layer.weight] * spread)
    return sizes


def cycle_steps(problem: Problem, cycle: int) -> int:
    first = 4 if len(problem.examples) <= 256 else max(16, len(problem.chunks))
    return int(first * 2**cycle)


def cycle_work(problem: Problem, cycle: int) -> float:
    return (cycle_steps(problem, cycle) + 4) * problem.step_work + problem.plan.cost.evaluation(len(problem.examples))


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Saturated surrogates give denormal numbers, which are slow on a CPU. The setting can only be read by trying."""
    was_flushing = bool(torch.tensor(1e-40, dtype=torch.float32).mul(0.5) == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def fit(problem: Problem, noise: Tensor, seed: int, work: float, enough: float = _CEILING) -> tuple[Tensor, bool]:
    """The best gain on each draw of noise, each given ``work``, and whether all converged."""
    objective, found, converged = problem.plan.objective, [], True
    for number, stack in enumerate(noise.split(problem.stack)):
        search = Search(problem, stack, derive_seed(seed, number), enough)
        search.run(work)
        found.append(search.progress.values)
        converged &= search.converged
    # Every function found is in the class, so it may serve the other draws too.
    functions, noise = torch.cat(found), noise.to(found[0])
    gains = torch.stack([objective.gains(functions, draw).nan_to_num(-math.inf, -math.inf).max() for draw in noise])
    return gains.cpu(), converged and bool(gains.isfinite().all())
