"""What a model predicts, and the loss in [0, 1] by which that is scored."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rademacher_torch.losses import ClippedSquaredError, Loss, MarginLoss, MultiLabelError, ZeroOne, per_example
from rademacher_torch.targets import IGNORED, INVALID, as_scores, read_labels

_MAX_ERROR_IN_DEVIATIONS = 2.0
LOSS_OF_THE_MEAN = 1 / _MAX_ERROR_IN_DEVIATIONS**2  # at most, of always predicting the mean


@dataclass(frozen=True)
class Task:
    """What the first batch showed.

    Attributes:
        classes: None unless the targets are class labels.
        positions: How many labels an example has.
        source: Where the outputs and targets were read, if not from ``forward`` or an adapter.
        needs_scale: The loss has yet to take its scale from the training targets.
    """

    loss: Loss
    classes: int | None = None
    positions: int = 1
    source: str | None = None
    needs_scale: bool = False

    def __str__(self) -> str:
        name = getattr(self.loss, "__name__", type(self.loss).__name__)
        if isinstance(self.loss, MultiLabelError):
            kind = f"multi-label classification with {self.positions} labels"
        elif isinstance(self.loss, ClippedSquaredError):
            kind = "regression"
            name += "" if self.needs_scale else f"({self.loss.max_error:.3g})"
        elif self.classes is None:
            kind = "custom task"
        else:
            kind = f"{'per-position ' if self.positions > 1 else ''}classification with {self.classes} classes"
        return f"{kind}{f' (read from {self.source})' if self.source else ''}, loss {name}"

    def with_scale(self, scale: float) -> "Task":
        assert isinstance(self.loss, ClippedSquaredError)
        return replace(self, loss=replace(self.loss, max_error=scale), needs_scale=False)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each example: its loss, its error, its number of targets, its commonest label, its first prediction, and
        that label's share of its targets.

        With a loss of the library's it never synchronises a device. Where the loss itself would refuse the targets or
        the outputs, the example's loss is NaN.
        """
        loss = self.loss
        if isinstance(loss, MarginLoss):
            columns = _on_labels(loss, outputs, targets)
        elif isinstance(loss, ClippedSquaredError):
            columns = _on_values(loss, outputs, targets)
        else:
            losses = per_example(loss, outputs, targets)
            columns = (losses, 0 * losses, torch.ones_like(losses), 0 * losses, 0 * losses, 0 * losses)
        return torch.stack([column.to(outputs.dtype) for column in columns], 1)


def _on_labels(loss: MarginLoss, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    class_dim = loss.find_class_dim(outputs, targets)
    scores = as_scores(outputs, class_dim)
    labels = read_labels(outputs, loss.marked(targets), class_dim, loss.ignore_index)
    is_refused = (labels == INVALID).any(1)
    if not loss.from_logits:
        is_refused |= ((scores < 0) | (scores > 1)).flatten(1).any(1)
    losses = loss.of_scores(scores, labels).masked_fill(is_refused, math.nan)
    errors = loss.of_scores(scores, labels, ZeroOne())
    counted = (labels != IGNORED).sum(1)
    classes = max(scores.shape[-1], 2)
    counts = labels.new_zeros(len(labels), classes).scatter_add(1, labels.clamp_min(0), (labels >= 0).long())
    most, commonest = counts.max(1)
    prediction = _predicted_class(loss.as_logits(scores[:, 0]))
    return losses, errors, counted, commonest, prediction, most / counted.clamp_min(1)


def _on_values(loss: ClippedSquaredError, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """The error and the classes mean something only for 0/1 or one-hot targets."""
    losses = replace(loss, skips_nan=True)(outputs, targets)
    targets = targets.to(outputs).reshape(len(outputs), -1)
    outputs = outputs.reshape(targets.shape)
    is_refused = targets.isinf().any(1) if loss.skips_nan else ~targets.isfinite().all(1)
    label = _predicted_class(targets - 0.5)
    prediction = _predicted_class(outputs - 0.5)
    errors = (label != prediction) | outputs.isnan().any(1)
    counted = (~targets.isnan()).sum(1)
    return losses.masked_fill(is_refused, math.nan), errors, counted, label, prediction, torch.ones_like(losses)


def _predicted_class(logits: Tensor) -> Tensor:
    return (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)


def regression_scale(targets: list[Tensor]) -> float:
    """From the spread of each output's targets around their own mean, or of all where the shapes vary."""
    if len({part.shape[1:] for part in targets}) > 1:
        targets = [part.reshape(-1, 1) for part in targets]
    values = torch.cat(targets).cpu().double()
    deviation = float((values - values.nanmean(0)).square().nanmean().sqrt())
    return _MAX_ERROR_IN_DEVIATIONS * deviation if deviation > 0 else 1.0
