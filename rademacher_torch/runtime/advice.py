"""What to tell a user whose model could not be read: an adapter that was tried on the batch, or that there is none."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rademacher_torch.data.batches import Batch, describe, named_leaves, tensors
from rademacher_torch.losses import SoftError
from rademacher_torch.runtime.interception import StepTrace
from rademacher_torch.runtime.replica import ModelReplica

_MOST_TRIES = 64


class UnreadableError(ValueError):
    """The outputs and targets could not be found. An adapter is the remedy."""


def advice(replica: ModelReplica, batch: Batch, count: int, step: StepTrace | None = None) -> str:
    """An adapter is offered only if it runs on this batch, and computes what the ``step`` computes."""
    described = f"The batch is {describe(batch)}."
    found = None if step is not None and step.calls else _find_adapter(replica, batch, count, step)
    if found is not None:
        return (
            f"{described} This adapter runs on it. If these are your outputs and targets, pass predict=predict:\n\n"
            f"def predict(model, batch):\n    return {found}\n"
        )
    if any(tensor.dtype == torch.uint8 and tensor.dim() > 1 for tensor in tensors(batch)):
        described += " Its uint8 values must be scaled as in training."
    return (
        f"{described} No adapter can be offered: none of the usual ones is right for it. Write a function of "
        "(model, batch) that returns the outputs (logits for a classifier) and the targets, each with one row for "
        "each example, and pass it as predict. Use its `model` argument, which is a private copy."
    )


def _find_adapter(replica: ModelReplica, batch: Batch, count: int, step: StepTrace | None) -> str | None:
    leaves = named_leaves(batch)
    if step is not None and step.error is None and step.made_scalar:  # it cannot have scored what it did not use
        used = {name for name, leaf in named_leaves(step.batch).items() if step.has_used(leaf)}
        leaves = {name: leaf for name, leaf in leaves.items() if name in used}
    for call in itertools.islice(_calls(replica, batch), _MOST_TRIES):
        results: list[Any] = []

        def attempt(model: Any, batch: Batch, call: str = call, results: list[Any] = results) -> None:
            results.append(eval(call, {}, {"model": model, "batch": batch}))

        with replica.precision():
            trace = StepTrace(attempt, replica.model, replica.place(batch, copy=True))
        if not results or (step is not None and not step.includes(trace)):
            continue
        for outputs, values in named_leaves(results[0], call).items():
            targets = [name for name, leaf in leaves.items() if _fit(values, leaf, count)]
            others = [name for name in targets if f"({name})" not in call]
            if others or (targets and len(leaves) == 1):  # an autoencoder's inputs are its targets
                return f"{outputs}, {(others or targets)[0]}"
    return None


def _calls(replica: ModelReplica, batch: Batch) -> Iterator[str]:
    """Only the batch's own keys and the model's own names enter these, and keys are quoted."""
    children = [f"model.{name}" for name, _ in replica.model.named_children() if name.isidentifier()]
    arguments = [*named_leaves(batch), "batch", *(["**batch"] if isinstance(batch, Mapping) else [])]
    for callee, argument in itertools.product(["model", *children], dict.fromkeys(arguments)):
        yield f"{callee}({argument})"


def _fit(outputs: Any, targets: Any, count: int) -> bool:
    """Whether they can be outputs and their labels, or predicted and true values."""
    if not all(isinstance(each, Tensor) and each.shape[:1] == (count,) for each in (outputs, targets)):
        return False
    if targets.is_floating_point():
        return bool(targets.numel() == outputs.numel())
    try:
        SoftError()(outputs, targets)
    except ValueError:
        return False
    return True
