"""Watches a training run, and checks it on held-out data. It knows no framework."""

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from rademacher_torch.arguments import check_count
from rademacher_torch.assessment import Assessment
from rademacher_torch.data.fingerprints import padding_ids
from rademacher_torch.data.held_out import HeldOutData
from rademacher_torch.data.loaders import LoaderInfo
from rademacher_torch.data.reading import Data, iterate_once
from rademacher_torch.evaluation import Evaluation
from rademacher_torch.reporting.assembly import with_history
from rademacher_torch.reporting.publisher import Publisher
from rademacher_torch.reporting.report import History, Position, Report
from rademacher_torch.runtime.copying import check_not_sharded, is_lazy, unwrap
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.host import Host, Replicator, Stage
from rademacher_torch.runtime.lineage import descends_from, sketch
from rademacher_torch.runtime.memory import is_out_of_memory
from rademacher_torch.runtime.weights import parameters_checksum, weights_checksum
from rademacher_torch.settings import Settings
from rademacher_torch.state import UNRECORDED, RunState
from rademacher_torch.watcher import TrainingWatcher

T = TypeVar("T")

_ROWS_FOR_THE_SCALE = 4096
_TEST_MEMORY_DIVISOR = 16


class Monitor:
    """The callback's numbers and TensorBoard page, for a loop of your own. Training is left bit for bit as it was.

    Under ``DistributedDataParallel`` or Fabric, pass the wrapped model and make the same calls on every rank.

    Args:
        model: With its weights from before training.
        optimizer: The one that trains the model, or a list of them. Without it there is no optimizer fit.
        writer: A TensorBoard ``SummaryWriter``.
        checks: How many calls of ``check`` are planned in all. Knowing it tightens the certificates.
        options: Those of ``RademacherCallback``.

    Attributes:
        report: The latest ``Report`` on validation data.

    >>> import torch
    >>> model = nn.Linear(2, 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> x = torch.randn(1000, 2)
    >>> batches = [(part, (part[:, 0] > 0).long()) for part in x.split(50)]
    >>> monitor = Monitor(model, optimizer, checks=1, classes={})
    >>> for inputs, labels in monitor.watch(batches[:10]):
    ...     optimizer.zero_grad()
    ...     nn.functional.cross_entropy(model(inputs), labels).backward()
    ...     optimizer.step()
    >>> monitor.check(batches[10:]).bounds["certified/holdout_error"].value < 0.2
    True
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        *,
        writer: Any = None,
        checks: int | None = None,
        **options: Any,
    ) -> None:
        self.settings = Settings(**options)
        self.model = unwrap(model)
        self.report: Report | None = None
        self.state = RunState.new(self.settings)
        self.publisher = Publisher(self.settings, "Monitor")
        self._checks = None if checks is None else check_count("checks", checks)
        self._last: Evaluation | None = None
        self._is_finished = False
        self._history_before = History()
        self._trained_model: weakref.ref[nn.Module] | None = None
        self._trained_sketch: list[Tensor] = []
        check_not_sharded(self.model)
        self.replicator = Replicator(self.model, self.settings, Host(DistributedContext.of_model(model)))
        self.watcher = TrainingWatcher(self.state, self.replicator, self.publisher.warn)
        if optimizer is not None:
            self.watcher.log.follow(list(optimizer) if isinstance(optimizer, Iterable) else [optimizer])
        self.watcher.expect_no_steps()
        self.publisher.is_silent = self.replicator.host.ranks.rank > 0
        if writer is not None and not self.publisher.is_silent:
            self.publisher.add_writer(writer)
            self.publisher.lay_out([self.settings.prefix])

    def watch(self, loader: Iterable[T]) -> Iterator[T]:
        """Yields the batches of ``loader``, and takes note of each. One call is one pass over the training data."""
        log = self.watcher.log
        if log.optimizers and not self.state.progress.batches and (steps := log.steps_in_state()):
            self.pay_for_unknown_history(steps, 0)
        self.watcher.begin_pass(LoaderInfo.of(loader))
        try:
            for batch in loader:
                self.watcher.add(batch)
                self.state.position = Position(self.state.progress.batches, self.state.progress.passes - 1)
                yield batch
        finally:
            self.watcher.end_pass()

    def check(self, val_data: Data = None) -> Report:
        """Measures the model on ``val_data``: a loader, a Dataset or a pair. With ``certify=True`` it may be None."""
        if self._checks is not None:
            self.state.accountant.plan(max(self._checks - self.state.scheduled_checks, 0))
        is_final = self.state.scheduled_checks + 1 == self._checks
        if val_data is None:
            report = self.check_training_alone()
        else:
            report = self.conclude(
                self.evaluate("validation", iterate_once(val_data)), is_scheduled=True, is_final=is_final
            )
        self.publish(report)
        return report

    def finish(self) -> Report:
        """The report on the weights as they are now, with the work that is left for the end. It draws the figures."""
        may_be_early = self._checks is None or self.state.accountant.planned > 0
        if may_be_early and not (self._is_finished and not self.state.has_trained_since_check):
            self.state.accountant.stop_early()
        report = self.recheck(is_final=True)
        if report is None:
            raise ValueError("There is nothing to report yet. Call check(val_loader) first.")
        self.publish(report)
        self.publisher.draw(report, self._logged_step)
        return report

    def test(self, test_data: Data) -> Report:
        """Certificates at the whole of delta, from ``test_data`` that has played no part so far."""
        report = self.conclude_test(self.evaluate("test", iterate_once(test_data)))
        self.publish(report)
        return report

    def state_dict(self) -> dict[str, Any]:
        """Builtins and tensors. Save it with the model's weights, and load it after them."""
        self.watcher.flush()
        return self.state.state_dict(self.model)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what ``state_dict`` gave."""
        self.state.load_state_dict(state_dict)
        self.watcher.log.progress = self.state.progress
        self.watcher.expect_no_steps()

    # The rest is for frameworks, whose own loops pass the batches.

    def begin_run(self, host: Host, is_training: bool, model: nn.Module | None = None) -> None:
        """A validation or test still needs the last training's examples."""
        self.model = self.model if model is None else unwrap(model)
        check_not_sharded(self.model)
        self.replicator = Replicator(self.model, self.settings, host)
        if is_training:
            self.watcher.log.stop()
            self.watcher = TrainingWatcher(self.state, self.replicator, self.publisher.warn)
            self.report = None
            self._last = None
        else:
            self.watcher.replicator = self.replicator

    def end_training(self) -> None:
        self.watcher.log.stop()
        if not is_lazy(self.model):
            self._trained_sketch = sketch(self.model.parameters())

    def begin_anew_if_other_model(self) -> None:
        """Weights that are back at the start, or a new module that owes nothing to training, begin another run."""
        state = self.state
        is_other = self._trained_model is not None and self._trained_model() is not self.model
        self._trained_model = weakref.ref(self.model)
        if not state.progress.batches or is_lazy(self.model):
            return
        is_new = is_other or state.start.is_at(self.model)
        if is_new and not descends_from(self.model, self._trained_sketch, state.start.sketch()):
            self.state = replace(RunState.new(self.settings, state.accountant.runs + 1), tested=state.tested)
            self.state.tests = state.tests
            self.begin_run(self.replicator.host, is_training=True)

    def knows_weights(self) -> bool:
        return parameters_checksum(self.model) in self.state.accountant.known

    def pay_for_unknown_history(self, steps: int, decisions: int) -> None:
        """For weights that were trained without a monitor, for ``steps`` steps."""
        self.state.accountant.pay_for_unknown_history(steps, decisions)
        self.state.trained.assume(UNRECORDED)
        if not self.state.start.is_given:
            self.state.start.is_independent = False

    def rehearse(self, evaluation: Evaluation) -> None:
        """Raises what would make a check fail, before any training."""
        with self.replicator.isolated(), self.replicator.host.ranks.propagate_errors():
            try:
                evaluation.check_readable()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        self.watcher.is_rehearsed = bool(self.replicator.readings)
        self.replicator.readings.clear()  # a step may do less in a sanity check

    def begin_evaluation(self, stage: Stage, loaders: list[LoaderInfo], is_rehearsal: bool = False) -> Evaluation:
        """Call it on all ranks. A rehearsal only finds out whether the batches can be read."""
        state = self.state
        ranks = self.replicator.host.ranks
        scale_sample = None
        state.keys.padding = padding_ids(self.model)
        if not is_rehearsal:
            self.watcher.read_train_data()
        reading = self.replicator.readings.get((stage, 0))
        if state.scale is None and not is_rehearsal and (reading is None or reading.task.needs_scale):
            with self.replicator.isolated():
                train = self.watcher.at_check()
                scale_sample = None if train is None else train.sample(_ROWS_FOR_THE_SCALE)
        if stage == "validation":
            self._last = None  # its examples make room for the new ones
        memory = self.settings.memory // (2 * ranks.size * len(loaders))
        if stage == "test":  # nothing is fitted to its rows
            memory //= _TEST_MEMORY_DIVISOR
        data = [HeldOutData(info, state.keys, ranks, memory) for info in loaders]
        return Evaluation(self.replicator, stage, data, state.scale, scale_sample, is_rehearsal)

    def evaluate(self, stage: Stage, source: AbstractContextManager[tuple[Iterator[Any], LoaderInfo]]) -> Evaluation:
        """One pass over the batches of ``source``."""
        self.watcher.note_weights()
        if self.state.progress.steps:
            self.state.position = replace(self.state.position, step=self.state.progress.steps)
        with self.replicator.isolated(), source as (batches, info):
            evaluation = self.begin_evaluation(stage, [info])
            for batch in batches:
                evaluation.add(batch)
                evaluation.advance()
        return evaluation

    def conclude(self, evaluation: Evaluation, is_scheduled: bool, is_final: bool) -> Report:
        """The report on a finished pass over the validation data."""
        state = self.state
        earlier = self.report
        self.report = None
        try:
            with self.replicator.isolated():
                evaluation.complete()
                self.report = self._assess(evaluation, is_scheduled, is_final, earlier)
        except Exception:
            self.replicator.readings.clear()  # the step may have changed
            state.accountant.skip(is_scheduled)
            raise
        finally:
            evaluation.release()
            state.scheduled_checks += is_scheduled
            state.at_last_check = state.progress.copy()
        self._last = evaluation
        return self.report

    def conclude_test(self, evaluation: Evaluation) -> Report:
        with self.replicator.isolated():
            evaluation.complete()
            self.state.scale = evaluation.scale
            if self.watcher.at_check() is None and not len(self.state.trained):
                self.state.trained.assume(UNRECORDED)
            return self._assessment(evaluation).of_test()

    def check_training_alone(self) -> Report:
        if not self.settings.certify:
            raise ValueError("check needs validation data, unless certify=True.")
        evaluation = self.begin_evaluation("validation", [LoaderInfo()])
        with self.replicator.isolated():
            train = self.watcher.at_check()
            if train is None or self.watcher.reading is None:
                raise ValueError("No training example has been seen. Pass the batches through watch.")
            evaluation.complete()
            self.report = self._remember(self._assessment(evaluation).of_training_alone(train, self.watcher.reading))
        self.state.at_last_check = self.state.progress.copy()
        return self.report

    def recheck(self, is_final: bool) -> Report | None:
        """Brings the report up to date with the model's weights, from the validation examples that were kept."""
        if self.report is None:
            return None
        is_current = all(self.replicator.host.ranks.gather(self.is_current()))
        if is_current and (self._is_finished or not is_final or self.report.val is None):
            return self.report
        if self.report.val is None:
            return self.check_training_alone()
        if self._last is None:
            return None
        with self.replicator.isolated():
            self._last.repeat()
        return self.conclude(self._last, is_scheduled=False, is_final=is_final)

    def is_current(self) -> bool:
        """Whether the report is about the weights that the model has now, on the first rank."""
        if self.report is None:
            return False
        return self.replicator.host.ranks.rank > 0 or weights_checksum(self.model) == self.report.checksum

    def publish(self, report: Report) -> None:
        self.publisher.publish(report, self._logged_step, self.state.batch_steps)

    @property
    def _logged_step(self) -> int:
        return max((self.state.progress.steps or self.state.progress.batches) - 1, 0)

    def _assessment(self, evaluation: Evaluation) -> Assessment:
        return Assessment(self.state, self.replicator, self.watcher.log, evaluation)

    def _assess(self, evaluation: Evaluation, is_scheduled: bool, is_final: bool, earlier: Report | None) -> Report:
        state = self.state
        state.scale = evaluation.scale
        train = self.watcher.at_check()
        if train is None and not len(state.trained):
            state.trained.assume(UNRECORDED)
        assessment = self._assessment(evaluation)
        assessment.enter_validation_rows()
        rows = "".join(loader.checksum() for loader in evaluation.loaders)
        self.watcher.note_check(parameters_checksum(evaluation.replica.model))
        price = state.accountant.spend(evaluation.checksum, rows, is_scheduled) + math.log(self.settings.candidates)
        best = state.history.best
        if best is not None and best.checksum == evaluation.checksum and not is_scheduled:
            state.position = best.position  # it has gone back to those weights
        elif earlier is not None and earlier.position == state.position and not is_scheduled:
            state.history = self._history_before  # those weights were replaced before a checkpoint could hold them
        if earlier is not None and (is_scheduled or earlier.checksum != evaluation.checksum):
            earlier = None
        self._is_finished = is_final
        return self._remember(assessment.of_validation(train, price, is_final, earlier))

    def _remember(self, report: Report) -> Report:
        self._history_before = self.state.history
        report = with_history(report, self.state.history)
        self.state.history = report.history
        return report
