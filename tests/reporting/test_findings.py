"""Seeded runs that are built to have a condition, and to lack it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rademacher_torch import Monitor, OptimizerClass
from rademacher_torch.losses import ClippedSquaredError, MultiLabelError
from rademacher_torch.reporting.findings import is_gap_unexplained
from rademacher_torch.runtime.risk import Risk

CONDITIONS = {"overfitting", "underfitting", "shift", "overlap", "imbalance"}


def blobs(n, distance=5.0, wrong=0.0, rare=None):
    y = torch.randint(4, (n,)) if rare is None else (torch.rand(n) < rare).long()
    x = torch.randn(n, 30) + distance * F.one_hot(y, 30)
    return x, y.where(torch.rand(n) >= wrong, torch.randint(4, (n,)))


def parity(n):
    x = torch.randn(n, 30)
    return x, (x[:, 0] * x[:, 1] > 0).long()


def network(width=128):
    return nn.Sequential(nn.Linear(30, width), nn.ReLU(), nn.Linear(width, 4))


def batches(pair):
    return list(zip(*(column.split(64) for column in pair), strict=True))


def trained(model, train, val, epochs=3):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    monitor = Monitor(model, optimizer, checks=epochs, classes={"optimizer": OptimizerClass})
    reports = []
    for _ in range(epochs):
        for x, y in monitor.watch(batches(train)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        reports.append(monitor.check(batches(val)))
    return monitor, reports


def leaky():
    train, val = blobs(1000), blobs(500)
    return network(), train, tuple(torch.cat([own, seen[:50]]) for own, seen in zip(val, train, strict=True))


RUNS = {
    "healthy": (lambda: (network(), blobs(1000), blobs(500)), set()),
    "healthy, with a small validation set": (lambda: (network(), blobs(1000), blobs(40)), set()),
    "wrong labels": (
        lambda: (network(), blobs(400, wrong=0.3), blobs(800, wrong=0.3), 20),
        {"overfitting"},
    ),
    "a line for a parity": (lambda: (nn.Linear(30, 2), parity(4000), parity(1000)), {"underfitting"}),
    "fainter validation inputs": (lambda: (network(), blobs(1000), blobs(500, distance=1.5)), {"shift"}),
    "noisier validation labels": (lambda: (network(), blobs(1000), blobs(500, wrong=0.4)), {"shift"}),
    "a leak": (leaky, {"overlap"}),
}


@pytest.mark.filterwarnings("ignore:Monitor")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", RUNS)
def test_each_condition_is_found_and_no_other(name, seed):
    torch.manual_seed(seed)
    build, expected = RUNS[name]
    monitor, _ = trained(*build())
    found = monitor.finish().findings
    assert found.keys() & CONDITIONS == expected
    assert next(iter(found)) == "promise"


@pytest.mark.parametrize(("distance", "is_found"), [(0.0, True), (8.0, False)])
def test_imbalance_is_found_where_the_rare_class_is_not_learned(distance, is_found):
    monitor, _ = trained(nn.Linear(30, 2), blobs(4000, distance, rare=0.05), blobs(1000, distance, rare=0.05))
    assert ("imbalance" in monitor.finish().findings) == is_found


@pytest.mark.parametrize(("distance", "is_found"), [(0.0, True), (12.0, False)])
def test_imbalance_is_found_where_a_multi_label_model_never_says_yes(distance, is_found):
    y = (torch.rand(2000, 5) < 0.1).float()
    x = torch.randn(2000, 5) + distance * y
    model = nn.Linear(5, 5)
    model.load_state_dict({"weight": torch.eye(5), "bias": torch.full((5,), -6.0)})
    report = Monitor(model, loss=MultiLabelError()).test((x, y))
    assert report.baseline_error == pytest.approx(float(y.mean()), abs=0.01)
    assert ("imbalance" in report.findings) == is_found


def test_diverged_weights_get_no_other_advice():
    model = network()
    monitor, _ = trained(model, blobs(400), blobs(200), 1)
    model[0].weight.data.fill_(float("nan"))
    [sentence] = monitor.finish().findings.values()
    assert "diverged" in sentence


def test_a_promise_on_regression_is_given_in_the_units_of_the_targets():
    x = torch.randn(500, 1)
    report = Monitor(nn.Identity(), loss=ClippedSquaredError(40.0)).test((x, x + 10))
    said = float(report.findings["promise"].split("root-mean-square error of at most ")[1].split(",")[0])
    assert 10 < 40 * report.promise[1].value ** 0.5 <= said < 11


def test_a_gap_that_is_much_of_what_training_gained_is_overfitting_however_high_the_loss():
    _, reports = trained(network(), blobs(400), blobs(200), 1)
    losses = {"train": Risk(0.66, 0.6, 500, stderr=0.005), "val": Risk(0.8, 0.75, 500, stderr=0.005)}
    assert replace(reports[0], chance_loss=1.0, **losses).findings.keys() & CONDITIONS == {"overfitting"}


def test_overfitting_names_its_first_epoch_and_the_best_checkpoint():
    _, reports = trained(network(), blobs(400, wrong=0.3), blobs(800, wrong=0.3), 20)
    last_without = max(epoch for epoch, report in enumerate(reports) if "overfitting" not in report.findings)
    assert f"from epoch {last_without + 1}:" in reports[-1].findings["overfitting"]
    assert "noise_fit" in reports[-1].findings.keys() - reports[0].findings.keys()
    promises = [report.bounds["certified/holdout_error"].value for report in reports]
    assert f"weights of epoch {promises.index(min(promises))} " in reports[-1].findings["promise"]


@pytest.mark.parametrize(("explained", "is_shift"), [(0.6, False), (0.4, True)])
def test_an_estimate_that_explains_most_of_the_gap_is_no_sign_of_a_shift(explained, is_shift):
    _, reports = trained(network(), blobs(400, wrong=0.3), blobs(800, wrong=0.3), 20)
    gap = reports[-1].val.loss - reports[-1].train.loss
    assert is_gap_unexplained(replace(reports[-1], gap_estimate=(explained * gap, 0.0))) == is_shift


def test_a_shift_stands_across_a_resume_until_the_validation_set_changes():
    model = network()
    train, shifted = blobs(400), blobs(500, wrong=0.6)
    monitor, _ = trained(model, train, shifted, 25)
    resumed = Monitor(model, classes={})
    resumed.load_state_dict(monitor.state_dict())
    assert "shift" in resumed.check(batches(shifted)).findings
    assert "shift" not in resumed.check(batches(blobs(500))).findings
