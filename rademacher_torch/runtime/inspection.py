"""Finds out, from a loader's first batch, how to read the model: its adapter, its task and the batch's layout."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rademacher_torch.data import batches
from rademacher_torch.data.batches import Batch
from rademacher_torch.data.fingerprints import likely_inputs
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.losses import ClippedSquaredError, Loss, MarginLoss, MultiLabelError, SoftError
from rademacher_torch.runtime.adapters import Predict, default_predict, takes_labels
from rademacher_torch.runtime.advice import UnreadableError, advice
from rademacher_torch.runtime.interception import KNOWN_LOSSES, Scored, Step, StepTrace, are_close
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.step import StepAdapter, has_labels, main_loss
from rademacher_torch.runtime.task import Task
from rademacher_torch.runtime.validators import (
    PROBE_SIZE,
    buffers_kept,
    check_outputs,
    chooses_its_targets,
    classification_task,
    find_inputs,
    run_first,
    task_of,
)

_INSPECTED_ROWS = 32


class StepFailedError(ValueError):
    """The step itself raised, and ``forward`` could not stand in. It may need state that a later hook sets up."""


@dataclass(frozen=True)
class Reading:
    predict: Predict
    task: Task
    layout: BatchLayout


def inspect_batch(
    replica: ModelReplica,
    live: nn.Module,
    batch: Batch,
    expected: int | None,
    step: Step | None,
    predict: Predict | None,
    loss: Loss | None,
) -> Reading:
    """Reads the model on some rows of the batch, or on all of it where it cannot be cut. Call it under ``isolated``."""
    layout = BatchLayout.of(batch, expected)
    if layout.is_mixable and layout.count(batch) > _INSPECTED_ROWS:
        with suppress(ValueError):
            reading = _Inspection(replica, live, _spread(batch, _INSPECTED_ROWS), layout, loss).read(step, predict)
            if reading.layout.is_mixable:
                return reading
    return _Inspection(replica, live, batch, layout, loss).read(step, predict)


def _spread(batch: Batch, count: int) -> Batch:
    """Rows from all over a batch, which may be sorted."""
    total = batches.row_count(batch) or count
    return batches.select_rows(batch, torch.arange(count) * total // count)


@dataclass(frozen=True)
class _Inspection:
    replica: ModelReplica
    live: nn.Module
    batch: Batch
    layout: BatchLayout
    loss: Loss | None

    def read(self, step: Step | None, predict: Predict | None) -> Reading:
        """From ``predict``, else from the loss that ``step`` calls, else from ``forward``."""
        if step is None and isinstance(self.batch, Mapping) and "labels" in self.batch and takes_labels(self.live):
            step = _forward_with_labels
        trace = None
        try:
            with buffers_kept(self.live), torch.no_grad():
                if predict is not None or step is None:
                    return self._from_adapter(predict or default_predict)
                trace = self._trace(step)
                if trace.calls:
                    return self._from_step(step, trace)
                return self._from_forward(trace)
        except UnreadableError as error:
            with isolated():
                message = f"{error} {advice(self.replica, self.batch, self._count, trace)}"
            if trace is not None and trace.error is not None and not trace.calls:
                raise StepFailedError(f"The step raised {trace.error!r} on a copy of the model. {message}") from error
            raise ValueError(message) from error

    @property
    def _count(self) -> int:
        return self.layout.count(self.batch)

    def _trace(self, step: Step) -> StepTrace:
        with isolated(), self.replica.precision():
            return StepTrace(step, self.replica.model, self.replica.place(self.batch, copy=True))

    def _from_adapter(self, predict: Predict) -> Reading:
        replica = self.replica.reading(predict)
        outputs, targets, layout = self._checked(replica)
        return Reading(predict, task_of(replica, self.batch, outputs, targets, self.loss), layout)

    def _from_forward(self, trace: StepTrace) -> Reading:
        forward = self._trace(default_predict)
        if forward.error is None and not trace.includes(forward):
            raise UnreadableError(
                "The step calls no loss of torch.nn.functional, and does not compute what forward computes on the "
                "same batch: it preprocesses the inputs or evaluates other weights."
            )
        is_pair = isinstance(self.batch, (tuple, list)) and len(self.batch) == len(batches.tensors(self.batch)) == 2
        if is_pair and trace.made_scalar and trace.error is None and not trace.has_used(trace.batch[1]):
            raise UnreadableError(
                "The step computes its loss without the batch's labels, so they are not the targets. For an "
                "autoencoder, also pass loss=ClippedSquaredError(max_error)."
            )
        return self._from_adapter(default_predict)

    def _from_step(self, step: Step, trace: StepTrace) -> Reading:
        own_loss = self.loss is not None and not isinstance(self.loss, (MarginLoss, ClippedSquaredError))
        forward = self._forward_outputs() if own_loss or len(trace.calls) > 1 else []
        try:
            call = main_loss(trace, forward)
        except ValueError as error:
            raise UnreadableError(str(error)) from error
        if own_loss and len(forward) == 1 and are_close(forward[0], call.outputs):
            return self._from_adapter(default_predict)  # the user's loss was written for the shapes of forward
        is_regression = isinstance(self.loss, ClippedSquaredError) or not has_labels(call)
        adapter = StepAdapter(
            step,
            call.number,
            call.function,
            self.layout,
            is_swapped=trace.is_from_weights(call.targets) and not trace.is_from_weights(call.outputs),
            is_regression=is_regression and KNOWN_LOSSES[call.function] is not Scored.CLASSES,
            is_time_major=self.layout.dim == 1,
            ignore_index=getattr(self.loss, "ignore_index", SoftError.ignore_index),
        )
        try:
            outputs, targets, layout = self._checked(self.replica.reading(adapter))
        except ValueError as error:
            adapter = replace(adapter, is_time_major=not adapter.is_time_major)
            try:
                outputs, targets, layout = self._checked(self.replica.reading(adapter))
            except ValueError:
                raise error from error.__cause__
        if trace.may_choose_targets(call) and chooses_its_targets(
            self.replica.reading(adapter), self.batch, adapter.is_counted
        ):
            return self._on_all_examples(adapter, outputs, targets)
        source = call.function.__name__
        if len(trace.calls) > 1:
            source += f", loss {call.number + 1} of the step's {len(trace.calls)}"
        return Reading(adapter, replace(_task_of_step(adapter, outputs, targets, self.loss), source=source), layout)

    def _on_all_examples(self, adapter: StepAdapter, outputs: Tensor, targets: Tensor) -> Reading:
        """Through ``forward``, if that gives the step's outputs, and its labels wherever the step counts one."""
        with suppress(UnreadableError):
            all_outputs, labels = run_first(self.replica.reading(default_predict), self.batch, self._count)
            if adapter.scored is Scored.CLASSES and isinstance(labels, Tensor) and labels.shape == targets.shape:
                is_counted = adapter.is_counted(targets)
                if are_close(all_outputs, outputs) and are_close(labels[is_counted], targets[is_counted]):
                    return self._from_adapter(default_predict)
        raise UnreadableError(
            "The step's loss leaves out examples by what the model predicts, and a bound is about all."
        )

    def _forward_outputs(self) -> list[Tensor]:
        results: list[Any] = []
        self._trace(lambda model, batch: results.append(default_predict(model, batch)[0]))
        return batches.tensors(results)

    def _checked(self, replica: ModelReplica) -> tuple[Tensor, Any, BatchLayout]:
        """The outputs and targets of the whole batch, and its layout. The costlier checks take a few rows."""
        outputs, targets = run_first(replica, self.batch, self._count)
        if not self._is_mixable(replica):
            check_outputs(replica, self.batch, self._count, self.live)
            return outputs, targets, replace(self.layout, is_mixable=False, inputs=likely_inputs(self.batch))
        count = min(self._count, PROBE_SIZE)
        few = _spread(self.batch, count)
        inputs = find_inputs(replica, few, check_outputs(replica, few, count, self.live)[0])
        return outputs, targets, replace(self.layout, inputs=inputs)

    def _is_mixable(self, replica: ModelReplica) -> bool:
        """A step may need its batch sorted, or of one size. With one example there is no telling."""
        if not self.layout.is_mixable or self._count == 1:
            return False
        backwards = torch.arange(self._count - 1, 0, -1)
        try:
            run_first(replica, batches.select_rows(self.batch, backwards), len(backwards))
        except UnreadableError:
            return False
        return True


