"""The first-batch checks. Each refuses a model, batch or loss that would give a wrong number, and names the remedy."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rademacher_torch.data import batches
from rademacher_torch.data.batches import Batch
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.fingerprints import likely_inputs
from rademacher_torch.losses import Loss, MarginLoss, SoftError, check_loss, per_example
from rademacher_torch.runtime.adapters import default_predict
from rademacher_torch.runtime.advice import UnreadableError, advice
from rademacher_torch.runtime.interception import are_close
from rademacher_torch.runtime.memory import is_out_of_memory
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.runtime.replica import FULL_PRECISION, ModelReplica
from rademacher_torch.runtime.task import Task

PROBE_SIZE = 8
_TOLERANCE = 1e-3
_TOLERANCE_IN_HALF_PRECISION = 5e-2
_SHAKES = 4


def check_finite(batch: Batch, targets: Tensor | None = None) -> None:
    """Refuses NaN and infinity in a batch. The loss judges the ``targets``, where NaN may be a mask."""
    for tensor in batches.tensors(batch):
        if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
            if targets is not None and tensor.numel() == targets.numel() and targets.isnan().any():
                continue
            raise ValueError(
                f"The data contains NaN or infinity, in {batches.describe(tensor)}. Remove or impute those values."
            )


def first_batch(examples: Examples) -> tuple[Batch, int]:
    return next(examples[:PROBE_SIZE].counted_batches(min(PROBE_SIZE, examples.batch_size)))


def probe(replica: ModelReplica, examples: Examples, live: nn.Module | None = None) -> tuple[Tensor, Any]:
    """Runs the first examples, checks how the model was read, and returns their outputs and targets."""
    batch, count = first_batch(examples)
    with _advised(replica, batch, count):
        return check_outputs(replica, batch, count, live)


def check_task(replica: ModelReplica, examples: Examples, loss: Loss | None, live: nn.Module | None = None) -> Task:
    """``probe``, and then the checks of the loss, which defaults to ``SoftError``."""
    check_loss(loss)
    batch, count = first_batch(examples)
    with _advised(replica, batch, count):
        return task_of(replica, batch, *check_outputs(replica, batch, count, live), loss)


@contextmanager
def _advised(replica: ModelReplica, batch: Batch, count: int) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise ValueError(f"{error} {advice(replica, batch, count)}") from error


def check_outputs(replica: ModelReplica, batch: Batch, count: int, live: nn.Module | None) -> tuple[Tensor, Any]:
    """They must be one row for each example, from the replica's weights and that example alone."""
    has_rows = batches.row_count(batch) == count
    with buffers_kept(live), torch.no_grad():
        outputs, targets = run_first(replica, batch, count)
        if live is not None:
            _check_private(replica, batch, live)
        if not outputs.isfinite().all():
            check_finite(batch, targets)
        elif count > 1 and has_rows:
            _check_batch_mates(replica, batch, outputs)
        if replica.predict is default_predict and isinstance(batch, Mapping) and targets is not None:
            _check_not_next_token(replica, batch, outputs, targets)
    return outputs, targets


def task_of(replica: ModelReplica, batch: Batch, outputs: Tensor, targets: Any, loss: Loss | None) -> Task:
    if not isinstance(targets, Tensor):
        raise UnreadableError(f"A loss needs targets as a tensor, and got {batches.describe(targets)}.")
    task = classification_task(SoftError() if loss is None else loss, outputs, targets)
    if isinstance(task.loss, MarginLoss) and task.loss.from_logits:
        remedy = f"Pass loss={type(task.loss).__name__}(from_logits=False)"
        check_logits(replica, batch, outputs, remedy)
    return task


