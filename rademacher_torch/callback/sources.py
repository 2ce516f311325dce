"""A Trainer's training and validation data as ``Examples``, without touching its loaders."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rademacher_torch.callback.loaders import TRAIN, batch_limit, flatten, length_of, rows_in_use, transfer_hooks
from rademacher_torch.data.batches import Batch, as_tensors, map_tensors, size_in_bytes
from rademacher_torch.data.collating import CACHE_BYTES
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.overlap import row_hashes, signature
from rademacher_torch.data.reading import Data, count_rows, from_batches, is_stream
from rademacher_torch.functional.assessment import read_shuffled, validation_violations
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.random_state import seeded

TRUNCATED = "Only part of the validation set is used (limit_val_batches, fast_dev_run or a very long iterable)."
REPEATS = "The iterable repeats examples. With several workers or ranks, give each its own share."
_DISTINCT_SHARE = 0.9  # a few equal rows are chance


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
    """Keeps the examples that it has read for as long as the loaders hold the same. All ranks get the same examples."""

    def __init__(self, train_data: Data, seed: int) -> None:
        self._train_data, self._seed = train_data, seed
        self._known: dict[int, tuple[Any, Examples | None]] = {}
        self._passing: dict[int, _Passing] = {}
        self._violations: dict[int, tuple[Examples | None, Examples, tuple[str, ...]]] = {}
        self._first_pass_is_over = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(Sources(self._train_data, self._seed))

    def begin_run(self, is_fit: bool) -> None:
        """A later ``validate`` still needs the last fit's training set."""
        train = {} if is_fit else {number: known for number, known in self._known.items() if number == TRAIN}
        self._known, self._passing, self._violations, self._first_pass_is_over = train, {}, {}, False

    def note_train_batch(self, trainer: Any, batch: Batch) -> None:
        if self._train_data is None and not self._first_pass_is_over and is_stream(self._train_loader(trainer)):
            self._passing.setdefault(TRAIN, _Passing()).add(batch)

    def end_train_epoch(self) -> None:
        self._first_pass_is_over = TRAIN in self._passing

    def note_val_batch(self, trainer: Any, batch: Batch, number: int) -> None:
        if is_stream(flatten(trainer.val_dataloaders)[number]):
            self._passing.setdefault(number, _Passing()).add(batch)

    def begin_validation(self) -> None:
        self._passing = {number: kept for number, kept in self._passing.items() if number == TRAIN}

    def peek_train(self, trainer: Any) -> Examples:
        """This rank's examples, once a training batch has passed. Nothing is remembered."""
        train = self._local(trainer, TRAIN)
        assert train is not None
        return train

    def peek_validation(self, trainer: Any) -> list[Examples]:
        found = (self._local(trainer, number) for number in range(len(flatten(trainer.val_dataloaders))))
        return [val for val in found if val is not None]

    def train(self, trainer: Any, ranks: DistributedContext) -> Examples | None:
        if self._train_data is None and trainer.train_dataloader is None:  # under validate
            return self._known.get(TRAIN, (None, None))[1]
        return self._shared(trainer, TRAIN, ranks)

    def validation(self, trainer: Any, ranks: DistributedContext) -> list[Examples | None]:
        return [self._shared(trainer, number, ranks) for number in range(len(flatten(trainer.val_dataloaders)))]

    def violations(self, number: int, train: Examples | None, val: Examples) -> tuple[str, ...]:
        """Why this validation loader gives no certificate."""
        known = self._violations.get(number)
        if known is None or known[0] is not train or known[1] is not val:
            known = self._violations[number] = (train, val, validation_violations(train, val))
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
        return self._train_loader(trainer) if number == TRAIN else flatten(trainer.val_dataloaders)[number]

    def _shared(self, trainer: Any, number: int, ranks: DistributedContext) -> Examples | None:
        known, kept, local = self._known.get(number), self._passing.get(number), None
        if kept is not None:
            key: Any = (kept, len(kept.batches))
        elif number == TRAIN and self._train_data is not None and known is not None:
            key = known[0]
        else:  # a sampler or a transform may have changed under the same dataset
            local = self._local(trainer, number)
            rows = None if local is None or local.identities is None else hash(local.identities.numpy().tobytes())
            key = (signature(local), rows, local and local.violations)
        if not all(ranks.gather(known is not None and known[0] == key)):
            examples = _join_ranks(local or self._local(trainer, number), ranks, self._seed)
            if any(ranks.gather(kept is not None)) and examples is not None:
                examples = _without_repeats(examples, is_training=number == TRAIN)
            self._known[number] = (key, examples)
        return self._known[number][1]

    def _local(self, trainer: Any, number: int) -> Examples | None:
        transform = transfer_hooks(trainer, max(number, 0))
        if number == TRAIN and self._train_data is not None:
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
            is_cut = number != TRAIN and (
                kept.room < 0 or len(kept.batches) >= batch_limit(trainer, number) != length_of(loader)
            )
        else:
            if not len(loader.dataset):
                return None
            examples = read_shuffled(
                loader, self._seed, number + 1, only=rows_in_use(trainer, loader, number), transform=transform
            )
            is_cut = number != TRAIN and length_of(loader) > batch_limit(trainer, number)
        return replace(examples, violations=(*examples.violations, TRUNCATED)) if is_cut else examples


def _without_repeats(examples: Examples, is_training: bool) -> Examples:
    """An iterable may go round the same examples, or give each worker all of them. ``n`` counts each once."""
    distinct = len(row_hashes(examples).unique())
    if is_training and distinct < len(examples):
        return replace(examples[:distinct], violations=(*examples.violations, REPEATS))
    return replace(
        examples, violations=examples.violations + (REPEATS,) * (distinct <= _DISTINCT_SHARE * len(examples))
    )


def _join_ranks(examples: Examples | None, ranks: DistributedContext, seed: int) -> Examples | None:
    """Where the ranks hold different data, every rank receives all of it. Ranks with equal data count once."""
    if ranks.size == 1:
        return examples
    summary = None if examples is None else (len(examples), row_hashes(examples[:64]).tolist(), examples.violations)
    summaries = ranks.gather(summary)
    if all(each == summary for each in summaries):
        return examples
    contents = ranks.gather(None if examples is None else sorted(row_hashes(examples).tolist()))
    is_new = examples is not None and contents.index(contents[ranks.rank]) == ranks.rank
    mine = [map_tensors(Tensor.clone, batch) for batch in examples.batches()] if examples and is_new else []
    blocks = [batch for part in ranks.gather(mine) for batch in part if count_rows(batch)]
    violations = tuple(dict.fromkeys(flaw for each in summaries if each is not None for flaw in each[2]))
    return replace(from_batches(blocks, seeded(seed, 2)), violations=violations)
