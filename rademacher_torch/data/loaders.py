"""Which rows of which dataset a loader yields, found without advancing its sampler."""

import copy
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from rademacher_torch.runtime.random_state import find_generators, isolated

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
    drawn = _draw(sampler, loader.dataset, 0, _SAMPLER_REPEATS * length)[: _SAMPLER_REPEATS * length]
    distinct = drawn.unique()
    return distinct, (WEIGHTED,) * (len(distinct) < len(drawn))


def leading_rows(loader: torch_data.DataLoader[Any], batches: int) -> Tensor | None:
    """The rows of the first ``batches`` on all ranks, or None if they change from one epoch to the next."""
    sampler = loader.sampler
    if type(loader.batch_sampler) is torch_data.BatchSampler and isinstance(sampler, torch_data.DistributedSampler):
        rows, _ = loader_rows(loader)
        is_shuffled = sampler.shuffle or hasattr(sampler.dataset, "_sampler")
        return None if is_shuffled else rows[: batches * loader.batch_sampler.batch_size * sampler.num_replicas]
    first, second = (_draw(loader.batch_sampler, loader.dataset, seed, batches).unique() for seed in (0, 1))
    return first if torch.equal(first, second) else None


def _draw(sampler: Any, dataset: Any, seed: int, items: int) -> Tensor:
    """The rows in the first ``items`` of a private copy of a sampler or batch sampler."""
    private = copy.deepcopy(sampler, {id(dataset): dataset})
    with isolated(seed, find_generators(private)):
        drawn = list(itertools.islice(private, items))
    return torch.from_numpy(np.hstack([np.empty(0, int), *drawn] if drawn and np.ndim(drawn[0]) else [drawn])).long()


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
