"""The linearized estimate of docs/linearized.md."""

import math
import sys
from dataclasses import replace

from rademacher_torch.context import EvaluationContext
from rademacher_torch.data.examples import Examples
from rademacher_torch.estimators import bounding
from rademacher_torch.estimators.protocol import Estimator, EstimatorResult
from rademacher_torch.linearized import LinearizedClass, linearized_complexity
from rademacher_torch.linearized.gradients import check_differentiable
from rademacher_torch.results import Estimate
from rademacher_torch.runtime.budget import Budget
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.task import Task
from rademacher_torch.runtime.weights import match_start

_NO_THEOREM = "The linearized class depends on the training data, so no theorem covers it."
_SHARE = 0.5  # of a check's income


class LinearizedEstimator(Estimator):
    """It takes its fewest passes at every check, even beyond the budget, and those are not charged to the others."""

    def validate(self, function_class: LinearizedClass, replica: ModelReplica, task: Task, examples: Examples) -> None:
        check_differentiable(replica, task.loss, examples)

    def estimate(self, function_class: LinearizedClass, context: EvaluationContext, budget: Budget) -> EstimatorResult:
        replica, cost = context.replica_of(function_class.model)
        val = context.val.examples
        train = None if context.train is None else context.train.sample(sys.maxsize).examples
        n = len(val) if context.train is None else context.train.n
        start = match_start(replica.model, function_class.start)
        work = _SHARE * budget.income
        found = linearized_complexity(
            replica, context.task, start, train, val, cost, n=n, work=work, seed=self.seed, ranks=context.ranks
        )
        budget.spend(min(found.work, work))
        batches = [value for value in found.batch_values if math.isfinite(value)]
        if found.failure is not None:
            result = bounding.unknown(context, "linearized", f"The linearization says nothing here: {found.failure}.")
            return replace(result, batches=batches)
        complexity = Estimate(found.value, found.stderr, math.inf, n, n, "linearized")
        return replace(bounding.expected(context, complexity, _NO_THEOREM), batches=batches, by_layer=found.by_layer)
