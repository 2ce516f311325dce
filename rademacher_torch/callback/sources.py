"""A Trainer's training and validation data as ``Examples``, without touching its loaders."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from rademacher_torch.access.batches import Batch, as_tensors, map_tensors, size_in_bytes
from rademacher_torch.access.data import Data, count_rows, from_batches, is_stream
from rademacher_torch.access.datasets import CACHE_BYTES
from rademacher_torch.access.examples import Examples
from rademacher_torch.access.guard import seeded
from rademacher_torch.access.overlap import row_hashes
from rademacher_torch.access.team import Team
from rademacher_torch.functional.assessment import read_shuffled, validation_flaws

TRUNCATED = "Only part of the validation set is used (limit_val_batches, fast_dev_run or a very long iterable)."
REPEATS = "The iterable repeats examples."
_TRAIN = -1  # validation loaders have their own numbers


def flatten(loaders: Any) -> list[Any]:
    """The loaders inside nested dicts and lists. A list of batches is one loader."""
    if isinstance(loaders, Mapping):
        return [loader for part in loaders.values() for loader in flatten(part)]
    if isinstance(loaders, (list, tuple)) and all(isinstance(part, (DataLoader, list, Mapping)) for part in loaders):
        parts = [loader for part in loaders for loader in flatten(part)]
        if not any(isinstance(part, (Tensor, list)) for part in parts):
            return parts
    return [] if loaders is None else [loaders]


class _Passing:
    """Copies of an iterable's batches, taken as they pass."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.room = 2 * CACHE_BYTES

    def add(self, batch: Batch) -> None:
        self.room -= max(size_in_bytes(batch), 4096)
        if self.room >= 0 or not self.batches:
            self.batches.append(map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), batch))


class Sources:
    """Reads each dataset once, and again when the Trainer's loader holds another. All ranks get the same examples."""

    def __init__(self, train_data: Data, seed: int) -> None:
        self._train_data, self._seed = train_data, seed
        self._known: dict[int, tuple[Any, Examples | None]] = {}
        self._passing: dict[int, _Passing] = {}
        self._flaws: dict[int, tuple[Examples | None, Examples, tuple[str, ...]]] = {}
        self._first_pass_is_over = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(Sources(self._train_data, self._seed))

    def note_train_batch(self, trainer: Any, batch: Batch) -> None:
        if self._train_data is None and not self._first_pass_is_over and is_stream(self._train_loader(trainer)):
            self._passing.setdefault(_TRAIN, _Passing()).add(batch)

    def end_train_epoch(self) -> None:
        self._first_pass_is_over = _TRAIN in self._passing

    def note_val_batch(self, trainer: Any, batch: Batch, number: int) -> None:
        if is_stream(flatten(trainer.val_dataloaders)[number]):
            self._passing.setdefault(number, _Passing()).add(batch)

    def begin_validation(self) -> None:
        self._passing = {number: kept for number, kept in self._passing.items() if number == _TRAIN}

    def peek_train(self, trainer: Any) -> Examples:
        """This rank's examples, once a training batch has passed. Nothing is remembered."""
        train = self._local(trainer, _TRAIN)
        assert train is not None
        return train

    def peek_validation(self, trainer: Any) -> list[Examples]:
        found = (self._local(trainer, number) for number in range(len(flatten(trainer.val_dataloaders))))
        return [val for val in found if val is not None]

    def train(self, trainer: Any, team: Team) -> Examples | None:
        if self._train_data is None and trainer.train_dataloader is None:  # under validate
            return self._known.get(_TRAIN, (None, None))[1]
        return self._shared(trainer, _TRAIN, team)

    def validation(self, trainer: Any, team: Team) -> list[Examples | None]:
        return [self._shared(trainer, number, team) for number in range(len(flatten(trainer.val_dataloaders)))]

    def flaws(self, number: int, train: Examples | None, val: Examples) -> tuple[str, ...]:
        """Why this validation loader gives no certificate."""
        known = self._flaws.get(number)
        if known is None or known[0] is not train or known[1] is not val:
            known = self._flaws[number] = (train, val, validation_flaws(train, val))
        return known[2]

    def _train_loader(self, trainer: Any) -> Any:
        loaders = flatten(trainer.train_dataloader)
        if len(loaders) != 1:
            raise ValueError(
                f"Training draws on {len(loaders)} loaders, and a bound needs one training set. Pass the one that "
                "matches the validation data: RademacherCallback(train_data=loader)."
            )
        return loaders[0]

    def _loader(self, trainer: Any, number: int) -> Any:
        return self._train_loader(trainer) if number == _TRAIN else flatten(trainer.val_dataloaders)[number]

    def _shared(self, trainer: Any, number: int, team: Team) -> Examples | None:
        key: Any = "given"
        if number != _TRAIN or self._train_data is None:
            loader, kept = self._loader(trainer, number), self._passing.get(number)
            if is_stream(loader):
                key = (kept, kept and len(kept.batches))
            else:  # the dataset is kept alive, so that its id stays its own
                key = (id(loader.dataset), len(loader.dataset), len(loader), _limit(trainer, loader, number))
        is_known = number in self._known and self._known[number][0] == key
        if not all(team.gather(is_known)):
            examples = _join_ranks(self._local(trainer, number), team, self._seed)
            if number == _TRAIN and number in self._passing and examples is not None:
                # An endless iterable may go round the same examples, and n counts each once.
                distinct = len(row_hashes(examples).unique())
                examples = replace(examples[:distinct], flaws=(REPEATS,) * (distinct < len(examples)))
            self._known[number] = (key, examples)
        return self._known[number][1]

    def _local(self, trainer: Any, number: int) -> Examples | None:
        transform = _transfer_hooks(trainer, max(number, 0))
        if number == _TRAIN and self._train_data is not None:
            examples = read_shuffled(self._train_data, self._seed, 0, transform=transform)
            if transform is None or not isinstance(self._train_data, tuple):
                return examples
            return from_batches([as_tensors(transform(batch)) for batch in examples.batches()])
        loader = self._loader(trainer, number)
        if is_stream(loader):
            if (kept := self._passing.get(number)) is None:
                return None
            examples = from_batches(as_tensors(kept.batches), seeded(self._seed, 2, number + 1))
            examples = replace(examples, is_partial=True)
            is_cut = number != _TRAIN and (
                kept.room < 0 or len(kept.batches) >= _batch_limit(trainer, number) != _length(loader)
            )
        else:
            limit = _limit(trainer, loader, number)
            if not len(loader.dataset):
                return None
            examples = read_shuffled(loader, self._seed, number + 1, limit=limit, transform=transform)
            is_cut = number != _TRAIN and len(loader) > _batch_limit(trainer, number)
        return replace(examples, flaws=(*examples.flaws, TRUNCATED)) if is_cut else examples


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return float("inf")


