"""Certificates against the true error rate, over many seeded samples."""

from functools import cache, partial

import pytest
import torch
from torch import nn

from rademacher_torch.bounds import holdout_bound
from rademacher_torch.certificates import certify, certify_rounded
from tests.certificates.problems import (
    best_of_100_checkpoints,
    fit_least_squares,
    seeded_model,
    true_error,
    two_gaussians,
)

DELTA, TRIALS = 0.05, 1000
METHODS = ("best", "rademacher", "pac_bayes")

# examples, inputs, separation, and the learner
SCENARIOS = {
    "pure noise": (24, 16, 0.0, fit_least_squares),
    "more weights than examples": (40, 48, 20.0, fit_least_squares),
    "tiny n": (5, 4, 0.5, fit_least_squares),
    "best of 100 checkpoints": (128, 16, 2.0, best_of_100_checkpoints),
}


@cache
def trial(scenario, seed):
    n, d, separation, learner = SCENARIOS[scenario]
    data = two_gaussians(n, d, separation, seed)
    model, start = seeded_model(partial(nn.Linear, d, 1), seed + TRIALS)
    return learner(model, *data), data, start


def by_norms(model, data, start, seed):
    centre = {"start": start, "start_independent": True} if seed % 5 == 0 else {}
    return certify(model, data, method=METHODS[seed % 3], delta=DELTA, **centre), model


def by_bits(model, data, start, seed):
    steps = 5 * (seed % 10 == 0)
    bound = certify_rounded(model, data, start=start, start_independent=True, delta=DELTA, steps=steps, progress=False)
    return bound, bound.model


@torch.no_grad()
def as_if_held_out(model, data, start, seed):
    x, y = data
    return holdout_bound(int(((model(x)[:, 0] > 0) != y).sum()), len(y), delta=DELTA), model


def shares(certificate, scenario):
    """Of the trials in which the bound is violated, and in which it is not vacuous."""
    violated = informative = 0
    for seed in range(TRIALS):
        bound, model = certificate(*trial(scenario, seed), seed)
        violated += bound.value < true_error(model, SCENARIOS[scenario][2])
        informative += not bound.vacuous
    return violated / TRIALS, informative / TRIALS


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("certificate", [by_norms, by_bits])
def test_violations_are_rarer_than_delta(certificate, scenario):
    violated, informative = shares(certificate, scenario)
    assert violated <= DELTA
    if scenario in ("more weights than examples", "best of 100 checkpoints"):
        assert informative > 0.5


@pytest.mark.parametrize("scenario", ["pure noise", "best of 100 checkpoints"])
def test_the_same_trials_catch_a_bound_that_ignores_the_fit(scenario):
    assert shares(as_if_held_out, scenario)[0] > 2 * DELTA
