"""Any ``FunctionClass``, measured on every validation batch."""

from dataclasses import replace

from rademacher_torch.classes.protocol import FunctionClass, Sample
from rademacher_torch.context import EvaluationContext
from rademacher_torch.estimators import bounding
from rademacher_torch.estimators.protocol import Estimator, EstimatorResult
from rademacher_torch.functional.complexity import estimate
from rademacher_torch.pooling import pooled
from rademacher_torch.runtime.budget import Budget
from rademacher_torch.runtime.random_state import derive_seed


class PerBatchEstimator(Estimator):
    """The size-weighted mean of the batches' complexities. What a class of the user's costs is not known."""

    def estimate(self, function_class: FunctionClass, context: EvaluationContext, budget: Budget) -> EstimatorResult:
        # A class that holds no copy of the model cannot run its step, and reads (x, y) unless told otherwise.
        has_model = getattr(function_class, "model", None) is context.full_precision.model
        predict = context.replica.predict if has_model else context.settings.predict
        own = {}
        for number, batch in context.ranks.share(context.val_batches):
            sample = Sample(batch.examples, True, context.task.loss, predict, derive_seed(self.seed, number))
            own[number] = estimate(function_class, sample)
        found = {number: each for part in context.ranks.gather(own) for number, each in part.items()}
        estimates = [found[number] for number in sorted(found)]
        return replace(bounding.measured(context, pooled(estimates)), batches=[each.value for each in estimates])
