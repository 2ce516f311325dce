"""The optimiser: momentum steps, whitened and orthogonalised, whose length is a share of the ball's radius."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.fitting.stacking import Stack
from rademacher_torch.fitting.whitening import Layer, OutputWhitener, Whitener
from rademacher_torch.runtime.weights import Weights

# Step lengths, beside 1 for a matrix in a ball.
_VECTOR_RATE = 0.3
_FREE_RATE = 1.1
_FREE_VECTOR_RATE = 0.045

_LEAST_BOOST = 0.5
_MOST_BOOST = 4.0
_MOST_WHITENED_OUTPUTS = 256
_LARGEST_WHITENED = 2**16  # weights; beyond it, whitening the outputs costs more than it gains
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

    def __init__(self, ball: Ball, sizes: dict[str, float], momentum: float, bfloat16: bool) -> None:
        self._ball = ball
        self._sizes = sizes
        self._momentum = momentum
        self._bfloat16 = bfloat16
        self._momenta: Stack = {}
        self._whiteners: dict[str, Whitener] = {}
        self._output_whiteners: dict[str, OutputWhitener] = defaultdict(OutputWhitener)
        self._centred: dict[str, tuple[str, Tensor]] = {}  # for a weight, its bias and its inputs' mean
        self._boosts: Stack = {}

    def whiten(self, layer: Layer, whitener: Whitener, is_first: bool) -> None:
        """A layer ``is_first`` if it sees only the data, whose unit is already in ``sizes``."""
        self._whiteners[layer.weight] = whitener
        if whitener.mean is not None and layer.bias is not None:
            self._centred[layer.weight] = (layer.bias, whitener.mean)
        if self._ball.is_free(layer.weight) and not is_first:
            # Small inputs call for long steps, and inputs that have grown for short ones.
            self._boosts[layer.weight] = whitener.spread.rsqrt().clamp(_LEAST_BOOST, _MOST_BOOST)

    def recentre(self, deltas: Stack, weights: list[str]) -> None:
        """Moves these free layers' outputs to zero at their inputs' mean, wherever the data lies."""
        for weight in self._centred.keys() & weights:
            bias, mean = self._centred[weight]
            as_matrix(deltas[bias]).copy_(-as_matrix(deltas[weight]) @ mean.mT)

    def shake(self, deltas: Stack, share: float, seed: int) -> None:
        """Leaves saddles, such as weights that are all zero, and shallow optima."""
        generator = torch.Generator().manual_seed(seed)  # the host's, so that every device takes the same path
        for name, delta in deltas.items():
            jolt = torch.empty(delta.shape, dtype=delta.dtype)
            jolt.uniform_(-_SHAKE_RANGE, _SHAKE_RANGE, generator=generator)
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
            step = self._direction(name, descent)
            step.div_(_norm(step)).mul_(rate * self._length(name, deltas[name]))
            if name in self._boosts:
                step.mul_(self._boosts[name])
            step.nan_to_num_(0.0, 0.0, 0.0)
            self._ball.project(name, delta.add_(step))
            if name in self._centred:
                bias, mean = self._centred[name]
                as_matrix(deltas[bias]).sub_(step @ mean.mT)

    def _length(self, name: str, delta: Tensor) -> float:
        """The length of a step at rate 1."""
        is_matrix = delta.dim() > 2
        if self._ball.is_free(name):
            return self._sizes[name] * (_FREE_RATE if is_matrix else _FREE_VECTOR_RATE)
        return self._ball.radii[name] * (1.0 if is_matrix else _VECTOR_RATE)

    def _with_momentum(self, name: str, descent: Tensor) -> Tensor:
        """Nesterov's, in float32 or wider."""
        if name not in self._momenta:
            self._momenta[name] = torch.zeros_like(descent, dtype=torch.promote_types(descent.dtype, torch.float32))
        momentum = self._momenta[name]
        torch.add(descent, momentum, alpha=self._momentum, out=momentum)
        return descent.add(momentum, alpha=self._momentum)

    def _direction(self, name: str, descent: Tensor) -> Tensor:
        _, outputs, inputs = descent.shape
        if inputs == 1:
            return self._with_momentum(name, descent)
        if self._bfloat16 and outputs * inputs > _SMALLEST_IN_BFLOAT16:
            with torch.autocast("cpu", torch.bfloat16):
                return self._matrix_direction(name, descent).to(descent.dtype)
        return self._matrix_direction(name, descent)

    def _matrix_direction(self, name: str, descent: Tensor) -> Tensor:
        """Muon's step, taken where the layer's inputs and outputs are whitened."""
        whitener = self._whiteners.get(name)
        if whitener is not None:
            descent = whitener.whiten_gradient(descent)
        step = self._with_momentum(name, descent)
        if self._whitens_outputs(name, *descent.shape[1:]):
            root = self._output_whiteners[name].root(descent)
            step = root.mT @ orthogonalize(root @ step)
        else:
            step = orthogonalize(step)
        return step if whitener is None else whitener.step_of_weights(step)

    def _whitens_outputs(self, name: str, outputs: int, inputs: int) -> bool:
        is_affordable = outputs <= _MOST_WHITENED_OUTPUTS and outputs * inputs <= _LARGEST_WHITENED
        return outputs > 1 and is_affordable and self._ball.is_free(name)


def _along_surface(descent: Tensor, delta: Tensor, radius: float) -> Tensor:
    """At the ball's surface, the part of a step that points outwards is wasted."""
    outwards = (descent * delta).sum((1, 2), keepdim=True).clamp_min_(0) / radius**2
    outwards = outwards.where(_norm(delta) > _SURFACE * radius, 0)
    return descent.addcmul(outwards, delta, value=-1)
