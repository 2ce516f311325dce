import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rademacher_torch import formulas
from rademacher_torch.functional import finite_class_bound, holdout_bound


def test_the_textbook_statements():
    root = math.sqrt(math.log(20) / 2000)
    assert formulas.rademacher_gap(0.1, 1000, 0.05) == pytest.approx(0.2 + root)
    assert formulas.empirical_rademacher_gap(0.1, 1000, 0.1) == pytest.approx(0.2 + 3 * root)
    assert formulas.two_sided_gap(0.1, 1000, 0.1, empirical=False) == pytest.approx(0.2 + root)
    assert formulas.excess_risk(0.1, 1000, 0.1, empirical=False) == pytest.approx(0.4 + 2 * root)
    assert formulas.expected_gap_upper(0.1) == 0.2
    assert formulas.expected_gap_lower(0.1, 1000) == pytest.approx(0.05 - math.sqrt(math.log(2) / 2000))
    assert formulas.validation_batch_gap(0.1, 1000, 250, 0.1) == pytest.approx(0.2 + 5 * root)
    assert formulas.validation_batch_gap(0.1, 1000, 250, 0.05, disjoint=True) == pytest.approx(0.2 + 17**0.5 * root)
    assert formulas.massart_bound(3, 8, 10) == pytest.approx(0.3 * math.sqrt(2 * math.log(8)))
    assert formulas.linear_bound(2, 3, 9) == 2


@given(st.integers(1, 200), st.floats(0, 0.5))
def test_mcdiarmid_covers_the_binomial_tail(n, epsilon):
    assert stats.binom.sf(n * (0.5 + epsilon), n, 0.5) <= formulas.mcdiarmid_tail(epsilon, [1 / n] * n)


@given(st.floats(0, 0.9), st.floats(1e-6, 1))
def test_kl_inverse_solves_its_equation_from_above(q, divergence):
    p = formulas.kl_inverse(q, divergence)
    found = stats.entropy([q, 1 - q], [p, 1 - p])
    assert found >= divergence * (1 - 1e-9)
    assert found == pytest.approx(divergence, rel=1e-5)


@given(st.floats(0, 1), st.integers(1, 10**6), st.integers(0, 40))
def test_the_kl_form_is_never_looser_and_bits_equal_size(loss, n, bits):
    hoeffding = finite_class_bound(loss, n, bits=bits).value
    assert finite_class_bound(loss, n, bits=bits, method="kl").value <= hoeffding + 1e-9
    assert finite_class_bound(loss, n, size=2**bits).value == pytest.approx(hoeffding)


@given(st.integers(0, 49), st.integers(50, 5000), st.integers(1, 100))
def test_the_holdout_bound_is_the_exact_binomial_tail(errors, n, candidates):
    limit = holdout_bound(errors, n, candidates=candidates).value
    assert stats.binom.cdf(errors, n, limit) == pytest.approx(0.05 / candidates, rel=1e-5)


def test_shares_of_delta_sum_to_at_most_one():
    assert sum(map(formulas.sequence_share, range(1, 1000))) == pytest.approx(0.999)
    assert sum(math.comb(9, r) * math.exp(-formulas.log_schedule_count(9, r)) for r in range(10)) < 1
