"""Statistics that merge over batches and ranks. The metric, the report and the callback all pool through them."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import get_args

from rademacher_torch.results import Estimate, Method, Subject

_METHODS: tuple[Method, ...] = get_args(Method)  # from the strongest claim to the weakest
_SUBJECTS: tuple[Subject, ...] = get_args(Subject)
_SUMS = 6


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


def pooled(estimates: Iterable[Estimate]) -> Estimate:
    return sum(map(Pool.of, estimates), Pool()).estimate()
