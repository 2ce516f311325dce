"""The textbook formulas, on plain numbers. Losses lie in [0, 1] and logarithms are natural.

Nothing here is capped at 1 or checks a theorem's conditions; ``rademacher_torch.functional`` does both.
"""

import math
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt
from scipy import optimize, special

from rademacher_torch.arguments import check_count, check_delta, check_mean_loss, check_positive

_TOLERANCE = 1e-13
_LARGEST_BET = 0.99  # below 1, no loss can take the whole wealth


def hoeffding_term(n: int, delta: float, log_size: float = 0.0) -> float:
    """``sqrt((ln|H| + ln(1/delta)) / 2n)``: how far any of ``|H|`` means of ``n`` losses can fall short."""
    return math.sqrt((log_size - math.log(check_delta(delta))) / (2 * check_count("n", n)))


def binary_kl(q: float, p: float) -> float:
    """Relative entropy between coins of bias ``q`` and ``p``."""
    return float(special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p))


def kl_inverse(q: float, divergence: float) -> float:
    """The largest ``p`` with ``kl(q, p) <= divergence``, rounded up.

    >>> round(kl_inverse(0.0, 0.1), 6) == round(1 - math.exp(-0.1), 6)
    True
    """
    q = check_mean_loss("the mean loss", q)
    highest = 1 - _TOLERANCE
    if q >= highest or binary_kl(q, highest) <= divergence:
        return 1.0
    root = optimize.brentq(lambda p: binary_kl(q, p) - divergence, q, highest, xtol=_TOLERANCE)
    return min(1.0, float(root) + 2 * _TOLERANCE)


def binomial_upper(errors: int, n: int, delta: float) -> float:
    """The largest error rate at which ``errors`` or fewer in ``n`` has probability ``delta`` (Clopper-Pearson)."""
    return 1.0 if errors >= n else float(special.betainccinv(errors + 1, n - errors, check_delta(delta)))


def binomial_lower(hits: npt.ArrayLike, n: npt.ArrayLike, delta: float) -> npt.NDArray[np.float64]:
    """The smallest rate at which ``hits`` or more in ``n`` has probability ``delta``, for arrays of each."""
    hits = np.asarray(hits)
    limits = special.betaincinv(np.maximum(hits, 1), np.asarray(n) - hits + 1, check_delta(delta))
    return np.where(hits > 0, limits, 0.0)


def betting_upper(losses: npt.ArrayLike, log_odds: float, population: float = math.inf) -> float:
    """A limit on the mean of ``losses``, given in random order, that fails with probability ``exp(-log_odds)``.

    It is the lowest mean ``p`` at which the wealth ``prod_i (1 + bet_i (p - loss_i))`` reaches ``exp(log_odds)``
    (Waudby-Smith and Ramdas, 2024). Each bet depends on the earlier losses only, so at the true mean the wealth has
    expectation 1, and Markov's inequality applies. For draws without replacement from a finite ``population``, each
    bet is on the mean of what is left of it.

    >>> betting_upper([0.1] * 1000, math.log(20)) < kl_inverse(0.1, math.log(20) / 1000)
    True
    """
    values = np.asarray(losses, np.float64)
    counts = np.arange(2, len(values) + 2)
    means = (0.5 + values.cumsum()) / counts
    variances = (0.25 + np.square(values - means).cumsum()) / counts
    earlier_variances = np.concatenate([[0.25], variances[:-1]])
    bets = np.minimum(np.sqrt(2 * log_odds / (len(values) * earlier_variances)), _LARGEST_BET)
    drawn = np.arange(len(values))
    earlier_sums = values.cumsum() - values

    def excess(mean: float) -> float:
        remaining = mean + (mean * drawn - earlier_sums) / (population - drawn)
        return float(np.log1p(bets * (remaining.clip(0, 1) - values)).sum()) - log_odds

    if excess(1.0) <= 0:
        return 1.0
    return min(1.0, float(optimize.brentq(excess, 0.0, 1.0, xtol=_TOLERANCE)) + 2 * _TOLERANCE)


