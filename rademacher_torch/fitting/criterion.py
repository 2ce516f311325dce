"""The loss that training minimises, applied to a replica's outputs and targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor

from rademacher_torch.data.batches import Batch
from rademacher_torch.data.fingerprints import Fingerprints, scramble
from rademacher_torch.losses import ClippedSquaredError, MarginLoss, SoftError, per_example
from rademacher_torch.runtime.interception import KNOWN_LOSSES, Interceptor, LossCall, Scored, Step
from rademacher_torch.runtime.random_state import find_generators, isolated
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.step import StepAdapter
from rademacher_torch.runtime.task import Task
from rademacher_torch.targets import IGNORED, as_scores, read_labels

_MOST_LOSSES = 4  # that are tried in a step
_VALUE_OPTIONS = ("beta", "delta")
_NOISE_IN_MAX_ERRORS = math.sqrt(2) / 2  # the distance between two random targets, at the default scale


@dataclass(frozen=True)
class Criterion:
    """``function`` and ``options`` are those of the user's step. Without them it is the task's usual loss."""

    task: Task
    function: Callable[..., Tensor] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, task: Task, replica: ModelReplica, training_step: Step | None, batch: Batch) -> "Criterion":
        """From the training step, run as far as its loss, or else from the step that the replica is read by."""
        steps = [] if training_step is None else [training_step]
        if isinstance(replica.predict, StepAdapter):
            steps.append(replica.predict.step)
        for step in steps:
            call = _first_call_for(task, replica, step, batch)
            if call is not None:
                return cls(task, call.function, call.options)
        return cls(task)

    @property
    def has_random_labels(self) -> bool:
        return isinstance(self.task.loss, (MarginLoss, ClippedSquaredError))

    def mean(self, outputs: Tensor, targets: Tensor, seeds: Fingerprints, batch_size: float) -> Tensor:
        """As the step would give it for a batch of ``batch_size`` such rows. A row with a seed gets random labels."""
        loss = self.task.loss
        if isinstance(loss, ClippedSquaredError):
            terms, counted = self._on_values(outputs, self._values(outputs, targets, seeds))
        elif isinstance(loss, MarginLoss) or not targets.is_floating_point():
            terms, counted = self._on_labels(*self._scores_and_labels(outputs, targets, seeds))
        elif self.function is not None and outputs.numel() == targets.numel():
            terms, counted = self._on_values(outputs, targets.reshape(outputs.shape))
        else:
            return per_example(loss, outputs, targets).mean()
        total = terms.where(counted > 0, 0).sum()
        if self.options.get("reduction") == "sum":
            return total * batch_size / len(outputs)
        return total / counted.sum().clamp_min(torch.finfo(total.dtype).tiny)

    def bounded_on_random_labels(self, outputs: Tensor, targets: Tensor, seeds: Fingerprints) -> Tensor:
        loss = self.task.loss
        if isinstance(loss, MarginLoss):
            return loss.of_scores(*self._scores_and_labels(outputs, targets, seeds))
        return loss(outputs, self._values(outputs, targets, seeds))

    def _scores_and_labels(self, outputs: Tensor, targets: Tensor, seeds: Fingerprints) -> tuple[Tensor, Tensor]:
        loss = self.task.loss if isinstance(self.task.loss, MarginLoss) else SoftError()
        class_dim = loss.find_class_dim(outputs, targets)
        labels = read_labels(outputs, loss.marked(targets), class_dim, loss.ignore_index).clamp_min(IGNORED)
        scores = as_scores(outputs, class_dim)
        if seeds.any():
            drawn = _random_numbers(seeds, labels.shape[1]) % np.uint64(max(scores.shape[-1], 2))
            drawn_labels = _beside(labels, np.where(seeds[:, None] > 0, drawn.astype(np.int64), IGNORED))
            labels = labels.where((drawn_labels == IGNORED) | (labels == IGNORED), drawn_labels)
        return scores, labels

    def _values(self, outputs: Tensor, targets: Tensor, seeds: Fingerprints) -> Tensor:
        assert isinstance(self.task.loss, ClippedSquaredError)
        targets = targets.reshape(outputs.shape).to(outputs)
        if not seeds.any():
            return targets
        uniform = (_random_numbers(seeds, targets[0].numel()) >> np.uint64(12)).astype(float) / 2**52
        noise = special.ndtri(uniform.clip(1e-9, 1 - 1e-9)) * (seeds[:, None] > 0)
        noise *= _NOISE_IN_MAX_ERRORS * self.task.loss.max_error
        return targets + _beside(targets, noise.astype(np.float32)).reshape(targets.shape)

    def _on_labels(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's loss, and its weight in the mean."""
        logits = self.task.loss.as_logits(scores) if isinstance(self.task.loss, MarginLoss) else scores
        counted = (labels != IGNORED).to(logits.dtype)
        labels = labels.clamp_min(0)
        if logits.shape[-1] == 1:
            weights = self._option("pos_weight", logits, sizes=(1, labels.shape[1]))
            terms = F.binary_cross_entropy_with_logits(
                logits[..., 0], labels.to(logits), None, None, None, "none", weights
            )
            return terms, counted
        flat = logits.flatten(0, 1), labels.flatten()
        if self.function is F.multi_margin_loss:
            return F.multi_margin_loss(*flat, **self.options | {"reduction": "none"}).view_as(counted), counted
        weights = self._option("weight", logits, sizes=(logits.shape[-1],))
        smoothing = self.options.get("label_smoothing", 0.0)
        terms = F.cross_entropy(*flat, weights, reduction="none", label_smoothing=smoothing)
        return terms.view_as(counted), counted if weights is None else counted * weights[labels]

    def _on_values(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        counted = (~targets.isnan()).to(outputs.dtype)
        targets = targets.nan_to_num(0.0)
        if self.function in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits):
            return F.binary_cross_entropy(outputs, targets.clamp(0, 1), reduction="none"), counted
        options = {name: self.options[name] for name in _VALUE_OPTIONS if name in self.options}
        return (self.function or F.mse_loss)(outputs, targets, reduction="none", **options), counted

    def _option(self, name: str, like: Tensor, sizes: tuple[int, ...]) -> Tensor | None:
        value = self.options.get(name)
        return value.flatten().to(like) if isinstance(value, Tensor) and value.numel() in sizes else None


def _first_call_for(task: Task, replica: ModelReplica, step: Step, batch: Batch) -> LossCall | None:
    model = replica.model
    for number in range(_MOST_LOSSES):
        interceptor = Interceptor(number, stops_at_any=True)
        own = getattr(model, getattr(step, "name", "forward"))
        with isolated(0, find_generators(own)), torch.no_grad(), replica.precision():
            interceptor.run(step, model, replica.place(batch, copy=True))
        if len(interceptor.calls) <= number:
            return None
        scored = KNOWN_LOSSES[interceptor.calls[number].function]
        if isinstance(task.loss, MarginLoss):
            suits = scored is not Scored.VALUES
        else:
            suits = scored is not Scored.CLASSES or not isinstance(task.loss, ClippedSquaredError)
        if suits:
            return interceptor.calls[number]
    return None


def _random_numbers(seeds: Fingerprints, positions: int) -> Fingerprints:
    """The same for a row at every check, in whatever batch it is."""
    return scramble(seeds[:, None] ^ scramble(np.arange(positions)))


def _beside(tensor: Tensor, values: np.ndarray[Any, Any]) -> Tensor:
    return torch.from_numpy(values).to(tensor.device, non_blocking=True)
