"""Follows the training side of a run: its examples, its optimizers, and whatever else changes its weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from rademacher_torch.certificates.norms import certify
from rademacher_torch.data.batches import Batch, as_tensors
from rademacher_torch.data.fingerprints import likely_inputs, padding_ids
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.data.loaders import LoaderInfo
from rademacher_torch.data.reading import check_not_empty, examples_of, read_once
from rademacher_torch.data.training import RecordedData, TrainingData, TrainingSet
from rademacher_torch.estimators.registry import validate_classes
from rademacher_torch.runtime.copying import is_lazy
from rademacher_torch.runtime.host import Replicator
from rademacher_torch.runtime.inspection import Reading, StepFailedError
from rademacher_torch.runtime.memory import is_out_of_memory
from rademacher_torch.runtime.training_log import TrainingLog, find_plateau_schedulers
from rademacher_torch.runtime.weights import parameters_checksum
from rademacher_torch.state import UNRECORDED, RunState

_OTHER_RANKS = "Other ranks train on rows that were not recorded. No held-out example is among them."
_UNWATCHED = (
    "The optimizer made steps on batches that did not pass through watch, and they may have been these examples. "
    "Pass every training loader through watch."
)


class TrainingWatcher:
    """One training run, or one call of ``fit``.

    Attributes:
        reading: How the first training batch was read.
        is_rehearsed: The step has been read on a validation batch, so it can be expected to run.
        only_records: No check is to come, so the model is never run and no example is kept.
    """

    def __init__(self, state: RunState, replicator: Replicator, warn: Callable[[str], None]) -> None:
        self.replicator = replicator
        self.log = TrainingLog(replicator.model, state.progress)
        self.reading: Reading | None = None
        self.is_rehearsed = False
        self.only_records = False
        self._state = state
        self._warn = warn
        self._passing: TrainingData | None = None
        self._given: TrainingData | None = None
        self._counted_rows = 0
        self._has_failed = False
        self._has_start = False
        self._must_look = True
        self._found_schedulers: list[Any] | None = None
        self._at_pass_start = state.progress.copy()
        self._most_steps: int | None = None  # that the batches so far account for, while no pass is open

    def expect_no_steps(self) -> None:
        """Until a pass begins, any step of the optimizer is on batches that were not watched."""
        self._most_steps = self._state.progress.steps

    def begin_pass(self, info: LoaderInfo) -> None:
        if self._passing is None:
            self._passing = self._new_data(TrainingData if self._keeps_batches else RecordedData)
        self._look_for_unwatched_steps()
        self._most_steps = None
        self._at_pass_start = self._state.progress.copy()
        self._guarded(self._passing.begin_pass, info)
        self._state.progress.passes += 1

    def add(self, batch: Batch) -> None:
        """Call it before the step. On the first batch it raises whatever would make the checks fail."""
        assert self._passing is not None
        self._watch_steering()
        self._state.progress.batches += 1
        self._guarded(self._passing.add, batch)
        if self._passing.layout is None and not self._has_failed and not is_lazy(self.replicator.model):
            self.take_start()
            if self._keeps_batches:
                self._read_first_batch(self._passing)
            else:
                self.read_train_data()
                self._state.keys.inputs = self._state.keys.inputs or likely_inputs(as_tensors(batch))
                self._passing.layout = BatchLayout()

    def end_pass(self) -> None:
        if self._passing is not None:
            self._guarded(self._passing.end_pass)
            self.note_weights()
            done = self._state.progress.since(self._at_pass_start)
            # Gradients may have been left to accumulate, or all the batches collected first.
            later_steps = int(done.steps < done.batches) if done.steps else done.batches
            self._most_steps = self._state.progress.steps + later_steps

    def take_start(self) -> None:
        if not self._has_start and not is_lazy(self.replicator.model):
            state = self._state
            state.start.take(self.replicator.model)
            state.start.matched(self.replicator.model)
            if state.progress.batches <= 1 and state.start.is_given and not state.start.is_at(self.replicator.model):
                state.progress.is_whole = False
            self._has_start = True

    def read_train_data(self) -> None:
        train_data = self.replicator.settings.train_data
        if train_data is None or self._given is not None or is_lazy(self.replicator.model):
            return
        given = self._new_data(TrainingData)
        with self.replicator.isolated(), read_once(train_data) as (batches, info):
            transfer = self.replicator.host.transfer()
            given.begin_pass(info)
            for batch in batches:
                given.add(transfer(batch))
                if given.layout is None:
                    self._read_first_batch(given)
            given.end_pass()
        check_not_empty(given.intake.clock)
        self._given = given

    def flush(self) -> None:
        if self._passing is None:
            return
        self._guarded(self._passing.flush)
        self._state.progress.rows += self._passing.intake.clock - self._counted_rows
        self._counted_rows = self._passing.intake.clock
        if self._keeps_batches:
            self._state.longest_pass = self._passing.longest_pass

    def at_check(self) -> TrainingSet | None:
        """Brings the record of rows up to date on all ranks, and returns the training set if it is known."""
        ranks = self.replicator.host.ranks
        self.flush()
        self._look_for_unwatched_steps()
        if ranks.has_strangers:
            self._state.trained.assume(_OTHER_RANKS)
        self._state.trained.synchronize(ranks)
        data = self._passing if self._keeps_batches else self._given
        if data is None or any(ranks.gather(self._has_failed and data is self._passing)):
            return None
        train = data.at_check()
        self.log.batch_size = None if train is None else train.batch_size
        return train

    def note_weights(self) -> None:
        """Takes note of the parameters where training pauses, so that any change before it goes on is paid for."""
        state = self._state
        if not is_lazy(self.replicator.model):
            state.accountant.observe(
                parameters_checksum(self.replicator.model), state.progress.batches > state.noted_at
            )
            state.noted_at = state.progress.batches
            self._must_look = True

    def note_check(self, parameters: str) -> None:
        state = self._state
        state.accountant.observe_checked(parameters, state.has_trained_since_check)
        state.rates = self.log.unscheduled_rates()
        self.log.look_again()
        self._must_look = True
        if self._found_schedulers is None and state.progress.batches:
            found = find_plateau_schedulers(self.replicator.model)
            self._found_schedulers = [each for each in found if each not in self.replicator.host.schedulers]
            state.accountant.watch_schedulers(self._schedulers)

    @property
    def _schedulers(self) -> list[Any]:
        return [*self.replicator.host.schedulers, *(self._found_schedulers or ())]

    def _look_for_unwatched_steps(self) -> None:
        is_beyond = self._most_steps is not None and self._state.progress.steps > self._most_steps
        if is_beyond and self.replicator.settings.train_data is None:
            self._state.trained.refuse(_UNWATCHED)

    @property
    def _keeps_batches(self) -> bool:
        return self.replicator.settings.train_data is None and not self.only_records

    def _watch_steering(self) -> None:
        state = self._state
        accountant = state.accountant
        reductions = accountant.reductions + accountant.unobserved
        accountant.watch_schedulers(self._schedulers)
        if not self._must_look:
            return
        self.note_weights()
        self._must_look = False
        rates = zip(state.rates or (), self.log.unscheduled_rates(), strict=False)
        if any(before != now for before, now in rates) and accountant.reductions + accountant.unobserved == reductions:
            accountant.rate_changes += 1
        state.rates = None

    def _new_data(self, kind: type[TrainingData]) -> TrainingData:
        state = self._state
        settings = self.replicator.settings
        ranks = self.replicator.host.ranks
        state.keys.padding = padding_ids(self.replicator.model)
        data = kind(state.trained, state.keys, ranks, settings.memory // (2 * ranks.size), settings.certify)
        if settings.train_data is None:
            data.longest_pass = state.longest_pass
        return data

    def _read_first_batch(self, data: TrainingData) -> None:
        ranks = self.replicator.host.ranks
        batch = data.intake.waiting[0]
        with self.replicator.isolated(), ranks.propagate_errors():
            try:
                layout = self._inspect(batch, data.info.first_batch_size)
            except Exception as error:
                can_wait = isinstance(error, StepFailedError) and not self.is_rehearsed
                if not (can_wait or is_out_of_memory(error)):
                    raise
                layout = replace(BatchLayout.of(batch, data.info.first_batch_size), inputs=likely_inputs(batch))
            everyones = ranks.gather(layout.inputs)
        agreed = tuple(name for name in everyones[0] if all(name in inputs for inputs in everyones))
        self._state.keys.inputs = self._state.keys.inputs or agreed or everyones[0]
        data.layout = layout

    def _inspect(self, batch: Batch, expected: int | None) -> BatchLayout:
        settings = self.replicator.settings
        replica = self.replicator.replica()
        try:
            self.reading = self.replicator.inspect(replica, batch, expected, "validation", 0)
        except ValueError as error:
            if not self.is_rehearsed:
                raise
            hint = "If training batches differ from validation batches, pass plain examples as train_data."
            raise ValueError(f"In the training data: {error}\n{hint}") from error
        replica = replica.reading(self.reading.predict)
        examples = examples_of(batch, self.reading.layout)
        start = self._state.start.matched(replica.model) if self._state.start else None
        validate_classes(settings.classes, replica.in_full_precision(), start, self.reading.task, examples)
        if settings.certify:
            is_independent = start is not None and self._state.start.is_independent
            known_start = start if is_independent else None
            certify(
                replica.model, examples, start=known_start, start_independent=is_independent, predict=replica.predict
            )
        return self.reading.layout

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        """Once training is under way, a batch that cannot be taken in costs the estimates, and never the run."""
        if self._has_failed:
            return
        try:
            with torch.inference_mode(False):
                action(*arguments)
        except Exception as error:
            if self._keeps_batches and self._passing is not None and self._passing.layout is None:
                raise
            self._has_failed = True
            self._state.trained.assume(UNRECORDED)
            self._warn(f"the training batches cannot be followed any further. {type(error).__name__}: {error}")
