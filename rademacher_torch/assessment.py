"""From a finished evaluation to a report: builds the context, and asks every certificate and estimator."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from rademacher_torch.certificates.held_out import class_limits
from rademacher_torch.certificates.registry import CERTIFICATES
from rademacher_torch.classes.protocol import FunctionClass
from rademacher_torch.context import EvaluationContext
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.record import RowRecord
from rademacher_torch.data.training import AUGMENTED, BLIND, TrainingSet
from rademacher_torch.estimators.protocol import Estimator, EstimatorResult
from rademacher_torch.estimators.registry import class_makers, estimators_for
from rademacher_torch.evaluation import Evaluation
from rademacher_torch.functional.complexity import as_class
from rademacher_torch.linearized.gradients import path_of
from rademacher_torch.reporting.assembly import assemble
from rademacher_torch.reporting.report import FAILED, Report
from rademacher_torch.results import Bound
from rademacher_torch.runtime.cost import NO_COST, Cost
from rademacher_torch.runtime.host import Replicator
from rademacher_torch.runtime.inspection import Reading
from rademacher_torch.runtime.random_state import derive_seed
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.risk import Risk, measure_risk, risk_of_a_part, score_examples
from rademacher_torch.runtime.start import unfreeze
from rademacher_torch.runtime.training_log import TrainingLog
from rademacher_torch.settings import ClassMaker
from rademacher_torch.state import RunState

T = TypeVar("T")

_DIVERGED = "Training diverged: the weights are not finite."
_TESTED_AGAIN = (
    "These rows have tested {tests} sets of weights, and each now has an equal share of delta. The certificates "
    "that the others were given no longer stand beside this one: test them again."
)
_CHANCE_OVERLAP = 0.02  # of two validation sets that have nothing to do with each other
_RISK_SHARE = 0.15  # of a check's income, for the training loss
_FEWEST_TRAINING_ROWS = 128
_NEARLY_ALL = 1.5  # a sample within this factor of the training set is not worth its uncertainty
_FIRST_START_ROWS = 64
_START_GAP_STDERR = 0.002  # at which the start has been measured on enough rows
_GROWTH = 4
_LEAST_KEPT = 0.25  # of what is earned, where validation is so frequent that scoring its rows takes it all
_ESTIMATOR_SEEDS = 3


@dataclass
class Assessment:
    """One check. Use it on all ranks, under ``isolated``."""

    state: RunState
    replicator: Replicator
    training: TrainingLog
    evaluation: Evaluation

    def of_validation(self, train: TrainingSet | None, price: float, is_final: bool, earlier: Report | None) -> Report:
        """``earlier`` is a report on the same weights and rows, whose measurements stand."""
        state = self.state
        context = self._context(0, [state.trained])
        start = state.start.matched(context.replica.model) if state.start else None
        if start is not None:
            unfreeze(context.replica.model, state.start.moved(context.replica.model))
        context = replace(context, start=start, start_independent=state.start.is_independent, is_final=is_final)
        context = replace(context, cost=self._cost(context.replica, context.val.examples), training=self.training)
        self._earn(context, train)

        with_losses = self._attempt(lambda: self._with_training_loss(context, train, earlier))
        if isinstance(with_losses, str):
            results = {name: EstimatorResult(reason=with_losses) for name in self._makers}
        else:
            context = with_losses
            results = self._estimates(context)
        report = self._report(context, price, results)
        others = {}
        for number in range(1, len(self.evaluation.loaders)):
            if self.evaluation.has_rows(number):
                others[number] = self._report(self._context(number, [state.trained]), price, {})
        return replace(report, other_loaders=others)

    def of_training_alone(self, train: TrainingSet, reading: Reading) -> Report:
        replica = self.evaluation.replica.reading(reading.predict)
        loader = self.evaluation.loaders[0]
        cost = self._cost(replica, train.sample(train.batch_size).examples)
        settings = self.replicator.settings
        ranks = self.replicator.host.ranks
        context = EvaluationContext(
            settings, replica, self.evaluation.checksum, reading.task, cost, ranks, loader.gather([]), loader, None
        )
        context = replace(context, start=self.state.start.matched(replica.model))
        context = replace(context, start_independent=self.state.start.is_independent)
        self._earn(context, train)
        return self._report(self._with_training_loss(context, train, None), 0.0, {})

    def of_test(self) -> Report:
        """A test set that chose nothing takes all of delta. On rows that were tested before, every test is paid for."""
        state = self.state
        if self.evaluation.checksum not in state.tests:
            state.tests.append(self.evaluation.checksum)
        reports = {}
        for number in filter(self.evaluation.has_rows, range(len(self.evaluation.loaders))):
            context = self._context(number, [state.trained, state.validated])
            before = self.evaluation.loaders[number].gather([state.tested])
            is_repeated = before.is_seen.any() or before.unlocated or BLIND in before.blind_spots
            is_repeated = is_repeated or state.tested.holds(before.fingerprints).any()
            tests = len(state.tests) if is_repeated else 1
            report = self._report(context, math.log(tests), {})
            if tests > 1:
                note = _TESTED_AGAIN.format(tests=tests)
                bounds = {name: replace(each, notes=(*each.notes, note)) for name, each in report.bounds.items()}
                report = replace(report, bounds=bounds)
            if context.has_one_label_each and context.task.classes and not context.held_out.violations:
                limits = class_limits(context.held_out, context.task.classes, context.delta / tests)
                report = replace(report, classes=limits)
            reports[number] = report
        self._enter_rows(state.tested)
        return replace(reports.pop(0), other_loaders=reports)

    def enter_validation_rows(self) -> None:
        self._notice_a_new_split()
        self._enter_rows(self.state.validated)

    @property
    def _makers(self) -> Mapping[str, ClassMaker]:
        return class_makers(self.replicator.settings.classes)

    def _notice_a_new_split(self) -> None:
        """Augmentation hides the training rows. If only some validation rows are old, the rest were trained on."""
        state = self.state
        ranks = self.replicator.host.ranks
        if AUGMENTED not in state.trained.blind_spots or self.replicator.settings.rows_recur:
            return
        rows = np.unique(np.concatenate(ranks.gather(self.evaluation.loaders[0].fingerprints())))
        is_old = state.validated.holds(rows)
        if _CHANCE_OVERLAP * len(rows) < is_old.sum() < len(state.validated):
            state.trained.add(rows[~is_old])
            state.trained.synchronize(ranks)

    def _enter_rows(self, record: RowRecord) -> None:
        for loader in self.evaluation.loaders:
            loader.enter_into(record)
        record.synchronize(self.replicator.host.ranks)

    def _cost(self, replica: ModelReplica, examples: Examples) -> Cost:
        """The first rank's, since the ranks must decide alike."""
        return self.replicator.host.ranks.gather(self.replicator.cost(replica, examples))[0]

    def _context(self, number: int, records: list[RowRecord]) -> EvaluationContext:
        evaluation = self.evaluation
        ranks = self.replicator.host.ranks
        if not evaluation.has_rows(number):
            raise ValueError(f"The {evaluation.stage} data is empty. Pass at least one example.")
        loader = evaluation.loaders[number]
        rows = loader.gather(records)
        task = evaluation.task(number)
        if None in ranks.gather(task.classes):
            task = replace(task, classes=None)
        replica = evaluation.replica.reading(evaluation.reading(number).predict)
        risk = Risk.of(rows.scores, task)
        settings = self.replicator.settings
        return EvaluationContext(settings, replica, evaluation.checksum, task, NO_COST, ranks, rows, loader, risk)

    def _rows_since_check(self) -> int:
        return sum(self.replicator.host.ranks.gather(self.state.progress.rows - self.state.at_last_check.rows))

    def _earn(self, context: EvaluationContext, train: TrainingSet | None) -> None:
        """The budget is a share of the user's training and validation, from which scoring the rows is paid first."""
        state = self.state
        cost = context.cost
        rows = self._rows_since_check()
        if not state.progress.batches and train is not None:  # one epoch stands in for training that was not watched
            rows = train.n
        trained = 0.0 if train is None else rows / train.batch_size * cost.training_step(train.batch_size)
        validated = len(context.held_out.scores)
        batch_size = max(context.ranks.gather(context.held_out_data.batch_size)) or 1
        share = context.settings.budget_share
        earned = math.inf
        if share < math.inf:
            earned = share * (trained + validated / batch_size * cost.validation_step(batch_size))
            earned = max(earned - cost.evaluation(validated) - cost.watching(rows), _LEAST_KEPT * earned)
        state.budget.earn(earned, state.accountant.planned + 1 if state.accountant.has_planned else None)
        if context.is_final:
            state.budget.release_floor()

    def _with_training_loss(
        self, context: EvaluationContext, train: TrainingSet | None, earlier: Report | None
    ) -> EvaluationContext:
        if train is None:
            return context
        budget = self.state.budget
        affordable = int(min(_RISK_SHARE * budget.income / context.cost.evaluation(1), train.n))
        size = max(affordable, _FEWEST_TRAINING_ROWS)
        if earlier is not None and earlier.train is not None:
            risk = earlier.train
        else:
            sample = train.sample(train.n if _NEARLY_ALL * size > train.n else size).examples
            scores = score_examples(context.replica, context.task, sample, context.cost, context.ranks)
            risk = risk_of_a_part(scores, context.task, train.n, context.delta / 2)
            budget.spend(context.cost.evaluation(len(sample)))
        context = replace(context, train=train, train_risk=risk, epochs_since_check=self._rows_since_check() / train.n)
        if context.start is None or context.val_risk is None or not self._makers:
            return context
        start = self.state.start
        if start.gap is None or start.gap_rows not in (None, context.held_out.checksum):
            start.gap = self._start_gap(context, train, risk.examples)
        start.gap_rows = context.held_out.checksum
        return replace(context, start_gap=start.gap)

    def _start_gap(self, context: EvaluationContext, train: TrainingSet, most: int) -> float:
        """A random start treats all examples alike, so that a few show it. A trained one takes what is affordable."""
        assert context.start is not None
        replica = context.full_precision
        moved = {name: context.start[name] for name in self.state.start.moved(replica.model)}
        size = _FIRST_START_ROWS
        with path_of(replica, moved) as path:
            path.go(0)
            while True:
                parts = (context.val.examples[:size], train.sample(min(size, most)).examples)
                unseen, seen = (
                    measure_risk(replica, context.task, part, context.cost, context.ranks) for part in parts
                )
                work = context.cost.evaluation(sum(map(len, parts)))
                self.state.budget.spend(work)
                is_known = math.hypot(unseen.stderr, seen.stderr) < _START_GAP_STDERR or size >= most
                if is_known or _GROWTH * work > self.state.budget.balance:
                    return unseen.loss - seen.loss
                size *= _GROWTH

    def _estimates(self, context: EvaluationContext) -> dict[str, EstimatorResult]:
        if context.has_diverged:
            return {name: EstimatorResult(reason=_DIVERGED) for name in self._makers}
        classes = {}
        results = {}
        for name, make in self._makers.items():
            made = self._attempt(partial(_make_class, make, context))
            if not isinstance(made, str):
                classes[name] = made
            elif context.start is not None:  # without one, only the classes that need none are followed
                results[name] = EstimatorResult(reason=made)
        is_shown = context.is_final and context.settings.verbose and context.ranks.rank == 0
        with self.state.budget.progress_bar(is_shown):
            for name, (kind, class_name) in estimators_for(classes).items():
                estimator = self._estimator(name, kind, list(self._makers).index(class_name))
                found = self._attempt(partial(estimator.estimate, classes[class_name], context, self.state.budget))
                results[name] = EstimatorResult(reason=found) if isinstance(found, str) else found
        return results

    def _estimator(self, name: str, kind: type[Estimator], number: int) -> Estimator:
        state = self.state
        if type(state.estimators.get(name)) is not kind:
            state.estimators[name] = kind(derive_seed(self.replicator.settings.seed, _ESTIMATOR_SEEDS, number))
            with suppress(KeyError):  # there is none, or it is of another kind of class that had this name
                state.estimators[name].load_state_dict(state.stored_estimators.pop(name))
        return state.estimators[name]

    def _report(self, context: EvaluationContext, price: float, results: dict[str, EstimatorResult]) -> Report:
        is_test = self.evaluation.stage == "test"
        certificates: dict[str, Bound | str] = {}
        for certificate in CERTIFICATES:
            found = self._attempt(partial(certificate.certify, context, price))
            if found is not None:
                certificates[certificate.name.format(held_out="test" if is_test else "holdout")] = found
        return assemble(context, is_test, self.state.position, certificates, results)

    def _attempt(self, part: Callable[[], T]) -> T | str:
        """Each part of a check fails alone, and on all ranks together."""
        try:
            with self.replicator.host.ranks.propagate_errors():
                return part()
        except Exception as error:
            return f"{FAILED}{type(error).__name__}: {error}"


def _make_class(make: ClassMaker, context: EvaluationContext) -> FunctionClass:
    return as_class(make(context.full_precision.model, context.start))
