"""The options that ``Monitor`` and ``RademacherCallback`` share, checked once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from rademacher_torch.arguments import check_count, check_delta, check_positive
from rademacher_torch.data.reading import Data
from rademacher_torch.losses import Loss, check_loss
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.weights import Weights, copy_start

ClassMaker = Callable[[Any, Any], Any]  # of the model and the start

DEFAULT_BUDGET = 0.25
DEFAULT_MEMORY = 2**30
_LEAST_MEMORY = 2**16
_TAKEN_NAMES = ("batch", "memorized", "memorization", "noise_fit")  # below rademacher/


@dataclass
class Settings:
    """``RademacherCallback`` describes each of them."""

    classes: Mapping[str, ClassMaker] | None = None
    start: Weights | None = None
    train_data: Data = None
    predict: Predict | None = None
    loss: Loss | None = None
    delta: float = 0.05
    budget: float | None = DEFAULT_BUDGET
    seed: int = 0
    certify: bool = False
    start_independent: bool = False
    candidates: int = 1
    prefix: str = ""
    dashboard: bool = True
    verbose: bool = True
    rows_recur: bool = False
    memory: int = DEFAULT_MEMORY

    def __post_init__(self) -> None:
        check_loss(self.loss)
        self.delta = check_delta(self.delta)
        self.seed = check_count("seed", self.seed, minimum=-(2**63))
        self.candidates = check_count("candidates", self.candidates)
        self.memory = check_count("memory (in bytes)", self.memory, _LEAST_MEMORY)
        if self.budget is not None:
            self.budget = check_positive("budget", self.budget, or_zero=True)
        if self.start is not None:
            self.start = copy_start(self.start)
        if self.prefix:
            self.prefix = f"{self.prefix.rstrip('/')}/"
        if self.classes is not None:
            _check_classes(self.classes)

    @property
    def budget_share(self) -> float:
        return math.inf if self.budget is None else self.budget


def _check_classes(classes: Any) -> None:
    is_named = isinstance(classes, Mapping) and all(isinstance(name, str) and name for name in classes)
    if not is_named or not all(callable(make) and not isinstance(make, nn.Module) for make in classes.values()):
        raise TypeError(
            "classes must map names to callables of (model, start), such as "
            f"{{'fitted': ModelClass.around, 'free': lambda model, _: ModelClass(model)}}. Got {classes!r}."
        )
    for name in classes:
        if name in _TAKEN_NAMES or any(other.startswith(f"{name}/") for other in classes):
            raise ValueError(f"The name {name!r} is taken by the tags at rademacher/{name}. Choose another.")
