"""Bounds from numbers that were already measured."""

import math
from dataclasses import replace
from typing import Literal

from torch import Tensor

from rademacher_torch import formulas
from rademacher_torch.arguments import check_count, check_delta, check_mean_loss, check_positive
from rademacher_torch.results import IID_ASSUMPTIONS, Bound, Estimate

LOSS_CEILING = 0.5
_ROUNDING = 1e-7
_SMALLEST_LEVEL = 1e-300
TRAINING_LOSS = "training loss"
FIXED_CLASS = "The class was fixed before the examples were drawn, and the model belongs to it."
UNSEEN = "Nothing else, including earlier runs and hand tuning, was chosen with the held-out examples."


def generalization_bound(
    train_loss: float,
    complexity: Estimate | float,
    n: int,
    *,
    delta: float = 0.05,
    empirical: bool = True,
    two_sided: bool = False,
) -> Bound:
    """Training loss + 2 x complexity + confidence term.

    Args:
        train_loss: Mean loss, in [0, 1], of the frozen model on its ``n`` training examples.
        complexity: An ``Estimate``, whose sample sizes pick the formula, or a float: the complexity of the loss class
            on all ``n`` training examples. Only an exact ``Estimate`` of a class fixed in advance is certified.
        delta: The probability with which the bound may fail.
        empirical: For a float, whether it was measured on the sample (True) or is its expectation (False).
        two_sided: Make the terms after the training loss a limit on ``|L - Lhat|``.

    >>> round(generalization_bound(0.1, 0.05, 10_000).value, 4)
    0.2407
    """
    train_loss = check_mean_loss("train_loss", train_loss)
    n = check_count("n", n)
    delta = check_delta(delta)
    level = delta / 2 if two_sided else delta
    assumptions = (*IID_ASSUMPTIONS, FIXED_CLASS)
    extra: dict[str, float] = {}
    theorem_note = ""
    if isinstance(complexity, Tensor):
        raise TypeError(
            "complexity is a tensor, as a metric's compute() returns, and does not say on how many examples it was "
            "measured. Pass metric.estimate(), or a Python float if it was measured on all n training examples."
        )
    if isinstance(complexity, Estimate):
        value, notes = _loss_complexity(complexity, n)
        fresh = 1 - complexity.spurious / complexity.examples
        confidence = formulas.batch_confidence(n, complexity.examples, level) / math.sqrt(max(fresh, 1 / n))
        if complexity.is_sorted and complexity.examples > n:
            # Whatever the order, the batches bound the complexity on all M examples, and n R_n grows with n.
            value *= complexity.examples / n
            confidence *= complexity.examples / n
            theorem_note = ", times M/n since the batches are not random"
        if complexity.spurious:  # leaving such rows out could raise the loss, and twice the complexity, this much
            extra["repeated or unlabelled rows"] = (1 - fresh) / fresh * 3 if fresh else 1.0
        theorem = "L <= Lhat + 2 Z + 2 sqrt(ln(2/delta) / 2M) + sqrt(ln(2/delta) / 2n), with Z measured on M examples"
        theorem += theorem_note
        assumptions += ("train_loss is the loss whose complexity was measured.",)
        if complexity.examples > max(complexity.size, n) and not complexity.is_sorted:
            assumptions += ("The batches are disjoint, and examples were assigned to them at random.",)
    else:
        value = check_positive("complexity", complexity, or_zero=True)
        notes = ["A bare number does not say how it was found, so it certifies nothing."]
        confidence = (formulas.empirical_rademacher_gap if empirical else formulas.rademacher_gap)(0.0, n, level)
        tail = "2 Rhat_S + 3 sqrt(ln(2/delta) / 2n)" if empirical else "2 R_n + sqrt(ln(1/delta) / 2n)"
        theorem = f"L <= Lhat + {tail}"
    terms = {TRAINING_LOSS: train_loss, "2 x complexity": 2 * value, "confidence": confidence, **extra}
    sides = ", at delta/2 on each side" if two_sided else ""
    return Bound(terms, f"Rademacher bound: {theorem}{sides}", delta, n, not notes, assumptions, tuple(notes))


