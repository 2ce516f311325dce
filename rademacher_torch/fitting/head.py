"""A free last layer: scaled up it turns any classification loss into the error rate, and it can be solved for."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch
from rademacher_torch.fitting.objectives import Phase
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.stacking import Mode, Stack, StackedModel, unstack
from rademacher_torch.fitting.whitening import find_layers, record_inputs
from rademacher_torch.runtime.replica import ModelReplica

_RIDGE = 1e-9  # of the features' mean square
_LINEARITY_TOLERANCE = 1e-4
_EXAMPLES_PER_FEATURE = 1.5  # beyond it, least squares fits too few labels to be worth solving


@torch.no_grad()
def find_head(replica: ModelReplica, radii: dict[str, float], batch: Batch, class_dim: int | None) -> tuple[str, ...]:
    """The weight and bias of the last layer, if they are free and doubling them doubles the margins."""
    if math.inf not in radii.values():
        return ()
    called = list(record_inputs(find_layers(replica.model), lambda: replica(batch)))
    if not called:
        return ()
    head = tuple(name for name in (called[-1].weight, called[-1].bias) if name is not None)
    if any(radii[name] < math.inf for name in head):
        return ()

    model = StackedModel(replica)
    batch = replica.place(batch)
    random_head = {name: torch.randn_like(model.own[name]) for name in head}  # a head of zeros would pass any test
    doubled_head = {name: 2 * weight for name, weight in random_head.items()}
    once, _ = model.one(model.own | random_head, batch, Mode())
    twice, _ = model.one(model.own | doubled_head, batch, Mode())
    excess = twice - 2 * once
    if class_dim is not None and once.shape[class_dim] > 1:  # a shift of all scores changes no margin
        excess -= excess.mean(class_dim, keepdim=True)
    return head if excess.norm() <= _LINEARITY_TOLERANCE * once.norm() else ()


@dataclass(frozen=True)
class HeadSolver:
    """Interpolates noise with the last layer alone.

    Attributes:
        outputs: The model's own, for their shape.
        inverse: Maps wanted scores to the layer's weights and bias. It is float64, and so on the host.
    """

    problem: Problem
    outputs: Tensor
    inverse: Tensor

    def solve(self, deltas: Stack, noise: Tensor) -> Stack:
        solution = self._wanted_scores(noise).mT @ self.inverse
        solution = solution.nan_to_num(0.0, 0.0, 0.0).to(self.outputs.dtype).to(self.outputs.device)
        solved = {name: delta.expand(len(noise), *delta.shape[1:]) for name, delta in deltas.items()}
        weight, *bias = self.problem.plan.head
        solved[weight] = solution[..., : deltas[weight].shape[-1]]
        if bias:
            solved[bias[0]] = solution[..., -1]
        return solved

    def _wanted_scores(self, noise: Tensor) -> Tensor:
        """At zero scores, the surrogate's slope says which way each score should go."""
        problem = self.problem
        zeros = self.outputs.new_zeros(len(noise), *self.outputs.shape)
        one = self.outputs.new_ones(1, 1)
        phase = Phase(progress=0.0, pull=one, sharpness=one)
        descent = problem.plan.objective.descent(zeros, problem.targets(problem.first), noise.to(zeros), phase)
        wanted = descent.cpu().double().reshape(*noise.shape, -1)
        return wanted / wanted.abs().amax((1, 2), keepdim=True)


@torch.no_grad()
def head_solver(problem: Problem, deltas: Stack) -> HeadSolver | None:
    """None unless the head is a linear layer with about as many inputs as there are examples."""
    head = problem.plan.head
    m = len(problem.examples)
    layer = next((layer for layer in find_layers(problem.replica.model) if layer.weight in head), None)
    if layer is None or not isinstance(layer.module, nn.Linear) or problem.ranks.size > 1:
        return None
    if m > _EXAMPLES_PER_FEATURE * (layer.module.in_features + 1) or problem.first.rows.stop < m:
        return None

    (weights,) = unstack(problem.ball.weights(deltas))
    results = []
    inputs = record_inputs([layer], lambda: results.append(problem.run(weights, problem.first)))
    outputs, _ = results[0]
    features = inputs[layer].tensor.cpu().double()
    if features.dim() != 2 or outputs.numel() != m * layer.module.out_features:
        return None
    if layer.bias is not None:
        features = nn.functional.pad(features, (0, 1), value=1.0)
    gram = features @ features.T
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + torch.finfo(gram.dtype).tiny)
    return HeadSolver(problem, outputs, torch.linalg.solve_ex(gram, features).result)
