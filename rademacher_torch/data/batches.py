"""Operations on batches: nested tuples, lists, mappings and dataclasses of tensors and strings."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = Any


def _is_text(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and isinstance(value[0], str)


def map_leaves(function: Callable[..., Any], first: Batch, *others: Batch) -> Batch:
    """Rebuilds ``first`` from ``function`` of its leaves and those of ``others``. A list of strings is one leaf."""
    if isinstance(first, Tensor) or _is_text(first):
        return function(first, *others)
    if isinstance(first, Mapping):
        result = copy.copy(first) if isinstance(first, MutableMapping) else {}
        result.update({key: map_leaves(function, first[key], *(other[key] for other in others)) for key in first})
        return result
    if isinstance(first, (list, tuple)):
        items = [map_leaves(function, *group) for group in zip(first, *others, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        rebuilt = copy.copy(first)
        vars(rebuilt).update(map_leaves(function, vars(first), *map(vars, others)))
        return rebuilt
    return None if first is None else function(first, *others)


def leaves(batch: Batch) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda leaf: found.append(leaf) or leaf, batch)  # type: ignore[func-returns-value]
    return found


def tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch)


def as_tensors(batch: Batch) -> Batch:
    """Turns arrays into tensors that autograd accepts: detached, dense and made outside inference mode."""

    def convert(leaf: Any) -> Any:
        if hasattr(leaf, "__array__") and not isinstance(leaf, Tensor):
            array = np.asarray(leaf)
            if array.dtype.kind not in "biuf":
                return array.tolist()
            leaf = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.clone().to_dense() if leaf.is_inference() else leaf.detach().to_dense()

    return map_leaves(convert, batch)


def row_count(batch: Batch) -> int | None:
    """The number of examples, if every leaf has one row for each."""
    lengths = {
        len(leaf) if _is_text(leaf) or (isinstance(leaf, Tensor) and leaf.dim()) else None for leaf in leaves(batch)
    }
    return lengths.pop() if len(lengths) == 1 else None


def select_rows(batch: Batch, rows: Tensor | slice) -> Batch:
    def select(leaf: Any) -> Any:
        if isinstance(rows, slice):
            return leaf[rows]
        if isinstance(leaf, Tensor):
            return leaf.index_select(0, rows.to(leaf.device))
        return [leaf[row] for row in rows.tolist()]

    return map_leaves(select, batch)


def can_join(first: Batch, second: Batch) -> bool:
    """Whether two batches with rows have the same row shapes. Padding to each batch's own length breaks that."""
    return [t.shape[1:] for t in tensors(first)] == [t.shape[1:] for t in tensors(second)]


def join(batches: Sequence[Batch]) -> Batch:
    def concatenate(*parts: Any) -> Any:
        return torch.cat(parts) if isinstance(parts[0], Tensor) else [row for part in parts for row in part]

    return batches[0] if len(batches) == 1 else map_leaves(concatenate, *batches)


def size_in_bytes(batch: Batch) -> int:
    return sum(t.nbytes for t in tensors(batch)) + sum(len(s) for leaf in leaves(batch) if _is_text(leaf) for s in leaf)


def describe(batch: Batch) -> str:
    """The structure of a batch, for error messages."""
    if isinstance(batch, Tensor):
        return f"{str(batch.dtype).removeprefix('torch.')}{list(batch.shape)}"
    if _is_text(batch):
        return f"{len(batch)} strings"
    if isinstance(batch, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe(value)}" for key, value in batch.items()) + "}"
    if isinstance(batch, (list, tuple)):
        return "(" + ", ".join([*map(describe, batch[:8]), *["..."] * (len(batch) > 8)]) + ")"
    return type(batch).__name__