def _loss_complexity(estimate: Estimate, n: int) -> tuple[float, list[str]]:
    """The value that may enter a bound, and every reason why that bound is no certificate."""
    if estimate.subject not in ("loss", "labels"):
        raise ValueError(
            f"This is the complexity of a class's {estimate.subject}, and a bound needs that of its loss. "
            "Pass the targets y, and a loss, to rademacher_complexity or to the metric."
        )
    if estimate.size > n:
        raise ValueError(
            f"The complexity was measured on samples of {estimate.size}, more than the n = {n} training examples, "
            f"and would be too low. Measure it on samples of at most {n}."
        )
    value = estimate.value
    notes = []
    if estimate.method == "contraction":
        value = estimate.upper  # the confidence term covers the Monte Carlo error of bounded values only
    if estimate.subject == "labels":
        value /= 2
        notes.append("Half the complexity of the labels stands for the zero-one loss. Pass y for a certificate.")
    if not estimate.converged:
        value = LOSS_CEILING
        notes.append("The fit did not converge, so the ceiling stands in for its value.")
    if estimate.method == "fitted":
        notes.append("A fitted supremum is a lower limit: a better optimiser could raise the bound.")
    elif estimate.method == "linearized":
        notes.append("The linearized class depends on the training data, so no theorem covers it.")
    elif estimate.method == "optimizer":
        notes.append("The user's optimizer stands in for the supremum, so no theorem covers it.")
    elif not estimate.certifiable:
        notes.append(
            "A certificate needs signs that the library drew, and a class fixed in advance. For models that never "
            "saw these examples, say so: FiniteClass(models, independent=True)."
        )
    return max(value, 0.0), notes


def finite_class_bound(
    train_loss: float,
    n: int,
    *,
    size: int | None = None,
    bits: float | None = None,
    delta: float = 0.05,
    method: Literal["hoeffding", "kl"] = "hoeffding",
) -> Bound:
    """The bound for one of ``size`` models, or a model written in ``bits`` of a prefix code. ``kl`` is never looser.

    Args:
        train_loss: The mean loss, in [0, 1], on the ``n`` training examples.
        delta: The probability with which the bound may fail.
        method: The inequality, ``hoeffding`` or ``kl``.

    >>> round(finite_class_bound(0.1, 1000, size=100).value, 4)
    0.1616
    """
    train_loss = check_mean_loss("train_loss", train_loss)
    n = check_count("n", n)
    delta = check_delta(delta)
    if size is not None and bits is None:
        log_size = math.log(check_count("size", size))
    elif bits is not None and size is None:
        log_size = check_positive("bits", bits, or_zero=True) * math.log(2)
    else:
        raise ValueError("Give exactly one of size (the number of models) and bits (the length of a model's code).")
    if method == "hoeffding":
        gap = formulas.hoeffding_term(n, delta, log_size)
        theorem = "L <= Lhat + sqrt((ln|H| + ln(1/delta)) / 2n)"
    elif method == "kl":
        gap = formulas.kl_inverse(train_loss, (log_size - math.log(delta)) / n) - train_loss
        theorem = "kl(Lhat, L) <= (ln|H| + ln(1/delta)) / n"
    else:
        raise ValueError(f"method must be 'hoeffding' or 'kl', got {method!r}.")
    terms = {TRAINING_LOSS: train_loss, "class size and confidence": gap}
    assumptions = (*IID_ASSUMPTIONS, FIXED_CLASS)
    return Bound(terms, f"Finite class: {theorem}", delta, n, True, assumptions, details={"ln|H|": log_size})


def holdout_bound(error_count: int, n: int, *, delta: float = 0.05, candidates: int = 1) -> Bound:
    """A certificate on the error rate of the best of ``candidates`` models, from its errors on ``n`` unseen examples.

    Args:
        error_count: How many of them it got wrong.
        delta: The probability with which the bound may fail.

    >>> round(holdout_bound(0, 100).value, 4)
    0.0295
    """
    errors = check_count("error_count (a count, not a rate)", error_count, 0)
    n = check_count("n", n)
    delta = check_delta(delta)
    if errors > n:
        raise ValueError(f"error_count = {errors} exceeds n = {n}. Pass the errors first, then the examples.")
    return holdout_error_bound(errors, n, delta, math.log(check_count("candidates", candidates)))


def holdout_loss_bound(mean_loss: float, n: int, delta: float, log_candidates: float) -> Bound:
    """The held-out certificate on any loss in [0, 1]."""
    limit = formulas.kl_inverse(mean_loss, (log_candidates - math.log(delta)) / n)
    terms = {"held-out loss": mean_loss, "confidence": limit - mean_loss}
    theorem = "Held-out, kl form: kl(Lhat, L) <= (ln(candidates) + ln(1/delta)) / n"
    return Bound(terms, theorem, delta, n, True, (*IID_ASSUMPTIONS, UNSEEN), details={"ln(candidates)": log_candidates})


def error_count(rate: float, n: int) -> int:
    """The fewest errors in ``n`` that are at least this rate."""
    return math.ceil(rate * n - _ROUNDING)


def holdout_error_bound(errors: int, n: int, delta: float, log_candidates: float) -> Bound:
    """The held-out certificate on an error rate, where the binomial tail is exact."""
    general = holdout_loss_bound(errors / n, n, delta, log_candidates)
    level = delta * math.exp(-log_candidates)
    if level < _SMALLEST_LEVEL:  # underflow; the kl form works in logarithms
        return general
    terms = {"held-out error": errors / n, "confidence": formulas.binomial_upper(errors, n, level) - errors / n}
    return replace(general, terms=terms, theorem="Held-out, exact binomial tail at delta / candidates")
