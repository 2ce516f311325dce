"""A report's tags, for a Trainer's loggers and for the callbacks and schedulers that monitor them."""

import re
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.callback.namespaces import CHECKPOINTS, TENSORBOARD_LOGGERS, EarlyStopping
from rademacher_torch.reporting.publisher import Publisher
from rademacher_torch.reporting.tags import BATCH_TAGS

_OWN_TAG = re.compile(
    r"bound/(certified|estimated)/.+|rademacher/.+|uncertainty/.+/(stderr|size|converged)"
    r"|(risk|error)/(train|val|gap|estimated_gap)(_dataloader_idx_\d+)?"
)


def connect(publisher: Publisher, trainer: Trainer) -> None:
    """During a fit the loggers are called directly, so that an error in one of them cannot end it."""
    publisher.dashboards = []
    publisher.loggers = []
    publisher.is_silent = not trainer.is_global_zero
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, TENSORBOARD_LOGGERS):
            prefix = getattr(logger, "_prefix", "")
            publisher.add_writer(logger.experiment, prefix and prefix + logger.LOGGER_JOIN_CHAR)
        else:
            publisher.loggers.append(logger.log_metrics)


def log_through_module(module: LightningModule, prefix: str, scalars: dict[str, float]) -> None:
    """``validate`` and ``test`` return only what was logged this way."""
    # The ranks hold the same value, and the maximum leaves it exactly as it is.
    options: dict[str, Any] = {"batch_size": 1, "sync_dist": True, "reduce_fx": "max", "add_dataloader_idx": False}
    for tag, value in scalars.items():
        module.log(prefix + tag, value, logger=False if tag.startswith(BATCH_TAGS) else None, **options)


def update_monitored(trainer: Trainer, prefix: str, scalars: dict[str, float], earlier: set[str]) -> None:
    """A monitor raises on a missing tag and trusts a stale one, so it gets the worst value of what was not measured.

    No logger sees such a value.
    """
    metrics = trainer.callback_metrics
    wanted = {tag.removeprefix(prefix) for tag in monitored_tags(trainer) if tag.startswith(prefix)}
    wanted = {tag for tag in wanted if _OWN_TAG.fullmatch(tag) and (prefix + tag not in metrics or tag in earlier)}
    wanted |= {tag for tag in earlier if tag.startswith("bound/certified/")}
    for tag in earlier - wanted:
        metrics.pop(prefix + tag, None)
    values = {tag: _worst(tag) for tag in wanted} | scalars
    tensors = {prefix + tag: torch.tensor(value, dtype=torch.float32) for tag, value in values.items()}
    metrics.update(tensors)
    trainer.logged_metrics.update({prefix + tag: tensors[prefix + tag] for tag in scalars})
    earlier.clear()
    earlier.update(values)


def monitored_tags(trainer: Trainer, by_checkpoints: bool = False) -> set[str]:
    watchers: list[Any] = [*getattr(trainer, "callbacks", ()), *trainer.lr_scheduler_configs]
    if by_checkpoints:
        watchers = [each for each in watchers if isinstance(each, CHECKPOINTS)]
    tags = (getattr(each, "monitor", None) for each in watchers)
    return {tag for tag in tags if isinstance(tag, str)}


def _worst(tag: str) -> float:
    if tag == "rademacher/memorized" or tag.endswith(("/size", "/converged")):
        return 0.0
    return LOSS_CEILING if tag.startswith("rademacher/") and tag != "rademacher/noise_fit" else 1.0


class BeforeCheckpoints(EarlyStopping):
    """Runs ``action`` after everything that could change the weights, and before a checkpoint is saved.

    At an epoch's end Lightning calls only checkpoints and ``EarlyStopping`` after the module's own hook. So this is
    one, that never stops anything.
    """

    def __init__(self, action: Callable[[Trainer, str], None]) -> None:
        super().__init__(monitor="", strict=False)
        self.action = action

    def join(self, trainer: Any) -> None:
        """The Trainer keeps checkpoints last. It may be iterating over its list, so it gets a new one."""
        first = next((i for i, each in enumerate(trainer.callbacks) if isinstance(each, CHECKPOINTS)), None)
        first = len(trainer.callbacks) if first is None else first
        trainer.callbacks = [*trainer.callbacks[:first], self, *trainer.callbacks[first:]]

    def leave(self, trainer: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self.action(trainer, "batch")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.action(trainer, "validation")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.action(trainer, "epoch")

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self.action(trainer, "fit")
