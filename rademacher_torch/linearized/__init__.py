"""The linearized class, and its estimate of the complexity on the whole training set."""

from rademacher_torch.linearized.function_class import LinearizedClass
from rademacher_torch.linearized.moments import LinearizedComplexity, linearized_complexity

__all__ = ["LinearizedClass", "LinearizedComplexity", "linearized_complexity"]
