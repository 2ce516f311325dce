"""Copies batches as they pass, and turns them into blocks with a key for each row."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rademacher_torch.data.batches import Batch, as_tensors, join, map_tensors, named_leaves, row_shapes, size_in_bytes
from rademacher_torch.data.fingerprints import Fingerprints, fingerprints, scramble
from rademacher_torch.data.kept import ROW, Block
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.runtime.distributed import DistributedContext

_MOST_WAITING_BYTES = 2**22
_MOST_WAITING_BATCHES = 256


@dataclass
class RowKeys:
    """How rows are told apart. It is the same for training, validation and test data.

    Attributes:
        rows_recur: Equal rows are separate draws, so a row is known by its position alone.
        inputs: The leaves that are fingerprinted, once training has fixed them.
        padding: The token ids that stand for nothing.
    """

    seed: int
    rows_recur: bool
    inputs: tuple[str, ...] = ()
    padding: tuple[int, ...] = ()

    def fingerprints(self, batch: Batch, count: int, layout: BatchLayout) -> Fingerprints | None:
        is_alike = self.inputs and named_leaves(batch).keys() >= set(self.inputs)
        return fingerprints(batch, count, self.inputs if is_alike else layout.inputs, self.padding)


class Intake:
    """Small batches wait and are fingerprinted together, which spares a device a synchronisation at each step.

    Attributes:
        clock: How many rows have been taken in.
        in_pass: How many of them belong to the current pass over the loader.
        is_blind: Some rows could not be fingerprinted.
    """

    def __init__(self, keys: RowKeys, ranks: DistributedContext, memory: int) -> None:
        self.waiting: list[Batch] = []
        self.batches = 0
        self.clock = 0
        self.in_pass = 0
        self.pass_number = 0
        self.is_blind = False
        self._keys = keys
        self._ranks = ranks
        self._room = min(_MOST_WAITING_BYTES, memory // 32)
        self._waiting_bytes = 0

    def add(self, batch: Batch) -> None:
        with torch.inference_mode(False):  # a copy, since the step may change its batch in place
            self.waiting.append(map_tensors(Tensor.clone, as_tensors(batch)))
        self.batches += 1
        self._waiting_bytes += size_in_bytes(self.waiting[-1])

    @property
    def is_full(self) -> bool:
        return self._waiting_bytes >= self._room or len(self.waiting) >= _MOST_WAITING_BATCHES

    def begin_pass(self) -> None:
        self.pass_number += 1
        self.in_pass = 0

    def take(self) -> list[Batch]:
        waiting = self.waiting
        self.waiting = []
        self._waiting_bytes = 0
        return waiting

    def blocks(self, layout: BatchLayout) -> Iterator[Block]:
        """Empties the waiting batches. Use it outside inference mode."""
        batches = self.take()
        if layout.is_mixable:
            batches = [join(list(alike)) for _, alike in itertools.groupby(batches, row_shapes)]
        for batch in batches:
            if count := layout.count(batch):
                yield Block(batch, self._rows(batch, count, layout), layout.is_mixable)

    def _rows(self, batch: Batch, count: int, layout: BatchLayout) -> np.ndarray[Any, Any]:
        positions = scramble((self.in_pass + np.arange(count)) * self._ranks.size + self._ranks.rank)
        content = self._keys.fingerprints(batch, count, layout)
        if content is None:
            self.is_blind = True
            content = positions
        rows = np.empty(count, ROW)
        rows["content"] = content
        rows["key"] = scramble(positions if self._keys.rows_recur else content, self._keys.seed)
        rows["clock"] = self.clock + np.arange(count)
        rows["pass_number"] = self.pass_number
        self.clock += count
        self.in_pass += count
        return rows
