"""What a certificate must provide."""

from typing import Protocol

from rademacher_torch.context import EvaluationContext
from rademacher_torch.results import Bound


class Certificate(Protocol):
    """``name`` is its tag below ``bound/certified/``, in which ``{held_out}`` stands for ``holdout`` or ``test``."""

    name: str

    def certify(self, context: EvaluationContext, log_candidates: float) -> Bound | str | None:
        """A bound that holds with probability ``1 - context.delta``, or the reason why there is none.

        None means that it does not apply, as an error rate does not to regression.

        Args:
            log_candidates: A bound that rests on the held-out rows may use only ``delta * exp(-log_candidates)``.
        """