def classification_task(loss: Loss, outputs: Tensor, targets: Tensor) -> Task:
    """Tries the loss, and counts the classes if it is one for labels."""
    per_example(loss, outputs, targets)
    if not isinstance(loss, MarginLoss):
        return Task(loss)
    class_dim = loss.find_class_dim(outputs, targets)
    columns = 1 if class_dim is None else outputs.shape[class_dim]
    if outputs.dim() > 2:  # a later batch may have as many tokens as classes
        loss = replace(loss, class_dim=class_dim)
    return Task(loss, max(columns, 2), outputs[0].numel() // columns)


@torch.no_grad()
def check_logits(replica: ModelReplica, batch: Batch, outputs: Tensor, remedy: str) -> None:
    """Small logits can lie in [0, 1] by chance. Probabilities stay there whatever the weights."""
    if not _in_unit_interval(outputs) or not any(True for _ in replica.model.parameters()):
        return
    with isolated():
        if not all(_in_unit_interval(shaken(batch)[0].nan_to_num(0.5)) for shaken in _shaken(replica, _SHAKES)):
            return
    raise ValueError(
        f"The outputs are probabilities, where logits are expected. {remedy}, or return the logits from a predict "
        "adapter."
    )


@torch.no_grad()
def chooses_its_targets(replica: ModelReplica, batch: Batch, is_counted: Callable[[Tensor], Tensor]) -> bool:
    """A model that picks the examples on which it is scored would be certified on the easy ones alone."""
    with isolated():
        counted = is_counted(replica(batch)[1])
        for shaken in _shaken(replica, 1):
            with suppress(RuntimeError, ValueError):  # the step may refuse what such weights compute
                if not is_counted(shaken(batch)[1]).equal(counted):
                    return True
    return False


def _shaken(replica: ModelReplica, draws: int) -> Iterator[ModelReplica]:
    """A copy with large random weights, with their opposites, and at last with none."""
    shaken = ModelReplica(replica.model, replica.predict, replica.precision)
    weights = [weight.detach() for weight in shaken.model.parameters() if weight.is_floating_point()]
    changes: list[Callable[[Tensor], Tensor]] = [partial(Tensor.normal_, std=2.0), Tensor.neg_]
    for change in [*changes * draws, Tensor.zero_]:
        for weight in weights:
            change(weight)
        yield shaken


def _in_unit_interval(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def run_first(replica: ModelReplica, batch: Batch, count: int) -> tuple[Tensor, Any]:
    """Under the same seed every time, so that a random model gives outputs that can be compared."""
    is_recording = torch.is_grad_enabled()
    try:
        with isolated(), torch.set_grad_enabled(is_recording):
            outputs, targets = replica(batch)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UnreadableError(
            f"Could not run the model on the first batch ({type(error).__name__}: {error})."
        ) from error
    if outputs.dim() == 0 or len(outputs) != count:
        raise UnreadableError(
            f"The outputs {tuple(outputs.shape)} need one row for each of the {count} examples. Keep pixels and "
            "tokens in later dimensions."
        )
    return outputs, targets


@torch.no_grad()
def find_inputs(replica: ModelReplica, batch: Batch, outputs: Tensor) -> tuple[str, ...]:
    """The leaves that change the ``outputs`` when they alone are moved on by a row. An id or a label does not."""
    if isinstance(batch, batches.RowsOf):
        return ()
    inputs = []
    for name, leaf in batches.named_leaves(batch).items() if batches.row_count(batch) == len(outputs) else ():
        rolled = batches.select_rows(leaf, torch.arange(len(outputs)).roll(1))
        with suppress(UnreadableError):
            if not are_close(run_first(replica, batches.with_leaf(batch, name, rolled), len(outputs))[0], outputs):
                inputs.append(name)
    return tuple(inputs) or likely_inputs(batch)


def _check_private(replica: ModelReplica, batch: Batch, live: nn.Module) -> None:
    with torch.enable_grad():
        outputs = replica(batch)[0]
    own = {id(weight) for weight in live.parameters()}
    if any(id(getattr(node, "variable", None)) in own for node in graph_nodes(outputs)):
        raise ValueError(
            "The outputs were computed from the live model's weights, not from the private copy. A predict "
            "adapter must use its `model` argument, and forward must use `self`, not a captured reference."
        )


def _check_batch_mates(replica: ModelReplica, batch: Batch, outputs: Tensor) -> None:
    """Replaces the later examples by copies of another. The shapes stay, so kernels and rounding do too."""
    kept = len(outputs) // 2
    rows = torch.arange(len(outputs)).clamp_max(kept - 1)
    again, _ = run_first(replica, batches.select_rows(batch, rows), len(outputs))
    if again.shape != outputs.shape:  # the adapter pads to the longest example, so there is nothing to compare
        return
    is_rough = replica.dtype.itemsize < 4 or replica.precision is not FULL_PRECISION
    tolerance = _TOLERANCE_IN_HALF_PRECISION if is_rough else _TOLERANCE
    if (again[:kept] - outputs[:kept]).abs().max() > tolerance * outputs.abs().max():
        raise ValueError(
            "An example's output depends on the other examples in its batch, so the loss is not a function of one "
            "example. Usual causes: BatchNorm with track_running_stats=False, normalising by the batch's own "
            "statistics, and a recurrent or attention layer without batch_first=True. Use fixed statistics, and "
            "keep examples in the first dimension."
        )


def _check_not_next_token(replica: ModelReplica, batch: Batch, logits: Tensor, labels: Tensor) -> None:
    """Causal language models shift the labels inside their own loss, which only that loss reveals."""
    if "input_ids" not in batch or logits.dim() != 3 or labels.shape != logits.shape[:2] or labels.shape[1] < 2:
        return
    try:
        own = replica.model(**replica.place(batch)).loss
    except (TypeError, AttributeError):  # it has no loss of its own
        return
    shifted = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    aligned = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    if own is not None and (own - shifted).abs() < (own - aligned).abs():
        raise ValueError(
            "The model predicts the next token, so logits and labels are one step apart. Pass predict=predict:\n\n"
            "def predict(model, batch):\n"
            "    return model(**batch).logits[:, :-1], batch['labels'][:, 1:]\n"
        )


def graph_nodes(outputs: Tensor) -> Iterator[Any]:
    seen = set()
    waiting = [outputs.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield node


@contextmanager
def buffers_kept(live: nn.Module | None) -> Iterator[None]:
    """Undoes what an adapter that reaches the live model does to its running statistics, before it is refused."""
    buffers = [] if live is None else list(live.buffers())
    saved = [(buffer, buffer.clone()) for buffer in buffers if not buffer.is_inference() and not buffer.is_sparse]
    try:
        yield
    except ValueError:
        for buffer, value in saved:
            buffer.data.copy_(value)
        raise
