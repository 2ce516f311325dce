"""What the searches on one sample have in common, computed once for all their draws."""

import math
from functools import cached_property, partial

import torch
from torch import Tensor

from rademacher_torch.fitting.head import HeadSolver, head_solver
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.stacking import Stack, unstack
from rademacher_torch.fitting.steps import ProjectedMuon
from rademacher_torch.fitting.whitening import Layer, LayerInputs, Whitener, find_layers, input_rows, record_inputs

_LEAST_OUTPUT_CHANGE = 0.3  # of each unit of a free layer, in a step at rate 1


class SearchStart:
    """
    Attributes:
        first_layers: Those that see only the data, so that their whiteners never change.
        sizes: The norms that scale the free tensors' steps. The first call of ``whiten`` fills them in.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.first_layers: dict[Layer, Whitener] = {}
        self.sizes: dict[str, float] = {}
        self._layers = find_layers(problem.replica.model)

    @cached_property
    def origin(self) -> tuple[Stack, Tensor]:
        """Where searches begin, and the values of the model's own weights, moved into the class."""
        ball = self.problem.ball
        deltas = {}
        for name, weight in self.problem.own.items():
            delta = (weight - ball.centre[name]).contiguous()
            deltas[name] = ball.project(name, delta[None])
        values = self.problem.values(deltas)
        # Trained weights saturate the outputs, so a ball is searched from its centre.
        for name, delta in deltas.items():
            if not ball.is_free(name):
                delta.zero_()
        return deltas, values

    @cached_property
    def head(self) -> HeadSolver | None:
        deltas, _ = self.origin
        return head_solver(self.problem, deltas)

    def whiten(self, optimizer: ProjectedMuon, deltas: Stack, same_weights: bool) -> None:
        """Gives ``optimizer`` each layer's whitener at these weights."""
        draws = unstack(self.problem.ball.weights(deltas))
        if same_weights:
            draws = draws[:1]
        for layer, rows in self._input_rows(draws).items():
            # Routing may send a layer other rows in each draw, or none.
            if len(rows) == len(draws):
                count = min(map(len, rows))
                stacked = torch.stack([part[:count] for part in rows])
                optimizer.whiten(layer, self._whitener(layer, stacked), is_first=False)
        for layer, whitener in self.first_layers.items():
            optimizer.whiten(layer, whitener, is_first=True)
        if not self.sizes:
            self.sizes.update(_free_sizes(self.problem.own, self.first_layers))

    def _input_rows(self, draws: list[Stack]) -> dict[Layer, list[Tensor]]:
        """Each draw's inputs to the layers that follow a trainable weight. The others join ``first_layers``."""
        rows: dict[Layer, list[Tensor]] = {}
        for draw in draws:
            for layer, (sample, is_fixed) in self._study(draw).items():
                if is_fixed:
                    self.first_layers[layer] = self._whitener(layer, sample[None])
                else:
                    rows.setdefault(layer, []).append(sample)
        return rows

    def _study(self, weights: Stack) -> dict[Layer, LayerInputs]:
        """Rows of the inputs of each layer that has no fixed whitener yet."""
        layers = [layer for layer in self._layers if layer not in self.first_layers]
        if not layers:
            return {}
        passes = self.problem.studied
        if self.sizes:  # the layers that change are whitened too often to afford more than a pass
            passes = passes[:1]
        parts: dict[Layer, list[LayerInputs]] = {}
        for microbatch in passes:
            for layer, inputs in record_inputs(layers, partial(self.problem.run, weights, microbatch)).items():
                if not inputs.tensor.numel():
                    continue
                rows = input_rows(layer.module, inputs.tensor, len(passes))
                # A subclass may reshape what it gets before it multiplies.
                if rows.shape[1] == self.problem.own[layer.weight][0].numel():
                    parts.setdefault(layer, []).append(LayerInputs(rows, inputs.is_fixed))
        return {layer: LayerInputs.join(inputs) for layer, inputs in parts.items()}

    def _whitener(self, layer: Layer, rows: Tensor) -> Whitener:
        """A free bias can take up the inputs' mean."""
        ball = self.problem.ball
        is_free = ball.is_free(layer.weight)
        has_free_bias = layer.bias is not None and ball.is_free(layer.bias)
        return Whitener(rows, is_free, centred=is_free and has_free_bias)


def _free_sizes(weights: Stack, first_layers: dict[Layer, Whitener]) -> dict[str, float]:
    """The weights' own norms, unless they are too small to move a layer's outputs."""
    norms = {name: float(weight.norm()) for name, weight in weights.items()}
    floors = {name: _LEAST_OUTPUT_CHANGE * math.sqrt(_units(weight)) for name, weight in weights.items()}
    sizes = {name: max(norms[name], floors[name]) for name in weights}
    for layer, whitener in first_layers.items():  # these see the data, in whatever unit it has
        spread = float(whitener.spread.max())
        if not spread > 0:
            continue
        sizes[layer.weight] = max(norms[layer.weight], floors[layer.weight] / spread)
        if layer.bias is not None:
            sizes[layer.bias] = max(sizes[layer.bias], sizes[layer.weight] * spread)
    return sizes


def _units(weight: Tensor) -> int:
    return len(weight) if weight.dim() else 1
