"""A free last layer: scaled up it turns any classification loss into the error rate, and it can be solved for."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch
from rademacher_torch.fitting.objectives import Phase
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.stacking import Mode, Stack, StackedModel
from rademacher_torch.fitting.whitening import find_layers, record_inputs
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import trainable

_RIDGE = 1e-9


@torch.no_grad()
def find_head(replica: ModelReplica, radii: dict[str, float], batch: Batch, class_dim: int | None) -> tuple[str, ...]:
    """The weight and bias of the last layer, if they are free and doubling them doubles the margins."""
    model, weights = StackedModel(replica), {name: w.detach() for name, w in trainable(replica.model).items()}
    called = record_inputs(find_layers(replica.model), lambda: replica(batch))
    head = tuple(name for layer in list(called)[-1:] for name in (layer.weight, layer.bias) if name)
    if not head or any(radii[name] < math.inf for name in head):
        return ()
    weights |= {name: torch.randn_like(weights[name]) for name in head}  # a head of zeros would pass any test
    once, twice = (
        model.one(weights | {name: factor * weights[name] for name in head}, replica.place(batch), Mode())[0]
        for factor in (1, 2)
    )
    excess = twice - 2 * once
    if class_dim is not None and once.shape[class_dim] > 1:
        excess -= excess.mean(class_dim, keepdim=True)
    return head if excess.norm() <= 1e-4 * once.norm() else ()


@dataclass(frozen=True)
class HeadSolver:
    """Interpolates noise with the last layer alone. ``inverse`` maps wanted scores to its weights and bias."""

    problem: Problem
    outputs: Tensor
    inverse: Tensor

    def solve(self, deltas: Stack, noise: Tensor) -> Stack:
        problem, one = self.problem, self.outputs.new_ones(1, 1)
        # At zero scores, the surrogate's slope says which way each score should go.
        zeros = self.outputs.new_zeros(len(noise), *self.outputs.shape).requires_grad_()
        surrogate = problem.plan.objective.surrogate(zeros, problem.targets(problem.first), noise, Phase(0.0, one, one))
        wanted = -torch.autograd.grad(surrogate.sum(), zeros)[0].double().reshape(*noise.shape, -1)
        solution = (wanted / wanted.abs().amax((1, 2), keepdim=True)).mT @ self.inverse
        solution = solution.nan_to_num(0.0, 0.0, 0.0).to(self.outputs.dtype)
        parts = (solution[..., : deltas[problem.plan.head[0]].shape[-1]], solution[..., -1])
        stacked = {name: delta.expand(len(noise), *delta.shape[1:]) for name, delta in deltas.items()}
        return stacked | dict(zip(problem.plan.head, parts, strict=False))


def head_solver(problem: Problem, deltas: Stack) -> HeadSolver | None:
    """None unless the head is a linear layer with about as many inputs as there are examples."""
    head, microbatch, m = problem.plan.head, problem.first, len(problem.examples)
    layer = next((layer for layer in find_layers(problem.replica.model) if layer.weight in head), None)
    if layer is None or not isinstance(layer.module, nn.Linear) or problem.ranks.size > 1:
        return None
    if microbatch.rows.stop < m or m > 1.5 * (layer.module.in_features + 1):
        return None
    weights, results = problem.ball.weights({name: delta[0] for name, delta in deltas.items()}), []
    with torch.no_grad():
        inputs = record_inputs(
            [layer], lambda: results.append(problem.model.one(weights, microbatch.batch, problem.exact))
        )
    features, outputs = inputs[layer].double(), results[0][0]
    if features.dim() != 2 or outputs.numel() != m * layer.module.out_features:
        return None
    features = nn.functional.pad(features, (0, len(head) - 1), value=1.0)
    gram = features @ features.T
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-300)
    return HeadSolver(problem, outputs, torch.linalg.solve_ex(gram, features).result)
