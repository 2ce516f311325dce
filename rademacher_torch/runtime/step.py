"""An adapter made from the user's own step: the outputs and targets are those that it hands to its loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.runtime.interception import (
    KNOWN_LOSSES,
    Interceptor,
    LossCall,
    Scored,
    Step,
    StepTrace,
    are_close,
)

_CLEARLY_HEAVIER = 1.01


@dataclass(frozen=True)
class StepAdapter:
    """Gives one row for each example, with any classes in the last dimension.

    Attributes:
        number: Which of the step's losses is read, counting from 0.
        is_swapped: The step passes the targets first, which a symmetric loss allows.
        is_regression: The targets are values, and NaN where they do not count. Labels get ``ignore_index`` there.
        is_time_major: Flattened outputs run through the examples before they move on to the next position.
    """

    step: Step
    number: int
    function: Callable[..., Tensor]
    layout: BatchLayout
    is_swapped: bool
    is_regression: bool
    is_time_major: bool
    ignore_index: int

    @property
    def scored(self) -> Scored:
        return KNOWN_LOSSES[self.function]

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        count = self.layout.count(batch)
        interceptor = Interceptor(self.number)
        interceptor.run(self.step, model, batch)
        if len(interceptor.calls) <= self.number or interceptor.calls[self.number].function is not self.function:
            raise interceptor.error or ValueError(f"The step did not call {self.function.__name__} on this batch.")
        call = interceptor.calls[self.number]
        outputs, targets = (call.targets, call.outputs) if self.is_swapped else (call.outputs, call.targets)
        selection = interceptor.selections.get(id(outputs))
        outputs, targets = self._marked(outputs, targets, call, interceptor.counted(call))
        if selection is not None:  # the step took outputs[mask], which no longer shows whose they are
            _, outputs, mask = selection
            everywhere = targets.new_full((*mask.shape, *targets.shape[1:]), self._skipped)
            targets = everywhere.index_put((mask,), targets)
            outputs = self._as_predicted(outputs)
        return self._by_example(outputs, targets, count)

    def is_counted(self, targets: Tensor) -> Tensor:
        return ~targets.isnan() if self.is_regression else targets != self.ignore_index

    @property
    def _skipped(self) -> float:
        return math.nan if self.is_regression else self.ignore_index

    def _as_predicted(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() if self.is_regression and self.scored is Scored.LOGITS else outputs

    def _marked(
        self, outputs: Tensor, targets: Tensor, call: LossCall, counted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """With hard labels, and with a mark on each target that the step leaves out."""
        if self.scored is Scored.CLASSES:
            outputs = torch.atleast_2d(outputs).movedim(1, -1)
            if targets.is_floating_point():  # class probabilities, as from mixup
                targets = torch.atleast_2d(targets).argmax(1)
            targets = targets.reshape(outputs.shape[:-1]).long()
            is_ignored = targets == call.options.get("ignore_index", self.ignore_index)
            targets = targets.masked_fill(is_ignored, self.ignore_index)
        else:
            outputs = self._as_predicted(outputs)
            is_alike = targets.numel() == outputs.numel()
            targets = (targets.reshape(outputs.shape) if is_alike else targets.expand_as(outputs)).detach()
            targets = targets.to(torch.promote_types(targets.dtype, torch.float32))
            if not self.is_regression:
                targets = targets.round()
            if call.options.get("weight") is not None:
                targets = targets.masked_fill(call.options["weight"] == 0, self._skipped)
        if counted is not None and counted.numel() == targets.numel():
            targets = targets.masked_fill(~counted.reshape(targets.shape), self._skipped)
        return outputs, targets

    def _by_example(self, outputs: Tensor, targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if targets.shape[:1] == (count,) and not self.is_time_major:
            return outputs, targets
        if targets.numel() % count:
            raise ValueError(
                f"The {targets.numel()} predictions that the step scores cannot be divided among its {count} examples."
            )
        classes = outputs.shape[targets.dim() :]
        if not self.is_time_major:
            return outputs.reshape(count, -1, *classes), targets.reshape(count, -1)
        width = math.prod(targets.shape[2:] if targets.shape[1:2] == (count,) else targets.shape[1:])
        outputs = outputs.reshape(-1, count, width, *classes).transpose(0, 1).flatten(1, 2)
        return outputs, targets.reshape(-1, count, width).transpose(0, 1).flatten(1)


def has_labels(call: LossCall) -> bool:
    """Binary cross-entropy also serves autoencoders, whose targets are no labels."""
    scored = KNOWN_LOSSES[call.function]
    if scored in (Scored.CLASSES, Scored.VALUES):
        return scored is Scored.CLASSES
    values = call.targets[call.targets.isfinite()].unique()
    return len(values[values != values.round()]) <= 2  # smoothed labels have two


def main_loss(trace: StepTrace, forward_outputs: list[Tensor]) -> LossCall:
    """Narrows the step's losses down to one, by each test in turn that any of them passes."""
    tests: list[Callable[[LossCall], bool]] = [
        lambda call: trace.is_from_weights(call.outputs) != trace.is_from_weights(call.targets),
        lambda call: any(are_close(call.outputs, outputs) for outputs in forward_outputs),
        has_labels,
    ]
    calls = trace.calls
    for test in tests:
        calls = list(filter(test, calls)) or calls
    if all(are_close(call.outputs, calls[0].outputs) and are_close(call.targets, calls[0].targets) for call in calls):
        return calls[0]
    weights = trace.weights_in_total(calls) or [0.0] * len(calls)
    heaviest, second = sorted(weights, reverse=True)[:2]
    if heaviest > _CLEARLY_HEAVIER * second:
        return calls[weights.index(heaviest)]
    names = ", ".join(call.function.__name__ for call in calls)
    raise ValueError(f"The step calls several losses of equal standing ({names}), and a bound is about one.")
