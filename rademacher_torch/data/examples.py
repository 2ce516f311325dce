"""A sample of examples in a fixed order, read in batches of any size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rademacher_torch.data.batches import Batch, RowsOf, join, select_rows

Indices = npt.NDArray[np.intp]

_BATCHES_SORTED_BY_SHAPE = 32


class Source(Protocol):
    def read(self, start: int, stop: int, size: int) -> Iterator[tuple[Batch, int]]:
        """Rows ``start`` to ``stop``, as batches of at most ``size`` with their lengths."""


@dataclass(frozen=True)
class Examples:
    """Rows ``start`` to ``stop`` of a source. Reading them twice gives the same batches.

    Attributes:
        batch_size: The size of the user's own batches.
        violations: Reasons why the rows are no plain sample of the distribution. Any of them voids a certificate.
    """

    source: Source
    start: int
    stop: int
    batch_size: int
    violations: tuple[str, ...] = ()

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


@dataclass(frozen=True)
class BlockSource:
    """Rows of many batches in memory. Example ``i`` is row ``rows[i]`` of block ``owners[i]``.

    Attributes:
        groups: For each block, a number that it shares with those it can be joined to. Negative if it cannot be cut.
    """

    blocks: Sequence[Batch]
    groups: Indices
    owners: Indices
    rows: Indices

    @staticmethod
    def group(shapes: Sequence[Any]) -> Indices:
        """``groups``, from each block's row shapes, or None where it must stay whole."""
        numbers: dict[Any, int] = {}
        groups = [-1 - i if shape is None else numbers.setdefault(shape, i) for i, shape in enumerate(shapes)]
        return np.array(groups, np.intp)

    def select(self, positions: Indices) -> "BlockSource":
        return replace(self, owners=self.owners[positions], rows=self.rows[positions])

    def by_shape(self, batch_size: int) -> Indices:
        """An order that moves no example far, and puts those side by side that can share a batch."""
        groups = self.groups[self.owners]
        _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
        stretches = np.arange(len(groups)) // (_BATCHES_SORTED_BY_SHAPE * batch_size)
        return np.lexsort((firsts[numbers], stretches))

    def read(self, start: int, stop: int, size: int) -> Iterator[tuple[Batch, int]]:
        changes = start + 1 + np.flatnonzero(np.diff(self.groups[self.owners[start:stop]]))
        for first, end in zip([start, *changes], [*changes, stop], strict=True):
            for position in range(first, end, size):
                span = slice(position, min(position + size, end))
                yield self._gather(self.owners[span], self.rows[span]), int(span.stop - span.start)

    def _gather(self, owners: Indices, rows: Indices) -> Batch:
        if self.groups[owners[0]] < 0:
            return RowsOf(self.blocks[owners[0]], torch.from_numpy(rows))
        parts = [
            select_rows(self.blocks[owner], torch.from_numpy(rows[owners == owner])) for owner in np.unique(owners)
        ]
        if len(parts) == 1:
            return parts[0]
        return select_rows(join(parts), torch.from_numpy(owners.argsort(kind="stable").argsort()))
