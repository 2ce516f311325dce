import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rademacher_torch import LinearClass, LinearizedClass, ModelClass, RademacherCallback
from rademacher_torch.functional import generalization_report
from tests.callback import projects


def sample(n):
    x = torch.randn(n, 5)
    return x, (x[:, 0] + 0.3 * torch.randn(n) > 0).long()


def trained(model, data):
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()
    return start


def test_a_small_model_gets_informative_bounds_above_its_true_loss():
    model, train = nn.Linear(5, 2), sample(4000)
    report = generalization_report(model, train, sample(500), start=trained(model, train))
    x, y = sample(200_000)
    truth = float(1 - model(x).detach().softmax(1)[range(len(y)), y].mean())
    for name in ("estimated/fitted", "estimated/linearized", "certified/holdout_loss"):
        assert truth < report.bounds[name].value < 0.35
        assert report.bounds[name].certified == name.startswith("certified")
    assert report.complexities["fitted"].size == 4000
    assert sum(report.by_layer.values()) == pytest.approx(report.complexities["linearized"].value)
    assert report.examples_needed(report.estimated_gap / 2) == pytest.approx(16_000, abs=1)
    assert report.findings["memorization"].startswith("No: ")
    assert 0.5 < report.memorization.share < 0.6


def test_a_large_model_is_reported_to_memorize():
    model, train = nn.Sequential(nn.Linear(5, 256), nn.ReLU(), nn.Linear(256, 2)), sample(100)
    classes = {"free": lambda model, _: ModelClass(model)}
    report = generalization_report(model, train, sample(50), start=trained(model, train), classes=classes)
    assert report.memorized == 100
    assert report.bounds["estimated/free"].vacuous
    assert "can fit any labels on 100 examples" in " ".join(str(report).split())


def test_a_class_that_does_not_hold_the_model_or_is_refuted_gives_no_bound():
    model, train, (x, y) = nn.Linear(5, 2), sample(1000), sample(500)
    start = trained(model, train)
    report = generalization_report(
        model, train, (x, y), start=start, classes={"tiny": lambda m, s: ModelClass(m, 0.01, s)}
    )
    assert "not in the class" in report.bounds["estimated/tiny"].notes[0]
    model = nn.Linear(5, 2)
    start = trained(model, train)
    start["weight"].zero_(), start["bias"].zero_()
    report = generalization_report(model, train, (x, 1 - y), start=start, classes={"linearized": LinearizedClass})
    assert report.bounds["estimated/linearized"].vacuous
    assert "refutes" in report.bounds["estimated/linearized"].notes[0]


def test_validation_data_sorted_by_class_gives_what_shuffled_data_gives():
    y = torch.arange(1280) // 128
    x, model, mixed = F.one_hot(y).float() + 1e-3 * torch.randn(1280, 10), nn.Linear(10, 1), torch.randperm(1280)

    def batch_value(rows):
        classes = {"linear": lambda *_: LinearClass(1.0, norm=float("inf"))}
        val, start = (x[rows], y[rows] % 2), nn.Linear(10, 1).state_dict()
        report = generalization_report(model, (x + 1e-3, y % 2), val, start=start, classes=classes)
        return report.scalars()["rademacher/batch/linear"]

    assert batch_value(slice(None)) == pytest.approx(batch_value(mixed), rel=0.03)


def test_the_callback_and_the_report_have_the_same_tags():
    trainer, module = projects.fit([callback := RademacherCallback({"linearized": LinearizedClass})], max_epochs=1)
    report = generalization_report(
        module, *projects.loaders(), start=callback.state_dict()["start"], classes={"linearized": LinearizedClass}
    )
    scalars = projects.logged(trainer)
    assert set(report.scalars()) == set(scalars) - {"val_loss"}
    assert report.scalars()["risk/train"] == pytest.approx(scalars["risk/train"])


def test_fabric_through_the_functions():
    fabric, model, train = Fabric(accelerator="cpu"), nn.Linear(5, 2), sample(200)
    start, val = trained(model, train), sample(100)
    wrapped = fabric.setup_module(model)
    loaders = fabric.setup_dataloaders(*(DataLoader(TensorDataset(*data), 128) for data in (train, val)))
    assert (
        generalization_report(wrapped, *loaders, start=start).scalars()
        == generalization_report(model, train, val, start=start).scalars()
    )
