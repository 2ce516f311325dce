"""A model, an objective and a sample, arranged for a fast search."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rademacher_torch.data.examples import Examples
from rademacher_torch.fitting.frozen import FrozenOutputs
from rademacher_torch.fitting.minibatches import Microbatch, Minibatches
from rademacher_torch.fitting.modes import Modes
from rademacher_torch.fitting.objectives import Objective, Phase
from rademacher_torch.fitting.sizing import size_steps
from rademacher_torch.fitting.stacking import Mode, Stack, StackedModel, unstack
from rademacher_torch.fitting.steps import Ball
from rademacher_torch.fitting.trunk import Trunk
from rademacher_torch.runtime.cost import Cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_finite

_STUDIED_EXAMPLES = 1024
_STUDIED_PASSES = 4
_FROZEN_MEMORY = 4  # times that of a pass, so that it shrinks too when memory runs out
_SHARPEN = 2.0**12  # a free head is scaled up by this, which turns a classification loss into the error rate


@dataclass(frozen=True)
class Plan:
    """What stays the same from one sample to the next.

    Attributes:
        cost: Of the whole model.
        head: The tensors of a free last layer that scales the logits, if there is one.
        allowed: The faster modes that were tried on this model, with the verdict.
        trunk: The frozen parts that run only once on each example, if there are any.
    """

    objective: Objective
    cost: Cost
    head: tuple[str, ...] = ()
    allowed: dict[Mode, bool] = field(default_factory=dict)
    trunk: Trunk | None = None

    @property
    def frozen_memory(self) -> int:
        return _FROZEN_MEMORY * self.cost.memory

    def step_cost(self, examples: int) -> Cost:
        """Of every pass over a sample of this size but the first."""
        if self.trunk is None:
            return self.cost
        return self.trunk.cost(self.cost, examples, self.frozen_memory)


class Problem:
    """``replica`` is float32 or wider. The ``ranks`` split every pass and hold the same weights.

    Attributes:
        own: The model's own trainable weights.
        stack: How many draws are best fitted together.
    """

    def __init__(
        self,
        replica: ModelReplica,
        plan: Plan,
        ball: Ball,
        examples: Examples,
        ranks: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.replica = replica
        self.plan = plan
        self.ball = ball
        self.examples = examples
        self.ranks = ranks
        frozen = None
        if plan.trunk is not None:
            frozen = FrozenOutputs(replica.model, plan.trunk.parts, plan.frozen_memory)
        self.model = StackedModel(replica, frozen)
        self.own = self.model.own
        self._step_cost = plan.step_cost(len(examples))
        self.step_size = size_steps(self._step_cost, self.own, len(examples), plan.cost.fast_batch)
        self.stack = self.step_size.stack
        pass_size = max(1, min(plan.cost.fast_batch, self._step_cost.largest_batch // self.stack))
        self.minibatches = Minibatches(replica, examples, self.step_size.examples, pass_size, ranks)
        self._modes = Modes(self.model, examples, plan.allowed)
        self._targets: dict[int, Any] = {}

    @cached_property
    def studied(self) -> list[Microbatch]:
        """The examples on which the layers' inputs are studied: a few passes, or more if the trunk runs only once."""
        passes = self.minibatches.leading(_STUDIED_EXAMPLES)
        if self.plan.trunk is None:
            return list(itertools.islice(passes, _STUDIED_PASSES))
        return list(passes)

    @property
    def is_overparameterized(self) -> bool:
        """Whether more weights are free than there are examples, so that the class may well fit any labels."""
        free = sum(weight.numel() for name, weight in self.own.items() if self.ball.is_free(name))
        return free > len(self.examples)

    def fast_mode(self, draws: int) -> Mode:
        """How to take steps."""
        return self._modes.for_steps(draws, self._step_cost, self.step_size.examples)

    def run(self, weights: Stack, microbatch: Microbatch, mode: Mode | None = None) -> tuple[Tensor, Any]:
        """Outputs and targets under one draw's weights, by default in full precision."""
        return self.model.one(weights, microbatch.batch, mode or self._modes.exact, microbatch.key)

    @torch.no_grad()
    def values(self, deltas: Stack, mode: Mode | None = None) -> Tensor:
        """``f(x_i)`` for real members of the class, of shape (draws, m) and on the host."""
        weights = self.ball.weights(deltas)
        for name in self.plan.head:
            weights[name] = _SHARPEN * weights[name]
        draws = unstack(weights)
        values = torch.zeros(len(draws), len(self.examples), dtype=self.replica.dtype, device=self.replica.device)
        for microbatch in self.minibatches:
            results = [self.run(draw, microbatch, mode) for draw in draws]
            if microbatch.rows.start not in self._targets:
                self._read_targets(microbatch, *results[0])
            outputs = torch.stack([outputs for outputs, _ in results])
            values[:, microbatch.rows] = self.plan.objective.values(outputs, self.targets(microbatch))
        return self.ranks.sum(values).cpu()

    def descents(self, deltas: Stack, noise: Tensor, step: int, phase: Phase, mode: Mode) -> Stack:
        """Minus the surrogate's gradient on this step's minibatch. ``values`` must have read the targets."""
        weights = self.ball.weights(deltas)
        total: Stack = {}
        for microbatch in self.minibatches.share(step % len(self.minibatches)):
            slopes = partial(self._slopes, microbatch, noise, phase)
            for name, part in self.model.backward(weights, microbatch.batch, mode, slopes, microbatch.key).items():
                total[name] = total[name] + part if name in total else part
        if not total:  # more ranks than examples
            total = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        return _sum_over_ranks(total, self.ranks)

    def targets(self, microbatch: Microbatch) -> Any:
        """As the objective prepared them."""
        return self._targets[microbatch.rows.start]

    def _read_targets(self, microbatch: Microbatch, outputs: Tensor, targets: Any) -> None:
        if not outputs.isfinite().all():
            check_finite(microbatch.batch, targets)
        self._targets[microbatch.rows.start] = self.plan.objective.prepare(outputs, targets)

    def _slopes(self, microbatch: Microbatch, noise: Tensor, phase: Phase, outputs: Tensor, draws: slice) -> Tensor:
        targets = self.targets(microbatch)
        return self.plan.objective.descent(outputs, targets, noise[draws, microbatch.rows], phase.of(draws))


def _sum_over_ranks(stack: Stack, ranks: DistributedContext) -> Stack:
    """In one collective, however many tensors there are."""
    if ranks.size == 1:
        return stack
    flat = ranks.sum(torch.cat([tensor.flatten() for tensor in stack.values()]))
    parts = flat.split([tensor.numel() for tensor in stack.values()])
    return {
        name: part.view(tensor.shape).to(tensor.dtype)
        for (name, tensor), part in zip(stack.items(), parts, strict=True)
    }
