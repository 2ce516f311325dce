"""The shares of everything that could have been certified add up to at most delta, and the new bounds cover."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from rademacher_torch import Monitor, formulas
from rademacher_torch.bounds import holdout_error_bound
from rademacher_torch.certificates.accountant import ConfidenceAccountant

TRIALS = 1000


def total_share(accountant, path, depth):
    """Over all futures: after each check training goes on, stops and begins again, or goes back to any weights."""
    if depth == 0:
        return 0.0
    accountant.observe(path, was_trained=True)
    total = math.exp(-accountant.spend(path, "rows", is_planned=True))
    futures = {"on": lambda _: None, "stop": ConfidenceAccountant.stop_early}
    futures |= {
        f"back to {name}": lambda a, name=name: a.observe(name, False) for name in accountant.known if name != path
    }
    futures |= {f"blend {i}": lambda a, i=i: a.observe(f"{path} {i}", False) for i in range(2**accountant.checks)}
    for name, choose in futures.items():
        branch = copy.deepcopy(accountant)
        choose(branch)
        if name == "stop":
            branch.plan(2)
        total += total_share(branch, f"{path}/{name}", depth - 1)
    return total


@pytest.mark.parametrize("planned", [0, 1, 2, 4])
def test_the_shares_of_all_possible_runs_add_up_to_at_most_one(planned):
    accountant = ConfidenceAccountant()
    accountant.plan(planned)
    assert 0.7 < total_share(accountant, "start", depth=4) <= 1


def test_many_later_plans_share_the_reserve():
    accountant, shares = ConfidenceAccountant(), []
    for fit in range(200):
        accountant.plan(3)
        shares += [math.exp(-accountant.spend(f"{fit} {check}", "rows", is_planned=True)) for check in range(3)]
    assert sum(shares) <= 1
    assert shares[-1] > 0.01 / 200**2


@pytest.mark.parametrize(("n", "risk"), [(200, 0.5), (8, 0.3)])
def test_the_best_of_100_checkpoints_is_covered_and_an_unpaid_choice_is_caught(n, risk):
    errors = stats.binom.rvs(n, risk, size=(TRIALS, 100), random_state=0).min(1)
    accountant = ConfidenceAccountant()
    accountant.plan(100)
    price = accountant.spend("weights", "rows", is_planned=True)
    assert sum(holdout_error_bound(int(count), n, 0.05, price).value < risk for count in errors) <= 50
    assert n == 8 or sum(holdout_error_bound(int(count), n, 0.05, 0.0).value < risk for count in errors) > 500


@pytest.mark.parametrize(
    "distribution", [stats.bernoulli(0.3), stats.bernoulli(0.01), stats.beta(0.1, 1), stats.beta(20, 30)]
)
@pytest.mark.parametrize("n", [5, 300])
def test_the_betting_bound_covers_and_a_careless_one_is_caught(distribution, n):
    samples = distribution.rvs((TRIALS, n), random_state=0)
    assert sum(formulas.betting_upper(losses, math.log(20)) < distribution.mean() for losses in samples) <= 50
    assert sum(losses.mean() < distribution.mean() for losses in samples) > 300


@pytest.mark.parametrize("distribution", [stats.bernoulli(0.3), stats.bernoulli(0.02), stats.beta(20, 30)])
@pytest.mark.parametrize("drawn", [20, 180])
def test_the_betting_bound_covers_the_mean_of_a_finite_population_and_gains_from_it(distribution, drawn):
    population = distribution.rvs(200, random_state=0)
    generator = np.random.default_rng(0)
    samples = [generator.permutation(population)[:drawn] for _ in range(TRIALS)]
    limits = np.array([formulas.betting_upper(losses, math.log(20), 200) for losses in samples])
    assert (limits < population.mean()).sum() <= 50
    assert limits.mean() < np.mean([formulas.betting_upper(losses, math.log(20)) for losses in samples])


def test_the_betting_bound_of_a_constant_loss_has_a_closed_form():
    limit = formulas.betting_upper(np.full(10, 0.2), 3.0)
    assert (1 + 0.99 * (limit - 0.2)) ** 10 == pytest.approx(math.exp(3.0))


def test_a_test_report_covers_on_sorted_rows_with_leaks():
    """The true recalls, precisions and losses are known, since each row's score says how it will be predicted."""
    generator = np.random.default_rng(0)
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, 0.0]]), "bias": torch.zeros(1)})
    failures = np.zeros(3)
    soft = float(torch.tensor(-2.0).sigmoid())
    for _ in range(TRIALS):
        y = np.sort(generator.integers(2, size=60))
        is_right = generator.random(60) < 0.8
        x = np.stack([2.0 * (2 * y - 1) * (2 * is_right - 1), generator.random(60)], 1)
        copies = np.flatnonzero(is_right)[:30] if generator.random() < 0.5 else []
        report = Monitor(model, classes={}).test((np.concatenate([x, x[copies]]), np.concatenate([y, y[copies]])))
        limits = [entry[f"{measure}_at_least"] for entry in report.classes for measure in ("recall", "precision")]
        failures += [
            report.bounds["certified/test_error"].value < 0.2,
            report.bounds["certified/test_loss"].value < 0.8 * soft + 0.2 * (1 - soft),
            max(limits) > 0.8,
        ]
    assert failures.max() <= 0.05 * TRIALS
