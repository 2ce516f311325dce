"""What the user's optimizers have done, as their own steps report it."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from rademacher_torch.runtime.interception import Step

_COUNTS = ("passes", "batches", "rows", "steps")


@dataclass
class Progress:
    """Totals since training began.

    Attributes:
        rows: Of this rank.
        steps: Of the first optimizer.
        rates: The sum of each parameter group's learning rates, by ``"optimizer.group"``.
        is_whole: No training since the start is missing from them.
    """

    passes: int = 0
    batches: int = 0
    rows: int = 0
    steps: int = 0
    rates: dict[str, float] = field(default_factory=dict)
    is_whole: bool = True

    def since(self, earlier: "Progress") -> "Progress":
        rates = {group: total - earlier.rates.get(group, 0.0) for group, total in self.rates.items()}
        counts = {name: getattr(self, name) - getattr(earlier, name) for name in _COUNTS}
        return Progress(**counts, rates=rates)

    def copy(self) -> "Progress":
        return replace(self, rates=dict(self.rates))

    def state_dict(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in _COUNTS}
        return counts | {"rates": dict(self.rates), "is_whole": self.is_whole}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        return cls(**{name: state[name] for name in _COUNTS}, rates=dict(state["rates"]), is_whole=state["is_whole"])


class TrainingLog:
    """Adds each step of the optimizers that it follows to ``progress``.

    Attributes:
        step: The user's training step, where it can be run on a replica.
        clip: Clips the gradients of some parameters, as training does.
        batch_size: Of one pass through the model, if it is known.
        trainable, training_modules: By name, as they were at the first step after ``look_again``.
    """

    def __init__(self, model: nn.Module, progress: Progress) -> None:
        self.model = model
        self.progress = progress
        self.optimizers: list[Optimizer] = []
        self.step: Step | None = None
        self.clip: Callable[[list[Tensor]], object] | None = None
        self.batch_size: int | None = None
        self.trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
        self.training_modules: set[str] = set()
        self._must_look = True
        self._hooks: list[Any] = []

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        self.stop()
        self.optimizers = [_unwrapped(optimizer) for optimizer in optimizers]
        self._hooks = [
            optimizer.register_step_post_hook(partial(self._count_step, number))
            for number, optimizer in enumerate(self.optimizers)
            if hasattr(optimizer, "_optimizer_step_post_hooks")  # a wrapper may skip Optimizer.__init__
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []

    def look_again(self) -> None:
        self._must_look = True

    def steps_in_state(self) -> int:
        """How many steps the first optimizer remembers having made."""
        states = list(self.optimizers[0].state.values())
        return int(states[0].get("step", 1)) if states else 0

    def assume_steps(self, steps: int) -> None:
        """For steps that were made before they could be followed. They count at the present rates."""
        for number, optimizer in enumerate(self.optimizers if steps else ()):
            self._count_step(number, optimizer)
        self.progress.steps *= steps
        self.progress.rates = {group: steps * rate for group, rate in self.progress.rates.items()}

    def unscheduled_rates(self) -> list[float]:
        """Those that no ordinary scheduler sets. Each of these marks the groups that it takes charge of."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [float(group.get("lr") or 0) for group in groups if "initial_lr" not in group]

    def _count_step(self, number: int, optimizer: Optimizer, *_: Any) -> None:
        progress = self.progress
        if self._must_look:
            self._must_look = False
            self.trainable = {name for name, weight in self.model.named_parameters() if weight.requires_grad}
            self.training_modules = {name for name, module in self.model.named_modules() if module.training}
        if number == 0:
            progress.steps += 1
        for index, group in enumerate(optimizer.param_groups):
            key = f"{number}.{index}"
            progress.rates[key] = progress.rates.get(key, 0.0) + float(group.get("lr") or 0)


def _unwrapped(optimizer: Any) -> Optimizer:
    """Lightning and Fabric wrap an optimizer in one of their own."""
    inner = getattr(optimizer, "optimizer", optimizer)
    if not isinstance(inner, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, got {type(optimizer).__name__}.")
    return inner


def find_plateau_schedulers(model: nn.Module) -> list[ReduceLROnPlateau]:
    """An optimizer does not know its schedulers, and one that went unpaid would make a certificate false."""
    weights = {id(weight) for weight in model.parameters()}
    found = [each for each in gc.get_objects() if issubclass(type(each), ReduceLROnPlateau)]
    return [
        scheduler
        for scheduler in found
        if any(id(weight) in weights for group in scheduler.optimizer.param_groups for weight in group["params"])
    ]
