"""Turns whatever the user calls data into ``Examples``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from rademacher_torch.data import batches
from rademacher_torch.data.batches import Batch
from rademacher_torch.data.collating import DatasetSource
from rademacher_torch.data.examples import BlockSource, Examples, TensorSource
from rademacher_torch.data.loaders import WEIGHTED, loader_rows, row_identities, unwrap_subsets
from rademacher_torch.runtime.random_state import find_generators, isolated

DEFAULT_BATCH_SIZE = 128
STREAM_BYTES = 2**32

Data = Any  # a DataLoader, a Dataset, an (x, y) pair or a mapping of columns


def read_examples(
    data: Data,
    *,
    shuffle: torch.Generator | None = None,
    only: Tensor | None = None,
    transform: Callable[[Batch], Batch] | None = None,
    cache: bool = False,
) -> Examples:
    """The distinct examples of ``data``. A map-style dataset is streamed; an iterable one is read into memory.

    Args:
        shuffle: Puts them in a random order, so that every slice is a random sample.
        only: The rows of a map-style dataset to keep.
        transform: Applied to each batch after collation.
        cache: Keeps collated batches in memory, up to ``CACHE_BYTES``.
    """
    if isinstance(data, Examples):
        return data
    if isinstance(data, (tuple, list, Mapping, Tensor, np.ndarray)) and not _is_list_of_examples(data):
        return from_batch(data, shuffle)
    loader = getattr(data, "_dataloader", data)  # Fabric's wrapper
    if not isinstance(loader, torch_data.DataLoader):
        if not (isinstance(data, torch_data.Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))):
            raise TypeError(
                f"Cannot read {type(data).__name__} as data. Pass a DataLoader, a Dataset or a pair (x, y)."
            )
        loader = torch_data.DataLoader(data, batch_size=DEFAULT_BATCH_SIZE)
    if is_stream(loader):
        return _from_stream(loader, shuffle, transform)
    return _from_dataset(loader, shuffle, only, transform, cache)


def is_stream(loader: Any) -> bool:
    """Whether examples can be had only by iterating."""
    if not isinstance(loader, torch_data.DataLoader):
        return True
    return isinstance(loader.dataset, torch_data.IterableDataset) or loader.batch_sampler is None


def _is_list_of_examples(data: Any) -> bool:
    is_list = isinstance(data, list) and len(data) > 0 and isinstance(data[0], (tuple, Mapping))
    return is_list and _as_column(data) is data


def _check_not_empty(count: int) -> None:
    if count == 0:
        raise ValueError("The data is empty. Pass at least one example.")


def _as_column(column: Any) -> Any:
    """A Python list of numbers, or of rows of numbers, is one array and not a structure."""
    first = column
    while isinstance(first, (list, range, tuple)) and len(first):
        if isinstance(first, tuple) and not all(isinstance(item, (int, float, np.number)) for item in first):
            return column
        first = first[0]
    is_numbers = isinstance(column, (list, range)) and (len(column) == 0 or isinstance(first, (int, float, np.number)))
    return np.asarray(column) if is_numbers else column


def from_batch(batch: Batch, shuffle: torch.Generator | None = None) -> Examples:
    """Examples from one batch that holds them all."""
    batch = _as_column(batch)
    if type(batch) in (tuple, list) and not isinstance(batch[0], str):
        batch = tuple(map(_as_column, batch))
    batch = batches.as_tensors(batch)
    count = batches.row_count(batch)
    if count is None:
        raise ValueError(
            f"The parts of the data differ in length, or have none: {batches.describe(batch)}. "
            "Each needs one row for each example."
        )
    _check_not_empty(count)
    order = None if shuffle is None else torch.randperm(count, generator=shuffle)
    return Examples(TensorSource(batch, order), 0, count, DEFAULT_BATCH_SIZE)


def from_batches(blocks: list[Batch], shuffle: torch.Generator | None = None) -> Examples:
    """Examples from batches that were kept as they passed."""
    _check_not_empty(len(blocks))
    if shuffle is not None:
        blocks = [blocks[i] for i in torch.randperm(len(blocks), generator=shuffle).tolist()]
    sizes = [count_rows(block) for block in blocks]
    if all(batches.can_join(blocks[0], block) for block in blocks):
        return replace(from_batch(batches.join(blocks), shuffle), batch_size=max(sizes))
    return Examples(BlockSource(sizes, lambda numbers: (blocks[i] for i in numbers)), 0, sum(sizes), max(sizes))


def count_rows(batch: Batch) -> int:
    count = batches.row_count(batch)
    if count is None:
        raise ValueError(
            f"Cannot count the examples in a batch of {batches.describe(batch)}. Batches of an iterable need one "
            "row for each example in every part; otherwise use a map-style Dataset."
        )
    return count


def _from_stream(
    loader: torch_data.DataLoader[Any], shuffle: torch.Generator | None, transform: Callable[[Batch], Batch] | None
) -> Examples:
    blocks, held = [], 0
    with isolated(0, find_generators([loader.dataset, loader.collate_fn])):
        private: Iterable[Batch] = torch_data.DataLoader(
            loader.dataset, loader.batch_size, collate_fn=loader.collate_fn
        )
        for batch in private:
            blocks.append(batches.as_tensors(transform(batch) if transform else batch))
            held += max(batches.size_in_bytes(blocks[-1]), 4096)  # a floor, for each batch's Python objects
            if held > STREAM_BYTES:
                raise ValueError(
                    f"An iterable dataset is read into memory, and this one exceeds {STREAM_BYTES // 2**30} GiB or "
                    "never ends. Pass a map-style Dataset, which is streamed."
                )
    return from_batches(blocks, shuffle)


def _from_dataset(
    loader: torch_data.DataLoader[Any],
    shuffle: torch.Generator | None,
    only: Tensor | None,
    transform: Callable[[Batch], Batch] | None,
    cache: bool,
) -> Examples:
    rows, violations = loader_rows(loader)
    rows = rows if only is None else only
    _check_not_empty(len(rows))
    identities = row_identities(loader.dataset, rows)
    firsts = torch.from_numpy(np.sort(np.unique(identities.numpy(), return_index=True)[1]))
    if len(firsts) < len(rows):
        violations = (WEIGHTED,)
    if shuffle is not None:
        firsts = firsts[torch.randperm(len(firsts), generator=shuffle)]
    rows, identities = rows[firsts], identities[firsts]
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or DEFAULT_BATCH_SIZE
    base, base_rows = unwrap_subsets(loader.dataset, rows)
    if type(base) is torch_data.TensorDataset and loader.collate_fn is torch_data.default_collate and not transform:
        source = TensorSource(batches.as_tensors(list(base.tensors)), base_rows)
        return Examples(source, 0, len(rows), batch_size, violations, identities)
    return Examples(
        DatasetSource(loader, rows, batch_size, transform, cache), 0, len(rows), batch_size, violations, identities
    )
