"""Whether the architecture, with free weights, can fit random labels of the task's own kind on its training set."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.classes.model import ModelClass
from rademacher_torch.context import EvaluationContext
from rademacher_torch.data.kept import KeptSample
from rademacher_torch.estimators.protocol import Estimator, EstimatorResult
from rademacher_torch.estimators.searching import STEPS_TO_CONVERGE, STEPS_TO_THE_CEILING, run_search, search_work
from rademacher_torch.fitting.objectives import Labels, MarginObjective, Objective, Phase
from rademacher_torch.fitting.planning import plan_for_loss
from rademacher_torch.fitting.problem import Plan
from rademacher_torch.fitting.search import MEMORIZED, Search
from rademacher_torch.functional.curve import sample_sizes
from rademacher_torch.losses import MarginLoss
from rademacher_torch.results import Memorization, Scalar
from rademacher_torch.runtime.budget import Budget
from rademacher_torch.runtime.random_state import derive_seed, seeded
from rademacher_torch.runtime.weights import trainable
from rademacher_torch.signs import draw_signs
from rademacher_torch.targets import IGNORED

_SHARE = 0.8  # of what is left at the end
_WIDE = 4  # weights for each example, at which all examples are tried first and the search is likely to end early
LEAST_WORK_IF_WIDE = 2.5e11  # which it may then take, at the expense of `fitted`
_DESCRIPTION = "The most training examples on which the architecture, with free weights, fitted 99% of random labels."


class MemorizationEstimator(Estimator):
    """Asks once, at the end: on all examples for a wide model if the budget allows it, else on growing samples."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._answer: Memorization | None = None
        self._memorized = 0

    def estimate(self, function_class: ModelClass, context: EvaluationContext, budget: Budget) -> EstimatorResult:
        if context.train is None or not context.is_final or not trainable(context.full_precision.model):
            return EstimatorResult()
        if self._answer is None or self._answer.n != context.train.n:
            self._answer = self._ask(context, budget)
        scalars = {}
        if self._answer.memorized:
            scalars["rademacher/memorized"] = Scalar(self._answer.memorized, _DESCRIPTION)
        return EstimatorResult(memorization=self._answer, scalars=scalars)

    def state_dict(self) -> dict[str, Any]:
        return {"memorized": self._memorized}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._memorized = state["memorized"]

    def _ask(self, context: EvaluationContext, budget: Budget) -> Memorization:
        assert context.train is not None
        n = context.train.n
        work = _SHARE * budget.balance
        replica = context.full_precision
        radii = ModelClass(replica.model).radii
        plan = plan_for_loss(replica, context.task.loss, radii, context.val.examples, context.cost)
        unfinished: tuple[float, int] | None = None
        sizes = [size for size in sample_sizes(len(context.val_batches[0]), n) if size > self._memorized]
        most_work = max(work, LEAST_WORK_IF_WIDE)
        is_wide = context.cost.weights >= _WIDE * n
        if sizes and is_wide and search_work(replica, plan, n, STEPS_TO_THE_CEILING) <= most_work:
            sizes = [n, *sizes[:-1]]
            work = most_work
        refuted: tuple[float, int] | None = None
        for size in sizes:
            steps = STEPS_TO_CONVERGE if refuted else STEPS_TO_THE_CEILING
            if size <= self._memorized or (refuted and size < n) or search_work(replica, plan, size, steps) > work:
                continue
            sample = context.train.sample(size)
            search, fitted = self._fit(context, plan, sample, work, budget)
            work -= search.work
            budget.spend(search.work)
            if fitted >= MEMORIZED:
                self._memorized = len(sample)
            elif search.converged:  # no larger sample can be memorized either, and only the share of all is of interest
                refuted = (fitted, len(sample))
            else:
                unfinished = unfinished or (fitted, len(sample))
        memorized = min(self._memorized, n)
        if memorized == n:
            return Memorization(n, n, None, None, is_settled=True)
        share, tried = refuted or unfinished or (None, None)
        return Memorization(n, memorized, share, tried, is_settled=refuted is not None)

    def _fit(
        self, context: EvaluationContext, plan: Plan, sample: KeptSample, work: float, budget: Budget
    ) -> tuple[Search, float]:
        """The search, and the share of the labels that it fitted."""
        replica = context.full_precision
        ball = ModelClass(replica.model).ball(replica)
        generator = seeded(self.seed, len(sample))
        classes = context.task.classes or 0
        loss = context.task.loss
        is_plain = context.has_one_label_each and isinstance(loss, MarginLoss) and loss.from_logits
        if not is_plain:
            plan = replace(plan, objective=_RandomTargets(plan.objective, classes, generator))
            noise = -torch.ones(1, len(sample))
        elif classes > 2:
            plan = replace(plan, objective=Labels(classes))
            noise = torch.randint(classes, (1, len(sample)), generator=generator)
        else:
            plan = replace(plan, objective=Labels(classes))
            noise = draw_signs(1, len(sample), generator)

        seed = derive_seed(self.seed, len(sample))
        search = run_search(
            replica, plan, ball, sample.examples, lambda _: noise, seed, work, context.ranks, budget.show_progress
        )
        gain = float(search.gains.mean())
        if is_plain:
            return search, (gain * (classes - 1) + 1) / classes
        return search, gain / LOSS_CEILING


class _RandomTargets(Objective):
    """Minimises a loss on random labels at every position, or on the targets of other examples."""

    def __init__(self, objective: Objective, classes: int, generator: torch.Generator) -> None:
        self._objective = objective
        self._classes = classes
        self._generator = generator

    def prepare(self, outputs: Tensor, targets: Tensor) -> Any:
        order = torch.randperm(len(targets), generator=self._generator).to(targets.device)
        if not self._classes or not isinstance(self._objective, MarginObjective):
            return self._objective.prepare(outputs, targets[order])
        own = self._objective.prepare(outputs, targets)
        labels = torch.randint(self._classes, own.shape, generator=self._generator).to(own.device)
        return torch.where(own == IGNORED, own, labels)

    def values(self, outputs: Tensor, targets: Any) -> Tensor:
        return self._objective.values(outputs, targets)

    def surrogate(self, outputs: Tensor, targets: Any, noise: Tensor, phase: Phase) -> Tensor:
        return self._objective.surrogate(outputs, targets, noise, phase)
