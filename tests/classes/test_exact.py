import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rademacher_torch import FiniteClass, LinearClass, Restriction
from rademacher_torch.functional import rademacher_complexity

seeds = st.integers(0, 10**6)


def random(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def of_values(values, y=None):
    return rademacher_complexity(FiniteClass.from_values(values), None, y)


def test_the_known_values():
    f, g, x = lambda x: torch.where(x >= 1, 1, -1), lambda x: torch.where(x >= 0, 1, -1), torch.tensor([0.0, 1.0])
    assert rademacher_complexity(FiniteClass([f]), x).value == 0
    assert rademacher_complexity(FiniteClass([f, g]), x).value == 0.5
    estimate = rademacher_complexity(LinearClass(3.0), 2 * torch.eye(25))
    assert estimate.value == pytest.approx(3 * 2 / 5) == estimate.upper


@given(seeds, st.floats(-5, 5))
def test_shift_and_scale(seed, factor):
    values = random(seed, 4, 6)
    assert of_values(values + random(seed + 1, 6)).value == pytest.approx(of_values(values).value)
    assert of_values(factor * values).value == pytest.approx(abs(factor) * of_values(values).value, abs=1e-12)


@given(seeds)
def test_the_zero_one_loss_has_half_the_complexity(seed):
    labels = random(seed, 5, 7).sign()
    assert of_values(labels, random(seed + 1, 7).sign()).value == pytest.approx(of_values(labels).value / 2)


@given(seeds, st.sampled_from([1, math.inf]))
def test_a_polytope_equals_the_finite_class_of_its_corners(seed, norm):
    x, unit = random(seed, 6, 3), torch.eye(3).double()
    corners = (
        torch.cat([unit, -unit]) if norm == 1 else torch.tensor([*itertools.product([-1.0, 1.0], repeat=3)]).double()
    )
    estimate, finite = rademacher_complexity(LinearClass(2.0, norm), x), of_values(2 * corners @ x.T)
    assert estimate.value == pytest.approx(finite.value)
    assert estimate.value < min(estimate.upper, finite.upper)


def test_the_standard_error_covers_the_enumerated_value():
    cls = FiniteClass.from_values(random(0, 20, 14) + 5)
    truth = rademacher_complexity(cls, None)
    drawn = [rademacher_complexity(cls, None, draws=64, seed=seed) for seed in range(100)]
    assert (truth.method, truth.stderr) == ("enumerated", 0)
    assert 88 <= sum(abs(each.value - truth.value) <= 2 * each.stderr for each in drawn) <= 99


def test_a_users_own_class():
    class Constants:
        def restrict(self, sample):
            return Restriction(lambda signs: signs.mean(1).abs())

    assert rademacher_complexity(Constants(), torch.zeros(3)).value == pytest.approx(0.5)