def _batch_limit(trainer: Any, number: int) -> float:
    if number == _TRAIN:
        return float(trainer.num_training_batches)
    limits = trainer.num_val_batches
    return float(limits[number] if isinstance(limits, list) else limits)


def _limit(trainer: Any, loader: Any, number: int) -> int | None:
    """How many of the first rows the Trainer uses. A shuffled training loader reaches all of them in time."""
    batches = min(len(loader), _batch_limit(trainer, number))
    in_order = isinstance(loader.sampler, SequentialSampler) or getattr(loader.sampler, "shuffle", True) is False
    if (number == _TRAIN and not in_order) or (batches == len(loader) and (number != _TRAIN or not loader.drop_last)):
        return None
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    ranks = getattr(loader.sampler, "num_replicas", 1)
    return None if size is None else max(1, int(batches * size * ranks))


def _transfer_hooks(trainer: Any, number: int) -> Callable[[Batch], Batch] | None:
    """What Lightning does to a batch before the step, if the user has overridden any of it."""

    def overriding(hook: str) -> list[Any]:
        owners = (owner for owner in (trainer.datamodule, trainer.lightning_module) if owner is not None)
        return [owner for owner in owners if not getattr(owner, hook).__qualname__.startswith("DataHooks.")]

    before = overriding("on_before_batch_transfer")
    if not (before or overriding("transfer_batch_to_device") or overriding("on_after_batch_transfer")):
        return None

    def transform(batch: Batch) -> Batch:
        batch = trainer.precision_plugin.convert_input(map_tensors(Tensor.clone, batch))
        batch = before[0].on_before_batch_transfer(batch, number) if before else batch
        return trainer.strategy.batch_to_device(batch, dataloader_idx=number)

    transform.owners = [trainer.datamodule, trainer.lightning_module]  # type: ignore[attr-defined]  # of generators
    return transform


def _join_ranks(examples: Examples | None, team: Team, seed: int) -> Examples | None:
    """Where the ranks hold different data, every rank receives all of it. Ranks with equal data count once."""
    if team.size == 1:
        return examples
    summary = None if examples is None else (len(examples), row_hashes(examples[:64]).tolist(), examples.flaws)
    summaries = team.gather(summary)
    if all(each == summary for each in summaries):
        return examples
    contents = team.gather(None if examples is None else sorted(row_hashes(examples).tolist()))
    is_new = examples is not None and contents.index(contents[team.rank]) == team.rank
    mine = [map_tensors(Tensor.clone, batch) for batch in examples.batches()] if examples and is_new else []
    blocks = [batch for part in team.gather(mine) for batch in part if count_rows(batch)]
    flaws = tuple(dict.fromkeys(flaw for each in summaries if each is not None for flaw in each[2]))
    return replace(from_batches(blocks, seeded(seed, 2)), flaws=flaws)
