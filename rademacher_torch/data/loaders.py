"""What a loader's length, sampler and ``Subset`` indices tell. Nothing here runs any of the user's data code."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from tqdm import tqdm

from rademacher_torch.data.examples import Indices

WEIGHTED = "The loader samples with weights or repeats, so its examples are not a plain sample of the distribution."

_MOST_LISTED_ROWS = 2**25


@dataclass(frozen=True)
class LoaderInfo:
    """Every field is None or empty where the loader does not tell, as for a stream.

    Attributes:
        dataset: A map-style dataset.
        rows: The rows of it that the sampler can yield, on all ranks together.
        order: The rows that this rank yields, if their order is fixed.
        own_count: How many examples this rank yields in a pass, without those that only pad its shard.
        shards: Among how many ranks the sampler divides the rows.
        keeps_order: The batches hold every sampled row, in the sampler's order.
        most_batches: Where a pass is cut short, if the loader gets that far. ``truncation`` is then a violation.
    """

    batch_size: int | None = None
    dataset: Any = None
    rows: Indices | None = None
    order: Indices | None = None
    own_count: int | None = None
    shards: int = 1
    violations: tuple[str, ...] = ()
    keeps_order: bool = False
    most_batches: int | None = None
    truncation: str = ""

    @classmethod
    def of(cls, loader: Any) -> "LoaderInfo":
        if isinstance(loader, tqdm):
            loader = loader.iterable
        batch_sampler = getattr(loader, "batch_sampler", None)
        if batch_sampler is None:
            return cls()
        info = cls(batch_size=getattr(batch_sampler, "batch_size", None))
        if isinstance(loader.dataset, torch_data.IterableDataset):
            return info
        info = replace(info, dataset=loader.dataset, keeps_order=loader.collate_fn is torch_data.default_collate)
        if type(batch_sampler) is not torch_data.BatchSampler or len(loader.dataset) > _MOST_LISTED_ROWS:
            return info
        if isinstance(batch_sampler.sampler, torch_data.DistributedSampler):
            return info._with_shards(batch_sampler.sampler)
        return info._with_sampler(batch_sampler.sampler)

    @property
    def first_batch_size(self) -> int | None:
        if self.batch_size is None or self.own_count is None:
            return self.batch_size
        return min(self.batch_size, self.own_count)

    def _with_sampler(self, sampler: Any) -> "LoaderInfo":
        if type(sampler) is torch_data.SequentialSampler:
            sampler = range(len(sampler))
        if isinstance(sampler, (range, list, np.ndarray, torch.Tensor)):
            return replace(self, rows=as_indices(sampler), order=as_indices(sampler), own_count=len(sampler))
        if type(sampler) is torch_data.RandomSampler:
            return replace(self, rows=np.arange(len(sampler.data_source)), own_count=len(sampler))
        if type(sampler) is torch_data.SubsetRandomSampler:
            return replace(self, rows=as_indices(sampler.indices), own_count=len(sampler))
        if isinstance(sampler, torch_data.WeightedRandomSampler):
            return replace(self, rows=as_indices(sampler.weights.nonzero().flatten()), violations=(WEIGHTED,))
        return self

    def _with_shards(self, sampler: torch_data.DistributedSampler[Any]) -> "LoaderInfo":
        length = len(sampler.dataset)  # type: ignore[arg-type]
        # Lightning shards a custom sampler by presenting it as a dataset.
        whole = self._with_sampler(getattr(sampler.dataset, "_sampler", range(length)))
        own = slice(sampler.rank, length, sampler.num_replicas)
        order = None if sampler.shuffle or whole.order is None else whole.order[own]
        return replace(whole, order=order, own_count=len(range(length)[own]), shards=sampler.num_replicas)


def as_indices(numbers: Any) -> Indices:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return np.asarray(numbers.cpu() if isinstance(numbers, torch.Tensor) else numbers, np.intp)


@dataclass(frozen=True)
class Origin:
    """The rows at ``positions`` of some list are the rows ``indices`` of ``dataset``, which is no wrapper."""

    dataset: Any
    positions: Indices
    indices: Indices


def origins(dataset: Any, rows: Indices) -> list[Origin]:
    """Follows ``rows`` through every ``Subset`` and ``ConcatDataset``."""
    if isinstance(dataset, torch_data.Subset):
        return origins(dataset.dataset, as_indices(dataset.indices)[rows] % len(dataset.dataset))  # type: ignore[arg-type]
    if not isinstance(dataset, torch_data.ConcatDataset):
        return [Origin(dataset, np.arange(len(rows)), rows)]
    found = []
    starts = [0, *dataset.cumulative_sizes]
    for part, start, stop in zip(dataset.datasets, starts, dataset.cumulative_sizes, strict=False):
        inside = np.flatnonzero((rows >= start) & (rows < stop))
        found += [replace(each, positions=inside[each.positions]) for each in origins(part, rows[inside] - start)]
    return found


def distinct_rows(dataset: Any, rows: Indices) -> Indices:
    """Without those that are an earlier row of the same dataset again."""
    identities = np.empty(len(rows), np.intp)
    offsets: dict[int, int] = {}
    total = 0
    for origin in origins(dataset, rows):
        identities[origin.positions] = offsets.setdefault(id(origin.dataset), total) + origin.indices
        total += len(origin.dataset)
    return rows[np.sort(np.unique(identities, return_index=True)[1])]