def _forward_with_labels(model: nn.Module, batch: Batch) -> object:
    """A Hugging Face model calls its own loss."""
    return model(**batch)


def _task_of_step(adapter: StepAdapter, outputs: Tensor, targets: Tensor, loss: Loss | None) -> Task:
    if isinstance(loss, ClippedSquaredError):
        return classification_task(replace(loss, skips_nan=True), outputs, targets)
    if loss is None and adapter.is_regression:
        task = classification_task(ClippedSquaredError(1.0, skips_nan=True), outputs, targets)
        return replace(task, classes=_classes_in_regression(targets), needs_scale=True)
    if loss is None:
        has_several_labels = adapter.scored is not Scored.CLASSES and outputs[0].numel() > 1
        loss = MultiLabelError() if has_several_labels else SoftError()
    if isinstance(loss, MarginLoss) and adapter.scored is not Scored.VALUES:
        loss = replace(loss, from_logits=adapter.scored is not Scored.PROBABILITIES)
        if adapter.scored is Scored.CLASSES:
            loss = replace(loss, class_dim=outputs.dim() - 1)
    return classification_task(loss, outputs, targets)


def _classes_in_regression(targets: Tensor) -> int | None:
    """A squared error on 0/1 or one-hot targets trains a classifier, which has an error rate."""
    rows = targets.reshape(len(targets), -1)
    if not ((rows == 0) | (rows == 1)).all():
        return None
    if rows.shape[1] == 1:
        return 2
    return rows.shape[1] if (rows.sum(1) == 1).all() else None
