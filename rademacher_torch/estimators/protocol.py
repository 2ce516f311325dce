"""What an estimator must provide."""

from dataclasses import dataclass, field
from typing import Any

from rademacher_torch.context import EvaluationContext
from rademacher_torch.data.examples import Examples
from rademacher_torch.results import Bound, Curve, Estimate, Memorization, Scalar
from rademacher_torch.runtime.budget import Budget
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.task import Task


@dataclass(frozen=True)
class EstimatorResult:
    """Every part may be left out.

    Attributes:
        complexity: What enters ``bound``. If it has not converged, neither is drawn.
        reason: Why there is no complexity.
        batches: The complexity on each validation batch that was measured.
        scalars: Further tags of its own.
        gap: An estimate of the gap itself, with its standard error. A mere upper limit is none.
    """

    complexity: Estimate | None = None
    bound: Bound | None = None
    reason: str | None = None
    is_worth_a_warning: bool = False
    batches: list[float] = field(default_factory=list)
    scalars: dict[str, Scalar] = field(default_factory=dict)
    gap: tuple[float, float] | None = None
    curve: Curve = field(default_factory=Curve)
    by_layer: dict[str, float] = field(default_factory=dict)
    memorization: Memorization | None = None


class Estimator:
    """Measures one class at check after check.

    Args:
        seed: Its own, and the same at every check.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def validate(self, function_class: Any, replica: ModelReplica, task: Task, examples: Examples) -> None:
        """Raises before the first training step if the model or the loss could never be measured."""

    def estimate(self, function_class: Any, context: EvaluationContext, budget: Budget) -> EstimatorResult:
        """Spends from ``budget``. ``function_class`` is a ``FunctionClass`` made from ``context.full_precision``."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Builtins and tensors, under names that are part of the stored format."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what ``state_dict`` gave."""
