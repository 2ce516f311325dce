"""Reads a map-style dataset privately: the user's loader, sampler and generators never advance."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from rademacher_torch.access.batches import Batch, as_tensors, map_tensors, row_count, size_in_bytes
from rademacher_torch.access.examples import BlockSource
from rademacher_torch.access.guard import derive_seed, find_generators, isolated

CACHE_BYTES = 2**29
_SAMPLER_REPEATS = 4  # an endless sampler is cut off after this many times the dataset's length

WEIGHTED = "The loader samples with weights or repeats, so its examples are not a plain sample of the distribution."


def loader_rows(loader: torch_data.DataLoader[Any]) -> tuple[Tensor, tuple[str, ...]]:
    """The distinct rows that a loader can yield, on all ranks together, and any flaw of that sample."""
    length = len(loader.dataset)  # type: ignore[arg-type]
    sampler: Any = loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    if isinstance(sampler, torch_data.DistributedSampler):
        # Lightning shards a custom sampler by presenting it as a dataset.
        sampler = getattr(sampler.dataset, "_sampler", range(length))
    if type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return torch.arange(len(sampler.data_source)), ()
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return sampler.weights.nonzero().flatten(), (WEIGHTED,)
    with isolated():
        private = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
        rows = (int(row) for item in private for row in (item if isinstance(item, (list, tuple)) else [item]))
        drawn = torch.tensor(list(itertools.islice(rows, _SAMPLER_REPEATS * length)), dtype=torch.long)
    distinct = drawn.unique()
    return distinct, (WEIGHTED,) * (len(distinct) < len(drawn))


def unwrap_subsets(dataset: Any, rows: Tensor) -> tuple[Any, Tensor]:
    while type(dataset) is torch_data.Subset:
        dataset, rows = dataset.dataset, torch.as_tensor(dataset.indices, dtype=torch.long).cpu()[rows]
        rows = rows % len(dataset)
    return dataset, rows


def row_identities(dataset: Any, rows: Tensor) -> Tensor:
    """A number for each row that is equal exactly where two rows are the same row of the same dataset object."""
    dataset, rows = unwrap_subsets(dataset, rows)
    if type(dataset) is not torch_data.ConcatDataset:
        return rows + (hash((id(dataset),)) >> 2)
    identities = torch.empty_like(rows)
    for part, stop in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
        start = stop - len(part)  # type: ignore[arg-type]
        inside = (rows >= start) & (rows < stop)
        identities[inside] = row_identities(part, rows[inside] - start)
    return identities


class DatasetSource(torch_data.Dataset[Batch]):
    """Collates fixed blocks of rows, each under a seed of its own, so augmented examples repeat exactly."""

    def __init__(
        self,
        loader: torch_data.DataLoader[Any],
        rows: Tensor,
        batch_size: int,
        transform: Callable[[Batch], Batch] | None,
        cache: bool,
    ) -> None:
        self._dataset, self._collate, self._workers = loader.dataset, loader.collate_fn, loader.num_workers
        self._worker_init = loader.worker_init_fn
        self._rows, self._batch_size, self._transform = rows, batch_size, transform
        self._generators = find_generators([self._dataset, self._collate, transform])
        self._cache: dict[int, Batch] = {}
        self._room = CACHE_BYTES if cache else 0
        # Two lengths, so that a sequence-first batch cannot pass by coincidence.
        probes = {min(length, len(rows)) for length in (2, 3)}
        has_rows = all(row_count(self._finish(self[0, length], 0)) == length for length in probes)
        sizes = [len(block) for block in rows.split(batch_size)]
        self._blocks = BlockSource(sizes, self._fetch) if has_rows else None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker only collates."""
        return {name: vars(self)[name] for name in ("_dataset", "_collate", "_rows", "_generators")}

    def __getitem__(self, span: tuple[int, int]) -> Batch:
        rows = self._rows[span[0] : span[1]].tolist()
        with isolated(derive_seed(span[0]), self._generators):
            fetch_all = getattr(self._dataset, "__getitems__", None)
            return self._collate(fetch_all(rows) if fetch_all else [self._dataset[row] for row in rows])

    def _finish(self, batch: Batch, start: int) -> Batch:
        if self._transform is None:
            return as_tensors(batch)
        with isolated(derive_seed(start, 1), self._generators):
            return map_tensors(Tensor.cpu, as_tensors(self._transform(batch)))

    def _load(self, spans: list[tuple[int, int]]) -> Iterator[Batch]:
        loader = torch_data.DataLoader(
            self,
            batch_size=None,
            sampler=spans,
            num_workers=self._workers if len(spans) > 8 * self._workers else 0,  # starting workers has its price
            collate_fn=_unchanged,
            worker_init_fn=self._worker_init,
            generator=torch.Generator(),
        )
        return (self._finish(batch, start) for (start, _), batch in zip(spans, loader, strict=True))

    def _fetch(self, numbers: range) -> Iterator[Batch]:
        size = self._batch_size
        missing = dict.fromkeys(number for number in numbers if number not in self._cache)
        loaded = self._load([(number * size, (number + 1) * size) for number in missing]) if missing else iter(())
        for number in numbers:
            block = next(loaded) if number in missing else self._cache[number]
            if number in missing and (cost := size_in_bytes(block)) <= self._room:
                self._cache[number], self._room = block, self._room - cost
            yield block

    def read(self, start: int, stop: int, size: int) -> Iterator[tuple[Batch, int]]:
        if self._blocks is not None:
            return self._blocks.read(start, stop, size)
        spans = [(first, min(first + size, stop)) for first in range(start, stop, size)]
        return zip(self._load(spans), (end - first for first, end in spans), strict=True)


def _unchanged(batch: Batch) -> Batch:
    return batch
