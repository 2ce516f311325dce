"""The first-batch check: refuses a model, batch or loss that would give a wrong number."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rademacher_torch.data import batches
from rademacher_torch.data.batches import Batch
from rademacher_torch.data.examples import Examples
from rademacher_torch.losses import Loss, MarginLoss, MultiLabelError, SoftError, check_loss, per_example
from rademacher_torch.runtime.adapters import adapter_help, default_predict
from rademacher_torch.runtime.copying import is_out_of_memory
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.runtime.replica import ModelReplica, with_rows

PROBE_SIZE = 32
_SHAPE_ONLY = ("View", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Permute", "Clone", "ToCopy", "Clamp")
_AVERAGING = ("Mean", "Sum", "Stack", "Add", "Div")


@dataclass(frozen=True)
class Task:
    """What the first batch showed. ``classes`` is None unless the loss is a classification loss."""

    loss: Loss
    classes: int | None = None
    positions: int = 1

    def __str__(self) -> str:
        name = getattr(self.loss, "__name__", type(self.loss).__name__)
        if isinstance(self.loss, MultiLabelError):
            return f"multi-label classification with {self.positions} labels, loss {name}"
        if self.classes is None:
            return f"{'regression' if name == 'ClippedSquaredError' else 'custom task'}, loss {name}"
        return f"{'per-position ' * (self.positions > 1)}classification with {self.classes} classes, loss {name}"


def check_finite(batch: Batch, targets: Tensor | None = None) -> None:
    """Refuses NaN and infinity in a batch. The loss judges the ``targets``, where NaN may be a mask."""
    for tensor in batches.tensors(batch):
        if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
            if targets is not None and tensor.numel() == targets.numel() and targets.isnan().any():
                continue
            raise ValueError(
                f"The data contains NaN or infinity, in {batches.describe(tensor)}. Remove or impute those values."
            )


def probe(replica: ModelReplica, examples: Examples, live: nn.Module | None = None) -> tuple[Tensor, Any]:
    """Runs the first examples, checks how the model was read, and returns their outputs and targets."""
    batch, count = next(examples[:PROBE_SIZE].counted_batches(min(PROBE_SIZE, examples.batch_size)))
    with buffers_kept(live), isolated():
        outputs, targets = _first_call(replica, batch, count)
        if count > 2:  # outputs left over from the live model's last batch may fit one size by chance
            _first_call(replica, *next(examples[: count - 1].counted_batches(count - 1)))
    if live is not None:
        own = {id(p) for p in live.parameters()}
        if any(id(getattr(node, "variable", None)) in own for node in graph_nodes(outputs)):
            raise ValueError(
                "The outputs were computed from the live model's weights, not from the private copy. A predict "
                "adapter must use its `model` argument, and forward must use `self`, not a captured reference."
            )
    if not outputs.isfinite().all():
        check_finite(batch, targets)
    elif count > 1 and batches.row_count(batch) == count:
        _check_batch_mates(replica, batch, outputs.detach())
    if replica.predict is default_predict and isinstance(batch, Mapping) and outputs.dim() == 3 and targets is not None:
        _check_not_next_token(replica, batch, outputs.detach(), targets)
    return outputs, targets


def check_task(replica: ModelReplica, examples: Examples, loss: Loss | None, live: nn.Module | None = None) -> Task:
    """``probe``, and then the checks of the loss, which defaults to ``SoftError``."""
    check_loss(loss)
    outputs, targets = probe(replica, examples, live)
    if not isinstance(targets, Tensor):
        batch = next(examples[:PROBE_SIZE].batches())
        raise ValueError(
            f"A loss needs targets as a tensor, and got {batches.describe(targets)}. {adapter_help(batch)}"
        )
    loss = SoftError() if loss is None else loss
    per_example(loss, outputs.detach(), targets)
    if not isinstance(loss, MarginLoss):
        return Task(loss)
    class_dim = loss.find_class_dim(outputs, targets)
    if loss.from_logits:
        check_logits(outputs, class_dim, f"Pass loss={type(loss).__name__}(from_logits=False)")
    columns = 1 if class_dim is None else outputs.shape[class_dim]
    if outputs.dim() > 2:  # a later batch may have as many tokens as classes
        loss = replace(loss, class_dim=class_dim)
    return Task(loss, max(columns, 2), outputs[0].numel() // columns)


def check_logits(outputs: Tensor, class_dim: int | None, remedy: str) -> None:
    values = outputs.detach()
    if not ((values >= 0) & (values <= 1)).all():
        return
    # Small logits can lie in [0, 1] by chance, so ask what produced them.
    node = outputs.grad_fn
    while (
        node is not None
        and any(kind in node.name() for kind in _SHAPE_ONLY + _AVERAGING)
        and "Addmm" not in node.name()
    ):
        node = node.next_functions[0][0]
    squashed = node is not None and node.name().startswith(("SigmoidBackward", "SoftmaxBackward"))
    if squashed or (class_dim is not None and len(values) > 1 and ((values.sum(class_dim) - 1).abs() < 1e-2).all()):
        raise ValueError(
            f"The outputs are probabilities, where logits are expected. {remedy}, or return the logits "
            "from a predict adapter."
        )


def _first_call(replica: ModelReplica, batch: Batch, count: int) -> tuple[Tensor, Any]:
    try:
        with replica.precision():
            result: Any = with_rows(replica.predict(replica.model, replica.place(batch, copy=True)), batch)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = f"{type(error).__name__}: {error}"
        raise ValueError(f"Could not run the model on the first batch ({reason}). {adapter_help(batch)}") from error
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise ValueError(
            f"predict must return (outputs, targets), got {batches.describe(result)}. {adapter_help(batch)}"
        )
    outputs, targets = result
    if not isinstance(outputs, Tensor):
        first = "model(x)[0]" if isinstance(outputs, (tuple, list)) else None
        raise ValueError(
            f"The outputs must be one tensor, got {batches.describe(outputs)}. {adapter_help(batch, first)}"
        )
    if outputs.dim() == 0 or len(outputs) != count:
        raise ValueError(
            f"The outputs {tuple(outputs.shape)} need one row for each of the {count} examples. Keep pixels and "
            f"tokens in later dimensions. Hooks that only store values do not run on the copy. {adapter_help(batch)}"
        )
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32)), targets


def _check_batch_mates(replica: ModelReplica, batch: Batch, outputs: Tensor) -> None:
    """Replaces the later examples by copies of another. The shapes stay, so kernels and rounding do too."""
    kept = len(outputs) // 2
    rows = torch.arange(len(outputs))
    with isolated():
        again = replica(batches.select_rows(batch, rows.clamp_max(kept - 1)))[0].detach()
    if again.shape != outputs.shape:  # the adapter pads to the longest example, so there is nothing to compare
        return
    rough = replica.dtype.itemsize < 4 or replica.precision is not ModelReplica.FULL_PRECISION
    if (again[:kept] - outputs[:kept]).abs().max() > (5e-2 if rough else 1e-3) * outputs.abs().max():
        raise ValueError(
            "An example's output depends on the other examples in its batch, so the loss is not a function of one "
            "example. Usual causes: BatchNorm with track_running_stats=False, normalising by the batch's own "
            "statistics, and a recurrent or attention layer without batch_first=True. Use fixed statistics, and "
            "keep examples in the first dimension."
        )


def _check_not_next_token(replica: ModelReplica, batch: Batch, logits: Tensor, labels: Tensor) -> None:
    """Causal language models shift the labels inside their own loss, which only that loss reveals."""
    if "input_ids" not in batch or labels.shape != logits.shape[:2] or labels.shape[1] < 2:
        return
    try:
        with torch.no_grad():
            own = replica.model(**replica.place(batch)).loss
    except (TypeError, AttributeError):  # it has no loss of its own
        return
    shifted, aligned = (F.cross_entropy(z.mT, y) for z, y in ((logits[:, :-1], labels[:, 1:]), (logits, labels)))
    if own is not None and (own - shifted).abs() < (own - aligned).abs():
        adapter = adapter_help(batch, "model(**batch).logits[:, :-1]", "y[:, 1:]")
        raise ValueError(f"The model predicts the next token, so logits and labels are one step apart. {adapter}")


def graph_nodes(outputs: Tensor) -> Iterator[Any]:
    seen, waiting = set(), [outputs.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield node


@contextmanager
def buffers_kept(live: nn.Module | None) -> Iterator[None]:
    """Undoes what user code, run on the library's behalf, does to the live model's running statistics."""
    saved = [] if live is None else [(b, b.clone()) for b in live.buffers() if not b.is_inference() and not b.is_sparse]
    try:
        yield
    finally:
        for buffer, value in saved:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)
