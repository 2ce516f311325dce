"""Shares work between the processes of a distributed run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    """All ranks hold the same examples. Every rank must make the same calls to ``sum`` and ``gather``."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None

    def share(self, jobs: list[T]) -> list[tuple[int, T]]:
        """This rank's jobs, numbered. Seeding by number makes the result the same on any number of ranks."""
        return list(enumerate(jobs))[self.rank :: self.size]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        self.gather(None)
        total = tensor.to(self.device or tensor.device, copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def gather(self, value: T) -> list[T]:
        """Every rank's value. If one of them is an error, every rank raises it, so that none is left waiting."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        for item in values:
            if isinstance(item, RankError):
                raise item
        return values

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """An error on one rank is raised on all, at their next ``sum`` or ``gather`` or at the end of the block."""
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            if self.size > 1:
                self.gather(RankError(f"On rank {self.rank}: {type(error).__name__}: {error}"))
            raise
        self.gather(None)


class RankError(RuntimeError):
    """An error on one rank, raised on all."""


SINGLE_PROCESS = DistributedContext()
