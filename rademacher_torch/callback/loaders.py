"""What a Trainer does with its loaders: which there are, how far it reads them, and the hooks that it applies."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from rademacher_torch.data.batches import Batch, map_tensors
from rademacher_torch.data.loaders import leading_rows, loader_rows
from rademacher_torch.runtime.random_state import seeded
from rademacher_torch.runtime.validators import buffers_kept

TRAIN = -1  # validation loaders have their own numbers


def flatten(loaders: Any) -> list[Any]:
    """The loaders inside nested dicts and lists. A list of batches is one loader."""
    if isinstance(loaders, Mapping):
        return [loader for part in loaders.values() for loader in flatten(part)]
    if isinstance(loaders, (list, tuple)) and all(isinstance(part, (DataLoader, list, Mapping)) for part in loaders):
        parts = [loader for part in loaders for loader in flatten(part)]
        if not any(isinstance(part, (Tensor, list)) for part in parts):
            return parts
    return [] if loaders is None else [loaders]


def length_of(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return float("inf")


def batch_limit(trainer: Any, number: int) -> float:
    if number == TRAIN:
        return float(trainer.num_training_batches)
    limits = trainer.num_val_batches
    return float(limits[number] if isinstance(limits, list) else limits)


def rows_in_use(trainer: Any, loader: Any, number: int) -> Tensor | None:
    """The rows that the Trainer reaches, if they are not all. A shuffled training loader reaches all in time."""
    batches, length = batch_limit(trainer, number), length_of(loader)
    if batches == math.inf or (batches >= length and not (number == TRAIN and loader.drop_last)):
        return None
    rows = leading_rows(loader, max(1, int(batches)))
    if rows is None and number != TRAIN:  # any of them will do, at the cost that the user asked for
        rows = loader_rows(loader)[0]
        return rows[torch.randperm(len(rows), generator=seeded(0))[: math.ceil(len(rows) * batches / length) or None]]
    return rows


@contextmanager
def _as_in_validation(trainer: Any) -> Iterator[None]:
    module, stage = trainer.lightning_module, trainer.state.stage
    training = [part for part in module.modules() if part.training]
    try:
        trainer.validating = True
        for part in training:
            part.training = False
        with buffers_kept(module), torch.no_grad():
            yield
    finally:
        trainer.state.stage = stage
        for part in training:
            part.training = True


def transfer_hooks(trainer: Any, number: int) -> Callable[[Batch], Batch] | None:
    """What Lightning does to a batch before the step, if the user has overridden any of it."""

    def overriding(hook: str) -> list[Any]:
        owners = (owner for owner in (trainer.datamodule, trainer.lightning_module) if owner is not None)
        return [owner for owner in owners if not getattr(owner, hook).__qualname__.startswith("DataHooks.")]

    before = overriding("on_before_batch_transfer")
    if not (before or overriding("transfer_batch_to_device") or overriding("on_after_batch_transfer")):
        return None

    def transform(batch: Batch) -> Batch:
        batch = trainer.precision_plugin.convert_input(map_tensors(Tensor.clone, batch))
        with _as_in_validation(trainer):
            batch = before[0].on_before_batch_transfer(batch, number) if before else batch
            return trainer.strategy.batch_to_device(batch, dataloader_idx=number)

    transform.owners = [trainer.datamodule, trainer.lightning_module]  # type: ignore[attr-defined]  # of generators
    return transform
