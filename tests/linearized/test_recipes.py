"""Three situations in which gradients at the trained weights, on held-out examples, miss most of the gap."""

import math

import torch
from torch import nn

from rademacher_torch import LinearizedClass
from rademacher_torch.functional import generalization_report
from tests.linearized.cases import logistic, mlp, noisy_clusters, token_model, train, true_loss


def check(model, start, data, fresh):
    """The report, after checking that the situation is a real one and that the bound covers the true loss."""
    val = fresh[0][:500], fresh[1][:500]
    report = generalization_report(model, data, val, start=start, classes={"linearized": LinearizedClass})
    loss = true_loss(model, (fresh[0][500:], fresh[1][500:]))
    plain = report.scalars()["rademacher/batch/linearized"] * math.sqrt(128 / report.n)
    assert report.train.loss + 2 * plain + math.sqrt(math.log(20) / 2 / report.n) < loss
    assert report.bounds["estimated/linearized"].value >= loss
    return report


def tagged(count, seed):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (count,), generator=generator)
    x = torch.stack([y, torch.randint(2, 50_002, (count,), generator=generator)], 1)
    return x, y.where(torch.rand(count, generator=generator) > 0.25, 1 - y)


def test_rare_features():
    model, data = token_model(50_002), tagged(2000, 0)
    report = check(model, train(model, data, 60, 0.1, logistic), data, tagged(10_000, 1))
    assert not report.bounds["estimated/linearized"].vacuous  # so no guard had to step in


def test_a_start_that_was_trained_on_the_same_data():
    torch.manual_seed(0)
    model, data = mlp(20, 128, 3), noisy_clusters(500)
    train(model, data, 200)
    report = check(model, train(model, data, 20, 1e-5), data, noisy_clusters(10_000, seed=1))
    bound = report.bounds["estimated/linearized"]
    assert not bound.vacuous
    assert bound.terms["gap at the start"] > 0.3


def test_saturated_outputs():
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), mlp(128, 128, 3)), noisy_clusters(500)
    model.load_state_dict({name: 100 * weight for name, weight in model.state_dict().items()})
    report = check(model, train(model, data, 300, 0.1), data, noisy_clusters(10_000, seed=1))
    assert report.complexities["linearized"].value == 0.5
    assert "saturated" in report.bounds["estimated/linearized"].notes[0]
