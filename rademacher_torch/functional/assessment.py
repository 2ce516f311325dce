"""One check of a model, for the callback and for ``generalization_report``."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from rademacher_torch.arguments import check_count, check_delta, check_positive
from rademacher_torch.bounds import holdout_error_bound, holdout_loss_bound
from rademacher_torch.classes.model import ModelClass
from rademacher_torch.classes.protocol import FunctionClass
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.overlap import find_overlap, signature
from rademacher_torch.data.reading import Data, read_examples
from rademacher_torch.fitting.planning import plan_for_loss
from rademacher_torch.functional.complexity import as_class
from rademacher_torch.functional.estimates import Check, ClassMaker, add_bound, add_class, unknown_complexity
from rademacher_torch.functional.ladder import Ladder
from rademacher_torch.linearized import LinearizedClass
from rademacher_torch.linearized.gradients import check_differentiable, path_of
from rademacher_torch.losses import Loss, check_loss
from rademacher_torch.reporting.report import Report
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.cost import Cost, measure_cost, within_memory
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.random_state import derive_seed, isolated, seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.risk import measure_risk
from rademacher_torch.runtime.validators import Task, check_task
from rademacher_torch.runtime.weights import Weights, has_diverged, match_start, unfreeze_moved

DEFAULT_CLASSES: Mapping[str, ClassMaker] = {"fitted": ModelClass.around, "linearized": LinearizedClass}

WORK_FLOOR = 2e10  # a few tenths of a second
_SMALL_RUN_FLOOR = 6e10
_SMALL_EPOCH, _FEW_BATCHES = 3e10, 32  # up to these, every validation batch is fitted
_FEWEST_TRAINING_ROWS = 8192
_RISK_SHARE = 0.1  # of the work, for the training loss
_REPORT_FLOOR = 4e11  # a few seconds


@dataclass
class Assessor:
    """The settings of a series of checks, and what carries over between them."""

    classes: Mapping[str, ClassMaker]
    loss: Loss | None
    delta: float
    seed: int
    task: Task | None = None
    start_gap: float | None = None
    ladders: dict[str, Ladder] = field(default_factory=dict)
    signatures: list[list[int]] = field(default_factory=lambda: [[], []])  # of the training and validation data

    def __post_init__(self) -> None:
        self.delta = check_delta(self.delta)
        check_loss(self.loss)
        named = isinstance(self.classes, Mapping) and all(isinstance(name, str) and name for name in self.classes)
        if not named or not all(callable(m) and not isinstance(m, nn.Module) for m in self.classes.values()):
            raise TypeError(
                "classes must map names to callables of (model, start), such as "
                f"{{'fitted': ModelClass.around, 'free': lambda model, _: ModelClass(model)}}. Got {self.classes!r}."
            )
        if "memorized" in self.classes:
            raise ValueError("The name 'memorized' is taken by the tag rademacher/memorized. Choose another.")

    def check_first_batch(
        self, replica: ModelReplica, examples: Examples, start: Weights | None, live: nn.Module
    ) -> Task:
        """Refuses a model, loss or class that would fail later."""
        task, wide = check_task(replica, examples, self.loss, live), replica.in_full_precision()
        self.task = self.task or task
        for cls in () if has_diverged(wide.model) else self._make_classes(wide.model, start).values():
            if isinstance(cls, LinearizedClass):
                check_differentiable(wide, task.loss, examples)
            elif isinstance(cls, ModelClass) and cls.model is wide.model:
                plan_for_loss(wide, task.loss, cls.radii, examples, measure_cost(wide, examples))
        return task

    def assess(
        self,
        replica: ModelReplica,
        start: Weights | None,
        train: Examples | None,
        val: Examples,
        work: "Work",
        ranks: DistributedContext = SINGLE_PROCESS,
    ) -> Report:
        """Losses and estimated bounds. Call it under ``isolated``, after ``check_first_batch``."""
        if start is not None:
            unfreeze_moved(replica.model, start)
        wide = replica.in_full_precision()

        def attempt(cost: Cost) -> Report:
            with ranks.propagate_errors():
                return self._assess(replica, wide, start, train, val, cost, work, ranks)

        with ranks.propagate_errors():
            cost = measure_cost(wide, val)
            self._forget_other_data(train, val)
        return within_memory(cost, attempt)

    def add_holdout(self, report: Report, violations: tuple[str, ...], log_candidates: float) -> None:
        """Certificates from the validation set, unless it has ``violations``."""
        assert self.task is not None
        val = report.val
        bounds = {"certified/holdout_loss": holdout_loss_bound(val.loss, val.examples, self.delta, log_candidates)}
        if val.error is not None:
            errors = val.error * val.examples
            if self.task.positions == 1 and abs(errors - round(errors)) < 1e-6:
                error = holdout_error_bound(round(errors), val.examples, self.delta, log_candidates)
            else:  # a share of each example's labels is no coin flip
                error = holdout_loss_bound(val.error, val.examples, self.delta, log_candidates)
            bounds["certified/holdout_error"] = error
        if violations:
            report.withheld |= dict.fromkeys(bounds, " ".join(violations))
        else:
            report.bounds |= bounds

    def _forget_other_data(self, train: Examples | None, val: Examples) -> None:
        before, self.signatures = self.signatures, [signature(train) or self.signatures[0], signature(val)]
        if self.signatures[0] != before[0]:
            self.start_gap, self.ladders = None, {}
        for ladder in self.ladders.values() if self.signatures[1] != before[1] else ():
            ladder.batches = {}

    def _make_classes(self, model: nn.Module, start: Weights | None) -> dict[str, FunctionClass]:
        classes = {}
        for name, make in self.classes.items():
            try:
                classes[name] = as_class(make(model, start))
            except TypeError:
                if start is not None:  # without one, only the classes that need none are followed
                    raise
        return classes

    def _assess(
        self,
        replica: ModelReplica,
        wide: ModelReplica,
        start: Weights | None,
        train: Examples | None,
        val: Examples,
        cost: Cost,
        work: "Work",
        ranks: DistributedContext,
    ) -> Report:
        task = self.task
        assert task is not None
        granted = work.granted(cost)
        report, spent = Report(str(task), measure_risk(replica, task, val, cost, ranks)), cost.evaluation(len(val))
        if train is not None:
            measured = train[: max(_FEWEST_TRAINING_ROWS, int(min(_RISK_SHARE * granted / cost.evaluation(1), 2**60)))]
            measured = train if len(train) < 1.5 * len(measured) else measured
            report.train, report.n = measure_risk(replica, task, measured, cost, ranks), len(train)
            spent += cost.evaluation(len(measured))
            if self.start_gap is None and start is not None:
                with path_of(wide, match_start(wide.model, start)) as path:
                    path.go(0)
                    held_out, seen = (measure_risk(wide, task, part, cost, ranks).loss for part in (val, measured))
                self.start_gap = held_out - seen

        check = Check(wide, task, cost, train, val, self.start_gap or 0.0, self.delta, granted == math.inf, ranks)
        epoch = len(train or val) / val.batch_size * cost.training_step(val.batch_size)
        if epoch <= _SMALL_EPOCH and len(check.batches) <= _FEW_BATCHES:
            check, granted = replace(check, every_batch=True), max(granted, _SMALL_RUN_FLOOR)
        if has_diverged(wide.model):
            for name in self.classes:
                add_bound(report, name, unknown_complexity(1), "Training diverged: the weights are not finite.", check)
            return report
        classes = self._make_classes(wide.model, start)
        for number, (name, cls) in enumerate(classes.items()):
            share = max(granted - spent, granted / 2) / max(2, len(classes))
            ladder = self.ladders.setdefault(name, Ladder())
            add_class(report, name, cls, check, ladder, share, derive_seed(self.seed, 3, number))
        return report


@dataclass(frozen=True)
class Work:
    """As much as ``steps`` training steps on batches of ``batch_size``, and at least ``floor``."""

    steps: float
    batch_size: int
    floor: float = WORK_FLOOR

    def granted(self, cost: Cost) -> float:
        return max(self.floor, self.steps * cost.training_step(self.batch_size))


def validation_violations(train: Examples | None, val: Examples) -> tuple[str, ...]:
    overlap = None if train is None else find_overlap(train, val, 2 * _FEWEST_TRAINING_ROWS)
    return val.violations + ((overlap,) if overlap else ())


def generalization_report(
    model: nn.Module,
    train_data: Data,
    val_data: Data,
    *,
    start: Weights,
    loss: Loss | None = None,
    delta: float = 0.05,
    predict: Predict | None = None,
    classes: Mapping[str, ClassMaker] | None = None,
    budget: float | None = 4.0,
    candidates: int = 1,
    seed: int = 0,
) -> Report:
    """Losses, estimated bounds and held-out certificates for the model's current weights.

    Args:
        train_data: A DataLoader, a Dataset or a pair ``(x, y)``. So is ``val_data``.
        start: The state dict from before training.
        loss: A loss in [0, 1]. The default is ``SoftError()``.
        predict: ``predict(model, batch) -> (outputs, targets)``, for batches other than ``(x, y)``.
        classes: Callables of ``(model, start)`` by name. The defaults are ``fitted`` and ``linearized``.
        budget: The work to spend, in training epochs, and at least a few seconds' worth. None sets no limit.
        candidates: Among how many models or checkpoints this one was chosen with ``val_data``.
    """
    assessor = Assessor(DEFAULT_CLASSES if classes is None else classes, loss, delta, seed)
    epochs = math.inf if budget is None else check_positive("budget", budget)
    log_candidates = math.log(check_count("candidates", candidates))
    match_start(model, start)
    with isolated(derive_seed(seed)):
        train, val = (read_shuffled(data, seed, stream) for stream, data in enumerate((train_data, val_data)))
        replica = ModelReplica(model, predict)
        for examples in (val, train):
            assessor.check_first_batch(replica, examples, start, model)
        work = Work(epochs * len(train) / train.batch_size, train.batch_size, _REPORT_FLOOR)
        report = assessor.assess(replica, start, train, val, work)
        assessor.add_holdout(report, validation_violations(train, val), log_candidates)
    return report


def read_shuffled(data: Data, seed: int, stream: int, **options: Any) -> Examples:
    """In random order, since data that is sorted by class would understate the complexity of a batch."""
    return read_examples(data, shuffle=seeded(seed, 2, stream), cache=True, **options)