def sequence_share(k: int) -> float:
    """The share ``1 / (k (k+1))`` of delta for item ``k = 1, 2, ...`` of an endless list. The shares sum to 1."""
    return 1 / (check_count("k", k) * (k + 1))


def log_schedule_count(decisions: int, reductions: int) -> float:
    """``ln C(D, r) + ln((r+1)(r+2))``: the price of letting validation data choose ``r`` of ``D`` moments."""
    return math.log(math.comb(decisions, reductions)) - math.log(sequence_share(reductions + 1))


def rademacher_gap(complexity: float, n: int, delta: float) -> float:
    """``L - Lhat <= 2 R_n + sqrt(ln(1/delta) / 2n)``."""
    return expected_gap_upper(complexity) + hoeffding_term(n, delta)


def empirical_rademacher_gap(complexity: float, n: int, delta: float) -> float:
    """``L - Lhat <= 2 Rhat_S + 3 sqrt(ln(2/delta) / 2n)``."""
    return expected_gap_upper(complexity) + batch_confidence(n, n, delta)


def two_sided_gap(complexity: float, n: int, delta: float, *, empirical: bool = True) -> float:
    """A limit on ``|L - Lhat|``: the one-sided gap at ``delta / 2``."""
    gap = empirical_rademacher_gap if empirical else rademacher_gap
    return gap(complexity, n, check_delta(delta) / 2)


def excess_risk(complexity: float, n: int, delta: float, *, empirical: bool = True) -> float:
    """How much worse than the best of its class an exact empirical risk minimiser can be."""
    return 2 * two_sided_gap(complexity, n, delta, empirical=empirical)


def expected_gap_upper(complexity: float) -> float:
    """``E sup (L - Lhat) <= 2 R_n``."""
    return 2 * complexity


def expected_gap_lower(complexity: float, n: int) -> float:
    """``E sup |L - Lhat| >= R_n / 2 - sqrt(ln 2 / 2n)``."""
    return complexity / 2 - hoeffding_term(n, 0.5)


def batch_confidence(n: int, examples: int, delta: float, *, disjoint: bool = False) -> float:
    """The confidence term when the complexity was measured on batches holding ``examples`` in all.

    It covers the Monte Carlo error of the signs. ``disjoint`` says that the batches share no example with the ``n``
    training examples, which lets the two roots merge.
    """
    training, batches = (hoeffding_term(size, check_delta(delta) / (1 if disjoint else 2)) for size in (n, examples))
    return math.hypot(training, 2 * batches) if disjoint else training + 2 * batches


def validation_batch_gap(complexity: float, n: int, examples: int, delta: float, *, disjoint: bool = False) -> float:
    """``L - Lhat <= 2 Z + batch_confidence``, for the size-weighted mean ``Z`` over random batches of at most ``n``."""
    return expected_gap_upper(complexity) + batch_confidence(n, examples, delta, disjoint=disjoint)


def mcdiarmid_tail(epsilon: float, differences: Iterable[float]) -> float:
    """``P(g - Eg >= epsilon) <= exp(-2 epsilon^2 / sum c_i^2)`` for bounded differences ``c_i``."""
    epsilon = check_positive("epsilon", epsilon, or_zero=True)
    spread = sum(float(c) ** 2 for c in differences)
    return math.exp(-2 * epsilon**2 / spread) if spread else float(epsilon == 0)


def massart_bound(largest_norm: float, size: int, m: int) -> float:
    """``Rhat <= max|a|_2 sqrt(2 ln|F|) / m`` for ``size`` vectors of ``m`` values."""
    spread = math.sqrt(2 * math.log(check_count("size", size)))
    return check_positive("largest_norm", largest_norm, or_zero=True) * spread / check_count("m", m)


def linear_bound(radius: float, input_norm: float, m: int) -> float:
    """``Rhat <= B C / sqrt(m)`` for ``|w|_2 <= B`` and inputs whose root mean square length is at most ``C``."""
    product = check_positive("radius", radius, or_zero=True) * check_positive("input_norm", input_norm, or_zero=True)
    return product / math.sqrt(check_count("m", m))
