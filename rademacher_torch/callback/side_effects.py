"""A step that runs on a replica may still record what it sees, in a list, a meter or a file. Nothing of that stays."""

import builtins
import inspect
import io
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from rademacher_torch.runtime.copying import LARGE_BYTES, LONGEST_SEARCHED, is_shared

_FRAMEWORKS = ("torch", "lightning", "lightning_fabric", "pytorch_lightning", "builtins")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_DEPTH = 2  # such as a dict of meters, each with a list


@contextmanager
def without_side_effects(model: nn.Module) -> Iterator[None]:
    """Covers the module's attributes, its metrics, the global and enclosed variables that its code names, and files."""
    with ExitStack() as undo:
        _keep_all(vars(model), undo, _DEPTH)
        _keep_metrics(model, undo)
        kind: type = type(model)
        kept: set[tuple[int, str]] = set()  # several methods often name one variable
        for function, names in _functions_of(kind):
            variables = function.__globals__
            for name in names & variables.keys():
                if (id(variables), name) not in kept:
                    kept.add((id(variables), name))
                    _keep_variable(variables, name, undo)
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    _keep(cell.cell_contents, undo, _DEPTH)
        _discard_writes(undo)
        yield


@lru_cache
def _functions_of(kind: type) -> list[tuple[FunctionType, set[str]]]:
    """The user's methods and the helpers beside them, each with the names that it uses."""
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _FRAMEWORKS]
    waiting = [inspect.unwrap(each) for base in own for each in vars(base).values() if isinstance(each, FunctionType)]
    found: dict[FunctionType, set[str]] = {}
    while waiting:
        function = waiting.pop()
        if isinstance(function, FunctionType) and function not in found:
            found[function] = _names(function.__code__)
            named = (function.__globals__.get(name) for name in found[function])
            waiting += [each for each in named if isinstance(each, FunctionType) and _are_neighbours(each, function)]
    return list(found.items())


def _are_neighbours(first: FunctionType, second: FunctionType) -> bool:
    return first.__globals__ is second.__globals__


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _keep_variable(variables: dict[str, Any], name: str, undo: ExitStack) -> None:
    undo.callback(variables.__setitem__, name, variables[name])
    _keep(variables[name], undo, _DEPTH)


def _keep_metrics(module: nn.Module, undo: ExitStack) -> None:
    for each in module.modules():
        if isinstance(each, Metric):
            _keep_all(vars(each), undo, 0)


def _keep_all(variables: dict[Any, Any], undo: ExitStack, depth: int) -> None:
    if len(variables) > LONGEST_SEARCHED:
        undo.callback(_shorten, variables, len(variables))
        return
    undo.callback(_refill, variables, dict(variables))
    for name, value in list(variables.items()) if depth >= 0 else ():
        if name not in _MODULE_INTERNALS:
            _keep(value, undo, depth - 1)


def _keep(value: Any, undo: ExitStack, depth: int) -> None:
    if isinstance(value, dict):
        _keep_all(value, undo, depth)
    elif isinstance(value, list) and len(value) > LONGEST_SEARCHED:
        undo.callback(_shorten, value, len(value))
    elif isinstance(value, (list, deque, set)):
        undo.callback(_refill, value, list(value))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and value.nbytes < LARGE_BYTES:
            undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_inference()
        if is_plain and value.nbytes < LARGE_BYTES:
            undo.callback(_write_back, value, value.detach().clone(), _writes_to(value))
    elif isinstance(value, nn.Module):
        _keep_metrics(value, undo)
    elif depth >= 0 and _is_helper_object(value):
        _keep_all(vars(value), undo, depth)


def _is_helper_object(value: Any) -> bool:
    is_code = isinstance(value, (type, ModuleType, FunctionType))
    return not is_code and not is_shared(value) and isinstance(getattr(value, "__dict__", None), dict)


def _writes_to(tensor: Tensor) -> int | None:
    return getattr(tensor, "_version", None)


def _write_back(tensor: Tensor, values: Tensor, writes: int | None) -> None:
    if _writes_to(tensor) != writes:
        tensor.detach().copy_(values)


def _refill(container: Any, contents: Any) -> None:
    """One that is unchanged is left alone, as another thread may be reading it."""
    now, before = (each.values() if isinstance(each, dict) else each for each in (container, contents))
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(contents)
    else:
        container.extend(contents)


def _shorten(container: dict[Any, Any] | list[Any], length: int) -> None:
    while len(container) > length:
        if isinstance(container, dict):
            container.popitem()
        else:
            container.pop()


def _discard_writes(undo: ExitStack) -> None:
    """Those of this thread only, since loggers write from others."""
    for owner, name, replacement in ((builtins, "open", _open), (io, "open", _open), (torch, "save", _save)):
        original = getattr(owner, name)
        undo.callback(setattr, owner, name, original)
        setattr(owner, name, partial(replacement, original, threading.get_ident()))


def _is_path(file: Any) -> bool:
    return isinstance(file, (str, bytes, os.PathLike))


def _open(original: Callable[..., Any], thread: int, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() == thread and _is_path(file) and set(mode) & set("wax"):
        return original(os.devnull, mode.replace("x", "w"), *args, **kwargs)
    return original(file, mode, *args, **kwargs)


def _save(original: Callable[..., None], thread: int, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if threading.get_ident() != thread or not _is_path(f):
        original(obj, f, *args, **kwargs)
