"""Backward passes at points of the path from the start to the current weights, and what is summed over them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.data.examples import Examples
from rademacher_torch.linearized.axes import RANK, Axes, AxesSearch, Turn
from rademacher_torch.linearized.gradients import as_matrix, movement, on_host, path_of, signed_gradient
from rademacher_torch.losses import Loss
from rademacher_torch.runtime.cost import PER_BYTE, PER_CALL, Cost
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.random_state import seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import Weights, trainable
from rademacher_torch.signs import draw_signs

Matrices = dict[str, Tensor]

# What a pass costs beyond its gradient: a step along the path, two turns and a square.
_WORK_PER_WEIGHT = 8 * RANK + 8 * PER_BYTE
_WORK_PER_TENSOR = 6 * PER_CALL


@dataclass(frozen=True)
class Job:
    """One pass. ``share`` is its place on the path, and ``stream`` picks its signs."""

    examples: Examples
    share: float
    stream: tuple[int, ...]


def along_path(batches: list[Examples], *stream: int) -> list[Job]:
    return [Job(batch, (number + 0.5) / len(batches), (*stream, number)) for number, batch in enumerate(batches)]


class Squares:
    """This rank's sums over signed passes. They stay on the device until they are read.

    Attributes:
        sums: For each coordinate, the squares of the signed gradients. Each estimates ``sum_i g_i^2``.
        examples: How many examples the passes of all ranks took.
    """

    def __init__(self, weights: Weights) -> None:
        self.sums = {name: torch.zeros_like(as_matrix(p.detach())).contiguous() for name, p in weights.items()}
        self.examples = 0
        self._shares: list[float] = []
        self._sizes: list[Tensor] = []
        self._output_norms: list[Tensor] = []

    def watch(self, gradient: Tensor) -> None:
        """Takes the gradient by the outputs."""
        self._output_norms.append(torch.linalg.vector_norm(gradient.reshape(len(gradient), -1), dim=1))

    def add_size(self, share: float, size: Tensor) -> None:
        self._shares.append(share)
        self._sizes.append(size)

    def sizes(self) -> list[tuple[float, float]]:
        """For each pass, its place on the path and a rough size of its gradient, for the standard error."""
        return list(zip(self._shares, on_host(self._sizes).tolist(), strict=True))

    def activity(self) -> Tensor:
        """The sums of ``w`` and ``w^2``, for each example's squared gradient ``w`` by the outputs."""
        if not self._output_norms:
            return torch.zeros(2, dtype=torch.float64)
        w = torch.cat(self._output_norms).cpu().double().square()
        return torch.stack([w.sum(), w @ w])


class Passes:
    """Runs jobs on a private model, which each call leaves as it found it, and counts their work."""

    def __init__(
        self, replica: ModelReplica, loss: Loss, start: Weights, cost: Cost, seed: int, ranks: DistributedContext
    ) -> None:
        self.ranks = ranks
        self.weights = trainable(replica.model)
        self.work = 0.0
        self._replica = replica
        self._loss = loss
        self._start = start
        self._cost = cost
        self._seed = seed
        self._axes = dict.fromkeys(self.weights, Axes())
        self._typical_movement = {name: self.movement(name).abs_().mean() for name in self.weights}

    def price(self, examples: int) -> float:
        bookkeeping = _WORK_PER_WEIGHT * self._cost.weights + _WORK_PER_TENSOR * len(self.weights)
        return self._cost.gradient(examples) + bookkeeping

    def movement(self, name: str) -> Tensor:
        return self._axes[name].coordinates_(movement(self.weights[name], self._start[name]))

    def find_axes(self, rounds: list[list[Job]]) -> None:
        """The first rank searches alone: among directions of equal variance, rounding would decide."""
        first_job = rounds[0][0]
        generator = seeded(self._seed, first_job.stream[0])
        searches = {name: AxesSearch(as_matrix(p.detach()), generator) for name, p in self.weights.items()}

        def add(_: Job, gradients: Matrices) -> None:
            for name, gradient in gradients.items():
                searches[name].add(gradient)

        for number, jobs in enumerate(rounds):
            if number > 0:
                for search in searches.values():
                    search.iterate()
            self._charge(jobs)
            if self.ranks.rank == 0:
                self._run_signed(jobs, add)
        for name, search in searches.items():
            self._axes[name] = Axes(tuple(Turn.towards(self.ranks.sum(image)) for image in search.images))

    def add_squares(self, squares: Squares, jobs: list[Job]) -> None:
        def add(job: Job, gradients: Matrices) -> None:
            size = torch.zeros((), device=self._replica.device)
            for name, gradient in gradients.items():
                self._axes[name].coordinates_(gradient)
                squares.sums[name].addcmul_(gradient, gradient)
                size = size + self._typical_movement[name] * gradient.abs_().sum()
            squares.add_size(job.share, size / math.sqrt(len(job.examples)))

        self._charge(jobs)
        squares.examples += sum(len(job.examples) for job in jobs)
        self._run_signed([job for _, job in self.ranks.share(jobs)], add, squares.watch)

    def mean_gradient(self, jobs: list[Job]) -> Matrices:
        self._charge(jobs)
        count = sum(len(job.examples) for job in jobs)
        self._replica.model.zero_grad()
        with path_of(self._replica, self._start) as path:
            for _, job in self.ranks.share(jobs):
                path.go(job.share)
                shares = torch.full((len(job.examples),), 1 / count)
                signed_gradient(self._replica, self._loss, job.examples, shares, len(shares), accumulate=True)
            mine = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.weights.items()}
        means = {}
        for name, axes in self._axes.items():
            gradient = as_matrix(mine.pop(name)).contiguous()  # popped, so that each is freed once it is summed
            means[name] = axes.coordinates_(self.ranks.sum(gradient))
        return means

    def _charge(self, jobs: list[Job]) -> None:
        self.work += sum(self.price(len(job.examples)) for job in jobs)

    def _run_signed(
        self, jobs: list[Job], use: Callable[[Job, Matrices], None], watch: Callable[[Tensor], None] | None = None
    ) -> None:
        with path_of(self._replica, self._start) as path:
            for job in jobs:
                path.go(job.share)
                signs = draw_signs(1, len(job.examples), seeded(self._seed, *job.stream))[0]
                gradients = signed_gradient(self._replica, self._loss, job.examples, signs, len(signs), watch=watch)
                use(job, {name: as_matrix(gradients.pop(name)) for name in list(gradients)})
