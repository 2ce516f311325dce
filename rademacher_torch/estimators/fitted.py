"""The complexity of a ``ModelClass``, found by search on validation batches and on samples of the training set.

A fit at the ceiling stays true while the class only grows. A fit below it stays true while the class remains inside
the ball that was searched, which under training is usually for one check.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.classes.model import ModelClass
from rademacher_torch.context import EvaluationContext
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.kept import KeptSample
from rademacher_torch.estimators import bounding
from rademacher_torch.estimators.protocol import Estimator, EstimatorResult
from rademacher_torch.estimators.searching import STEPS_TO_CONVERGE, STEPS_TO_THE_CEILING, run_search, search_work
from rademacher_torch.fitting.planning import plan_for_loss
from rademacher_torch.fitting.problem import Plan, Problem
from rademacher_torch.fitting.search import MEMORIZED
from rademacher_torch.functional.complexity import standard_error
from rademacher_torch.functional.curve import sample_sizes
from rademacher_torch.pooling import pooled
from rademacher_torch.results import Curve, Estimate
from rademacher_torch.runtime.budget import Budget
from rademacher_torch.runtime.cost import measure_cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.random_state import derive_seed, seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.task import Task
from rademacher_torch.runtime.weights import distance_between, named_tensors, trainable
from rademacher_torch.signs import draw_signs

_SHARE_BEFORE_THE_END = 0.25  # of the savings
_GROWTH = 4  # from a batch to the smallest training sample
_PAIRED_UP_TO = 1024
_STACK_FOR_PAIRS = 8
_ROUNDING = 1e-6
_BATCHES, _TRAINING = range(2)  # streams of signs
_NOT_DUE = "It is fitted at growing intervals and at the end, as far as the budget reaches."
_OUT_OF_BUDGET = "The budget is too small for the search to finish on a model of this size."


@dataclass(frozen=True)
class Fit:
    """One sample's fit.

    Attributes:
        sample: A checksum of the examples. None if it is not known.
        radii: Of the ball that was searched.
        fixed: A checksum of the frozen weights and buffers, which are part of the class too.
    """

    size: int
    sample: int | None
    radii: dict[str, float]
    fixed: float
    value: float
    converged: bool

    @property
    def at_ceiling(self) -> bool:
        return self.value >= MEMORIZED * LOSS_CEILING

    def holds(self, radii: dict[str, float], fixed: float) -> bool:
        if self.at_ceiling:
            return all(radii.get(name, -1) >= radius for name, radius in self.radii.items())
        is_inside = radii.keys() == self.radii.keys() and all(radii[name] <= self.radii[name] for name in radii)
        return is_inside and fixed == self.fixed

    def estimate(self) -> Estimate:
        stderr = standard_error(torch.tensor([self.value]), LOSS_CEILING, self.size)
        return Estimate(max(self.value, 0.0), stderr, LOSS_CEILING, self.size, self.size, "fitted", self.converged)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("size", "sample", "radii", "fixed", "value", "converged")}


class FittedEstimator(Estimator):
    """Spends what the others have left, at checks 1, 2, 4, 8 and so on, and at the end."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._checks = 0
        self._batches: dict[int, Fit] = {}  # by number
        self._samples: dict[int, Fit] = {}  # by size

    def validate(self, function_class: ModelClass, replica: ModelReplica, task: Task, examples: Examples) -> None:
        if function_class.model is replica.model:
            plan_for_loss(replica, task.loss, function_class.radii, examples, measure_cost(replica, examples))

    def estimate(self, function_class: ModelClass, context: EvaluationContext, budget: Budget) -> EstimatorResult:
        self._checks += 1
        is_due = context.is_final or budget.is_unlimited or self._checks.bit_count() == 1
        is_due = is_due and context.cost.gradient(1) * STEPS_TO_THE_CEILING <= budget.balance
        why_not_due = _OUT_OF_BUDGET if context.is_final else _NOT_DUE
        if not (is_due or self._batches or self._samples):
            return self._result(context, why_not_due)
        fitter = _Fitter(function_class, context, budget, self.seed)
        if outside := fitter.weight_outside():
            return bounding.unknown(context, "fitted", outside)
        self._batches = {number: fit for number, fit in self._batches.items() if fitter.holds(fit)}
        self._samples = {size: fit for size, fit in self._samples.items() if fitter.holds(fit)}
        if not is_due:
            return self._result(context, why_not_due)
        work = budget.balance if context.is_final else _SHARE_BEFORE_THE_END * budget.balance
        self._fit_samples(fitter, context, work)
        self._fit_batches(fitter, context, work)
        budget.spend(fitter.work)
        return self._result(context, _OUT_OF_BUDGET)

    def state_dict(self) -> dict[str, Any]:
        return {
            "checks": self._checks,
            "batches": {number: fit.state_dict() for number, fit in self._batches.items()},
            "samples": {size: fit.state_dict() for size, fit in self._samples.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._checks = state["checks"]
        self._batches = {number: Fit(**fit) for number, fit in state["batches"].items()}
        self._samples = {size: Fit(**fit) for size, fit in state["samples"].items()}

    def _fit_batches(self, fitter: "_Fitter", context: EvaluationContext, work: float) -> None:
        """Each rank takes its own. A batch of other examples than before is fitted again."""
        batches = context.val_batches
        self._batches = {n: fit for n, fit in self._batches.items() if n < len(batches) and _is_of(fit, batches[n])}
        waiting = [number for number in range(len(batches)) if number not in self._batches]
        ranks = context.ranks
        while waiting and fitter.affords(len(batches[0]), STEPS_TO_THE_CEILING * ranks.size, work):
            wave, waiting = waiting[: ranks.size], waiting[ranks.size :]
            each = (work - fitter.work) / ranks.size
            own = {n: fitter.fit(batches[n], (_BATCHES, n), each, SINGLE_PROCESS) for _, n in ranks.share(wave)}
            for part in ranks.gather(own):
                self._batches |= {number: fit for number, (fit, _) in part.items() if fit.converged}
                fitter.work += sum(spent for _, spent in part.values())

    def _fit_samples(self, fitter: "_Fitter", context: EvaluationContext, work: float) -> None:
        """First the largest sample that can be expected to converge, then larger ones, and at the end the rest."""
        if context.train is None:
            return
        sizes = sample_sizes(_GROWTH * len(context.val_batches[0]), context.train.n)
        within_reach = [size for size in sizes if fitter.affords(size, STEPS_TO_CONVERGE, work)]
        first = max(within_reach, default=sizes[-1])
        smaller = [size for size in sizes if size < first] if context.is_final else []
        for size in [*(size for size in sizes if size >= first), *smaller]:
            if not fitter.affords(size, STEPS_TO_THE_CEILING, work):
                continue
            sample = context.train.sample(size)
            known = self._samples.get(len(sample))
            if known is None or not _is_of(known, sample):
                fit, spent = fitter.fit(sample, (_TRAINING, size), work - fitter.work, context.ranks)
                fitter.work += spent
                if fit.converged:
                    self._samples[len(sample)] = fit

    def _result(self, context: EvaluationContext, excuse: str) -> EstimatorResult:
        on_batches = [self._batches[number].estimate() for number in sorted(self._batches)]
        n = 0 if context.train is None else context.train.n
        curve = Curve(self._samples[size].estimate() for size in sorted(self._samples) if size <= n)
        curve = Curve(each for each in curve if each.converged)
        if on_batches and (not curve or on_batches[0].size < curve[0].size):
            curve.insert(0, pooled(on_batches))
        result = bounding.unknown(context, "fitted", excuse)
        if curve and curve[-1].converged and curve[-1].size <= n:
            largest = curve[-1]
            note = None
            if largest.value >= MEMORIZED * LOSS_CEILING:
                note = f"Weights this far from the initial ones can fit any labels on {largest.size:,} examples."
            found = bounding.measured(context, largest, note)
            # A vacuous bound from a part of the training set says nothing about the whole.
            if largest.size == n or (found.bound is not None and not found.bound.vacuous):
                result = found
        return replace(result, batches=[each.value for each in on_batches], curve=curve)


def _is_of(fit: Fit, sample: KeptSample) -> bool:
    return fit.size == len(sample) and fit.sample in (None, sample.checksum)


class _Fitter:
    """Fits samples to the class as it is at one check. ``work`` is what the check has spent so far."""

    def __init__(self, function_class: ModelClass, context: EvaluationContext, budget: Budget, seed: int) -> None:
        self.work = 0.0
        self._budget = budget
        self._context = context
        self._seed = seed
        self._replica, self._cost = context.replica_of(function_class.model)
        self._ball = function_class.ball(self._replica)
        frozen = [tensor for tensor in named_tensors(self._replica.model).values() if not tensor.requires_grad]
        norms = [torch.linalg.vector_norm(tensor.float()).nan_to_num(0.0, 0.0) for tensor in frozen]
        self._fixed = context.ranks.gather(float(sum(torch.stack(norms).tolist() if norms else ())))[0]

    @cached_property
    def plan(self) -> Plan:
        context = self._context
        return plan_for_loss(self._replica, context.task.loss, self._ball.radii, context.val.examples, self._cost)

    def holds(self, fit: Fit) -> bool:
        return fit.holds(self._ball.radii, self._fixed)

    def affords(self, size: int, steps: int, work: float) -> bool:
        return self.work + search_work(self._replica, self.plan, size, steps) <= work

    def weight_outside(self) -> str | None:
        ball = self._ball
        for name, weight in trainable(self._replica.model).items():
            distance = distance_between(weight, ball.centre[name])
            if distance > ball.radii[name] * (1 + _ROUNDING):
                return f"The model is not in the class: {name} lies {distance:.4g} from the centre, beyond its radius."
        return None

    def fit(
        self, sample: KeptSample, stream: tuple[int, int], work: float, ranks: DistributedContext
    ) -> tuple[Fit, float]:
        def signs_for(problem: Problem) -> Tensor:
            signs = draw_signs(1, len(sample), seeded(self._seed, *stream))
            if len(sample) <= _PAIRED_UP_TO and problem.stack >= _STACK_FOR_PAIRS:
                return torch.cat([signs, -signs])  # they cancel most of a small sample's noise, at little cost
            return signs

        seed = derive_seed(self._seed, *stream)
        search = run_search(
            self._replica, self.plan, self._ball, sample.examples, signs_for, seed, work, ranks, self._show_progress
        )
        value = float(search.gains.mean())
        return Fit(len(sample), sample.checksum, self._ball.radii, self._fixed, value, search.converged), search.work

    def _show_progress(self, unpaid: float) -> bool:
        return self._budget.show_progress(self.work + unpaid)
