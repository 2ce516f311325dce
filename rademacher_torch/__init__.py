"""How much of a model's fit could be noise, and what error can be promised."""

import importlib
from typing import TYPE_CHECKING, Any

from rademacher_torch import functional, losses
from rademacher_torch.classes.finite import FiniteClass
from rademacher_torch.classes.linear import LinearClass
from rademacher_torch.classes.model import ModelClass
from rademacher_torch.classes.optimizer import OptimizerClass
from rademacher_torch.classes.protocol import FunctionClass, Restriction, Sample
from rademacher_torch.functional import Bound, Curve, Estimate, Report
from rademacher_torch.linearized import LinearizedClass
from rademacher_torch.monitor import Monitor

if TYPE_CHECKING:
    from rademacher_torch.callback import RademacherCallback
    from rademacher_torch.metric import RademacherComplexity

__all__ = [
    "Bound",
    "Curve",
    "Estimate",
    "FiniteClass",
    "FunctionClass",
    "LinearClass",
    "LinearizedClass",
    "ModelClass",
    "Monitor",
    "OptimizerClass",
    "RademacherCallback",
    "RademacherComplexity",
    "Report",
    "Restriction",
    "Sample",
    "functional",
    "losses",
]

_ON_FIRST_USE = {"RademacherCallback": "callback", "RademacherComplexity": "metric"}  # they import slowly


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
