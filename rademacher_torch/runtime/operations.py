"""Shows every tensor operation of a block to a function. Torch documents this, but only under a private name."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Takes an operator, its arguments and its keyword arguments. It runs the operator and returns the result.
Interceptor = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def intercepting(interceptor: Interceptor) -> AbstractContextManager[Any]:
    """Raises ``NotImplementedError`` on a version of torch that has moved the private name."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError as error:
        raise NotImplementedError(
            f"Following a model's operations needs TorchDispatchMode, which was not found in torch {torch.__version__}."
            " Update rademacher-torch, or use an earlier torch."
        ) from error
    return _interception(TorchDispatchMode)(interceptor)


def can_intercept() -> bool:
    try:
        intercepting(lambda operation, args, kwargs: None)
    except NotImplementedError:
        return False
    return True


@cache
def _interception(dispatch_mode: type) -> Callable[[Interceptor], AbstractContextManager[Any]]:
    class Interception(dispatch_mode):  # type: ignore[misc]
        def __init__(self, interceptor: Interceptor) -> None:
            super().__init__()
            self._interceptor = interceptor

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._interceptor(func, args, kwargs or {})

    return Interception


def may_write(operation: Any) -> bool:
    """Whether an operator may write to one of its arguments. True where torch does not say."""
    schema = getattr(operation, "_schema", None)
    return bool(getattr(schema, "is_mutable", True))


def operands(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, where lists are at most one deep."""
    found = []
    for value in values:
        items = value if isinstance(value, (list, tuple)) else [value]
        found += [item for item in items if isinstance(item, Tensor)]
    return found
