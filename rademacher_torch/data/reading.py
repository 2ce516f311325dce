"""Reads data that was handed to a function, or as ``train_data``: exactly the rows that it would yield."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from rademacher_torch.data import batches
from rademacher_torch.data.batches import Batch
from rademacher_torch.data.collating import DatasetSource
from rademacher_torch.data.examples import BlockSource, Examples, Indices, TensorSource
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.data.loaders import WEIGHTED, LoaderInfo, distinct_rows, origins
from rademacher_torch.runtime.random_state import find_generators, isolated

Data = Any  # a DataLoader, a Dataset, a list of batches, an (x, y) pair or a mapping of columns

DEFAULT_BATCH_SIZE = 128
STREAM_BYTES = 2**32
_BYTES_OF_PYTHON_OBJECTS = 4096  # for each batch
_NUMBERS = (int, float, np.number)
_SAMPLER_REPEATS = 4  # an endless sampler is cut off after this many times the dataset's length


def read_examples(data: Data, *, shuffle: torch.Generator | None = None, cache: bool = False) -> Examples:
    """The examples of ``data``. A map-style dataset is streamed; an iterable one is read into memory.

    Args:
        shuffle: Puts them in a random order, so that every slice is a random sample.
        cache: Keeps collated batches in memory, up to ``CACHE_BYTES``.
    """
    if isinstance(data, Examples):
        return data
    if _is_one_batch(data):
        return from_batch(data, shuffle)
    loader = _as_loader(data)
    if _is_stream(loader):
        return _from_batches(_whole_stream(loader), shuffle)
    return _from_dataset(loader, _sampled_rows(loader), shuffle, cache)


@contextmanager
def read_once(data: Data) -> Iterator[tuple[Iterator[Batch], LoaderInfo]]:
    """The batches of one pass over ``data``, which is not held in memory, and what is known of their rows."""
    if _is_one_batch(data):
        examples = from_batch(data)
        yield examples.batches(), LoaderInfo(examples.batch_size, own_count=len(examples))
    elif _is_stream(loader := _as_loader(data)):
        with isolated(0, find_generators(loader)):
            yield _stream(loader), LoaderInfo.of(loader)
    else:
        info = _sampled_rows(loader)
        yield _from_dataset(loader, info, None, cache=False).batches(), info


@contextmanager
def iterate_once(data: Data) -> Iterator[tuple[Iterator[Batch], LoaderInfo]]:
    """As ``read_once``, but a loader is iterated as it is: with its own workers, and on this rank's share."""
    if not hasattr(data, "batch_sampler"):
        with read_once(data) as source:
            yield source
    else:
        with isolated(0, find_generators(data)):
            yield _in_batches(data), LoaderInfo.of(data)


def examples_of(batch: Batch, layout: BatchLayout) -> Examples:
    count = layout.count(batch)
    groups = BlockSource.group([batches.row_shapes(batch) if layout.is_mixable else None])
    return Examples(BlockSource([batch], groups, np.zeros(count, np.intp), np.arange(count)), 0, count, count)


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
    check_not_empty(count)
    order = None if shuffle is None else torch.randperm(count, generator=shuffle)
    return Examples(TensorSource(batch, order), 0, count, DEFAULT_BATCH_SIZE)


def check_not_empty(count: int) -> None:
    if count == 0:
        raise ValueError("The data is empty. Pass at least one example.")


def _is_one_batch(data: Data) -> bool:
    if hasattr(data, "columns"):
        raise ValueError("A bare frame does not say which columns are the targets. Pass a pair (features, targets).")
    if isinstance(data, list) and _as_column(data) is data:
        is_column_of_text = isinstance(data[0], list) and batches.is_text(data[0])
        return is_column_of_text or not all(isinstance(item, (tuple, list, Mapping)) for item in data)
    return isinstance(data, (tuple, list, Mapping, Tensor, np.ndarray))


def _as_column(column: Any) -> Any:
    """A Python list of numbers, or of rows of numbers, is one array and not a structure."""
    if not isinstance(column, (list, range)):
        return column
    first: Any = column
    while isinstance(first, (list, range, tuple)) and len(first):
        if isinstance(first, tuple) and not all(isinstance(item, _NUMBERS) for item in first):
            return column
        first = first[0]
    if len(column) == 0 or isinstance(first, _NUMBERS):
        return np.asarray(column)
    return column


def _is_batch(item: Any) -> bool:
    """Parts of one shape, such as tokens and their labels, are taken for one example."""
    item = batches.as_tensors(item)
    shapes = {tensor.shape for tensor in batches.tensors(item)}
    return (batches.row_count(item) or 0) > 1 and len(shapes) > 1


