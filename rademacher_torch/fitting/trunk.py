"""Finds the frozen parts of a model whose outputs can be reused, and what a pass costs without them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rademacher_torch.data.batches import Batch, tensors
from rademacher_torch.data.examples import Examples
from rademacher_torch.fitting.frozen import FrozenOutputs, Part, is_frozen, is_frozen_module, layers_of
from rademacher_torch.fitting.stacking import Mode, Stack, StackedModel
from rademacher_torch.runtime.cost import Cost
from rademacher_torch.runtime.memory import is_out_of_memory
from rademacher_torch.runtime.operations import can_intercept, intercepting, operands
from rademacher_torch.runtime.replica import ModelReplica

_TRIAL_EXAMPLES = 2
_TOLERANCE = 1e-5  # relative to the largest output
_DISTURBANCE = 0.1  # of each trainable weight, in the trial
_COPY_CALLS = 10  # what playing back one part costs, in operator calls


@dataclass(frozen=True)
class Trunk:
    """The parts to give to ``FrozenOutputs``.

    Attributes:
        bytes_per_example: Of their outputs.
        rest: The cost of a pass in which they are played back.
    """

    parts: tuple[Part, ...]
    bytes_per_example: float
    rest: Cost

    def cost(self, whole: Cost, examples: int, memory: int) -> Cost:
        """Of an average pass, when ``memory`` may not hold the outputs for all ``examples``."""
        kept = min(1.0, memory / (examples * self.bytes_per_example))

        def average(if_kept: float, otherwise: float) -> float:
            return kept * if_kept + (1 - kept) * otherwise

        return replace(
            whole,
            forward_flops=average(self.rest.forward_flops, whole.forward_flops),
            backward_flops=average(self.rest.backward_flops, whole.backward_flops),
            activation_bytes=average(self.rest.activation_bytes, whole.activation_bytes),
            calls=round(average(self.rest.calls, whole.calls)),
        )


def find_trunk(replica: ModelReplica, examples: Examples, cost: Cost) -> Trunk | None:
    """None if nothing can be reused. The parts are tried on a few examples, and split up if they fail."""
    if all(weight.requires_grad for weight in replica.model.parameters()) or not can_intercept():
        return None
    trial = _Trial(replica, examples)
    if not trial.can_tell:
        return None
    candidates = _candidates(replica.model)
    while candidates:
        frozen = FrozenOutputs(replica.model, candidates)
        model = StackedModel(replica, frozen)
        trial.record(model)
        parts = frozen.parts_used(_Trial.KEY)
        if not parts:
            return None
        if trial.plays_back_right(model):
            rest = trial.cost_of_playback(model, cost, len(parts))
            return Trunk(tuple(parts), max(frozen.nbytes, 1) / trial.recorded_examples, rest)
        candidates = [part for part in candidates if part not in parts]
    return None


def _candidates(model: nn.Module) -> list[Part]:
    """Every frozen module with weights. The frozen start of a sequence is one part, so that only its end is kept."""
    parts = []
    for name, module in model.named_modules():
        if is_frozen(model, Part(name)):
            parts.append(Part(name))
        elif isinstance(module, nn.Sequential) and _runs_in_turn(module):
            layers = next((number for number, layer in enumerate(module) if not is_frozen_module(layer)), len(module))
            parts.append(Part(name, layers))
    return [part for part in parts if _has_weights(layers_of(model, part))]


def _runs_in_turn(module: nn.Sequential) -> bool:
    return getattr(module.forward, "__func__", None) is nn.Sequential.forward


def _has_weights(layers: list[nn.Module]) -> bool:
    return any(weight.numel() for layer in layers for weight in layer.parameters())


class _Trial:
    """Plays one batch back after another has run, and under other weights. Side effects that matter then show."""

    KEY = "first"

    def __init__(self, replica: ModelReplica, examples: Examples) -> None:
        others = examples[_TRIAL_EXAMPLES : 2 * _TRIAL_EXAMPLES + 1]
        batch, self._count = next(examples[:_TRIAL_EXAMPLES].counted_batches())
        other, other_count = next((others if len(others) else examples[-1:]).counted_batches())
        self._batch: Batch = replica.place(batch)
        self._other: Batch = replica.place(other)
        self.recorded_examples = self._count + other_count
        model = StackedModel(replica)
        self._weights = _disturbed(model.own)
        with torch.no_grad():
            self._expected = tensors(model.one(self._weights, self._batch, Mode()))

    @property
    def can_tell(self) -> bool:
        """Outputs that are NaN would hide any difference."""
        outputs = self._expected[0]
        return not outputs.isnan().any()

    @torch.no_grad()
    def record(self, model: StackedModel) -> None:
        model.one(model.own, self._batch, Mode(), self.KEY)
        model.one(model.own, self._other, Mode(), "other")

    @torch.no_grad()
    def plays_back_right(self, model: StackedModel) -> bool:
        try:
            found = tensors(model.one(self._weights, self._batch, Mode(), self.KEY))
        except Exception as error:  # the model misses a side effect
            if is_out_of_memory(error):
                raise
            return False
        return len(found) == len(self._expected) and all(map(_is_close, found, self._expected))

    @torch.no_grad()
    def cost_of_playback(self, model: StackedModel, whole: Cost, parts: int) -> Cost:
        written = []

        def count(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            result = operation(*args, **kwargs)
            if not operation.is_view:
                written.append(sum(tensor.numel() * tensor.element_size() for tensor in operands([result])))
            return result

        with FlopCounterMode(display=False) as counter, intercepting(count):
            model.one(model.own, self._batch, Mode(), self.KEY)
        flops = counter.get_total_flops() / self._count or 2.0 * whole.weights  # fused kernels are not counted
        return replace(
            whole,
            forward_flops=flops,
            backward_flops=2 * flops,
            activation_bytes=max(sum(written) / self._count, 1.0),
            calls=len(written) + _COPY_CALLS * parts,
        )


def _disturbed(weights: Stack) -> Stack:
    """Weights of zero would hide what they multiply."""
    generator = torch.Generator().manual_seed(0)
    disturbed = {}
    for name, weight in weights.items():
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        disturbed[name] = weight + _DISTURBANCE * noise
    return disturbed


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return found.equal(expected)
    largest = float(expected.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
