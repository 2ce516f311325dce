"""Puts a report together from what the certificates and estimators of one check returned."""

from dataclasses import replace

import numpy as np

from rademacher_torch.context import EvaluationContext
from rademacher_torch.estimators.protocol import EstimatorResult
from rademacher_torch.losses import ClippedSquaredError
from rademacher_torch.reporting.findings import is_gap_unexplained, is_overfitting
from rademacher_torch.reporting.report import Best, History, Position, Report, Shift
from rademacher_torch.results import Bound, Curve
from rademacher_torch.runtime.task import LOSS_OF_THE_MEAN


def assemble(
    context: EvaluationContext,
    is_test: bool,
    position: Position,
    certificates: dict[str, Bound | str],
    results: dict[str, EstimatorResult],
) -> Report:
    outcomes = {f"certified/{name}": outcome for name, outcome in certificates.items()}
    for name, result in results.items():
        if outcome := result.bound or result.reason:
            outcomes[f"estimated/{name}"] = outcome
    bounds = {name: each for name, each in outcomes.items() if isinstance(each, Bound)}
    found = results.values()
    rows = context.held_out
    report = Report(
        task=str(context.task),
        checksum=context.checksum,
        position=position,
        val=context.val_risk,
        rows=rows.checksum,
        is_test=is_test,
        train=context.train_risk,
        n=None if context.train is None else context.train.n,
        chance_loss=_chance_loss(context),
        max_error=context.task.loss.max_error if isinstance(context.task.loss, ClippedSquaredError) else None,
        has_diverged=context.has_diverged,
        bounds={name: replace(bound, checksum=context.checksum, step=position.step) for name, bound in bounds.items()},
        withheld={name: each for name, each in outcomes.items() if isinstance(each, str)},
        warnings=[result.reason for result in found if result.reason and result.is_worth_a_warning],
        complexities={name: result.complexity for name, result in results.items() if result.complexity is not None},
        batches={name: result.batches for name, result in results.items() if result.batches},
        extras={tag: scalar for result in found for tag, scalar in result.scalars.items()},
        gap_estimate=next((result.gap for result in found if result.gap), None),
        memorization=next((result.memorization for result in found if result.memorization), None),
        curve=next((result.curve for result in found if result.curve), Curve()),
        by_layer=next((result.by_layer for result in found if result.by_layer), {}),
        overlap=min(int(rows.is_seen.sum()) + rows.unlocated, len(rows.scores)),
    )
    if context.val_risk is None or context.task.classes is None:
        return report
    labelled = rows.scores[rows.scores["targets"] > 0]
    # With several labels for each example this is at most the commonest class's share, and equal where it dominates.
    shares = np.bincount(labelled["label"].astype(int), labelled["label_share"]) / len(labelled)
    missed = np.setdiff1d(labelled["label"], labelled["prediction"]).astype(int).tolist()
    return replace(
        report,
        class_count=context.task.classes,
        baseline_error=1 - float(shares.max()),
        never_predicted=missed if context.has_one_label_each else [],
    )


def _chance_loss(context: EvaluationContext) -> float | None:
    """The loss of a model that has learned nothing, where that is known."""
    task = context.task
    if isinstance(task.loss, ClippedSquaredError):
        return LOSS_OF_THE_MEAN if context.settings.loss is None else None
    return None if task.classes is None else 1 - 1 / task.classes


def with_history(report: Report, history: History) -> Report:
    best = history.best
    if report.promise is not None:
        name, bound = report.promise
        if not bound.vacuous and (best is None or best.name != name or bound.value < best.value):
            best = Best(name, bound.value, report.position, report.checksum)
    # A shift belongs to the data, so it stands even once the model memorizes enough to explain any gap.
    shift = history.shift if history.shift is not None and history.shift.rows == report.rows else None
    if report.val is not None and report.train is not None and report.gap_estimate and is_gap_unexplained(report):
        shift = Shift(report.position.epoch, report.val.loss - report.train.loss, report.gap_estimate[0], report.rows)
    gap_since = None
    if is_overfitting(replace(report, history=History(shift=shift))):
        gap_since = report.position.epoch if history.gap_since is None else history.gap_since
    return replace(report, history=History(best, gap_since, shift))
