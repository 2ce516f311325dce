"""Certificates against the true error rate, over many seeded samples."""

from functools import partial

import pytest
from torch import nn

from rademacher_torch.certificates import certify, certify_rounded
from tests.certificates.problems import fit_least_squares, seeded_model, true_error, two_gaussians

DELTA = 0.05
METHODS = ("best", "rademacher", "pac_bayes")

# trials, examples, inputs, separation, and a value that most certificates must beat, so that they could be wrong
SCENARIOS = {
    "memorised noise": (1000, 30, 40, 0.0, None),
    "pure noise": (150, 128, 4, 0.0, None),
    "more weights than examples": (150, 40, 60, 20.0, 0.99),
    "tiny n": (1000, 5, 2, 1.0, None),
    "ordinary": (200, 128, 2, 2.0, 0.5),
}


def by_norms(model, data, start, seed):
    centre = {"start": start, "start_independent": True} if seed % 5 == 0 else {}
    return certify(model, data, method=METHODS[seed % 3], delta=DELTA, **centre), model


def by_bits(model, data, start, seed):
    steps = 5 * (seed % 5 == 0)
    bound = certify_rounded(model, data, start=start, start_independent=True, delta=DELTA, steps=steps, progress=False)
    return bound, bound.model


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("certificate", [by_norms, by_bits])
def test_violations_are_rarer_than_delta(certificate, scenario):
    trials, n, d, separation, informative = SCENARIOS[scenario]
    violations = useful = 0
    for seed in range(trials):
        x, y = two_gaussians(n, d, separation, seed)
        model, start = seeded_model(partial(nn.Linear, d, 1), seed + trials)
        bound, certified_model = certificate(fit_least_squares(model, x, y), (x, y), start, seed)
        violations += bound.value < true_error(certified_model, separation)
        useful += informative is None or bound.value < informative
    assert violations <= DELTA * trials
    assert useful > trials / 2
