"""One pass over the validation or test loaders, with one set of weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from rademacher_torch.data.batches import Batch
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.held_out import HeldOutData
from rademacher_torch.data.kept import KeptSample
from rademacher_torch.runtime.host import Replicator, Stage
from rademacher_torch.runtime.inspection import Reading
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.risk import Scores, score_examples
from rademacher_torch.runtime.task import Task, regression_scale
from rademacher_torch.runtime.weights import weights_checksum

_NO_SCALE = (
    "The step calls a regression loss, whose scale comes from the training targets, and none have been seen. "
    "Pass train_data, or loss=ClippedSquaredError(max_error)."
)


class Evaluation:
    """Scores every batch on a replica, soon after it has passed.

    An error is kept until ``complete``, where all ranks learn of it, so that it interrupts no loop.

    Attributes:
        scale: The ``max_error`` of a regression loss, which is taken from ``scale_sample`` if it is not known yet.
        checksum: Of the weights that were scored.
    """

    def __init__(
        self,
        replicator: Replicator,
        stage: Stage,
        loaders: list[HeldOutData],
        scale: float | None,
        scale_sample: KeptSample | None,
        is_rehearsal: bool,
    ) -> None:
        self.stage: Stage = stage
        self.loaders = loaders
        self.scale = scale
        self.checksum = ""
        self._is_rehearsal = is_rehearsal
        self._replicator = replicator
        self._scale_sample = scale_sample
        self._replica: ModelReplica | None = None
        self._error: Exception | None = None

    def add(self, batch: Batch, number: int = 0) -> None:
        """Copies a batch, before the user's step has seen it."""
        if self._error is None and not (self._is_rehearsal and self.loaders[number].intake.waiting):
            with self._deferring_errors():
                self.loaders[number].intake.add(batch)

    def advance(self, number: int = 0) -> None:
        """Call it after the step. The first call takes the weights, which may be averaged ones until the pass ends."""
        if self._error is None and (self._replica is None or self.loaders[number].intake.is_full):
            with self._deferring_errors(), self._replicator.isolated():
                self._flush(number, only_if_full=True)

    def check_readable(self) -> None:
        """Reads the first batch of each loader, and raises what that finds. It scores nothing."""
        self._raise_error()
        for number, loader in enumerate(self.loaders):
            if loader.intake.waiting:
                self.reading(number)

    def complete(self) -> None:
        """Call it on all ranks, under ``isolated``. Afterwards they have scored their rows with the same weights."""
        ranks = self._replicator.host.ranks
        with ranks.propagate_errors():
            self._raise_error()
            for number in range(len(self.loaders)):
                self._flush(number, only_if_full=False)
            self._read_on_idle_ranks()
            self._use_the_first_ranks_buffers()
        self._scale_sample = None

    def repeat(self) -> None:
        """Takes the model's weights as they are now, and scores the kept rows again if they have changed."""
        before = self.checksum
        self._replica = None
        with self._replicator.host.ranks.propagate_errors():
            self._use_the_first_ranks_buffers(rescores=False)
            if self.checksum != before:
                self._score_again()

    def release(self) -> None:
        self._replica = None

    @property
    def replica(self) -> ModelReplica:
        if self._replica is None:
            self._replica = self._replicator.replica()
            self.checksum = weights_checksum(self._replica.model)
        return self._replica

    def has_rows(self, number: int) -> bool:
        return (self.stage, number) in self._replicator.readings

    def reading(self, number: int, batch: Batch = None) -> Reading:
        readings = self._replicator.readings
        if (self.stage, number) not in readings:
            loader = self.loaders[number]
            expected = loader.info.first_batch_size if batch is None else None
            batch = loader.intake.waiting[0] if batch is None else batch
            readings[self.stage, number] = self._replicator.inspect(self.replica, batch, expected, self.stage, number)
        return readings[self.stage, number]

    def task(self, number: int) -> Task:
        reading = self.reading(number)
        if not reading.task.needs_scale:
            return reading.task
        if self.scale is None:
            if self._scale_sample is None:
                raise ValueError(_NO_SCALE)
            replica = self.replica.reading(reading.predict)
            with torch.no_grad():
                self.scale = regression_scale([replica(batch)[1] for batch in self._scale_sample.examples.batches()])
        return reading.task.with_scale(self.scale)

    def _scorer(self, number: int) -> Callable[[Examples], Scores]:
        return partial(self._score, self.replica.reading(self.reading(number).predict), self.task(number))

    def _score(self, replica: ModelReplica, task: Task, examples: Examples) -> Scores:
        return score_examples(replica, task, examples, self._replicator.cost(replica, examples))

    def _flush(self, number: int, only_if_full: bool) -> None:
        _ = self.replica
        intake = self.loaders[number].intake
        if intake.waiting and (intake.is_full or not only_if_full) and not self._is_rehearsal:
            self.loaders[number].flush(self.reading(number).layout, self._scorer(number))

    def _score_again(self) -> None:
        for number, loader in enumerate(self.loaders):
            if self.has_rows(number):
                loader.score_again(self.reading(number).layout, self._scorer(number))

    def _read_on_idle_ranks(self) -> None:
        """A rank without batches of its own still shares in the estimates."""
        ranks = self._replicator.host.ranks
        for number, loader in enumerate(self.loaders):
            if not all(ranks.gather(self.has_rows(number))):
                batches = ranks.gather([block.batch for block in loader.kept.blocks[:1]])
                for batch in [batch for own in batches for batch in own][:1]:
                    self.reading(number, batch)

    def _use_the_first_ranks_buffers(self, rescores: bool = True) -> None:
        """Each rank has its own running statistics, and a checkpoint holds those of the first."""
        ranks = self._replicator.host.ranks
        model = self.replica.model
        if len(set(ranks.gather(self.checksum))) == 1:
            return
        first = ranks.gather([buffer.cpu() for buffer in model.buffers()] if ranks.rank == 0 else [])[0]
        for buffer, value in zip(model.buffers(), first, strict=True):
            buffer.copy_(value)
        self.checksum = weights_checksum(model)
        if len(set(ranks.gather(self.checksum))) > 1:
            raise ValueError("The ranks hold different weights, so there is no one model to measure.")
        if rescores and ranks.rank > 0:
            self._score_again()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error
