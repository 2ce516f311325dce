"""What a Trainer knows about a run: its ranks, its precision, its steps, its loaders and its plan."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from rademacher_torch.callback.side_effects import without_side_effects
from rademacher_torch.data.batches import Batch, map_tensors
from rademacher_torch.data.loaders import LoaderInfo
from rademacher_torch.runtime.copying import private_copy, shared_parts
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.host import Host, Stage
from rademacher_torch.runtime.replica import FULL_PRECISION
from rademacher_torch.runtime.stand_ins import SilentTrainer

_TRUNCATED = "Only part of the {stage} set is used, under limit_{short}_batches, overfit_batches or fast_dev_run."
_BATCH_INDEX = 1  # steps often do more on batch 0, such as logging images
_MOST_PLANNED_EPOCHS = 10**5


def host_of(trainer: Trainer) -> Host:
    is_full = trainer.precision in ("32-true", "64-true")
    in_precision = trainer.precision_plugin.forward_context
    return Host(
        ranks=_ranks(trainer),
        precision=FULL_PRECISION if is_full else in_precision,
        default_type=in_precision if trainer.precision == "64-true" else FULL_PRECISION,
        device=trainer.strategy.root_device,
        step=partial(_step, trainer),
        transfer=partial(_transfer_on_copies, trainer),
    )


def _ranks(trainer: Trainer) -> DistributedContext:
    # With this flag a rank may skip validation altogether, and the others would wait for it.
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    may_skip = any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)
    if trainer.world_size == 1 or may_skip:
        return SINGLE_PROCESS
    return DistributedContext(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


@dataclass(frozen=True)
class LightningStep:
    """Calls a step of the module that it is given, with as many arguments as Lightning would."""

    name: str
    arguments: tuple[int, ...]

    @classmethod
    def of(cls, module: Any, name: str, loader_number: int | None = None) -> "LightningStep":
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        positional = sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        index = (_BATCH_INDEX,) if takes_any or positional > 1 else ()
        if loader_number is None:
            return cls(name, index)
        return cls(name, (*index, loader_number) if takes_any or positional > 2 else (loader_number,))

    def __call__(self, model: Any, batch: Batch) -> object:
        with without_side_effects(model):
            return getattr(model, self.name)(batch, *self.arguments)


def _step(trainer: Trainer, stage: Stage, number: int) -> LightningStep | None:
    module = trainer.lightning_module
    name = f"{stage}_step"
    if getattr(getattr(module, name), "__qualname__", "").startswith("LightningModule."):
        return None
    count = len(held_out_loaders(trainer, stage))
    needs_number = "dataloader_idx" in inspect.signature(getattr(module, name)).parameters
    return LightningStep.of(module, name, number if count > 1 or (count == 0 and needs_number) else None)


def gradient_clipping(trainer: Trainer) -> Callable[[list[torch.Tensor]], object] | None:
    limit = trainer.gradient_clip_val
    if not limit:
        return None
    if trainer.gradient_clip_algorithm == "value":
        return partial(torch.nn.utils.clip_grad_value_, clip_value=limit)
    return partial(torch.nn.utils.clip_grad_norm_, max_norm=limit)


def flatten(loaders: Any) -> list[Any]:
    """The loaders inside nested dicts and lists. A list of batches is one loader."""
    if loaders is None:
        return []
    if isinstance(loaders, (Mapping, list, tuple)):
        parts = list(loaders.values() if isinstance(loaders, Mapping) else loaders)
        found = [loader for part in parts for loader in flatten(part)]
        if all(isinstance(loader, DataLoader) or hasattr(loader, "__next__") or _is_custom(loader) for loader in found):
            return found
    return [loaders]


def _is_custom(loader: Any) -> bool:
    return hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__")


def training_loader(trainer: Trainer, has_train_data: bool) -> LoaderInfo:
    loaders = flatten(trainer.train_dataloader)
    if len(loaders) == 1:
        return LoaderInfo.of(loaders[0])
    if not has_train_data:
        raise ValueError(
            f"Training draws on {len(loaders)} loaders, and a bound needs one training set. Pass the one that "
            "matches the validation data: RademacherCallback(train_data=loader)."
        )
    return LoaderInfo()


def held_out_loaders(trainer: Trainer, stage: Stage) -> list[Any]:
    return flatten(trainer.test_dataloaders if stage == "test" else trainer.val_dataloaders)


def held_out_infos(trainer: Trainer, stage: Stage) -> list[LoaderInfo]:
    loaders = held_out_loaders(trainer, stage)
    limits = trainer.num_test_batches if stage == "test" else trainer.num_val_batches
    if not isinstance(limits, list):  # a CombinedLoader that joins their batches
        return [LoaderInfo()]
    infos = []
    for loader, limit in zip(loaders, limits, strict=False):
        info = LoaderInfo.of(loader)
        if limit < _length(loader):
            truncated = _TRUNCATED.format(stage=stage, short="test" if stage == "test" else "val")
            info = replace(info, most_batches=int(limit), truncation=truncated)
        infos.append(info)
    return infos


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf


def planned_checks(trainer: Trainer, batch_idx: int) -> int:
    """How many validations are to come, from this batch on. 0 if that cannot be known."""
    if not trainer.enable_validation:
        return 0
    per_epoch = trainer.num_training_batches
    interval = trainer.val_check_batch
    every = trainer.check_val_every_n_epoch
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0
    steps = math.inf if trainer.max_steps == -1 else trainer.max_steps - trainer.global_step
    if interval is None or epochs == steps == math.inf or (per_epoch == math.inf and every and interval != math.inf):
        return 0
    if per_epoch == math.inf and interval == math.inf:
        return 0 if steps < math.inf else int(epochs) // (every or 1) - trainer.current_epoch // (every or 1)
    if per_epoch == math.inf:
        return 0 if steps == math.inf else int(steps * trainer.accumulate_grad_batches // interval)
    checks = 0
    first = batch_idx
    for epoch in range(trainer.current_epoch, int(min(epochs, _MOST_PLANNED_EPOCHS))):
        last = int(min(per_epoch, first + steps * trainer.accumulate_grad_batches))
        earlier = 0 if every else epoch * int(per_epoch)
        if (epoch + 1) % (every or 1) == 0:
            checks += int((earlier + last) // interval - (earlier + first) // interval)
        steps -= math.ceil((last - first) / trainer.accumulate_grad_batches)
        first = 0
        if steps <= 0:
            break
    return checks


def was_chosen_by_validation(checkpoint: Mapping[str, Any], path: object) -> bool:
    """Whether it was saved for its score or by early stopping, as far as the other callbacks' state in it tells."""
    is_last = "last" in PurePath(str(path)).name
    for state in checkpoint.get("callbacks", {}).values():
        if not isinstance(state, Mapping):
            continue
        has_stopped = "wait_count" in state and (state["stopped_epoch"] or state["wait_count"] >= state["patience"] > 0)
        is_monitored = "best_k_models" in state and state["monitor"] not in (None, "step", "epoch")
        if has_stopped or (is_monitored and not is_last):
            return True
    return False


