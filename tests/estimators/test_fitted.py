"""The searches of a monitor: when they run, what they may claim, and the question of memorization."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from rademacher_torch import ModelClass, RademacherCallback
from rademacher_torch.estimators import registry
from rademacher_torch.estimators.protocol import Estimator, EstimatorResult
from rademacher_torch.functional import generalization_report
from rademacher_torch.losses import ClippedSquaredError, MultiLabelError
from rademacher_torch.results import Scalar
from tests.callback import projects
from tests.callback.projects import Plain, Recorder, fit
from tests.callback.test_reading_the_step import Known


class Linear(Known):
    def build(self):
        return nn.Linear(6, 3)


def data(n):
    return DataLoader(Plain.dataset(n, 1), 128), DataLoader(Plain.dataset(200, 2), 128)


def test_it_is_fitted_at_growing_intervals_and_nothing_stands_in_between():
    callback = RademacherCallback({"fitted": ModelClass.around}, budget=300.0)
    fit([callback, recorder := Recorder()], Linear, data(512), max_epochs=6)
    assert ["bound/estimated/fitted" in scalars for scalars in recorder.rounds] == [1, 1, 0, 1, 0, 1]
    assert ["rademacher/fitted" in scalars for scalars in recorder.rounds] == [1, 1, 0, 1, 0, 1]
    assert ["rademacher/memorized" in scalars for scalars in recorder.rounds[:-1]] == [0] * 5
    assert callback.report.val.loss < callback.report.bounds["estimated/fitted"].value < 1
    assert callback.report.complexities["fitted"].size == 512


def test_a_monitored_tag_that_was_not_measured_is_never_missing_and_never_drawn():
    stopper = projects.L.callbacks.EarlyStopping("bound/estimated/fitted", patience=9)
    logger = projects.L.loggers.CSVLogger(".")
    fit(
        [RademacherCallback(budget=0.0), stopper, recorder := Recorder()],
        Linear,
        data(4096),
        max_epochs=3,
        logger=logger,
    )
    assert [scalars["bound/estimated/fitted"] for scalars in recorder.rounds[:2]] == [1, 1]
    with open(f"{logger.log_dir}/metrics.csv") as file:
        header, *lines = (line.strip().split(",") for line in file)
    drawn = [line[header.index("bound/estimated/fitted")] for line in lines if "bound/estimated/fitted" in header]
    assert "1.0" not in drawn


def memorization(model, x, y, **options):
    start = {name: tensor + 0.01 for name, tensor in model.state_dict().items()}
    train, val = (x[:-20], y[:-20]), (x[-20:], y[-20:])
    return generalization_report(model, train, val, start=start, classes={"fitted": ModelClass.around}, **options)


def wide(outputs):
    return nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, outputs))


@pytest.mark.parametrize(
    ("targets", "loss"),
    [
        (lambda: torch.randint(10, (220,)), None),
        (lambda: torch.randint(2, (220, 10)), MultiLabelError()),
        (lambda: torch.randn(60, 10), ClippedSquaredError(2.0)),
    ],
    ids=["classes", "several labels", "values"],
)
def test_memorization_is_about_the_architecture_and_not_the_ball(targets, loss):
    y = targets()
    report = memorization(wide(10), torch.randn(len(y), 20), y, loss=loss)
    assert report.memorized == report.scalars()["rademacher/memorized"] == len(y) - 20
    assert report.findings["memorization"].startswith("Yes")
    assert report.complexities["fitted"].value < 0.3 or not report.complexities["fitted"].converged


def test_a_line_cannot_memorize_more_than_covers_theorem_allows():
    report = memorization(nn.Linear(2, 2), torch.randn(420, 2), torch.randint(2, (420,)))
    assert report.findings["memorization"].startswith("No: ")
    assert 0.5 < report.memorization.share < 0.62
    assert "rademacher/memorized" not in report.scalars()


def test_an_answer_beyond_the_budget_names_the_call_that_would_settle_it():
    model = nn.Sequential(nn.Linear(20, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 4))
    report = memorization(model, torch.randn(8000, 20), torch.randint(4, (8000,)), budget=0.01)
    assert 0 < report.memorized < report.n
    assert report.findings["memorization"].startswith(f"At least {report.memorized:,} ")
    assert "rademacher_complexity(ModelClass(model" in report.findings["memorization"]


def test_a_new_estimator_takes_one_line_and_fails_alone(monkeypatch):
    class Sized:
        def restrict(self, sample):
            raise NotImplementedError

    class Broken(Sized):
        pass

    class Counting(Estimator):
        def estimate(self, function_class, context, budget):
            if isinstance(function_class, Broken):
                raise RuntimeError("out of order")
            return EstimatorResult(scalars={"rademacher/rows": Scalar(len(context.val), "Rows.")})

    monkeypatch.setattr(registry, "ESTIMATORS", ((Sized, Counting, None), *registry.ESTIMATORS))
    with pytest.warns(UserWarning, match="out of order"):
        trainer, _ = fit([RademacherCallback({"broken": lambda *_: Broken(), "sized": lambda *_: Sized()})])
    assert projects.logged(trainer)["rademacher/rows"] == projects.VAL
    assert projects.logged(trainer)["bound/certified/holdout_error"] < 1
