import json

import pytest
import torch
from torch import nn

from rademacher_torch import FiniteClass, LinearClass, LinearizedClass, ModelClass, RademacherComplexity, formulas
from rademacher_torch.functional import (
    expected_complexity,
    finite_class_bound,
    generalization_bound,
    holdout_bound,
    rademacher_complexity,
)
from rademacher_torch.pooling import pooled

DELTA, N, MEMBERS, TRIALS = 0.05, 200, 256, 1000


def guesses(n):
    """Each member guesses at random, so every true risk is 1/2."""
    return torch.randint(2, (MEMBERS, n)) * 2 - 1


def complexity(values, seed):
    return rademacher_complexity(FiniteClass.from_values(values), None, torch.ones(values.shape[1]), draws=2, seed=seed)


def test_each_bound_holds_in_simulation_and_a_wrong_one_is_caught():
    expected = pooled(complexity(guesses(N), seed) for seed in range(200)).value
    violations, gaps = {}, []
    for trial in range(TRIALS):
        values = guesses(N)
        losses = (values < 0).double().mean(1)
        best, on_sample = float(losses.min()), complexity(values, trial)
        batches = pooled(complexity(guesses(50), 2 * trial + half) for half in range(2))
        bounds = {
            "finite": finite_class_bound(best, N, size=MEMBERS).value,
            "finite kl": finite_class_bound(best, N, bits=8, method="kl").value,
            "expected": generalization_bound(best, expected, N, empirical=False).value,
            "empirical": generalization_bound(best, on_sample, N).value,
            "batches": generalization_bound(best, batches, N).value,
            "disjoint batches": best + formulas.validation_batch_gap(batches.value, N, 100, DELTA, disjoint=True),
            "two-sided": 1 - float(losses.max()) + formulas.two_sided_gap(on_sample.value, N, DELTA),
            "holdout": holdout_bound(round(best * N), N, candidates=MEMBERS).value,
            "wrong: no complexity": generalization_bound(best, 0.0, N, empirical=False).value,
        }
        violations = {name: violations.get(name, 0) + (bound < 0.5) for name, bound in bounds.items()}
        gaps.append([0.5 - best, float((losses - 0.5).abs().max())])
    assert violations.pop("wrong: no complexity") > 10 * DELTA * TRIALS
    assert max(violations.values()) <= DELTA * TRIALS, violations
    one_sided, two_sided = torch.tensor(gaps).mean(0)
    assert one_sided <= formulas.expected_gap_upper(expected)
    assert two_sided >= formulas.expected_gap_lower(expected, N)


def test_expected_complexity_of_a_line_on_gaussian_inputs():
    estimate = expected_complexity(LinearClass(1.0), lambda m: torch.randn(m, 1), 25, samples=200, draws=32)
    assert estimate.value == pytest.approx((2 / torch.pi / 25) ** 0.5, abs=3 * estimate.stderr)
    assert estimate.stderr < 0.004


def test_only_exact_estimates_of_fixed_classes_are_certified():
    x, y, model = torch.randn(40, 2), torch.randint(2, (40,)), nn.Linear(2, 1)
    start = nn.Linear(2, 1).state_dict()

    def certified(cls, **options):
        return generalization_bound(0.1, rademacher_complexity(cls, x, y, **options), 40).certified

    assert certified(LinearClass(0.1))
    assert certified(FiniteClass([model], independent=True))
    assert certified(FiniteClass([lambda x: x[:, 0]]))
    assert not certified(FiniteClass([model]))
    assert not certified(FiniteClass([lambda x: model(x)]))
    assert not certified(LinearClass(0.1), signs=torch.ones(1, 40))
    assert not certified(ModelClass(model, 0.1))
    assert not certified(ModelClass.around(model, start))
    assert not certified(LinearizedClass(model, start))
    assert not generalization_bound(0.1, 0.01, 40).certified


def test_an_unconverged_fit_never_lowers_a_bound():
    x, y = torch.randn(400, 2), torch.randint(2, (400,))
    estimate = rademacher_complexity(ModelClass(nn.Linear(2, 1), effort=1e-6), x, y)
    assert not estimate.converged
    assert generalization_bound(0.0, estimate, 400).vacuous


def test_numbers_that_would_pick_the_wrong_formula_are_refused():
    metric, x = RademacherComplexity(LinearClass(1.0)), torch.randn(20, 2)
    metric.update(x, torch.ones(20))
    with pytest.raises(TypeError, match=r"metric\.estimate"):
        generalization_bound(0.1, metric.compute(), 1000)
    with pytest.raises(ValueError, match="more than the n"):
        generalization_bound(0.1, metric.estimate(), 10)
    with pytest.raises(ValueError, match="Pass the targets"):
        generalization_bound(0.1, rademacher_complexity(LinearClass(1.0), x), 20)
    with pytest.raises(ValueError, match="unbounded"):
        generalization_bound(2.3, 0.1, 1000)


def test_a_bound_prints_its_parts_and_converts_to_json():
    bound = generalization_bound(0.9, 0.3, 100)
    assert (bound.value, bound.vacuous) == (1.0, True)
    assert all(part in str(bound) for part in ("2 x complexity", "Theorem:", "Assumes:", "no certificate"))
    assert json.loads(json.dumps(bound.to_dict()))["terms"]["2 x complexity"] == 0.6
