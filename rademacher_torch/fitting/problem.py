"""A model, an objective and a sample, arranged for a fast search."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch, size_in_bytes, tensors
from rademacher_torch.data.examples import Examples
from rademacher_torch.fitting.objectives import Objective, Phase
from rademacher_torch.fitting.stacking import Mode, Stack, StackedModel, unstack
from rademacher_torch.fitting.steps import Ball
from rademacher_torch.runtime.cost import PER_BYTE, PER_CALL, Cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_finite, graph_nodes
from rademacher_torch.runtime.weights import trainable

_HELD_BYTES = 2**30  # a larger sample is read again on every pass
_STATE_COPIES = 8  # of the weights, for each draw
_CALLS_PER_TENSOR = 12
_SHARPEN = 2.0**12


@dataclass(frozen=True)
class Plan:
    """What stays the same from one sample to the next.

    Attributes:
        head: The tensors of a free last layer that scales the logits, if there is one.
        allowed: The faster modes that were tried on this model, with the verdict.
    """

    objective: Objective
    cost: Cost
    head: tuple[str, ...] = ()
    allowed: dict[Mode, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Microbatch:
    """The examples of one forward pass, on the model's device."""

    batch: Batch
    rows: slice


class Problem:
    """``replica`` is float32 or wider. The ``ranks`` split every pass and hold the same weights."""

    def __init__(
        self,
        replica: ModelReplica,
        plan: Plan,
        ball: Ball,
        examples: Examples,
        ranks: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.replica, self.plan, self.ball, self.examples, self.ranks = replica, plan, ball, examples, ranks
        self.model = StackedModel(replica)
        self.own = {name: weight.detach() for name, weight in trainable(replica.model).items()}
        cost, m = plan.cost, len(examples)
        per_example = cost.gradient(1) - cost.gradient(0)
        arithmetic = sum(w.numel() * 12 * min(len(w), w[0].numel(), 128) for w in self.own.values() if w.dim() > 1)
        calls = PER_CALL * (2 * cost.calls + _CALLS_PER_TENSOR * len(self.own) + 40)
        # A minibatch just large enough that the update is not most of a step.
        batch = min(4096, max(512, m / 12, 8 * (arithmetic + calls) / per_example))
        self.chunks = examples.split(math.ceil(m / max(1, round(m / batch))))
        rows = len(self.chunks[0])
        per_draw = rows * per_example + arithmetic + 20 * PER_BYTE * cost.weights
        self.step_work, self.step_overhead = per_draw, calls
        room = cost.memory / (rows * cost.activation_bytes + 4 * _STATE_COPIES * cost.weights)
        self.stack = max(1, int(min(room, 8 * calls / per_draw, 256)))
        self._microbatches: dict[int, list[Microbatch]] = {}
        self._targets: dict[int, Tensor] = {}
        self._room = _HELD_BYTES
        self.first = Microbatch(*self._first_microbatch())
        self.exact = self._allowed(Mode(keeps_inputs=self._keeps_inputs()), "channels_last", self._has_images())

    def fast_mode(self, draws: int) -> Mode:
        """How to take steps. Values are always taken in the mode ``exact``."""
        if draws > 1 and (stacked := self._allowed(replace(self.exact, channels_last=False), "vmap", True)).vmap:
            return stacked
        cost = self.plan.cost
        is_heavy = cost.forward_flops > 20 * cost.activation_bytes and cost.forward_flops * len(self.chunks[0]) > 2e7
        is_plain_cpu = self.replica.device.type == "cpu" and self.replica.dtype == torch.float32
        return self._allowed(
            self.exact, "bfloat16", is_heavy and is_plain_cpu and torch.cpu._is_avx512_bf16_supported()
        )

    @torch.no_grad()
    def values(self, deltas: Stack, mode: Mode | None = None) -> Tensor:
        """``f(x_i)``, of shape (draws, m), for real members of the class."""
        weights = self.ball.weights(deltas)
        for name in self.plan.head:
            weights[name] *= _SHARPEN
        draws = unstack(weights)
        values = torch.zeros(len(draws), len(self.examples), dtype=self.replica.dtype, device=self.replica.device)
        for number in range(len(self.chunks)):
            for microbatch in self.microbatches(number):
                results = [self.model.one(draw, microbatch.batch, mode or self.exact) for draw in draws]
                if microbatch.rows.start not in self._targets:
                    if not results[0][0].isfinite().all():
                        check_finite(microbatch.batch, results[0][1])
                    self._targets[microbatch.rows.start] = self.plan.objective.prepare(*results[0])
                outputs = torch.stack([outputs for outputs, _ in results])
                values[:, microbatch.rows] = self.plan.objective.values(outputs, self._targets[microbatch.rows.start])
        return self.ranks.sum(values)

    def descents(self, deltas: Stack, noise: Tensor, step: int, phase: Phase, mode: Mode) -> Stack:
        """Minus the surrogate's gradient on this step's minibatch. ``values`` must have read the targets."""
        weights = {name: weight.requires_grad_() for name, weight in self.ball.weights(deltas).items()}
        for microbatch in self.microbatches(step % len(self.chunks)):
            outputs = self.model(weights, microbatch.batch, mode)
            terms = self.plan.objective.surrogate(outputs, self.targets(microbatch), noise[:, microbatch.rows], phase)
            terms.backward(torch.full_like(terms, -1))
        return {name: self.ranks.sum(torch.zeros_like(w) if w.grad is None else w.grad) for name, w in weights.items()}

    def targets(self, microbatch: Microbatch) -> Tensor:
        return self._targets[microbatch.rows.start]

    def microbatches(self, number: int) -> Iterator[Microbatch]:
        """This rank's share of a minibatch."""
        if number in self._microbatches:
            yield from self._microbatches[number]
            return
        chunk, held = self.chunks[number], []
        for _, share in self.ranks.share(chunk.split(math.ceil(len(chunk) / self.ranks.size))):
            start = share.start - self.examples.start
            for batch, count in share.counted_batches(self._microbatch_size()):
                microbatch = Microbatch(self.replica.place(batch), slice(start, start + count))
                start, self._room = start + count, self._room - size_in_bytes(microbatch.batch)
                held += [microbatch] * (self._room >= 0)
                yield microbatch
        if self._room >= 0:
            self._microbatches[number] = held

    def _microbatch_size(self) -> int:
        return max(1, min(self.plan.cost.fast_batch, self.plan.cost.largest_batch // self.stack))

    def _first_microbatch(self) -> tuple[Batch, slice]:
        batch, count = next(self.examples[:1024].counted_batches(min(self._microbatch_size(), len(self.chunks[0]))))
        return self.replica.place(batch), slice(0, count)

    def _few(self) -> Batch:
        return self.replica.place(next(self.examples[:8].batches()))

    def _has_images(self) -> bool:
        return any(isinstance(module, nn.Conv2d) for module in self.replica.model.modules())

    def _allowed(self, mode: Mode, option: str, useful: bool) -> Mode:
        faster = replace(mode, **{option: True})
        useful = useful and bool(self.own)
        if useful and faster not in self.plan.allowed:
            self.plan.allowed[faster] = self.model.agrees(faster, self._few())
        return faster if useful and self.plan.allowed[faster] else mode

    def _keeps_inputs(self) -> bool:
        """Whether batches can be reused uncopied. Also refuses a model that gets around the substitute weights."""
        mode = Mode(keeps_inputs=True)
        if mode not in self.plan.allowed:
            batch = self.replica.place(next(self.examples[:8].batches()), copy=True)
            versions = [tensor._version for tensor in tensors(batch)]
            outputs, _ = self.model.one({name: w.clone().requires_grad_() for name, w in self.own.items()}, batch, mode)
            names = {id(weight): name for name, weight in trainable(self.replica.model).items()}
            for node in graph_nodes(outputs):
                if id(getattr(node, "variable", None)) in names:
                    raise ValueError(
                        f"The model reads {names[id(node.variable)]!r} through a plain list or a stored reference, so "
                        "the fit cannot vary it. Read it from its module, or keep it in an nn.ParameterList."
                    )
            self.plan.allowed[mode] = versions == [tensor._version for tensor in tensors(batch)]
        return self.plan.allowed[mode]
