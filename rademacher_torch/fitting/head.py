"""A free last layer: scaled up it turns any classification loss into the error rate, and it can be solved for."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch
from rademacher_torch.fitting.minibatches import Microbatch
from rademacher_torch.fitting.objectives import Phase
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.stacking import Mode, Stack, StackedModel, unstack
from rademacher_torch.fitting.whitening import find_layers, record_inputs
from rademacher_torch.runtime.cost import Cost
from rademacher_torch.runtime.replica import ModelReplica

_RIDGE = 1e-9  # of the features' mean square
_LINEARITY_TOLERANCE = 1e-4
_EXAMPLES_PER_FEATURE = 1.5  # beyond it, least squares fits too few labels to be worth solving
_ALWAYS_SOLVED = 1024  # examples; more are solved for only if that costs less than a short search
_SHORT_SEARCH = 16  # passes
_MOST_FEATURES = 2**24  # numbers, for all examples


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
        outputs: The model's own in each pass, for their shapes.
        inverse: Maps wanted scores to the layer's weights and bias. It is float64, and so on the host.
    """

    problem: Problem
    outputs: list[Tensor]
    inverse: Tensor

    def solve(self, deltas: Stack, noise: Tensor) -> Stack:
        solution = self._wanted_scores(noise).mT @ self.inverse
        solution = solution.nan_to_num(0.0, 0.0, 0.0).to(self.problem.replica.dtype).to(self.problem.replica.device)
        solved = {name: delta.expand(len(noise), *delta.shape[1:]) for name, delta in deltas.items()}
        weight, *bias = self.problem.plan.head
        solved[weight] = solution[..., : deltas[weight].shape[-1]]
        if bias:
            solved[bias[0]] = solution[..., -1]
        return solved

    def _wanted_scores(self, noise: Tensor) -> Tensor:
        """At zero scores, the surrogate's slope says which way each score should go."""
        problem = self.problem
        noise = noise.to(self.outputs[0])
        one = noise.new_ones(1, 1)
        phase = Phase(progress=0.0, pull=one, sharpness=one)
        parts = []
        for microbatch, outputs in zip(problem.minibatches, self.outputs, strict=True):
            zeros = outputs.new_zeros(len(noise), *outputs.shape)
            descent = problem.plan.objective.descent(
                zeros, problem.targets(microbatch), noise[:, microbatch.rows], phase
            )
            parts.append(descent.reshape(len(noise), len(outputs), -1))
        wanted = torch.cat(parts, dim=1).cpu().double()
        return wanted / wanted.abs().amax((1, 2), keepdim=True)


@torch.no_grad()
def head_solver(problem: Problem, deltas: Stack) -> HeadSolver | None:
    """None unless the head is a linear layer with about as many inputs as there are examples."""
    head = problem.plan.head
    m = len(problem.examples)
    layer = next((layer for layer in find_layers(problem.replica.model) if layer.weight in head), None)
    if layer is None or not isinstance(layer.module, nn.Linear) or problem.ranks.size > 1:
        return None
    if not _is_worth_solving(m, layer.module.in_features, problem.plan.cost):
        return None

    (weights,) = unstack(problem.ball.weights(deltas))
    outputs: list[Tensor] = []

    def run(microbatch: Microbatch) -> None:
        outputs.append(problem.run(weights, microbatch)[0])

    parts = []
    for microbatch in problem.minibatches:
        inputs = record_inputs([layer], partial(run, microbatch)).get(layer)
        count = len(outputs[-1])
        if inputs is None or inputs.tensor.shape != (count, layer.module.in_features):
            return None
        if outputs[-1].numel() != count * layer.module.out_features:
            return None
        parts.append(inputs.tensor.cpu().double())
    features = torch.cat(parts)
    if layer.bias is not None:
        features = nn.functional.pad(features, (0, 1), value=1.0)
    gram = features @ features.T
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + torch.finfo(gram.dtype).tiny)
    return HeadSolver(problem, outputs, torch.linalg.solve_ex(gram, features).result)


def _is_worth_solving(examples: int, features: int, cost: Cost) -> bool:
    if examples > _EXAMPLES_PER_FEATURE * (features + 1) or examples * features > _MOST_FEATURES:
        return False
    work = 2 * examples**2 * (2 * features + examples)
    return examples <= _ALWAYS_SOLVED or work <= _SHORT_SEARCH * cost.gradient(examples)
