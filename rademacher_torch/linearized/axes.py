"""Orthonormal axes for a weight matrix, of which the first few are those along which its gradients vary most.

Gradients vary mostly along a few directions, and weights move mostly along others. A box on the plain coordinates
multiplies the one by the other. A box on these axes keeps them apart, and holds the trained weights all the same.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# As tight as a full Kronecker eigenbasis on the study's models, at a cost that is linear in the weights.
RANK = 8
_FREE_NUMBERS = 2**14  # directions this small are kept even if they outweigh their matrix


@dataclass(frozen=True)
class Turn:
    """The orthogonal matrix ``I - Y T Y'``, a product of Householder reflections, which is never formed."""

    reflectors: Tensor
    kernel: Tensor

    @classmethod
    def towards(cls, directions: Tensor) -> "Turn":
        """Turns the columns of ``directions``, made orthonormal in order, into the first coordinates."""
        # On the host, as not every device has these factorisations. The matrix has at most RANK columns.
        reflectors = torch.geqrf(directions.cpu())[0].tril_(-1)
        reflectors.diagonal().fill_(1)
        inverse = (reflectors.T @ reflectors).tril_()
        inverse.diagonal().div_(2)
        identity = torch.eye(len(inverse), dtype=inverse.dtype)
        kernel = torch.linalg.solve_triangular(inverse, identity, upper=False)
        return cls(reflectors.to(directions.device), kernel.to(directions.device))

    def apply_(self, matrix: Tensor) -> None:
        matrix.addmm_(self.reflectors, self.kernel @ (self.reflectors.T @ matrix), alpha=-1)


@dataclass(frozen=True)
class Axes:
    """A turn of a matrix's columns and one of its rows. A vector has neither."""

    turns: tuple[Turn, ...] = ()

    def coordinates_(self, matrix: Tensor) -> Tensor:
        """Overwrites ``matrix`` with its coordinates on these axes."""
        for turn, side in zip(self.turns, (matrix, matrix.T), strict=False):
            turn.apply_(side)
        return matrix


class AxesSearch:
    """Subspace iteration on ``sum G G'`` and ``sum G' G``, for the gradients ``G`` of one matrix."""

    def __init__(self, like: Tensor, generator: torch.Generator) -> None:
        rows, columns = like.shape
        shapes = []
        if min(rows, columns) > 1:
            shapes = [(rows, _direction_count(rows, columns)), (columns, _direction_count(columns, rows))]
        self._directions = [torch.randn(shape, generator=generator).to(like) for shape in shapes]
        self.images = [torch.zeros_like(directions) for directions in self._directions]

    def add(self, gradient: Tensor) -> None:
        for image, directions, side in zip(self.images, self._directions, (gradient, gradient.T), strict=False):
            image.addmm_(side, side.T @ directions)

    def iterate(self) -> None:
        self._directions = [torch.linalg.qr(image.cpu()).Q.to(image.device) for image in self.images]
        self.images = [torch.zeros_like(image) for image in self.images]


def _direction_count(side: int, other_side: int) -> int:
    """Each side's directions take at most a quarter of the matrix's memory."""
    affordable = max(other_side // 4, _FREE_NUMBERS // side)
    return min(RANK, side, affordable)
