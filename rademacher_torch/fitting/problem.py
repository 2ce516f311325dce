"""A model, an objective and a sample, arranged for a fast search."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from rademacher_torch.access.batches import Batch, size_in_bytes, tensors
from rademacher_torch.access.checks import check_finite, graph_nodes
from rademacher_torch.access.cost import PER_BYTE, PER_CALL, Cost
from rademacher_torch.access.examples import Examples
from rademacher_torch.access.reader import Reader
from rademacher_torch.access.team import SOLO, Team
from rademacher_torch.access.weights import trainable
from rademacher_torch.fitting.objectives import Objective, Phase
from rademacher_torch.fitting.stacking import Mode, Stack, StackedModel, unstack
from rademacher_torch.fitting.steps import Ball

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
class Piece:
    """The examples of one forward pass, on the model's device."""

    batch: Batch
    rows: slice


class Problem:
    """``reader`` is float32 or wider. The ranks of ``team`` split every pass and hold the same weights."""

    def __init__(self, reader: Reader, plan: Plan, ball: Ball, examples: Examples, team: Team = SOLO) -> None:
        self.reader, self.plan, self.ball, self.examples, self.team = reader, plan, ball, examples, team
        self.model = StackedModel(reader)
        self.own = {name: weight.detach() for name, weight in trainable(reader.model).items()}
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
        self._pieces: dict[int, list[Piece]] = {}
        self._targets: dict[int, Tensor] = {}
        self._room = _HELD_BYTES
        self.first = Piece(*self._first_piece())
        self.exact = self._allowed(Mode(keeps_inputs=self._keeps_inputs()), "channels_last", self._has_images())

    def fast_mode(self, draws: int) -> Mode:
        """How to take steps. Values are always taken in the mode ``exact``."""
        if draws > 1 and (stacked := self._allowed(replace(self.exact, channels_last=False), "vmap", True)).vmap:
            return stacked
        cost = self.plan.cost
        is_heavy = cost.forward_flops > 20 * cost.activation_bytes and cost.forward_flops * len(self.chunks[0]) > 2e7
        is_plain_cpu = self.reader.device.type == "cpu" and self.reader.dtype == torch.float32
        return self._allowed(
            self.exact, "bfloat16", is_heavy and is_plain_cpu and torch.cpu._is_avx512_bf16_supported()
        )

    @torch.no_grad()
    def values(self, shifts: Stack, mode: Mode | None = None) -> Tensor:
        """``f(x_i)``, of shape (draws, m), for real members of the class."""
        weights = self.ball.weights(shifts)
        for name in self.plan.head:
            weights[name] *= _SHARPEN
        draws = unstack(weights)
        values = torch.zeros(len(draws), len(self.examples), dtype=self.reader.dtype, device=self.reader.device)
        for number in range(len(self.chunks)):
            for piece in self.pieces(number):
                results = [self.model.one(draw, piece.batch, mode or self.exact) for draw in draws]
                if piece.rows.start not in self._targets:
                    if not results[0][0].isfinite().all():
                        check_finite(piece.batch, results[0][1])
                    self._targets[piece.rows.start] = self.plan.objective.prepare(*results[0])
                outputs = torch.stack([outputs for outputs, _ in results])
                values[:, piece.rows] = self.plan.objective.values(outputs, self._targets[piece.rows.start])
        return self.team.sum(values)

    def descents(self, shifts: Stack, noise: Tensor, step: int, phase: Phase, mode: Mode) -> Stack:
        """Minus the surrogate's gradient on this step's minibatch. ``values`` must have read the targets."""
        weights = {name: weight.requires_grad_() for name, weight in self.ball.weights(shifts).items()}
        for piece in self.pieces(step % len(self.chunks)):
            outputs = self.model(weights, piece.batch, mode)
            terms = self.plan.objective.surrogate(outputs, self.targets(piece), noise[:, piece.rows], phase)
            terms.backward(torch.full_like(terms, -1))
        return {name: self.team.sum(torch.zeros_like(w) if w.grad is None else w.grad) for name, w in weights.items()}

    def targets(self, piece: Piece) -> Tensor:
        return self._targets[piece.rows.start]

    def pieces(self, number: int) -> Iterator[Piece]:
        """This rank's share of a minibatch."""
        if number in self._pieces:
            yield from self._pieces[number]
            return
        chunk, held = self.chunks[number], []
        for _, share in self.team.mine(chunk.split(math.ceil(len(chunk) / self.team.size))):
            start = share.start - self.examples.start
            for batch, count in share.counted_batches(self._piece_size()):
                piece = Piece(self.reader.place(batch), slice(start, start + count))
                start, self._room = start + count, self._room - size_in_bytes(piece.batch)
                held += [piece] * (self._room >= 0)
                yield piece
        if self._room >= 0:
            self._pieces[number] = held

    def _piece_size(self) -> int:
        return max(1, min(self.plan.cost.fast_batch, self.plan.cost.largest_batch // self.stack))

    def _first_piece(self) -> tuple[Batch, slice]:
        batch, count = next(self.examples[:1024].counted_batches(min(self._piece_size(), len(self.chunks[0]))))
        return self.reader.place(batch), slice(0, count)

    def _few(self) -> Batch:
        return self.reader.place(next(self.examples[:8].batches()))

    def _has_images(self) -> bool:
        return any(isinstance(module, nn.Conv2d) for module in self.reader.model.modules())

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
            batch = self.reader.place(next(self.examples[:8].batches()), copy=True)
            versions = [tensor._version for tensor in tensors(batch)]
            outputs, _ = self.model.one({name: w.clone().requires_grad_() for name, w in self.own.items()}, batch, mode)
            names = {id(weight): name for name, weight in trainable(self.reader.model).items()}
            for node in graph_nodes(outputs):
                if id(getattr(node, "variable", None)) in names:
                    raise ValueError(
                        f"The model reads {names[id(node.variable)]!r} through a plain list or a stored reference, so "
                        "the fit cannot vary it. Read it from its module, or keep it in an nn.ParameterList."
                    )
            self.plan.allowed[mode] = versions == [tensor._version for tensor in tensors(batch)]
        return self.plan.allowed[mode]
