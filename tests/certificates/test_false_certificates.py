"""Ordinary mistakes with the functions, on labels that are coin flips. The true error is 0.5."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rademacher_torch import FiniteClass, LinearClass, RademacherComplexity
from rademacher_torch.functional import (
    certify,
    certify_rounded,
    generalization_bound,
    holdout_bound,
    rademacher_complexity,
    train_and_certify,
    weights_checksum,
)
from rademacher_torch.losses import Ramp, ZeroOne
from tests.certificates.problems import train

rounded = partial(certify_rounded, steps=20, progress=False)
both = pytest.mark.parametrize("certificate", [certify, rounded], ids=["norms", "bits"])


def coins(n):
    return torch.randn(n, 20), torch.randint(2, (n,))


def memorized(model, x, y):
    claim = {"start": copy.deepcopy(model.state_dict()), "start_independent": True}
    train(model, x, y, steps=150)
    assert (model(x).argmax(1) != y).float().mean() < 0.1
    return claim


@both
def test_repeated_rows_with_their_own_ids(certificate):
    (x, y), model = coins(10), nn.Linear(20, 2)
    claim = memorized(model, x, y)
    data = DataLoader(TensorDataset(x.repeat(300, 1), y.repeat(300), torch.randn(3000, 30)), 500)
    bound = certificate(model, data, predict=lambda model, batch: (model(batch[0]), batch[1]), **claim)
    assert (bound.n, bound.value >= 0.5) == (10, True)


@both
def test_unlabelled_rows(certificate):
    (x, y), model = coins(3000), nn.Linear(20, 2)
    claim = memorized(model, x[:10], y[:10])
    bound = certificate(model, (x, y.masked_fill(torch.arange(3000) >= 10, -100)), **claim)
    assert (bound.n, bound.value >= 0.5) == (10, True)


@both
def test_one_duplicate_and_rows_that_recur_by_nature_still_get_a_useful_certificate(certificate):
    y = torch.randint(2, (2000,))
    x, model = torch.randn(2000, 20) + 2 * y[:, None] - 1, nn.Linear(20, 2)
    claim = memorized(model, x, y)
    bound = certificate(model, (torch.cat([x, x[:1]]), torch.cat([y, y[:1]])), **claim)
    assert (bound.n, bound.value < 0.1) == (2000, True)
    discrete = (2.0 * y[:, None] - 1).expand(-1, 20)
    assert certificate(model, (discrete, y), rows_recur=True, **claim).value < 0.1


def test_a_model_with_its_own_autocast_is_run_on_the_weights_that_are_counted():
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    (x, y), model = coins(100), Mixed(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    bound = certify_rounded(model, (x, y), steps=0, progress=False, **memorized(model, x, y))
    assert bound.value >= 0.5
    assert bound.checksum == weights_checksum(bound.model) != weights_checksum(model)


class Neighbours(nn.Module):
    """A linear head on a bank of the training examples."""

    def __init__(self, kept_as):
        super().__init__()
        self.head = nn.Linear(2, 2)
        for name, value in (("keys", torch.zeros(300, 20)), ("values", torch.zeros(300, 2))):
            self.register_buffer(name, value, persistent=False) if kept_as == "buffer" else setattr(self, name, value)

    def forward(self, x):
        return self.head((-4 * torch.cdist(x, self.keys)).softmax(1) @ self.values)


class InExtraState(Neighbours):
    def get_extra_state(self):
        return {"keys": self.keys, "values": self.values}


@both
@pytest.mark.parametrize("kept_as", ["buffer", "attribute", "extra state"])
def test_trained_state_outside_the_parameters(certificate, kept_as):
    (x, y), model = coins(300), (InExtraState if kept_as == "extra state" else Neighbours)(kept_as)
    claim = {"start": copy.deepcopy(model.state_dict()), "start_independent": True}
    model.keys, model.values = x, F.one_hot(y).float()
    memorized(model, x, y)
    if certificate is rounded and kept_as != "extra state":
        assert certificate(model, (x, y), **claim).vacuous
    else:
        with pytest.raises(ValueError, match=r"keys|_extra_state"):
            certificate(model, (x, y), **claim)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model():
    (x, y), model = coins(100), nn.Sequential(nn.Linear(20, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 2))
    claim = memorized(model, x, y)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, dtype=torch.float16)
    with pytest.raises(ValueError, match="before it is quantised"):
        certify_rounded(quantised, (x, y), steps=0, progress=False, **claim)


@both
def test_fixed_buffers_cost_nothing_where_they_are_regular_or_in_the_start(certificate):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(20, 2)
            self.register_buffer("positions", torch.arange(20), persistent=False)
            self.register_buffer("scale", 1 + torch.rand(20), persistent=False)

        def forward(self, x):
            return self.head((x[:, self.positions] * self.scale).tanh())

    y = torch.randint(2, (2000,))
    x, model = torch.randn(2000, 20) + 2 * y[:, None] - 1, Scaled()
    claim = memorized(model, x, y)
    claim["start"]["scale"] = model.scale.clone()
    assert certificate(model, (x, y), **claim).value < 0.1


def test_a_finite_class_of_trained_models():
    (x, y), model = coins(200), nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    memorized(model, x, y)
    bound = generalization_bound(0.0, rademacher_complexity(FiniteClass([model]), x, y, loss=ZeroOne()), 200)
    assert not bound.certified
    assert "independent=True" in bound.notes[0]


@pytest.mark.parametrize("kind", ["repeats", "unlabelled"])
def test_a_complexity_on_rows_that_are_no_fresh_examples(kind):
    x, y = coins(5000)
    x = F.normalize(x)
    if kind == "repeats":
        x, y = x[:10].repeat(500, 1), y[:10].repeat(500)
    else:
        y[10:] = -100
    metric = RademacherComplexity(LinearClass(5.0), loss=Ramp(1.0))
    for batch in zip(x.split(10), y.split(10), strict=True) if kind == "repeats" else [(x, y)]:
        metric.update(*batch)
    for estimate in (metric.estimate(), rademacher_complexity(LinearClass(5.0), x, y, loss=Ramp(1.0))):
        assert estimate.spurious == 4990
        assert generalization_bound(0.0, estimate, 5000).vacuous


def test_a_metric_fed_batches_sorted_by_class():
    """Each function is right on a pair of the twenty classes. A batch of one class hides that freedom."""
    classes = 20
    functions = [lambda x, k=k: (x[:, 0].long() % 2 == k).float() for k in range(2)]
    x = torch.arange(classes).repeat_interleave(100)[:, None] + torch.rand(2000, 1) / 2
    y = (torch.arange(2000) // 100 % 3 == 0).long()

    def bound(order, n):
        metric = RademacherComplexity(FiniteClass(functions), draws=8)
        for rows in order.split(100):
            metric.update(x[rows], y[rows])
        return metric.estimate(), generalization_bound(0.0, metric.estimate(), n)

    estimate, for_few = bound(torch.arange(2000), 100)
    assert estimate.is_sorted
    assert for_few.vacuous
    assert bound(torch.arange(2000), 2000)[1].value < 0.3  # batches that cover the sample may come in any order
    estimate, shuffled = bound(torch.randperm(2000), 100)
    assert not estimate.is_sorted
    assert shuffled.value < 0.4


def fit_all(model, data):
    train(model, *data, steps=100, lr=0.02)


def test_two_stages_promise_no_more_than_chance_on_coin_flips():
    for seed in range(5):
        torch.manual_seed(seed)
        x, y = coins(60)
        rows = torch.randperm(300) % 60 if seed else torch.arange(60)  # oversampled, but for the first
        model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
        assert train_and_certify(model, (x[rows], y[rows]), fit_all, steps=20, progress=False).value >= 0.5
        assert (model(x).argmax(1) == y).all()


def test_two_stages_cover_the_true_error_in_1000_trials():
    """A threshold on one number, whose true error is its distance from the true threshold."""

    def place_threshold(model, data):
        x, y = data
        model.weight.data.fill_(1)
        model.bias.data = -torch.cat([x[y == 0], x.new_zeros(1, 1)]).max(0).values - 1e-3 * len(y)

    failures = 0
    for seed in range(1000):
        x = torch.rand(30, 1)
        bound = train_and_certify(
            nn.Linear(1, 1), (x, x[:, 0] > 0.5), place_threshold, steps=0, seed=seed, progress=False
        )
        threshold = (-bound.model.bias / bound.model.weight).item()
        failures += bound.value < abs(min(max(threshold, 0), 1) - 0.5)
    assert failures <= 50


def test_two_stages_do_as_well_as_a_plain_split_on_the_breast_cancer_data():
    features, labels = load_breast_cancer(return_X_y=True)
    two_stages, splits = [], []
    for seed in range(10):
        torch.manual_seed(seed)
        rows = torch.randperm(len(labels))[:300]
        x = torch.tensor(features).float().log1p()
        x, y = ((x - x.mean(0)) / x.std(0))[rows], torch.tensor(labels)[rows]
        two_stages.append(train_and_certify(nn.Linear(30, 2), (x, y), fit_all, steps=20, progress=False).value)
        model = nn.Linear(30, 2)
        fit_all(model, (x[:200], y[:200]))
        splits.append(holdout_bound(int((model(x[200:]).argmax(1) != y[200:]).sum()), 100).value)
    assert sum(two_stages) <= sum(splits)
