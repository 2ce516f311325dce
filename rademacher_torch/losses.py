"""Losses with one value in [0, 1] for each example.

Classification losses take logits or log-probabilities (``from_logits=False`` for probabilities) in one column or K,
with integer, 0/1, -1/+1 or one-hot labels. Pixels and tokens are averaged within each example. Ties and NaN outputs
count as errors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rademacher_torch.arguments import check_positive
from rademacher_torch.targets import IGNORED, as_labels, as_scores, find_class_dim, mean_over_positions, shapes

__all__ = ["ClippedCrossEntropy", "ClippedSquaredError", "MultiLabelError", "Ramp", "SoftError", "ZeroOne"]

Loss = Callable[[Tensor, Tensor], Tensor]


def _as_pair(outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
    outputs = torch.as_tensor(outputs)
    targets = torch.as_tensor(targets, device=outputs.device)
    if not (outputs.dim() and targets.dim() and len(outputs) == len(targets)):
        raise ValueError(f"{shapes(outputs, targets)} differ in length. Both need one row for each example.")
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32)), targets


@dataclass(frozen=True, kw_only=True)
class MarginLoss(ABC):
    """A loss that falls as the true label's score rises above its rivals'.

    Args:
        from_logits: False if the outputs are probabilities.
        ignore_index: The label of positions that do not count.
        class_dim: The dimension of the outputs that runs over classes. By default the shapes tell.
    """

    from_logits: bool = True
    ignore_index: int = -100
    class_dim: int | None = None

    soft_rival: ClassVar[bool] = False  # True: all rivals pooled by logsumexp, making the margin the log-odds

    @abstractmethod
    def of_margins(self, margins: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def lipschitz(self) -> float:
        """The Lipschitz constant in the margin."""

    @property
    def halfway(self) -> float:
        """The margin at which the loss is 1/2."""
        return 0.0

    def find_class_dim(self, outputs: Tensor, targets: Tensor) -> int | None:
        return find_class_dim(outputs, targets) if self.class_dim is None else self.class_dim

    def labels(self, outputs: Tensor, targets: Tensor, class_dim: int | None) -> Tensor:
        return as_labels(outputs, self.marked(targets), class_dim, self.ignore_index)

    def marked(self, targets: Tensor) -> Tensor:
        """The targets, with ``ignore_index`` wherever one does not count."""
        return targets

    def of_scores(self, scores: Tensor, labels: Tensor, shape: "MarginLoss | None" = None) -> Tensor:
        """Each example's value of this loss, or of another ``shape``. Like ``margins``, it checks nothing."""
        shape = shape or self
        values = shape.of_margins(self.margins(scores, labels, shape.soft_rival))
        return mean_over_positions(values.nan_to_num(1.0), labels != IGNORED)

    def as_logits(self, scores: Tensor) -> Tensor:
        if self.from_logits:
            return scores
        return scores.logit(1e-7) if scores.shape[-1] == 1 else scores.clamp_min(1e-30).log()

    def margins(self, scores: Tensor, labels: Tensor, soft_rival: bool) -> Tensor:
        """Margins (..., positions) of scores (..., positions, classes). Checks nothing, so it never synchronises."""
        scores = self.as_logits(scores)
        if scores.shape[-1] <= 2:
            difference = scores[..., 0] if scores.shape[-1] == 1 else scores[..., 1] - scores[..., 0]
            return difference * (2 * labels - 1).clamp_min(-1)
        index = labels.clamp_min(0).expand(scores.shape[:-1]).unsqueeze(-1)
        rivals = scores.scatter(-1, index, -math.inf)
        rival = rivals.logsumexp(-1) if soft_rival else rivals.amax(-1)
        return scores.gather(-1, index).squeeze(-1) - rival

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._apply(self, outputs, targets)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The share of each example's labels that are predicted wrongly."""
        return self._apply(ZeroOne(), outputs, targets)

    def _apply(self, shape: "MarginLoss", outputs: Tensor, targets: Tensor) -> Tensor:
        outputs, targets = _as_pair(outputs, targets)
        if not self.from_logits and ((outputs < 0) | (outputs > 1)).any():
            raise ValueError("from_logits=False, but some outputs lie outside [0, 1]. For logits, drop the argument.")
        class_dim = self.find_class_dim(outputs, targets)
        return self.of_scores(as_scores(outputs, class_dim), self.labels(outputs, targets, class_dim), shape)


@dataclass(frozen=True)
class ZeroOne(MarginLoss):
    """The error rate.

    >>> ZeroOne()(torch.tensor([[2.0, 1.0], [2.0, 1.0], [1.0, 1.0]]), torch.tensor([0, 1, 0]))
    tensor([0., 1., 1.])
    """

    @property
    def lipschitz(self) -> float:
        return math.inf

    def of_margins(self, margins: Tensor) -> Tensor:
        return (~(margins > 0)).to(margins.dtype)