def _as_loader(data: Data) -> Any:
    """A DataLoader, or any other iterable of batches."""
    data = getattr(data, "_dataloader", data)  # Fabric's wrapper
    if isinstance(data, torch_data.DataLoader) or (isinstance(data, list) and _is_batch(data[0])):
        return data
    if isinstance(data, torch_data.Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        return torch_data.DataLoader(data, batch_size=DEFAULT_BATCH_SIZE)
    if isinstance(data, Iterable):
        return data
    raise TypeError(f"Cannot read {type(data).__name__} as data. Pass a DataLoader, a Dataset or a pair (x, y).")


def _is_stream(loader: Any) -> bool:
    return LoaderInfo.of(loader).dataset is None


def _stream(loader: Any) -> Iterator[Batch]:
    if isinstance(loader, torch_data.DataLoader):  # a private one leaves the user's iterator and workers alone
        is_iterable = isinstance(loader.dataset, torch_data.IterableDataset)
        sampler = None if is_iterable else copy.deepcopy(loader.sampler, {id(loader.dataset): loader.dataset})
        loader = torch_data.DataLoader(loader.dataset, loader.batch_size, sampler=sampler, collate_fn=loader.collate_fn)
    return _in_batches(loader)


def _in_batches(loader: Any) -> Iterator[Batch]:
    is_unbatched = getattr(loader, "batch_size", None) is None
    items = map(batches.as_tensors, loader)
    for item in items:
        if is_unbatched and _has_single_numbers(item):  # it is one example
            yield torch_data.default_collate([item, *itertools.islice(items, DEFAULT_BATCH_SIZE - 1)])
        else:
            yield item


def _has_single_numbers(item: Any) -> bool:
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, (tuple, list)) else ()
    return any(isinstance(part, (*_NUMBERS, Tensor)) and np.ndim(part) == 0 for part in parts)


def _whole_stream(loader: Any) -> list[Batch]:
    blocks = []
    held = 0
    with read_once(loader) as (stream, _):
        for batch in stream:
            blocks.append(batch)
            held += max(batches.size_in_bytes(batch), _BYTES_OF_PYTHON_OBJECTS)
            if held > STREAM_BYTES:
                raise ValueError(
                    f"An iterable dataset is read into memory, and this one exceeds {STREAM_BYTES // 2**30} GiB or "
                    "never ends. Pass a map-style Dataset, which is streamed."
                )
    return blocks


def _from_batches(blocks: list[Batch], shuffle: torch.Generator | None) -> Examples:
    check_not_empty(len(blocks))
    if shuffle is not None:
        blocks = [blocks[i] for i in torch.randperm(len(blocks), generator=shuffle).tolist()]
    layout = BatchLayout.of(blocks[0])
    sizes = [layout.count(block) for block in blocks]
    groups = BlockSource.group([batches.row_shapes(block) if layout.is_mixable else None for block in blocks])
    if not groups.any():
        return replace(from_batch(batches.join(blocks), shuffle), batch_size=max(sizes))
    owners = np.repeat(np.arange(len(blocks)), sizes)
    rows = np.concatenate([np.arange(size) for size in sizes])
    return Examples(BlockSource(blocks, groups, owners, rows), 0, sum(sizes), max(sizes))


def _sampled_rows(loader: torch_data.DataLoader[Any]) -> LoaderInfo:
    """Each row that the loader can yield on any rank, once."""
    info = LoaderInfo.of(loader)
    sampled = _draw_privately(loader) if info.rows is None else info.rows
    check_not_empty(len(sampled))
    rows = distinct_rows(loader.dataset, sampled)
    violations = (WEIGHTED,) if len(rows) < len(sampled) else info.violations
    batch_size = info.batch_size or DEFAULT_BATCH_SIZE
    return LoaderInfo(batch_size, loader.dataset, rows, rows, len(rows), 1, violations, info.keeps_order)


def _draw_privately(loader: torch_data.DataLoader[Any]) -> Indices:
    private: Any = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
    most = _SAMPLER_REPEATS * len(loader.dataset)  # type: ignore[arg-type]
    with isolated(0, find_generators(private)):
        return np.sort(np.fromiter(itertools.islice(itertools.chain.from_iterable(private), most), np.intp))


def _from_dataset(
    loader: torch_data.DataLoader[Any], info: LoaderInfo, shuffle: torch.Generator | None, cache: bool
) -> Examples:
    assert info.rows is not None
    assert info.batch_size is not None
    rows = info.rows
    if shuffle is not None:
        rows = rows[torch.randperm(len(rows), generator=shuffle).numpy()]
    base = loader.dataset
    while type(base) is torch_data.Subset:
        base = base.dataset
    if type(base) is torch_data.TensorDataset and loader.collate_fn is torch_data.default_collate:
        (origin,) = origins(loader.dataset, rows)
        in_memory = TensorSource(batches.as_tensors(list(base.tensors)), torch.from_numpy(origin.indices))
        return Examples(in_memory, 0, len(rows), info.batch_size, info.violations)
    return Examples(DatasetSource(loader, rows, info.batch_size, cache), 0, len(rows), info.batch_size, info.violations)
