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
    """Steps applied to ``features``, which has one row for each example. They took ``operations`` operations.

    The features are in float64, and so on the host: not every device has that type.
    """

    features: Tensor
    steps: tuple[Step, ...] = ()
    operations: int = 0

    @classmethod
    def starting_at(cls, features: Tensor) -> "Chain":
        features = torch.atleast_1d(features.detach()).cpu().to(torch.float64, copy=True)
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
        if not fits:
            return None
        steps = _steps(name, args, position, result, len(self.features))
        if steps is None:
            return None
        return Chain(self.features, (*self.steps, *steps), self.operations + 1)

    def matches(self, other: "Chain") -> bool:
        return len(self.steps) == len(other.steps) and all(map(Step.matches, self.steps, other.steps))


def fills_storage(tensor: Tensor) -> bool:
    """Whether a view is a mere reshape of all that an operation wrote, and no slice or transpose of it."""
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _steps(name: str, args: Sequence[Any], position: int, result: Tensor, rows: int) -> list[Step] | None:
    nothing = torch.empty(0)
    if name in ("relu", "clamp", "clamp_min"):
        return [Step("relu", nothing)] if _cuts_at_zero(args[1:]) else None
    if name == "_log_softmax":
        return [Step("log_softmax", nothing)] if args[1] in (1, -1) else None
    if name in ("mm", "mv"):
        matrix = args[1]
        return [Step("matmul", matrix.reshape(len(matrix), -1), matrix)]

    constant = -1.0 if name == "neg" else args[1 - position]
    per_unit = _per_unit(constant, result.shape, rows)
    if per_unit is None:
        return None
    argument = constant if isinstance(constant, Tensor) else None
    if name == "addmm":
        matrix = args[2]
        return [Step("matmul", matrix, matrix), Step("shift", per_unit, argument)]
    if name == "add":
        return [Step("shift", per_unit, argument)]
    if name == "sub":
        return [Step("shift", -per_unit, argument)]
    if name == "div":
        return [Step("scale", 1 / per_unit, argument)]
    return [Step("scale", per_unit, argument)]


def _cuts_at_zero(limits: Sequence[Any]) -> bool:
    """Whether a clamp with these limits is a ReLU, which itself has none."""
    if not limits:
        return True
    return len(limits) == 1 and not isinstance(limits[0], Tensor) and limits[0] == 0


def _per_unit(constant: Tensor | float, shape: torch.Size, rows: int) -> Tensor | None:
    """The constant as one number for each unit, or None if it differs from one example to the next."""
    if isinstance(constant, Tensor):
        constant = constant.cpu()
    by_row = torch.as_tensor(constant, dtype=torch.float64).expand(shape).reshape(rows, -1)
    if not (by_row == by_row[0]).all():
        return None
    return by_row[0].clone()
