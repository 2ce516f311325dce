"""Tells whether a subsample of the training set has missed features, such as ids, that only a few examples have.

The second moment of such a coordinate rests on the few examples that reach it. Until one of them comes, its gradient is
zero, or faint where a dense term reaches every coordinate, as in an embedding that is tied to the output layer.
"""

from functools import reduce

import torch
from torch import Tensor

from rademacher_torch.linearized.passes import Matrices, Passes, Squares

# A coordinate is newly found if its root mean square grows this many times. Gaussian noise never does that.
_JUMP = 4.0
_MISSED_SHARE = 0.01  # of one tensor's movement
_BLOCK_ENTRIES = 2**16  # multiplied at once, so that a sum needs no copies of a large tensor


class RareFeatureCheck:
    """Compares the second moments before and after the second half of a subsample. Make it between the halves.

    Args:
        held_out: The root mean squares on held-out examples.
    """

    def __init__(self, passes: Passes, squares: Squares, held_out: Matrices) -> None:
        self._passes = passes
        self._squares = squares
        self._held_out = held_out
        self._first_half = squares.examples
        self._thresholds = {}
        for name in squares.sums:
            known = torch.maximum(self._deviation(name), held_out[name])
            self._thresholds[name] = _level(known.mul_(_JUMP))

    def could_find_more(self, further_examples: int) -> bool:
        """Whether so many more examples could reach a notable share of the weights that moved."""
        second_half = self._squares.examples - self._first_half
        for name in list(self._thresholds):
            found, faint = self._shares(name)
            # New weights turn up ever more slowly, so the rate so far limits what is left to find. Weights that only
            # decayed never turn up.
            if min(faint, found * further_examples / second_half) > _MISSED_SHARE:
                return True
        return False

    def _deviation(self, name: str) -> Tensor:
        sums = self._passes.ranks.sum(self._squares.sums[name])
        return sums.bfloat16().div_(self._squares.examples).sqrt_()

    def _shares(self, name: str) -> tuple[float, float]:
        """The shares of a tensor's movement that the second half found, and that are faint beside what it found."""
        deviation = self._deviation(name)
        is_new = _level(deviation) > self._thresholds.pop(name)
        moved = self._passes.movement(name).abs_()
        found = _sum_of_products(moved, is_new)
        if not found > 0:
            return 0.0, 0.0
        typical_find = _sum_of_products(moved, deviation, is_new) / found
        is_faint = deviation.clamp_min_(self._held_out[name]) < typical_find / _JUMP
        total = float(moved.sum())
        return found / total, _sum_of_products(moved, is_faint) / total


def _level(deviation: Tensor) -> Tensor:
    """The logarithm in half octaves, which takes one byte for each weight."""
    limits = torch.iinfo(torch.int8)
    return deviation.log2().mul_(2).round_().clamp_(limits.min, limits.max).to(torch.int8)


def _sum_of_products(*factors: Tensor) -> float:
    blocks = zip(*(factor.flatten().split(_BLOCK_ENTRIES) for factor in factors), strict=True)
    return float(sum(reduce(torch.mul, block).sum() for block in blocks))
