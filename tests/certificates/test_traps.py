"""Situations that void both certificates."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from rademacher_torch.certificates import certify, certify_rounded
from tests.certificates.problems import (
    blobs,
    fit_least_squares,
    probe_on_batch_norm,
    seeded_model,
    train,
    two_gaussians,
)

both = pytest.mark.parametrize("certificate", [certify, partial(certify_rounded, steps=0)], ids=["norms", "bits"])


@pytest.fixture
def data():
    return blobs(200)


@pytest.fixture
def fitted(data):
    model, start = seeded_model(lambda: nn.Linear(6, 3))
    return train(model, *data, steps=5), {"start": start, "start_independent": True}


@both
def test_a_start_trained_on_the_data_gives_no_certificate(certificate, data, fitted):
    model, _ = fitted
    start = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="start_independent=True"):
        certificate(train(model, *data, steps=1, lr=1e-5), data, start=start)


@both
def test_a_start_that_moved_with_the_model_gives_no_certificate(certificate, data, fitted):
    model, _ = fitted
    with pytest.raises(ValueError, match="shares its memory"):
        certificate(model, data, start=model.state_dict(), start_independent=True)


def test_a_start_copied_after_training_never_certifies_memorised_noise():
    data = two_gaussians(200, 400, 0.0)
    model = fit_least_squares(nn.Linear(400, 1), *data)
    claim = {"start": copy.deepcopy(model.state_dict()), "start_independent": True}
    bound = certify(model, data, **claim)
    assert bound.details["training error"] == 0
    assert bound.value >= 0.5
    with pytest.raises(ValueError, match="every weight equals the start"):
        certify_rounded(model, data, **claim)


@both
def test_batch_norm_drifting_in_a_frozen_trunk_gives_no_certificate(certificate, data):
    model, start = seeded_model(probe_on_batch_norm)
    assert certificate(train(model.eval(), *data), data, start=start, start_independent=True).certified
    with pytest.raises(ValueError, match=r"0\.1\.running_mean.*eval\(\)"):
        certificate(train(model.train(), *data, steps=1), data, start=start, start_independent=True)


def test_drift_is_seen_in_a_model_frozen_after_training(data):
    model, start = seeded_model(probe_on_batch_norm)
    train(model, *data, steps=1).requires_grad_(False)
    with pytest.raises(ValueError, match=r"BatchNorm1d.*running_mean"):
        certify(model, data, start=start, start_independent=True)


@both
def test_a_start_without_the_buffers_gives_no_certificate(certificate, data):
    model, start = seeded_model(probe_on_batch_norm)
    del start["0.1.running_var"]
    with pytest.raises(ValueError, match=r"0\.1\.running_var"):
        certificate(train(model.eval(), *data, steps=1), data, start=start, start_independent=True)


@both
def test_a_weighted_sampler_or_repeated_rows_give_no_certificate(certificate, data, fitted):
    model, claim = fitted
    dataset = TensorDataset(*data)
    weighted = DataLoader(dataset, 32, sampler=WeightedRandomSampler(1.0 + data[1], 200))
    for source in (weighted, Subset(dataset, [*range(200)] * 3)):
        with pytest.raises(ValueError, match="weights or repeats"):
            certificate(model, source, **claim)


@both
def test_bad_input_is_refused_with_its_cause(certificate, data, fitted):
    (x, y), (model, claim) = data, fitted
    with pytest.raises(ValueError, match="delta"):
        certificate(model, data, delta=95, **claim)
    with pytest.raises(ValueError, match="labels as a tensor"):
        certificate(model, x, **claim)
    with pytest.raises(ValueError, match="continuous"):
        certificate(model, (x, y + 0.5), **claim)
    with pytest.raises(ValueError, match="label 3"):
        certificate(model, (x, y + 1), **claim)
    with pytest.raises(ValueError, match="probabilities"):
        certificate(model, data, predict=lambda m, batch: (m(batch[0]).softmax(1), batch[1]), **claim)
    with pytest.raises(ValueError, match="live model"):
        certificate(model, data, predict=lambda _, batch: (model(batch[0]), batch[1]), **claim)
    with pytest.raises(ValueError, match="data contains NaN"):
        certificate(model, (x.index_fill(0, torch.tensor(150), torch.nan), y), **claim)
    nn.init.constant_(model.bias, torch.inf)
    with pytest.raises(ValueError, match=r"diverged.*bias"):
        certificate(model, data, **claim)
