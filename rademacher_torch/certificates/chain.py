"""The operations that norm bounds cover, and the chain that they build from the features to the outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal["matmul", "scale", "shift", "relu", "log_softmax"]

# For each operation, the arguments that may be the activation. The others must not depend on the example.
ACTIVATION_POSITIONS = {
    "addmm": (1,),
    "mm": (0,),
    "mv": (0,),
    "add": (0, 1),
    "mul": (0, 1),
    "sub": (0,),
    "div": (0,),
    "neg": (0,),
    "relu": (0,),
    "clamp": (0,),
    "clamp_min": (0,),
    "_log_softmax": (0,),
    "clone": (0,),
    "_to_copy": (0,),
}


@dataclass(frozen=True)
class Step:
    """One operation on the rows of an activation.

    Attributes:
        operand: An (inputs, outputs) matrix, one number for each unit, or empty.
        argument: The tensor that the operation was given for it, if any.
    """

    kind: Kind
    operand: Tensor
    argument: Tensor | None = None

    def matches(self, other: "Step") -> bool:
        return self.kind == other.kind and torch.equal(self.operand, other.operand)


@dataclass(frozen=True)
class Chain:
    """Steps applied to ``features``, which has one row for each example. They took ``operations`` operations."""

    features: Tensor
    steps: tuple[Step, ...] = ()
    operations: int = 0

    @classmethod
    def starting_at(cls, features: Tensor) -> "Chain":
        features = torch.atleast_1d(features.detach()).to(torch.float64, copy=True)
        return cls(features.reshape(len(features), -1))

    def extended(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], position: int, result: Tensor
    ) -> "Chain | None":
        """The chain after an operation on ``args[position]``, or None if this use of it is not covered."""
        activation = args[position]
        if not (result.is_floating_point() and fills_storage(result)):
            return None
        if name in ("clone", "_to_copy"):
            return self
        if kwargs or (self.steps and self.steps[-1].kind == "log_softmax"):
            return None
        if name in ("addmm", "mm", "mv", "_log_softmax"):
            fits = activation.dim() == 2 and len(activation) == len(self.features)
        else:
            fits = activation.shape == result.shape
        steps = _steps(name, args, position, result, len(self.features)) if fits else None
        return None if steps is None else Chain(self.features, (*self.steps, *steps), self.operations + 1)

    def matches(self, other: "Chain") -> bool:
        return len(self.steps) == len(other.steps) and all(map(Step.matches, self.steps, other.steps))


def fills_storage(tensor: Tensor) -> bool:
    """Whether a view is a mere reshape of all that an operation wrote, and no slice or transpose of it."""
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _steps(name: str, args: Sequence[Any], position: int, result: Tensor, rows: int) -> list[Step] | None:
    nothing = result.new_empty(0)
    if name in ("relu", "clamp", "clamp_min"):
        limits = args[1:]
        at_zero = not limits or (len(limits) == 1 and not isinstance(limits[0], Tensor) and limits[0] == 0)
        return [Step("relu", nothing)] if at_zero else None
    if name == "_log_softmax":
        return [Step("log_softmax", nothing)] if args[1] in (1, -1) else None
    if name in ("mm", "mv"):
        return [Step("matmul", args[1].reshape(len(args[1]), -1), args[1])]
    constant = -1.0 if name == "neg" else args[1 - position]
    by_row = torch.as_tensor(constant, dtype=torch.float64, device=result.device).expand_as(result).reshape(rows, -1)
    if not (by_row == by_row[0]).all():
        return None
    per_unit, argument = by_row[0].clone(), constant if isinstance(constant, Tensor) else None
    if name == "addmm":
        return [Step("matmul", args[2], args[2]), Step("shift", per_unit, argument)]
    if name in ("add", "sub"):
        return [Step("shift", per_unit if name == "add" else -per_unit, argument)]
    return [Step("scale", 1 / per_unit if name == "div" else per_unit, argument)]
