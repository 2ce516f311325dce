"""`train_and_certify`: a certificate for a model that was trained on all the data, with no validation set."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from rademacher_torch.arguments import check_delta
from rademacher_torch.certificates import conditions
from rademacher_torch.certificates.rounding import RoundedBound, round_and_certify
from rademacher_torch.data.batches import select_rows
from rademacher_torch.data.examples import Indices
from rademacher_torch.data.fingerprints import Fingerprints, fingerprints, padding_ids
from rademacher_torch.data.reading import Data, from_batch
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.copying import is_lazy
from rademacher_torch.runtime.random_state import seeded
from rademacher_torch.runtime.weights import weights_checksum

_UNTOUCHED = "Before this call the model had not seen the examples, and train used only those that it was given."
_TRAINED: set[str | None] = set()  # checksums, by which a notebook's cell that runs twice is known


def train_and_certify(
    model: nn.Module,
    data: Data,
    train: Callable[[Any, Any], object],
    *,
    first_share: float = 1 / 3,
    delta: float = 0.05,
    predict: Predict | None = None,
    steps: int | None = None,
    rows_recur: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> RoundedBound:
    """Trains ``model`` on a random part of ``data``, then on all of it, and certifies a rounded copy, ``.model``.

    The first stage gives a start that has not seen the other rows. Only what the second stage adds to it is counted
    in bits, and the error is measured on those other rows. A row that repeats one of the first part counts as wrong.

    Args:
        data: A pair ``(x, y)`` or a map-style Dataset.
        train: ``train(model, part)`` trains in place on ``part``: a pair of tensors or a Dataset, as ``data`` is.
        first_share: Of the rows, for the first stage.
        delta: The probability with which the bound may fail.
        steps, predict, rows_recur, progress: As for ``certify_rounded``.
        seed: Of the split.
    """
    delta = check_delta(delta)
    if isinstance(data, (DataLoader, IterableDataset)):
        raise TypeError("train_and_certify splits the data itself. Pass a pair (x, y) or a map-style Dataset.")
    if not isinstance(data, Dataset):
        examples = from_batch(data)
        data = next(examples.batches(len(examples)))
    n = len(data) if isinstance(data, Dataset) else len(examples)  # type: ignore[arg-type]
    first_count = round(first_share * n)
    if not 0 < first_count < n:
        raise ValueError(f"first_share = {first_share} must leave some of the {n} examples on each side.")
    first_rows, other_rows = np.split(torch.randperm(n, generator=seeded(seed)).numpy(), [first_count])

    untrained = None if is_lazy(model) else weights_checksum(model)
    if untrained in _TRAINED:
        raise ValueError(
            "An earlier call trained these weights, so they may have seen every example. Build a new model."
        )
    inputs: list[Fingerprints] = []
    with model.register_forward_pre_hook(partial(_record_inputs, inputs)):
        train(model, _part(data, first_rows))
    start = copy.deepcopy(model.state_dict())
    train(model, data)
    _TRAINED.update({weights_checksum(start), weights_checksum(model)} - {untrained})
    options = conditions.Options(predict, rows_recur, _part(data, first_rows), tuple(inputs))
    bound = round_and_certify(
        model, _part(data, other_rows), start, delta, options, steps, progress, is_trained_start=True
    )
    assumptions = (_UNTOUCHED if each == conditions.INDEPENDENT_START else each for each in bound.assumptions)
    return replace(bound, assumptions=tuple(assumptions))


def _record_inputs(found: list[Fingerprints], model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """``train`` may use more than the part that it was given."""
    if inputs and isinstance(inputs[0], Tensor) and inputs[0].dim() and torch.is_grad_enabled():
        rows = fingerprints(inputs[0].detach(), len(inputs[0]), ["batch"], padding_ids(model))
        found += [] if rows is None else [rows]


def _part(data: Data, rows: Indices) -> Data:
    return Subset(data, rows.tolist()) if isinstance(data, Dataset) else select_rows(data, torch.from_numpy(rows))
