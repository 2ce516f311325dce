"""A bounded random sample of the examples that passed.

Each row has a key that looks random, and the sample is the rows with the lowest keys. So it does not depend on the
order or the rank in which they came, and a row that comes again replaces its older copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rademacher_torch.data.batches import Batch, join, map_tensors, row_shapes, select_rows, size_in_bytes
from rademacher_torch.data.examples import BlockSource, Examples, Indices
from rademacher_torch.data.fingerprints import Fingerprints
from rademacher_torch.runtime.distributed import DistributedContext

# key: the row's identity. content: its fingerprint, which differs from the key where rows recur by nature.
# clock: how many rows passed before it. pass_number: in which pass over the loader it came.
ROW = np.dtype([("key", np.uint64), ("content", np.uint64), ("clock", np.int64), ("pass_number", np.int64)])
Rows = np.ndarray[Any, np.dtype[np.void]]

LEAST_BYTES_PER_ROW = 2048  # charged for each row, which limits the work of sorting them
_FILL = 0.75  # of the memory, after making room
_THINNING = 0.9
_JOINED_UP_TO = 1 / 64  # of the memory
_COPIES_OF_A_ROW = 3  # usually at most, until the older ones are dropped


@dataclass(frozen=True)
class Block:
    """A batch, with an entry of ``rows`` for each example. If it is not mixable it is kept whole, or not at all."""

    batch: Batch
    rows: Rows
    is_mixable: bool

    @cached_property
    def size(self) -> int:
        return max(size_in_bytes(self.batch), LEAST_BYTES_PER_ROW * len(self.rows))

    @cached_property
    def shapes(self) -> tuple[Any, ...] | None:
        return row_shapes(self.batch) if self.is_mixable else None

    @cached_property
    def priorities(self) -> Fingerprints:
        keys = np.ascontiguousarray(self.rows["key"])
        return keys if self.is_mixable else np.full_like(keys, keys[0])

    def select(self, rows: Indices) -> "Block":
        if len(rows) == len(self.rows) or not self.is_mixable:
            return self
        return Block(select_rows(self.batch, torch.from_numpy(rows)), self.rows[rows], True)


@dataclass(frozen=True)
class KeptSample:
    """Examples in random order, with the fingerprint of each."""

    examples: Examples
    fingerprints: Fingerprints

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def checksum(self) -> int:
        return int(self.fingerprints.sum()) >> 1

    def shuffled(self, positions: Indices, generator: np.random.Generator) -> Indices:
        """In random order, but with those side by side that can share a batch."""
        source = self.examples.source
        assert isinstance(source, BlockSource)
        order = generator.permutation(positions)
        return order[source.select(order).by_shape(self.examples.batch_size)]

    def split(self, size: int) -> list["KeptSample"]:
        """Batches of at most ``size`` that differ by at most one example, so that none is much noisier."""
        parts = np.array_split(np.arange(len(self)), -(-len(self) // size))
        return [self.select(positions) for positions in parts]

    def select(self, positions: Indices) -> "KeptSample":
        source = self.examples.source
        assert isinstance(source, BlockSource)
        examples = replace(self.examples, source=source.select(positions), stop=len(positions))
        return KeptSample(examples, self.fingerprints[positions])


class KeptExamples:
    """Holds at most ``memory`` bytes on the host, or one batch if that is more.

    Attributes:
        rate: The share of all rows that is kept.
        oldest: Rows whose clock is below this have expired.
    """

    def __init__(self, memory: int, keeps_repeats: bool) -> None:
        self.blocks: list[Block] = []
        self.rate = 1.0
        self.oldest = 0
        self._memory = memory
        self._keeps_repeats = keeps_repeats
        self._size = 0

    def add(self, block: Block) -> None:
        sampled = np.flatnonzero(block.priorities <= self._threshold())
        if not len(sampled):
            return
        block = block.select(sampled)
        block = replace(block, batch=map_tensors(Tensor.cpu, block.batch))
        if self._size + block.size > self._memory:
            self.make_room(block.size)
        while self.blocks and self._can_join(self.blocks[-1], block):  # few blocks make reading fast
            last = self.blocks.pop()
            self._size -= last.size
            block = Block(join([last.batch, block.batch]), np.concatenate([last.rows, block.rows]), True)
        self.blocks.append(block)
        self._size += block.size

    def make_room(self, needed: int = 0) -> None:
        """Drops older copies and expired rows, then thins the sample until it fits with room to spare."""
        if not self.blocks:
            return
        index = _Index(self.blocks)
        live = index.current(np.flatnonzero(index.rows["clock"] >= self.oldest), self._keeps_repeats)
        bytes_per_row = np.array([block.size / len(block.rows) for block in self.blocks])
        while bytes_per_row[index.owners[live]].sum() > min(_FILL * self._memory, self._memory - needed):
            thinned = live[index.priorities[live] <= self._threshold(_THINNING)]
            if not len(thinned):
                break
            self.rate *= _THINNING
            live = thinned
        blocks, self.blocks = self.blocks, []
        kept_rows = index.by_block(live)
        del index
        while blocks:  # one at a time, so that no more than one is held twice
            block, rows = blocks.pop(0), kept_rows.pop(0)
            if len(rows):
                self.blocks.append(block.select(rows))
        self._size = sum(block.size for block in self.blocks)

    def sample(
        self, count: int, batch_size: int, ranks: DistributedContext, repeats: bool = False
    ) -> KeptSample | None:
        """The ``count`` rows of lowest key on all ranks, or as many as there are. Every rank gets the same."""
        blocks = self.blocks
        oldest = self.oldest
        threshold = self._threshold()
        if ranks.size > 1:
            shares = ranks.gather((self._lowest_blocks(count, repeats), threshold))
            blocks = [block for share, _ in shares for block in share]
            threshold = min(each for _, each in shares)
            oldest = 0
        if not blocks:
            return None
        index = _Index(blocks)
        chosen = index.lowest(count, threshold, oldest, repeats)
        if not len(chosen):
            return None
        groups = BlockSource.group([block.shapes for block in blocks])
        source = BlockSource([block.batch for block in blocks], groups, index.owners[chosen], index.places[chosen])
        sample = KeptSample(Examples(source, 0, len(chosen), batch_size), index.rows["content"][chosen])
        return sample.select(source.by_shape(batch_size))

    def _lowest_blocks(self, count: int, repeats: bool) -> list[Block]:
        if not self.blocks:
            return []
        index = _Index(self.blocks)
        chosen = index.by_block(index.lowest(count, self._threshold(), self.oldest, repeats))
        return [block.select(rows) for block, rows in zip(self.blocks, chosen, strict=True) if len(rows)]

    def _threshold(self, factor: float = 1.0) -> np.uint64:
        return np.uint64(min(int(self.rate * factor * 2**64), 2**64 - 1))

    def _can_join(self, earlier: Block, later: Block) -> bool:
        is_small = earlier.size <= later.size <= _JOINED_UP_TO * self._memory
        return is_small and later.is_mixable and earlier.shapes == later.shapes


class _Index:
    """The rows of some blocks in one list, with each row's block and its place in it."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        sizes = [len(block.rows) for block in blocks]
        self._starts = np.cumsum([0, *sizes])
        self.rows = np.concatenate([block.rows for block in blocks])
        self.priorities = np.concatenate([block.priorities for block in blocks])
        self.owners = np.repeat(np.arange(len(blocks)), sizes)
        self.places = np.arange(len(self.rows)) - self._starts[self.owners]

    def current(self, among: Indices, repeats: bool) -> Indices:
        """Of each key's copies the latest, or with ``repeats`` all those of the latest pass."""
        rows = self.rows[among]
        _, key_numbers = np.unique(rows["key"], return_inverse=True)
        ages = rows["pass_number"] if repeats else rows["clock"] * len(rows) + np.arange(len(rows))
        latest = np.zeros(len(rows), np.int64)
        np.maximum.at(latest, key_numbers, ages)
        return among[np.flatnonzero(ages == latest[key_numbers])]

    def lowest(self, count: int, threshold: np.uint64, oldest: int, repeats: bool) -> Indices:
        eligible = np.flatnonzero((self.priorities <= threshold) & (self.rows["clock"] >= oldest))
        likely = eligible
        if _COPIES_OF_A_ROW * count < len(eligible):  # sorting them all would cost more than the sample is worth
            priorities = self.priorities[eligible]
            likely = eligible[
                priorities <= np.partition(priorities, _COPIES_OF_A_ROW * count)[_COPIES_OF_A_ROW * count]
            ]
        found = self.current(likely, repeats)
        if len(found) < count and len(likely) < len(eligible):
            found = self.current(eligible, repeats)
        return found[np.argsort(self.priorities[found], kind="stable")[:count]]

    def by_block(self, positions: Indices) -> list[Indices]:
        positions = np.sort(positions)
        return np.split(self.places[positions], np.searchsorted(positions, self._starts[1:-1]))
