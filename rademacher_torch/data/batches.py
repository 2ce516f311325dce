"""Operations on batches: tensors and strings, nested in tuples, lists, mappings, dataclasses and plain objects."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Batch = Any

_DESCRIBED_PARTS = 8


@dataclasses.dataclass(frozen=True)
class RowsOf:
    """Some rows of a batch that cannot be cut. The model runs on all of it, and the other outputs are dropped."""

    batch: Batch
    rows: Tensor


def is_text(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and isinstance(value[0], str)


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, index or attribute. None for a leaf."""
    if isinstance(value, (Tensor, PackedSequence, nn.Module, type)) or is_text(value):
        return None
    if isinstance(value, Mapping):
        return {key: value[key] for key in value}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    attributes = {name: getattr(value, name) for name in names if hasattr(value, name)}
    holds_data = any(isinstance(part, (Tensor, Mapping, list, tuple)) for part in attributes.values())
    if holds_data and not hasattr(value, "__array__"):
        return attributes
    return None


def _rebuilt(original: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(original, MutableMapping):
        mapping = copy.copy(original)
        mapping.update(parts)
        return mapping
    if isinstance(original, Mapping):
        return parts
    if isinstance(original, tuple) and hasattr(original, "_fields"):
        return type(original)(*parts.values())
    if isinstance(original, (list, tuple)):
        return type(original)(parts.values())
    instance = copy.copy(original)
    for name, part in parts.items():
        object.__setattr__(instance, name, part)  # also for frozen dataclasses
    return instance


def map_leaves(function: Callable[..., Any], first: Batch, *others: Batch) -> Batch:
    """Rebuilds ``first`` from ``function`` of its leaves and those of ``others``. A list of strings is one leaf."""
    if first is None:
        return None
    parts = _parts(first)
    if parts is None:
        return function(first, *others)
    other_parts = [_parts(other) or {} for other in others]
    mapped = {key: map_leaves(function, part, *(each[key] for each in other_parts)) for key, part in parts.items()}
    return _rebuilt(first, mapped)


def named_leaves(batch: Batch, name: str = "batch") -> dict[str, Any]:
    """Each leaf under the expression that reads it, such as ``batch['image']``."""
    parts = _parts(batch)
    if parts is None:
        return {} if batch is None else {name: batch}
    is_indexed = isinstance(batch, (Mapping, list, tuple))
    found: dict[str, Any] = {}
    for key, part in parts.items():
        found |= named_leaves(part, f"{name}[{key!r}]" if is_indexed else f"{name}.{key}")
    return found


def with_leaf(batch: Batch, name: str, value: Any) -> Batch:
    replaced = iter((named_leaves(batch) | {name: value}).values())
    return map_leaves(lambda _: next(replaced), batch)


def tensors(batch: Batch) -> list[Tensor]:
    leaves = (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in named_leaves(batch).values())
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    def apply(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # its batch_sizes must stay on the host
            sorted_rows, unsorted_rows = map_tensors(function, leaf[2:])
            return PackedSequence(function(leaf.data), leaf.batch_sizes, sorted_rows, unsorted_rows)
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return map_leaves(apply, batch)


def as_tensors(batch: Batch) -> Batch:
    """Turns arrays and frames into tensors that autograd accepts: detached, dense and made outside inference mode."""

    def from_array(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or not hasattr(leaf, "__array__"):
            return leaf
        array = np.asarray(leaf)
        if array.dtype == object and hasattr(leaf, "columns"):
            array = _as_numbers(array)
        if array.dtype.kind not in "biuf":
            return array.tolist()
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))

    def for_autograd(tensor: Tensor) -> Tensor:
        if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # few operations take these
            return tensor.long()
        return tensor.clone().to_dense() if tensor.is_inference() else tensor.detach().to_dense()

    return map_tensors(for_autograd, map_leaves(from_array, batch))


def _as_numbers(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A frame with bool or nullable columns arrives as Python objects."""
    numbers = np.array(array.tolist())
    if numbers.dtype.kind not in "biuf":
        odd = next((value for value in array.flat if not isinstance(value, (int, float, np.number, np.bool_))), None)
        raise ValueError(
            f"The frame holds {odd!r}, which is no number. Impute missing values, and give each column a numeric dtype."
        )
    return numbers


def row_count(batch: Batch) -> int | None:
    """The number of examples, if every leaf has one row for each."""
    if isinstance(batch, RowsOf):
        return None
    lengths = set()
    for leaf in named_leaves(batch).values():
        has_rows = is_text(leaf) or (isinstance(leaf, Tensor) and leaf.dim() > 0)
        lengths.add(len(leaf) if has_rows else None)
    return lengths.pop() if len(lengths) == 1 else None


def select_rows(batch: Batch, rows: Tensor | slice) -> Batch:
    def select(leaf: Any) -> Any:
        if isinstance(rows, slice):
            return leaf[rows]
        if isinstance(leaf, Tensor):
            return leaf.index_select(0, rows.to(leaf.device))
        return [leaf[row] for row in rows.tolist()]

    return map_leaves(select, batch)


def row_shapes(batch: Batch) -> tuple[Any, ...]:
    """Batches can be joined where these are equal. Padding to each batch's own length breaks that."""
    return tuple((tensor.shape[1:], tensor.dtype) for tensor in tensors(batch))


def join(batches: Sequence[Batch]) -> Batch:
    def concatenate(*parts: Any) -> Any:
        if isinstance(parts[0], Tensor):
            return torch.cat(parts)
        return [row for part in parts for row in part]

    return batches[0] if len(batches) == 1 else map_leaves(concatenate, *batches)


def size_in_bytes(batch: Batch) -> int:
    characters = sum(len(text) for leaf in named_leaves(batch).values() if is_text(leaf) for text in leaf)
    return characters + sum(tensor.nbytes for tensor in tensors(batch))


def describe(batch: Batch) -> str:
    """The structure of a batch, for error messages."""
    if isinstance(batch, Tensor):
        return f"{str(batch.dtype).removeprefix('torch.')}{list(batch.shape)}"
    if is_text(batch):
        return f"{len(batch)} strings"
    parts = _parts(batch)
    if parts is None:
        return type(batch).__name__
    if isinstance(batch, (list, tuple)):
        shown = [describe(part) for part in batch[:_DESCRIBED_PARTS]]
        return f"({', '.join(shown)}{', ...' if len(batch) > _DESCRIBED_PARTS else ''})"
    if isinstance(batch, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe(part)}" for key, part in parts.items()) + "}"
    return f"{type(batch).__name__}({', '.join(f'{name}={describe(part)}' for name, part in parts.items())})"
