"""``certify`` on the training examples that a monitor has kept."""

import sys

from rademacher_torch.certificates.norms import certify
from rademacher_torch.context import EvaluationContext
from rademacher_torch.results import Bound


class TrainingNorms:
    name = "norm_error"

    def certify(self, context: EvaluationContext, log_candidates: float) -> Bound | str | None:
        """It holds for all weights at once, so no choice among them has to be paid for."""
        if not context.settings.certify or context.train is None:
            return None
        return certify(
            context.replica.model,
            context.train.sample(sys.maxsize, repeats=True).examples,
            start=context.start if context.start_independent else None,
            start_independent=context.start_independent,
            delta=context.delta,
            predict=context.replica.predict,
            rows_recur=context.settings.rows_recur,
        )
