"""Reads a map-style dataset privately: the user's loader and generators never advance."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from rademacher_torch.data.batches import Batch, as_tensors, map_tensors, row_count, size_in_bytes
from rademacher_torch.data.examples import BlockSource
from rademacher_torch.runtime.random_state import derive_seed, find_generators, isolated

Span = tuple[int, int]

CACHE_BYTES = 2**29
_SPANS_PER_WORKER = 8


class _Collator(torch_data.Dataset[Batch]):
    """Collates spans of rows, each under a seed of its own, so that augmented examples repeat exactly."""

    def __init__(self, loader: torch_data.DataLoader[Any], rows: Tensor) -> None:
        self._dataset, self._collate, self._rows = loader.dataset, loader.collate_fn, rows
        self._worker_init = loader.worker_init_fn
        self.generators = find_generators([self._dataset, self._collate])

    def __getitem__(self, span: Span) -> Batch:
        rows = self._rows[span[0] : span[1]].tolist()
        with isolated(derive_seed(span[0]), self.generators):
            fetch_all = getattr(self._dataset, "__getitems__", None)
            return self._collate(fetch_all(rows) if fetch_all else [self._dataset[row] for row in rows])

    def start_worker(self, worker: int) -> None:
        object.__setattr__(torch_data.get_worker_info(), "dataset", self._dataset)  # as the user's code expects
        if self._worker_init is not None:
            self._worker_init(worker)


class DatasetSource:
    """If the user's loader has workers, so has this: a file opened here would be shared by theirs, once forked."""

    def __init__(
        self,
        loader: torch_data.DataLoader[Any],
        rows: Tensor,
        batch_size: int,
        transform: Callable[[Batch], Batch] | None,
        cache: bool,
    ) -> None:
        self._collator, self._workers, self._context = (
            _Collator(loader, rows),
            loader.num_workers,
            loader.multiprocessing_context,
        )
        self._batch_size, self._transform, self._count = batch_size, transform, len(rows)
        self._generators = find_generators(transform)
        self._cache: dict[Span, Batch] = {}
        self._room = CACHE_BYTES if cache else 0
        self._blocks = None
        # A custom collate may pad or sort, so its batches are never cut or joined.
        if loader.collate_fn is torch_data.default_collate:
            lengths = sorted({min(length, len(rows)) for length in (2, 3)})  # sequence-first passes one by coincidence
            if list(map(row_count, self._fetch([(0, length) for length in lengths]))) == lengths:
                self._blocks = BlockSource([len(block) for block in rows.split(batch_size)], self._fetch_blocks)

    def read(self, start: int, stop: int, size: int) -> Iterator[tuple[Batch, int]]:
        if self._blocks is not None:
            return self._blocks.read(start, stop, size)
        size = min(size, self._batch_size)
        spans = [(first, min(first + size, stop)) for first in range(start, stop, size)]
        return zip(self._fetch(spans), (end - first for first, end in spans), strict=True)

    def _fetch_blocks(self, numbers: range) -> Iterator[Batch]:
        size = self._batch_size
        return self._fetch([(number * size, min((number + 1) * size, self._count)) for number in numbers])

    def _fetch(self, spans: list[Span]) -> Iterator[Batch]:
        missing = dict.fromkeys(span for span in spans if span not in self._cache)
        loaded = self._load(list(missing))
        for span in spans:
            batch = self._finish(next(loaded), span) if span in missing else self._cache[span]
            if span in missing and (cost := size_in_bytes(batch)) <= self._room:
                self._cache[span], self._room = batch, self._room - cost
            yield batch

    def _load(self, spans: list[Span]) -> Iterator[Batch]:
        workers = min(self._workers, 1 + len(spans) // _SPANS_PER_WORKER)  # starting one has its price
        yield from torch_data.DataLoader(
            self._collator,
            batch_size=None,
            sampler=spans,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=self._collator.start_worker,
            multiprocessing_context=self._context,
            generator=torch.Generator(),
        )

    def _finish(self, batch: Batch, span: Span) -> Batch:
        if self._workers:  # out of shared memory, which holds a file descriptor for each tensor
            batch = map_tensors(Tensor.clone, batch)
        if self._transform is None:
            return as_tensors(batch)
        with isolated(derive_seed(span[0], 1), self._generators + self._collator.generators):
            return map_tensors(Tensor.cpu, as_tensors(self._transform(batch)))


def _unchanged(batch: Batch) -> Batch:
    return batch
