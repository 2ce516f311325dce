"""Statistics that merge over batches and ranks. The metric, the report and the callback all pool through them."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, get_args

import numpy as np
import torch
from scipy import special

from rademacher_torch.data.batches import tensors
from rademacher_torch.data.reading import from_batch
from rademacher_torch.results import Estimate, Method, Subject

_METHODS: tuple[Method, ...] = get_args(Method)  # from the strongest claim to the weakest; stored by position
_SUBJECTS: tuple[Subject, ...] = get_args(Subject)
_SUMS = 6
_FALSE_ALARMS = 1e-3


@dataclass(frozen=True)
class Pool:
    """Plain numbers, so that they travel as one tensor. The first ``_SUMS`` merge by sum, the rest by maximum."""

    examples: float = 0
    value: float = 0
    variance: float = 0
    upper: float = 0
    unconverged: float = 0
    uncertifiable: float = 0
    size: float = 0
    method: float = 0
    subject: float = 0

    @classmethod
    def of(cls, estimate: Estimate) -> "Pool":
        weight = estimate.examples
        return cls(
            weight,
            weight * estimate.value,
            (weight * estimate.stderr) ** 2,
            weight * estimate.upper,
            float(not estimate.converged),
            float(not estimate.certifiable),
            estimate.size,
            _METHODS.index(estimate.method),
            _SUBJECTS.index(estimate.subject),
        )

    def __add__(self, other: "Pool") -> "Pool":
        if self.examples and other.examples and self.subject != other.subject:
            raise ValueError("Some batches came with targets and some without. Pass y for all of them, or for none.")
        pairs = list(zip(astuple(self), astuple(other), strict=True))
        return Pool(*map(sum, pairs[:_SUMS]), *map(max, pairs[_SUMS:]))

    def estimate(self) -> Estimate:
        """The size-weighted mean."""
        if not self.examples:
            raise ValueError("No examples were seen. Call update first.")
        return Estimate(
            value=self.value / self.examples,
            stderr=self.variance**0.5 / self.examples,
            upper=self.upper / self.examples,
            size=int(self.size),
            examples=int(self.examples),
            method=_METHODS[int(self.method)],
            converged=not self.unconverged,
            subject=_SUBJECTS[int(self.subject)],
            certifiable=not self.uncertifiable,
        )


@dataclass(frozen=True)
class BatchOrder:
    """Sums for an analysis of variance between batches, on one number that is made from each row."""

    batches: float = 0
    examples: float = 0
    total: float = 0
    squares: float = 0
    squares_of_means: float = 0

    @classmethod
    def of(cls, x: Any, y: Any) -> "BatchOrder":
        """From the targets if there are any, else from the last tensor of the batch."""
        parts = tensors(x if y is None else next(from_batch(y).batches(2**62)))
        if not parts:
            return cls()
        rows = parts[-1].detach().cpu().double().reshape(len(parts[-1]), -1)
        values = rows @ torch.from_numpy(np.sqrt(np.arange(1.0, rows.shape[1] + 1)))
        total = float(values.sum())
        return cls(1, len(values), total, float(values @ values), total**2 / len(values))

    def __add__(self, other: "BatchOrder") -> "BatchOrder":
        return BatchOrder(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def is_sorted(self) -> bool:
        """Whether the batches differ more than random ones would."""
        if not 1 < self.batches < self.examples:
            return False
        between = self.squares_of_means - self.total**2 / self.examples
        overall = self.squares - self.total**2 / self.examples
        if overall <= np.finfo(float).eps * self.examples * self.squares:
            return False
        share = min(between / overall, 1.0)
        return bool(special.betaincc((self.batches - 1) / 2, (self.examples - self.batches) / 2, share) < _FALSE_ALARMS)


def pooled(estimates: Iterable[Estimate]) -> Estimate:
    return sum(map(Pool.of, estimates), Pool()).estimate()
