"""A sample of distinct examples in a fixed order, read in batches of any size."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from rademacher_torch.data.batches import Batch, can_join, join, row_count, select_rows


class Source(Protocol):
    def read(self, start: int, stop: int, size: int) -> Iterator[tuple[Batch, int]]:
        """Rows ``start`` to ``stop``, as batches of at most ``size`` with their lengths."""


@dataclass(frozen=True)
class Examples:
    """Rows ``start`` to ``stop`` of a source. Reading them twice gives the same batches.

    Attributes:
        batch_size: The size of the user's own batches.
        violations: Reasons why the rows are no plain sample of the distribution. Any of them voids a certificate.
        identities: For each row, which row of which dataset object it is, where that is known.
        is_partial: They were taken from an iterable as it passed, and more may follow.
    """

    source: Source
    start: int
    stop: int
    batch_size: int
    violations: tuple[str, ...] = ()
    identities: Tensor | None = None
    is_partial: bool = False

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, rows: slice) -> "Examples":
        start, stop, _ = rows.indices(len(self))
        return replace(self, start=self.start + start, stop=self.start + max(start, stop))

    def counted_batches(self, size: int | None = None) -> Iterator[tuple[Batch, int]]:
        return self.source.read(self.start, self.stop, size or self.batch_size)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        return (batch for batch, _ in self.counted_batches(size))

    def split(self, size: int) -> list["Examples"]:
        return [self[start : start + size] for start in range(0, len(self), size)]


@dataclass(frozen=True)
class TensorSource:
    """One batch in memory that holds every example."""

    batch: Batch
    order: Tensor | None = None

    def read(self, start: int, stop: int, size: int) -> Iterator[tuple[Batch, int]]:
        for first in range(start, stop, size):
            rows = slice(first, min(first + size, stop))
            yield select_rows(self.batch, rows if self.order is None else self.order[rows]), rows.stop - rows.start


class BlockSource:
    """Blocks with one row for each example, fetched by number, then cut and joined to the size asked for."""

    def __init__(self, sizes: Sequence[int], fetch: Callable[[range], Iterable[Batch]]) -> None:
        self._edges = [0, *itertools.accumulate(sizes)]
        self._fetch = fetch

    def read(self, start: int, stop: int, size: int) -> Iterator[tuple[Batch, int]]:
        if start >= stop:
            return
        numbers = range(bisect_right(self._edges, start) - 1, bisect_right(self._edges, stop - 1))
        held: list[Batch] = []
        count = 0
        for number, block in zip(numbers, self._fetch(numbers), strict=True):
            offset, end = self._edges[number], min(stop, self._edges[number + 1])
            if row_count(block) != self._edges[number + 1] - offset:
                raise ValueError("A batch changed its number of examples. The collate_fn must keep every example.")
            while start < end:
                if count == size or (held and not can_join(held[0], block)):
                    yield join(held), count
                    held, count = [], 0
                taken = min(end - start, size - count)
                held.append(select_rows(block, slice(start - offset, start - offset + taken)))
                start, count = start + taken, count + taken
        yield join(held), count
