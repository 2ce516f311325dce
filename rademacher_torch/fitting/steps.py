"""The optimiser: momentum steps, whitened and orthogonalised, whose length is a share of the ball's radius."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.fitting.stacking import Stack
from rademacher_torch.fitting.whitening import Layer, Whitener
from rademacher_torch.runtime.weights import Weights

_MOMENTUM = 0.88
_FREE_RATE = 0.7  # of a ball's rate
_VECTOR_RATE = 0.3  # of a matrix's rate
_INSIDE = 1 - 1e-6  # so that rounding never leaves the ball
_SURFACE = 0.99  # of the radius
_SHAKE_RANGE = 2.0
_LARGEST_ORTHOGONAL = 2**23  # weights; beyond it, as in a vocabulary's embedding, it would be most of a step
_SMALLEST_IN_BFLOAT16 = 2**13  # weights; below it the conversions cost more than they save
_NEWTON_SCHULZ_STEPS = 3
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315  # the coefficients of Muon (Jordan et al., 2024)


@dataclass(frozen=True)
class Ball:
    """Each trainable tensor within its Frobenius radius of its centre. A free tensor has radius infinity."""

    radii: dict[str, float]
    centre: Weights

    def is_free(self, name: str) -> bool:
        return self.radii[name] == math.inf

    def weights(self, deltas: Stack) -> Stack:
        return {name: delta + self.centre[name] for name, delta in deltas.items()}

    def project(self, name: str, delta: Tensor) -> Tensor:
        """Moves ``delta`` into the ball, in place."""
        if not self.is_free(name):
            matrix = as_matrix(delta)
            matrix.mul_((_INSIDE * self.radii[name] / _norm(matrix)).clamp_max_(1))
        return delta


def as_matrix(tensor: Tensor) -> Tensor:
    """(draws, outputs, inputs), as a view."""
    outputs = tensor.shape[1] if tensor.dim() > 1 else 1
    return tensor.view(len(tensor), outputs, -1)


def _norm(matrix: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(matrix, dim=(1, 2), keepdim=True)
    return norm.clamp_min_(1e-30)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Evens out the singular values by Newton-Schulz iteration."""
    if matrix.shape[1] > matrix.shape[2]:
        return orthogonalize(matrix.mT).mT
    if matrix.shape[1] == 1 or matrix[0].numel() > _LARGEST_ORTHOGONAL:
        return matrix
    matrix = matrix / _norm(matrix)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrix = torch.baddbmm(matrix, polynomial, matrix, beta=_LINEAR)
    return matrix


class ProjectedMuon:
    """One cycle's optimiser state. ``sizes`` stand in for the radii of free tensors."""

    def __init__(self, ball: Ball, sizes: dict[str, float], bfloat16: bool) -> None:
        self._ball = ball
        self._sizes = sizes
        self._bfloat16 = bfloat16
        self._momenta: Stack = {}
        self._whiteners: dict[str, Whitener] = {}
        self._centred: dict[str, tuple[str, Tensor]] = {}  # for a weight, its bias and its inputs' mean

    def whiten(self, layer: Layer, whitener: Whitener) -> None:
        self._whiteners[layer.weight] = whitener
        if whitener.mean is not None and layer.bias is not None:
            self._centred[layer.weight] = (layer.bias, whitener.mean)

    def recentre(self, deltas: Stack, weights: list[str]) -> None:
        """Moves these free layers' outputs to zero at their inputs' mean, wherever the data lies."""
        for weight in self._centred.keys() & weights:
            bias, mean = self._centred[weight]
            as_matrix(deltas[bias]).copy_(-as_matrix(deltas[weight]) @ mean.mT)

    def shake(self, deltas: Stack, share: float, seed: int) -> None:
        """Leaves saddles, such as weights that are all zero, and shallow optima."""
        generator = torch.Generator().manual_seed(seed)  # the host's, so that every device takes the same path
        for name, delta in deltas.items():
            jolt = torch.empty(delta.shape, dtype=delta.dtype).uniform_(
                -_SHAKE_RANGE, _SHAKE_RANGE, generator=generator
            )
            per_weight = share * self._length(name, delta) / math.sqrt(delta[0].numel())
            delta.add_(jolt.to(delta.device), alpha=per_weight)
            self._ball.project(name, delta)

    @torch.no_grad()
    def step(self, deltas: Stack, descents: Stack, rate: float) -> None:
        descents = {name: as_matrix(descent.contiguous()) for name, descent in descents.items()}
        for weight, (bias, mean) in self._centred.items():  # as if the inputs were centred
            descents[weight] = descents[weight] - descents[bias] * mean
        for name, descent in descents.items():
            if self._ball.radii[name] == 0:
                continue
            delta = as_matrix(deltas[name])
            if not self._ball.is_free(name):
                descent = _along_surface(descent, delta, self._ball.radii[name])
            step = self._direction(name, self._with_momentum(name, descent))
            step.mul_(rate * self._length(name, deltas[name]) / _norm(step))
            step.nan_to_num_(0.0, 0.0, 0.0)
            self._ball.project(name, delta.add_(step))
            if name in self._centred:
                bias, mean = self._centred[name]
                as_matrix(deltas[bias]).sub_(step @ mean.mT)

    def _length(self, name: str, delta: Tensor) -> float:
        """The length of a step at rate 1."""
        rate = 1.0 if delta.dim() > 2 else _VECTOR_RATE
        if self._ball.is_free(name):
            return _FREE_RATE * rate * self._sizes[name]
        return rate * self._ball.radii[name]

    def _with_momentum(self, name: str, descent: Tensor) -> Tensor:
        """Nesterov's."""
        momentum = descent.add(self._momenta.get(name, 0), alpha=_MOMENTUM)
        self._momenta[name] = momentum
        return descent.add(momentum, alpha=_MOMENTUM)

    def _direction(self, name: str, step: Tensor) -> Tensor:
        if step.shape[2] == 1:
            return step
        whiten = self._whiteners.get(name, lambda same: same)
        in_bfloat16 = self._bfloat16 and step[0].numel() > _SMALLEST_IN_BFLOAT16
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
            return whiten(orthogonalize(whiten(step))).to(step.dtype)


def _along_surface(descent: Tensor, delta: Tensor, radius: float) -> Tensor:
    """At the ball's surface, the part of a step that points outwards is wasted."""
    outwards = (descent * delta).sum((1, 2), keepdim=True).clamp_min_(0) / radius**2
    outwards = outwards.where(_norm(delta) > _SURFACE * radius, 0)
    return descent.addcmul(outwards, delta, value=-1)
