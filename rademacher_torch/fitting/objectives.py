"""What a fit maximises, and the smooth surrogate that it descends. Outputs have a leading dimension of draws."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.losses import ClippedSquaredError, Loss, MarginLoss, ZeroOne, per_example
from rademacher_torch.targets import IGNORED, as_scores, mean_over_positions


@dataclass(frozen=True)
class Phase:
    """Where a cycle stands. The tensors have shape (draws, 1).

    Attributes:
        progress: From 0 to 1.
        pull: The weight of the examples that are far off.
        sharpness: The typical margin as the surrogate sees it. It grows, so that the surrogate tightens.
    """

    progress: float
    pull: Tensor
    sharpness: Tensor


class Objective(ABC):
    ceiling: float = LOSS_CEILING
    labels: int = 2  # above 2, the noise is labels and not signs

    def prepare(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Reads a batch's targets once, so that the steps check nothing."""
        return targets

    @abstractmethod
    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """``f(x_i)`` for each draw's weights."""

    def gains(self, values: Tensor, noise: Tensor) -> Tensor:
        """The true objective: the mean agreement of values and noise."""
        return (values * noise).mean(-1, dtype=torch.float64)

    @abstractmethod
    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        """For each draw and example, a smooth number that falls as the gain rises."""


def _flat_scores(outputs: Tensor, class_dim: int | None) -> Tensor:
    scores = as_scores(outputs.flatten(0, 1), class_dim)
    return scores.view(*outputs.shape[:2], *scores.shape[1:])


def _unit_scores(scores: Tensor, phase: Phase) -> Tensor:
    """Where only the order of scores counts, their size is set here."""
    if scores.shape[-1] > 1:
        scores = scores - scores.mean(-1, keepdim=True)
    size = (scores.square().mean((1, 2, 3), keepdim=True) + 1e-20).sqrt()
    return scores * (phase.sharpness[..., None, None] / size)


def _smooth_step(wrongness: Tensor, phase: Phase) -> Tensor:
    """The sigmoid gives up on hopeless examples. The convex part keeps pulling at them while most can be fitted."""
    return torch.sigmoid(wrongness) + phase.pull[..., None] * F.softplus(wrongness)


class Scores(Objective):
    """The real output itself."""

    ceiling = float("inf")

    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.flatten(1)

    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        return -noise * outputs.flatten(1)


class Labels(Objective):
    """The predicted label: -1 or +1 for two classes, else its index, with chance agreement taken out of the gain."""

    ceiling = 1.0

    def __init__(self, classes: int) -> None:
        self.labels = classes

    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scores = outputs.reshape(*outputs.shape[:2], -1)
        if self.labels > 2:
            return scores.argmax(-1).to(scores.dtype)
        lead = scores[..., 0] if scores.shape[-1] == 1 else scores[..., 1] - scores[..., 0]
        return 2 * (lead > 0).to(scores.dtype) - 1

    def gains(self, values: Tensor, noise: Tensor) -> Tensor:
        accuracy = (values == noise).mean(-1, dtype=torch.float64)
        return (accuracy * self.labels - 1) / (self.labels - 1)

    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        scores = _unit_scores(outputs.reshape(*outputs.shape[:2], 1, -1), phase)
        margins = ZeroOne().margins(scores, noise.long().clamp_min(0)[..., None], soft_rival=True)
        return _smooth_step(-margins, phase)[..., 0]


class MarginObjective(Objective):
    """A classification loss. With ``any_scale``, the search treats it as the zero-one loss that it tends to."""

    def __init__(self, loss: MarginLoss, any_scale: bool = False) -> None:
        self._loss = loss
        self._any_scale = any_scale or isinstance(loss, ZeroOne)
        self._class_dim = loss.class_dim

    def prepare(self, outputs: Tensor, targets: Tensor) -> Tensor:
        self._class_dim = self._loss.find_class_dim(outputs, targets)
        return self._loss.labels(outputs, targets.to(outputs.device), self._class_dim)

    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        margins = self._loss.margins(_flat_scores(outputs, self._class_dim), targets, self._loss.soft_rival)
        return mean_over_positions(self._loss.of_margins(margins).nan_to_num(1.0), targets != IGNORED) - LOSS_CEILING

    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        loss, scores, signs = self._loss, _flat_scores(outputs, self._class_dim), noise[..., None]
        if self._any_scale:
            unit = _unit_scores(loss.as_logits(scores), phase)
            terms = _smooth_step(signs * ZeroOne().margins(unit, targets, soft_rival=True), phase)
        else:
            margins = loss.margins(scores, targets, loss.soft_rival)
            wrongness = signs * (margins - loss.halfway) * (4 * loss.lipschitz)
            # A large ball saturates the loss at once, and leaves no gradient.
            size = wrongness.detach().square().mean((1, 2), keepdim=True).sqrt()
            wrongness = wrongness * (3 * phase.sharpness[..., None] / size).clamp_max(1)
            terms = _smooth_step(wrongness, phase)
            if loss.lipschitz != 0.25 or loss.halfway:  # the soft error is the sigmoid already
                terms = terms - phase.progress**2 * (signs * loss.of_margins(margins) + torch.sigmoid(wrongness))
        return mean_over_positions(terms, targets != IGNORED)


class AnyLoss(Objective):
    """Any loss, descended as it is."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([per_example(self._loss, draw, targets) for draw in outputs]) - LOSS_CEILING

    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        return -noise * self.values(outputs, targets)


class GuidedLoss(AnyLoss):
    """A user's classification loss, which may be flat, searched along the surrogate of the error rate."""

    def __init__(self, loss: Loss, guide: MarginLoss, differentiable: bool) -> None:
        super().__init__(loss)
        self._guide, self._differentiable = MarginObjective(guide), differentiable

    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        labels = self._guide.prepare(outputs[0].detach(), targets)
        if not self._differentiable:
            return self._guide.surrogate(outputs, labels, noise, phase)
        guidance = self._guide.surrogate(outputs, labels, noise, replace(phase, pull=torch.ones_like(phase.pull)))
        return super().surrogate(outputs, targets, noise, phase) + (phase.pull + 0.1 * (1 - phase.progress)) * guidance


class SquaredErrorObjective(AnyLoss):
    """The clipped squared error, which is flat both at a perfect fit and past the clip."""

    def __init__(self, loss: ClippedSquaredError) -> None:
        super().__init__(loss)
        self._max_error = loss.max_error

    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        errors = (outputs - targets.reshape(outputs.shape[1:])).reshape(*outputs.shape[:2], -1).abs() / self._max_error
        beyond = torch.where(noise[..., None] > 0, (1.2 - errors).relu(), (errors - 1).relu())
        return -noise * errors.square().clamp_max(1).mean(-1) + (phase.pull + 0.1 * (1 - phase.progress)) * beyond.mean(
            -1
        )
