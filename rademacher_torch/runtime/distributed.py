"""Shares work between the processes of a distributed run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    """All ranks hold the same examples. Every rank must make the same calls to ``sum`` and ``gather``."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None
    _pending: list[Exception] = field(default_factory=list, init=False, compare=False, repr=False)

    @classmethod
    def of_model(cls, model: nn.Module) -> "DistributedContext":
        """All ranks for a model in ``DistributedDataParallel``, which Fabric also uses. Otherwise this one alone."""
        wrapped = getattr(model, "_forward_module", model)
        if not any(isinstance(module, nn.parallel.DistributedDataParallel) for module in wrapped.modules()):
            return cls()
        return cls(dist.get_rank(), dist.get_world_size(), next(model.parameters()).device)

    @property
    def has_strangers(self) -> bool:
        """Whether other ranks train the model without taking part here."""
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > self.size

    def share(self, jobs: list[T]) -> list[tuple[int, T]]:
        """This rank's jobs, numbered. Seeding by number makes the result the same on any number of ranks."""
        return list(enumerate(jobs))[self.rank :: self.size]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        if tensor.dtype == torch.float64 and tensor.is_cpu:  # the device may lack that type
            return torch.stack(self.gather(tensor)).sum(0)
        self.gather(None)
        total = tensor.to(self.device or tensor.device, copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    @contextmanager
    def staying_in_step(self) -> Iterator[None]:
        """For work between collectives. A rank that fails goes on, and its error is raised at the next ``gather``."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            self._pending.append(RankError(f"On rank {self.rank}: {type(error).__name__}: {error}"))

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """In one collective, with no synchronisation. Do the work before it under ``staying_in_step``."""
        if self.size == 1:
            return
        flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
        dist.all_reduce(flat)
        for weight, gradient in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight).to(weight.dtype)

    def gather(self, value: T) -> list[T]:
        """Every rank's value. If one of them is an error, every rank raises it, so that none is left waiting."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, self._pending[0] if self._pending else value)
            self._pending.clear()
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
