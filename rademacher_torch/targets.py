"""Brings the many shapes of outputs and labels to one: (examples, positions, classes) and (examples, positions)."""

import torch
from torch import Tensor

IGNORED = -1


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


def as_labels(outputs: Tensor, targets: Tensor, class_dim: int | None, ignore_index: int) -> Tensor:
    """Class indices of shape (examples, positions), with ``IGNORED`` where a position does not count."""
    classes = 2 if class_dim is None else max(outputs.shape[class_dim], 2)
    if targets.is_floating_point() and not torch.equal(targets, targets.round()):
        if targets.isnan().any():
            raise ValueError("The targets contain NaN. Remove those examples, or mark them with ignore_index.")
        raise ValueError(
            "The targets are continuous, and this loss takes class labels. For regression pass "
            "loss=ClippedSquaredError(max_error); for soft labels return the hard ones from a predict adapter."
        )
    if class_dim is not None and outputs.shape[class_dim] > 1 and targets.shape == outputs.shape:
        hot = as_scores(targets, class_dim)
        if not (((hot == 0) | (hot.abs() == 1)).all() and ((hot == 1).sum(-1) == 1).all()):
            raise ValueError(
                f"{shapes(outputs, targets)} have the same shape, but the targets are not one-hot. For multi-hot "
                "targets pass loss=MultiLabelError(); for regression, loss=ClippedSquaredError(max_error)."
            )
        return (hot == 1).byte().argmax(-1)
    if targets.numel() * (1 if class_dim is None else outputs.shape[class_dim]) != outputs.numel():
        raise ValueError(f"{shapes(outputs, targets)} do not match. Give one label for each prediction.")
    labels = targets.reshape(len(targets), -1).long()
    ignored = labels == ignore_index
    if classes == 2 and not (labels == 0).any():
        labels = labels.where(labels != -1, 0)
    wrong = ~ignored & ((labels < 0) | (labels >= classes))
    if wrong.any():
        raise ValueError(
            f"Found the label {int(labels[wrong][0])} where the outputs {tuple(outputs.shape)} allow 0 to {classes - 1}"
            f"{' (or -1 and +1)' if classes == 2 else ''}. If it marks positions to skip, pass it as the loss's "
            "ignore_index; for regression pass loss=ClippedSquaredError(max_error)."
        )
    return labels.masked_fill(ignored, IGNORED)


def mean_over_positions(values: Tensor, counted: Tensor) -> Tensor:
    """Averages the last dimension where ``counted``. An example with nothing to predict has no loss."""
    return values.where(counted, 0).sum(-1) / counted.sum(-1).clamp_min(1)
