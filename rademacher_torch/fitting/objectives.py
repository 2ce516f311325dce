"""What a fit maximises, and the smooth surrogate that it descends. Outputs have a leading dimension of draws."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.fitting.margins import TINY, by_class, scale_free_descent, soft_margins
from rademacher_torch.losses import ClippedSquaredError, Loss, MarginLoss, ZeroOne, per_example
from rademacher_torch.targets import IGNORED, as_scores, mean_over_positions

_SIGMOID_SLOPE = 0.25  # at zero
_LARGEST_MARGIN = 3  # as the surrogate sees a typical one, in units of the sharpness
_LEAST_GUIDANCE = 0.1  # at the start of a cycle, however few examples can be fitted
_PAST_THE_CLIP = 1.2  # where an error that should be large is pushed to, in units of the largest that counts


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

    def of(self, draws: slice) -> "Phase":
        return Phase(self.progress, self.pull[draws], self.sharpness[draws])

    @property
    def guidance(self) -> Tensor:
        """The weight of a term that leads the search over the flat parts of a loss. It ends at zero."""
        return self.pull + _LEAST_GUIDANCE * (1 - self.progress)


class Objective(ABC):
    """``values``, ``surrogate`` and ``descent`` take the targets as ``prepare`` returned them."""

    ceiling: float = LOSS_CEILING
    labels: int = 2  # above 2, the noise is labels and not signs

    def prepare(self, outputs: Tensor, targets: Tensor) -> Any:
        """Reads a batch's targets once, so that the steps check nothing and never wait for the device."""
        if isinstance(targets, Tensor):
            return targets.to(outputs.device)
        return targets

    @abstractmethod
    def values(self, outputs: Tensor, targets: Any) -> Tensor:
        """``f(x_i)`` for each draw's weights."""

    def gains(self, values: Tensor, noise: Tensor) -> Tensor:
        """The true objective: the mean agreement of values and noise. It is float64, and so on the host."""
        return (values.cpu() * noise.cpu()).mean(-1, dtype=torch.float64)

    @abstractmethod
    def surrogate(self, outputs: Tensor, targets: Any, noise: Tensor, phase: Phase) -> Tensor:
        """For each draw and example, a smooth number that falls as the gain rises."""

    def descent(self, outputs: Tensor, targets: Any, noise: Tensor, phase: Phase) -> Tensor:
        """Minus the gradient of the summed surrogate by the outputs."""
        outputs = outputs.detach().requires_grad_()
        terms = self.surrogate(outputs, targets, noise, phase)
        return torch.autograd.grad(terms, outputs, torch.full_like(terms, -1))[0]


def _flat_scores(outputs: Tensor, class_dim: int | None) -> Tensor:
    scores = as_scores(outputs.flatten(0, 1), class_dim)
    return scores.view(*outputs.shape[:2], *scores.shape[1:])


