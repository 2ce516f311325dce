"""Brings the many shapes of outputs and labels to one: (examples, positions, classes) and (examples, positions)."""

import torch
from torch import Tensor

IGNORED = -1
INVALID = -2
_SUM_TOLERANCE = 1e-2


def shapes(outputs: Tensor, targets: Tensor) -> str:
    return f"outputs {tuple(outputs.shape)} and targets {tuple(targets.shape)}"


def find_class_dim(outputs: Tensor, targets: Tensor) -> int | None:
    """The dimension of ``outputs`` that runs over classes, or None where each position has one logit."""
    if outputs.dim() == 2 and outputs.shape[1] > 1:
        return 1
    if outputs.numel() == targets.numel():
        return None
    positions = [size for size in targets.shape[1:] if size != 1]
    fitting = [
        dim
        for dim in dict.fromkeys((1, outputs.dim() - 1))
        if dim > 0 and [size for d, size in enumerate(outputs.shape) if d not in (0, dim) and size != 1] == positions
    ]
    if not fitting:
        raise ValueError(
            f"{shapes(outputs, targets)} do not match. Expected outputs (N, K) with targets (N,), (N, K, ...) with "
            "(N, ...), or (N, T, K) with (N, T). Reshape them in a predict adapter."
        )
    if len(fitting) > 1:
        raise ValueError(
            f"With {shapes(outputs, targets)}, either of two dimensions could hold the classes. "
            "Say which, as in loss=SoftError(class_dim=-1)."
        )
    return fitting[0]


def as_scores(outputs: Tensor, class_dim: int | None) -> Tensor:
    if class_dim is None:
        return outputs.reshape(len(outputs), -1, 1)
    return outputs.movedim(class_dim, -1).reshape(len(outputs), -1, outputs.shape[class_dim])


def are_distributions(rows: Tensor) -> Tensor:
    return (rows >= 0).all(-1) & ((rows.sum(-1) - 1).abs() < _SUM_TOLERANCE)


def read_labels(outputs: Tensor, targets: Tensor, class_dim: int | None, ignore_index: int) -> Tensor:
    """Class indices of shape (examples, positions), or ``IGNORED`` or ``INVALID``. It never synchronises a device."""
    columns = 1 if class_dim is None else outputs.shape[class_dim]
    targets = targets.to(outputs.device)
    if columns > 1 and targets.shape == outputs.shape:
        hot = as_scores(targets, class_dim).float()
        is_one_hot = ((hot == 0) | (hot.abs() == 1)).all(-1) & ((hot == 1).sum(-1) == 1)
        is_soft = are_distributions(hot)  # as from mixup
        return hot.argmax(-1).masked_fill(~(is_one_hot | is_soft), INVALID)
    if targets.numel() * columns != outputs.numel():
        raise ValueError(f"{shapes(outputs, targets)} do not match. Give one label for each prediction.")
    targets = targets.reshape(len(targets), -1)
    labels = targets.long()
    is_ignored = labels == ignore_index
    is_whole = labels == targets
    if columns <= 2:  # -1 and +1
        labels = labels.masked_fill((labels == -1) & (labels != 0).all(), 0)
    is_valid = is_whole & (labels >= 0) & (labels < max(columns, 2))
    return labels.masked_fill(~is_valid, INVALID).masked_fill(is_ignored & is_whole, IGNORED)


def as_labels(outputs: Tensor, targets: Tensor, class_dim: int | None, ignore_index: int) -> Tensor:
    """``read_labels``, refusing targets that are no labels for these outputs."""
    labels = read_labels(outputs, targets, class_dim, ignore_index)
    if (labels == INVALID).any():
        raise ValueError(_why_invalid(outputs, targets, labels, 1 if class_dim is None else outputs.shape[class_dim]))
    return labels


def _why_invalid(outputs: Tensor, targets: Tensor, labels: Tensor, columns: int) -> str:
    classes = max(columns, 2)
    if targets.is_floating_point() and targets.isnan().any():
        return "The targets contain NaN. Remove those examples, or mark them with ignore_index."
    if targets.is_floating_point() and not torch.equal(targets, targets.round()):
        return (
            "The targets are continuous, and this loss takes class labels. For regression pass "
            "loss=ClippedSquaredError(max_error)."
        )
    if columns > 1 and targets.shape == outputs.shape:
        return (
            f"{shapes(outputs, targets)} have the same shape, but the targets are not one-hot. For multi-hot "
            "targets pass loss=MultiLabelError(); for regression, loss=ClippedSquaredError(max_error)."
        )
    wrong = targets.to(labels.device).reshape(labels.shape)[labels == INVALID]
    found = f"Found the label {int(wrong[0])} where the outputs {tuple(outputs.shape)} allow 0 to {classes - 1}"
    if (wrong == classes).all() and not (labels == 0).any():
        return f"{found}, and no label 0. If the labels count from 1, subtract 1."
    return (
        f"{found}{' (or -1 and +1)' if classes == 2 else ''}. If it marks positions to skip, pass it as the loss's "
        "ignore_index; for regression pass loss=ClippedSquaredError(max_error)."
    )


def mean_over_positions(values: Tensor, counted: Tensor) -> Tensor:
    """Averages the last dimension where ``counted``. An example with nothing to predict has no loss."""
    return values.where(counted, 0).sum(-1) / counted.sum(-1).clamp_min(1)
