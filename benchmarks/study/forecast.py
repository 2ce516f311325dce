"""Checks ``examples_needed`` by training on the amount of data that it forecasts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.study.plan import Family, Recipe
from benchmarks.study.training import Checkpoint, checkpoints
from rademacher_torch import LinearizedClass
from rademacher_torch.functional import Report, generalization_report

RECIPE, EPOCHS = Recipe(1_000, 0.1, "adam", 1, seed=6), 16
DIVISORS = (2, 4)


@dataclass(frozen=True)
class Outcome:
    """Of training on ``n`` examples, to divide the estimated gap by ``divisor`` and so reach ``target``."""

    family: str
    divisor: int
    schedule: str
    n: int
    target: float
    estimated_gap: float | None
    gap: float
    gap_before: float


def check_forecast(family: Family, cache: Path | None) -> Iterator[Outcome]:
    (first,) = checkpoints(family, RECIPE, cache, (EPOCHS,))
    report, gap_before = _assess(first)
    assert report.estimated_gap is not None, report
    for divisor in DIVISORS:
        target = report.estimated_gap / divisor
        n = report.examples_needed(target)
        epochs = (round(EPOCHS * RECIPE.n / n), EPOCHS)
        points = checkpoints(family, replace(RECIPE, n=n), cache, epochs)
        for schedule, point in zip(("same steps", "same epochs"), points, strict=True):
            after, gap = _assess(point)
            yield Outcome(family.name, divisor, schedule, n, target, after.estimated_gap, gap, gap_before)


@torch.no_grad()
def _assess(point: Checkpoint) -> tuple[Report, float]:
    """The report, and the true gap."""
    data, loss = point.data, point.family.loss
    classes = {"linearized": LinearizedClass}
    report = generalization_report(point.model, data.train, data.val, start=point.start, loss=loss, classes=classes)
    train_loss, test_loss = (float(loss(point.model(x), y).mean()) for x, y in (data.train, data.test))
    return report, test_loss - train_loss
