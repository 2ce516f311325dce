"""A sample cut into the minibatches of a search, and those into passes that fit into memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rademacher_torch.data.batches import Batch, size_in_bytes
from rademacher_torch.data.examples import Examples
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.replica import ModelReplica

_HELD_BYTES = 2**30  # the rest of a larger sample is read again on every pass


@dataclass(frozen=True)
class Microbatch:
    """The examples of one forward pass, on the model's device, and their rows in the sample."""

    batch: Batch
    rows: slice

    @property
    def key(self) -> tuple[int, int]:
        return self.rows.start, self.rows.stop


class Minibatches:
    """Minibatches of ``size`` examples. The ranks split each, and read their share in passes of ``pass_size``."""

    def __init__(
        self, replica: ModelReplica, examples: Examples, size: int, pass_size: int, ranks: DistributedContext
    ) -> None:
        self._replica = replica
        self._examples = examples
        self._parts = examples.split(size)
        self._pass_size = pass_size
        self._ranks = ranks
        self._held: dict[int, list[Microbatch]] = {}
        self._room = _HELD_BYTES

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Microbatch]:
        """This rank's share of the whole sample."""
        for number in range(len(self)):
            yield from self.share(number)

    def share(self, number: int) -> Iterator[Microbatch]:
        """This rank's share of one minibatch."""
        if number in self._held:
            yield from self._held[number]
            return
        part = self._parts[number]
        held = []
        for _, share in self._ranks.share(part.split(math.ceil(len(part) / self._ranks.size))):
            for microbatch in self._read(share):
                self._room -= size_in_bytes(microbatch.batch)
                if self._room >= 0:
                    held.append(microbatch)
                yield microbatch
        if self._room >= 0:
            self._held[number] = held

    def leading(self, examples: int) -> Iterator[Microbatch]:
        """The passes over the first ``examples``. They are the same on every rank."""
        for part in self._examples[:examples].split(len(self._parts[0])):
            yield from self._read(part)

    def _read(self, examples: Examples) -> Iterator[Microbatch]:
        start = examples.start - self._examples.start
        for batch, count in examples.counted_batches(self._pass_size):
            yield Microbatch(self._replica.place(batch), slice(start, start + count))
            start += count
