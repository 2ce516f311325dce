"""What the searches on one sample have in common, computed once for all their draws."""

import math
from functools import cached_property, partial

import torch
from torch import Tensor

from rademacher_torch.fitting.head import HeadSolver, head_solver
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.stacking import Stack, unstack
from rademacher_torch.fitting.steps import ProjectedMuon
from rademacher_torch.fitting.whitening import Layer, Whitener, find_layers, input_rows, record_inputs


class SearchStart:
    """``first_layers`` see only the data, so their whiteners never change. ``sizes`` scale the free tensors' steps."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.first_layers: dict[Layer, Whitener] = {}
        self.sizes: dict[str, float] = {}
        self._layers = find_layers(problem.replica.model)

    @cached_property
    def origin(self) -> tuple[Stack, Tensor]:
        """Where searches begin, and the values of the model's own weights, moved into the class."""
        ball = self.problem.ball
        own = {n: ball.project(n, (w - ball.centre[n]).contiguous()[None]) for n, w in self.problem.own.items()}
        values = self.problem.values(own)
        # Trained weights saturate the outputs, so a ball is searched from its centre.
        return {name: delta if ball.radii[name] == math.inf else delta.zero_() for name, delta in own.items()}, values

    @cached_property
    def head(self) -> HeadSolver | None:
        return head_solver(self.problem, self.origin[0])

    def whiten(self, optimizer: ProjectedMuon, deltas: Stack, same_weights: bool) -> None:
        """Gives ``optimizer`` each layer's whitener at these weights."""
        problem = self.problem
        weights = problem.ball.weights({name: delta[:1] if same_weights else delta for name, delta in deltas.items()})
        rows: dict[Layer, list[Tensor]] = {}
        fixed = set()
        for draw in unstack({name: weight.requires_grad_() for name, weight in weights.items()}):
            run = partial(problem.model.one, draw, problem.first.batch, problem.exact)
            for layer, inputs in record_inputs(self._layers, run).items():
                fixed |= set() if inputs.requires_grad else {layer}  # no weight comes before it
                if layer not in self.first_layers and not (layer in fixed and layer in rows):
                    rows.setdefault(layer, []).append(input_rows(layer.module, inputs))
        whiteners = {}
        for layer, parts in rows.items():
            is_free = layer.bias is not None and all(
                problem.ball.radii[n] == math.inf for n in (layer.weight, layer.bias)
            )
            whiteners[layer] = Whitener(torch.stack(parts), centred=is_free)
        self.first_layers |= {layer: whiteners[layer] for layer in fixed & whiteners.keys()}
        for layer, whitener in (whiteners | self.first_layers).items():
            optimizer.whiten(layer, whitener)
        if not self.sizes:
            self.sizes.update(_free_sizes(problem.own, self.first_layers))


def _free_sizes(weights: Stack, first_layers: dict[Layer, Whitener]) -> dict[str, float]:
    """The norms that scale free steps: the weights' own, and at least what moves a layer's outputs by about 0.3."""
    floors = {name: 0.3 * math.sqrt(len(weight) if weight.dim() else 1) for name, weight in weights.items()}
    sizes = {name: max(float(weight.norm()), floors[name]) for name, weight in weights.items()}
    for layer, whitener in first_layers.items():  # these see the data, in whatever unit it has
        if (spread := float(whitener.spread.max())) > 0:
            sizes[layer.weight] = max(float(weights[layer.weight].norm()), floors[layer.weight] / spread)
            if layer.bias is not None:
                sizes[layer.bias] = max(sizes[layer.bias], sizes[layer.weight] * spread)
    return sizes