def is_last_step(trainer: Trainer) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch
    return is_last_epoch or 0 <= trainer.max_steps <= trainer.global_step


def logged_step(trainer: Trainer) -> int:
    """The step at which Lightning logs. With several optimizers it is not ``global_step``."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def _transfer_on_copies(trainer: Trainer) -> Callable[[Batch], Batch]:
    """``train_data`` never passes through the Trainer, so copies of the hooks' owners do to it what they would."""
    names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    owners = [owner for owner in (getattr(trainer, "datamodule", None), trainer.lightning_module) if owner is not None]
    overriding = {name: next((owner for owner in owners if _overrides(owner, name)), None) for name in names}
    copies: dict[int, Any] = {}
    for owner in owners:
        if any(owner is each for each in overriding.values()):
            is_module = isinstance(owner, torch.nn.Module)
            copies[id(owner)] = private_copy(owner, True) if is_module else copy.deepcopy(owner, shared_parts(owner))
            vars(copies[id(owner)])["_trainer" if is_module else "trainer"] = SilentTrainer(trainer, validating=True)
    before, to_device, after = (copies.get(id(owner)) for owner in overriding.values())
    device = trainer.strategy.root_device

    def transfer(batch: Batch) -> Batch:
        if not copies:
            return batch
        batch = trainer.precision_plugin.convert_input(map_tensors(torch.Tensor.clone, batch))
        with torch.no_grad():
            if before is not None:
                batch = before.on_before_batch_transfer(batch, 0)
            batch = (to_device or trainer.lightning_module).transfer_batch_to_device(batch, device, 0)
            return batch if after is None else after.on_after_batch_transfer(batch, 0)

    return transfer


def _overrides(owner: Any, hook: str) -> bool:
    return not getattr(getattr(owner, hook), "__qualname__", "").startswith("DataHooks.")