@dataclass(frozen=True)
class SoftError(MarginLoss):
    """One minus the probability of the true label. The error rate is at most twice this."""

    soft_rival = True

    @property
    def lipschitz(self) -> float:
        return 0.25

    def of_margins(self, margins: Tensor) -> Tensor:
        return torch.sigmoid(-margins)


@dataclass(frozen=True)
class Ramp(MarginLoss):
    """1 for a wrong label, 0 for a lead of ``margin`` or more, linear between. The error rate is at most this."""

    margin: float = 1.0

    def __post_init__(self) -> None:
        check_positive("margin", self.margin)

    @property
    def lipschitz(self) -> float:
        return 1 / self.margin

    @property
    def halfway(self) -> float:
        return self.margin / 2

    def of_margins(self, margins: Tensor) -> Tensor:
        return (1 - margins / self.margin).clamp(0, 1)


@dataclass(frozen=True)
class ClippedCrossEntropy(MarginLoss):
    """``min(cross-entropy, max_loss) / max_loss``.

    Args:
        max_loss: Larger cross-entropies count as this.
    """

    max_loss: float

    soft_rival = True

    def __post_init__(self) -> None:
        check_positive("max_loss", self.max_loss)

    @property
    def lipschitz(self) -> float:
        return 1 / self.max_loss

    @property
    def halfway(self) -> float:
        return -self.max_loss / 2 - math.log(-math.expm1(-self.max_loss / 2))

    def of_margins(self, margins: Tensor) -> Tensor:
        return (F.softplus(-margins) / self.max_loss).clamp_max(1)


@dataclass(frozen=True)
class MultiLabelError(SoftError):
    """Soft error of one logit for each label, averaged over an example's labels. NaN targets are skipped."""

    def find_class_dim(self, outputs: Tensor, targets: Tensor) -> None:
        return None

    def marked(self, targets: Tensor) -> Tensor:
        return targets.float().nan_to_num(self.ignore_index) if targets.is_floating_point() else targets


@dataclass(frozen=True)
class ClippedSquaredError:
    """``min(1, (error / max_error)^2)``, averaged over an example's outputs.

    Args:
        max_error: Larger errors count as this.
        skips_nan: A NaN target marks an output that does not count. By default it is refused.
    """

    max_error: float
    skips_nan: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_positive("max_error", self.max_error)

    @property
    def lipschitz(self) -> float:
        return 2 / self.max_error

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs, targets = _as_pair(outputs, targets)
        if outputs.numel() != targets.numel() or outputs.squeeze().shape != targets.squeeze().shape:
            raise ValueError(f"{shapes(outputs, targets)} do not match. Give one target for each output.")
        targets = targets.reshape(len(outputs), -1)
        counted = ~targets.isnan()
        if not self.skips_nan and not targets.isfinite().all():
            raise ValueError("The targets contain NaN or infinity. Remove those examples.")
        errors = (outputs.reshape(targets.shape) - targets.where(counted, 0)) / self.max_error
        return mean_over_positions(errors.square().clamp_max(1).nan_to_num(1.0), counted)


def per_example(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """Applies any loss, and refuses one that breaks the theorems' conditions."""
    values = torch.as_tensor(loss(outputs, targets))
    if isinstance(loss, (MarginLoss, ClippedSquaredError)):
        return values
    if values.dim() == 0 or len(values) != len(outputs):
        raise ValueError(
            f"The loss gave shape {tuple(values.shape)} for {len(outputs)} examples. "
            "It must give a value in [0, 1] for each example, as those of rademacher_torch.losses do."
        )
    values = values.reshape(len(outputs), -1).to(torch.promote_types(values.dtype, torch.float32))
    values = values.masked_fill(~outputs.reshape(len(outputs), -1).isfinite().all(1, keepdim=True), 1.0)
    if not ((values >= 0) & (values <= 1)).all():
        low, high = values.detach().aminmax()
        raise ValueError(
            f"The loss gave values from {low:.4g} to {high:.4g}, and every bound needs them in [0, 1]. "
            "Clip and rescale it, or use ClippedCrossEntropy(max_loss) or ClippedSquaredError(max_error)."
        )
    return values.mean(1)


def check_loss(loss: Loss | None) -> None:
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}. Pass an instance: {loss.__name__}(...).")
    if type(loss).__module__ == torch.nn.CrossEntropyLoss.__module__ and getattr(loss, "reduction", None) != "none":
        raise TypeError(
            f"{type(loss).__name__} is a training loss, and a bound needs a value in [0, 1] for each example. Leave "
            "loss out, or pass one of rademacher_torch.losses, such as ClippedCrossEntropy(max_loss)."
        )
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a callable of (outputs, targets), such as SoftError(); got {loss!r}.")