def _unit_scores(scores: Tensor, phase: Phase) -> Tensor:
    """Where only the order of scores counts, their size is set here."""
    if scores.shape[-1] > 1:
        scores = scores - scores.mean(-1, keepdim=True)
    size = (scores.square().mean((1, 2, 3), keepdim=True) + TINY).sqrt()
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
        return torch.where(lead > 0, 1, -1).to(scores.dtype)

    def gains(self, values: Tensor, noise: Tensor) -> Tensor:
        accuracy = (values.cpu() == noise.cpu()).mean(-1, dtype=torch.float64)
        return (accuracy * self.labels - 1) / (self.labels - 1)

    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        scores = _unit_scores(outputs.reshape(*outputs.shape[:2], 1, -1), phase)
        margins = ZeroOne().margins(scores, noise.long().clamp_min(0)[..., None], soft_rival=True)
        return _smooth_step(-margins, phase)[..., 0]

    def descent(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        labels = noise.long().clamp_min(0)[:, None]
        descent = scale_free_descent(by_class(outputs), labels, -1.0, 1.0, phase.pull, phase.sharpness)
        return descent.mT.reshape(outputs.shape)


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
        scores = _flat_scores(outputs, self._class_dim)
        signs = noise[..., None]
        if self._any_scale:
            unit = _unit_scores(self._loss.as_logits(scores), phase)
            terms = _smooth_step(signs * ZeroOne().margins(unit, targets, soft_rival=True), phase)
        else:
            margins = self._loss.margins(scores, targets, self._loss.soft_rival)
            terms = self._at_true_scale(margins, signs, phase)
        return mean_over_positions(terms, targets != IGNORED)

    def descent(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        has_soft_margins = self._any_scale or self._loss.soft_rival
        is_one_prediction = targets.shape[1] == 1
        if not (has_soft_margins and is_one_prediction and self._loss.from_logits):
            return super().descent(outputs, targets, noise, phase)
        scores = by_class(outputs)
        labels = targets.T[None]
        counted = labels != IGNORED
        labels = labels.clamp_min(0)
        signs = noise[:, None]
        if self._any_scale:
            descent = scale_free_descent(scores, labels, signs, counted, phase.pull, phase.sharpness)
        else:
            margins, by_scores = soft_margins(scores, labels)
            terms = self._at_true_scale(margins.requires_grad_(), signs, phase)
            (by_margins,) = torch.autograd.grad(terms, margins, -counted.to(terms).expand_as(terms))
            descent = by_scores * by_margins
        return descent.mT.reshape(outputs.shape)

    def _at_true_scale(self, margins: Tensor, signs: Tensor, phase: Phase) -> Tensor:
        """A sigmoid with the loss's own middle and slope, which gives way to the loss itself along the cycle."""
        loss = self._loss
        wrongness = signs * (margins - loss.halfway) * (loss.lipschitz / _SIGMOID_SLOPE)
        # A large ball saturates the loss at once, and leaves no gradient.
        size = wrongness.detach().square().mean((1, 2), keepdim=True).sqrt()
        wrongness = wrongness * (_LARGEST_MARGIN * phase.sharpness[..., None] / size).clamp_max(1)
        terms = _smooth_step(wrongness, phase)
        is_sigmoid = loss.lipschitz == _SIGMOID_SLOPE and loss.halfway == 0
        if is_sigmoid:
            return terms
        return terms - phase.progress**2 * (signs * loss.of_margins(margins) + torch.sigmoid(wrongness))


class AnyLoss(Objective):
    """Any loss, descended as it is."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def values(self, outputs: Tensor, targets: Any) -> Tensor:
        return torch.stack([per_example(self._loss, draw, targets) for draw in outputs]) - LOSS_CEILING

    def surrogate(self, outputs: Tensor, targets: Any, noise: Tensor, phase: Phase) -> Tensor:
        """Leaves the checks of the loss's range to ``values``, as they wait for the device."""
        losses = torch.stack([self._loss(draw, targets).reshape(len(draw), -1) for draw in outputs])
        return -noise * (losses.mean(-1) - LOSS_CEILING)


class _GuidedTargets(NamedTuple):
    given: Tensor
    labels: Tensor


class GuidedLoss(AnyLoss):
    """A user's classification loss, which may be flat, searched along the surrogate of the error rate."""

    def __init__(self, loss: Loss, guide: MarginLoss, differentiable: bool) -> None:
        super().__init__(loss)
        self._guide = MarginObjective(guide)
        self._differentiable = differentiable

    def prepare(self, outputs: Tensor, targets: Tensor) -> _GuidedTargets:
        return _GuidedTargets(super().prepare(outputs, targets), self._guide.prepare(outputs, targets))

    def values(self, outputs: Tensor, targets: _GuidedTargets) -> Tensor:
        return super().values(outputs, targets.given)

    def surrogate(self, outputs: Tensor, targets: _GuidedTargets, noise: Tensor, phase: Phase) -> Tensor:
        if not self._differentiable:
            return self._guide.surrogate(outputs, targets.labels, noise, phase)
        at_full_pull = replace(phase, pull=torch.ones_like(phase.pull))
        guide = self._guide.surrogate(outputs, targets.labels, noise, at_full_pull)
        return super().surrogate(outputs, targets.given, noise, phase) + phase.guidance * guide


class SquaredErrorObjective(AnyLoss):
    """The clipped squared error, which is flat both at a perfect fit and past the clip."""

    def __init__(self, loss: ClippedSquaredError) -> None:
        super().__init__(loss)
        self._max_error = loss.max_error

    def surrogate(self, outputs: Tensor, targets: Tensor, noise: Tensor, phase: Phase) -> Tensor:
        targets = targets.reshape(outputs.shape[1], -1)
        shares = ~targets.isnan() / (~targets.isnan()).sum(1, keepdim=True).clamp_min(1)  # NaN marks no target
        errors = (outputs.reshape(*outputs.shape[:2], -1) - targets.nan_to_num()).abs() / self._max_error
        losses = (errors.square().clamp_max(1) * shares).sum(-1)
        too_small = (_PAST_THE_CLIP - errors).relu()
        too_large = (errors - 1).relu()
        guide = (torch.where(noise[..., None] > 0, too_small, too_large) * shares).sum(-1)
        return -noise * losses + phase.guidance * guide
