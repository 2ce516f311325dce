"""Reads a map-style dataset that was handed to a function. The user's loader and generators never advance."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from rademacher_torch.data.batches import Batch, as_tensors, map_tensors, size_in_bytes
from rademacher_torch.data.examples import Indices
from rademacher_torch.runtime.random_state import derive_seed, find_generators, isolated

Span = tuple[int, int]

CACHE_BYTES = 2**29
_SPANS_PER_WORKER = 8


class _Collator(torch_data.Dataset[Batch]):
    """Collates spans of rows, each under a seed of its own, so that augmented examples repeat exactly."""

    def __init__(self, loader: torch_data.DataLoader[Any], rows: Indices) -> None:
        self._loader = loader
        self._rows = rows
        self._generators = find_generators([loader.dataset, loader.collate_fn])

    def __getitem__(self, span: Span) -> Batch:
        dataset = self._loader.dataset
        rows = self._rows[span[0] : span[1]].tolist()
        with isolated(derive_seed(span[0]), self._generators):
            fetch_all = getattr(dataset, "__getitems__", None)
            return self._loader.collate_fn(fetch_all(rows) if fetch_all else [dataset[row] for row in rows])

    def start_worker(self, worker: int) -> None:
        object.__setattr__(torch_data.get_worker_info(), "dataset", self._loader.dataset)  # as the user's code expects
        if self._loader.worker_init_fn is not None:
            self._loader.worker_init_fn(worker)


class DatasetSource:
    """If the user's loader has workers, so has this: a file opened here would be shared by theirs, once forked."""

    def __init__(self, loader: torch_data.DataLoader[Any], rows: Indices, batch_size: int, cache: bool) -> None:
        self._loader = loader
        self._collator = _Collator(loader, rows)
        self._batch_size = batch_size
        self._cache: dict[Span, Batch] = {}
        self._room = CACHE_BYTES if cache else 0

    def read(self, start: int, stop: int, size: int) -> Iterator[tuple[Batch, int]]:
        if self._loader.collate_fn is not torch_data.default_collate:  # it may pad, and was written for this size
            size = min(size, self._batch_size)
        spans = [(first, min(first + size, stop)) for first in range(start, stop, size)]
        missing = dict.fromkeys(span for span in spans if span not in self._cache)
        loaded = self._load(list(missing))
        for span in spans:
            if span in missing:
                batch = next(loaded)
                self._remember(span, batch)
            else:
                batch = self._cache[span]
            yield batch, span[1] - span[0]

    def _remember(self, span: Span, batch: Batch) -> None:
        if size_in_bytes(batch) <= self._room:
            self._cache[span] = batch
            self._room -= size_in_bytes(batch)

    def _load(self, spans: list[Span]) -> Iterator[Batch]:
        workers = min(self._loader.num_workers, 1 + len(spans) // _SPANS_PER_WORKER)  # starting one has its price
        private = torch_data.DataLoader(
            self._collator,
            batch_size=None,
            sampler=spans,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=self._collator.start_worker,
            multiprocessing_context=self._loader.multiprocessing_context,
            generator=torch.Generator(),
        )
        for batch in private:
            # Shared memory holds a file descriptor for each tensor.
            yield as_tensors(map_tensors(Tensor.clone, batch) if workers else batch)


def _unchanged(batch: Batch) -> Batch:
    return batch
