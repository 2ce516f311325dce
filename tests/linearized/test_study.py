from dataclasses import replace

import pytest
import torch

from benchmarks.study import tables
from benchmarks.study.measuring import measure
from benchmarks.study.plan import FAMILIES, Recipe
from benchmarks.study.training import checkpoints
from rademacher_torch import LinearizedClass
from rademacher_torch.functional import generalization_report
from rademacher_torch.linearized import LinearizedComplexity

FAMILY = next(family for family in FAMILIES if family.name == "synthetic table, MLP")
RECIPE = Recipe(500, 0.2, "adam", 1, seed=0)


@pytest.fixture(scope="module")
def points():
    return list(checkpoints(FAMILY, RECIPE, epochs=(5, 15)))


def test_the_study_measures_the_bound_that_users_get(points, monkeypatch):
    found = LinearizedComplexity(0.1, 0.0, [0.2], {}, None, 0.0)  # the same for both, which draw different signs
    for module in ("benchmarks.study.measuring", "rademacher_torch.estimators.linearized"):
        monkeypatch.setattr(f"{module}.linearized_complexity", lambda *_, **__: found)
    point, classes = points[-1], {"linearized": LinearizedClass}
    report = generalization_report(point.model, point.data.train, point.data.val, start=point.start, classes=classes)
    row = measure(point)
    assert row.test_loss < row.bound < 1
    bound = report.bounds["estimated/linearized"]
    start_gap = row.estimate - 2 * found.value  # the study takes all examples for it, and the report only enough
    assert bound.terms.get("gap at the start", 0.0) == pytest.approx(start_gap, abs=0.005)
    assert row.bound - start_gap == pytest.approx(bound.value - bound.terms.get("gap at the start", 0.0), rel=1e-5)


def test_the_tables_count_misses_and_keep_checkpoints_without_a_gap(points):
    row = replace(measure(points[0]), train_loss=0.2, test_loss=0.3, estimate=0.2, bound=0.45)
    rows = [row, replace(row, test_loss=0.7, estimate=0.25), replace(row, test_loss=0.1, estimate=0.1, bound=1.0)]
    assert "| **all** | 3 | 0.100 | 1 | 67% | 2.00 | 0.50 | 1.00 |" in tables.by_family(rows)


def test_cached_checkpoints_are_the_trained_ones(points, tmp_path):
    for _ in range(2):
        last = list(checkpoints(FAMILY, RECIPE, tmp_path, (5, 15)))[-1]
        torch.testing.assert_close(last.model.state_dict(), points[-1].model.state_dict())
    assert len(list(tmp_path.iterdir())) == 1
