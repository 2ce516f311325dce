"""The fitter against answers that are known."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch import nn

from rademacher_torch import FiniteClass, LinearClass, ModelClass
from rademacher_torch.functional import rademacher_complexity
from rademacher_torch.losses import ClippedCrossEntropy, ClippedSquaredError, Ramp, SoftError, ZeroOne


def wide(outputs=2, width=128):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, outputs))


def random_signs(draws, m):
    return torch.randint(2, (draws, m)) * 2.0 - 1


@pytest.mark.parametrize(("m", "d", "radius"), [(20, 3, 1.0), (50, 300, 1e-3), (3000, 40, 100.0)])
def test_within_a_percent_of_the_closed_form_on_linear_balls_and_never_above(m, d, radius):
    x, signs = torch.randn(m, d) * torch.logspace(-2, 1, d) + 1, random_signs(4, m)
    fitted = rademacher_complexity(ModelClass(nn.Linear(d, 1, bias=False), radius, outputs="scores"), x, signs=signs)
    exact = rademacher_complexity(LinearClass(radius), x, signs=signs).value
    assert 0.99 * exact <= fitted.value <= exact
    assert fitted.converged


@pytest.mark.parametrize("points", [[0.0, 1, 2, 3, 4], [-3.0, -0.2, 0, 0.1, 7], [1000.0, 1010, 1020, 1030, 1040]])
def test_equal_to_enumeration_for_thresholds_on_five_points(points):
    steps = torch.where(torch.arange(5) >= torch.arange(5)[:, None], 1, -1)
    exact = rademacher_complexity(FiniteClass.from_values(torch.cat([steps, -steps])), None).value
    assert rademacher_complexity(nn.Linear(1, 1), torch.tensor(points)[:, None]).value == pytest.approx(exact)


def test_half_planes_fit_exactly_what_a_linear_program_separates():
    x, signs = torch.randn(10, 5), random_signs(16, 10)
    for row in signs:
        separable = linprog(torch.zeros(5), -row[:, None] * x, -torch.ones(10), bounds=(None, None)).success
        assert (rademacher_complexity(nn.Linear(5, 1, bias=False), x, signs=row).value == 1) == separable


@pytest.mark.parametrize(("outputs", "width"), [(1, 128), (2, 128), (10, 128), (10, 24)])
def test_a_network_memorises_64_points(outputs, width):
    estimate = rademacher_complexity(wide(outputs, width), torch.randn(64, 8))
    assert (estimate.value, estimate.upper, estimate.converged) == (1.0, 1.0, True)


def own_error(outputs, targets):
    return (outputs.argmax(1) != targets).float()


def own_brier(outputs, targets):
    return (outputs.softmax(1) - nn.functional.one_hot(targets, 3)).square().sum(1) / 2


@pytest.mark.parametrize("radius", [None, 30.0])
@pytest.mark.parametrize("loss", [ZeroOne(), SoftError(), Ramp(2.0), ClippedCrossEntropy(3.0), own_error, own_brier])
def test_every_classification_loss_reaches_its_ceiling(loss, radius):
    estimate = rademacher_complexity(
        ModelClass(wide(3), radius), torch.randn(40, 8), torch.randint(3, (40,)), loss=loss
    )
    assert 0.49 <= estimate.value <= 0.5


def test_regression_reaches_its_ceiling():
    estimate = rademacher_complexity(wide(1), torch.randn(40, 8), torch.randn(40), loss=ClippedSquaredError(1.0))
    assert 0.49 <= estimate.value <= 0.5


@pytest.mark.parametrize("loss", [SoftError(), Ramp(1.0), ClippedCrossEntropy(2.0), ClippedSquaredError(2.0)], ids=str)
def test_a_loss_class_matches_a_grid_over_its_ball(loss):
    x, y, signs = torch.randn(200, 2), torch.randint(2, (200,)) * 2.0 - 1, random_signs(8, 200)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 101)] * 2)
    grid = grid / grid.norm(dim=1, keepdim=True).clamp_min(1)
    best = rademacher_complexity(FiniteClass.from_values(grid @ x.T), None, y, loss=loss, signs=signs).value
    fitted = rademacher_complexity(ModelClass(nn.Linear(2, 1, bias=False), 1.0), x, y, loss=loss, signs=signs).value
    assert best - 0.005 <= fitted <= best + 1e-3


@settings(max_examples=6)
@given(st.integers(0, 1000), st.floats(0.05, 0.5), st.booleans())
def test_the_fit_stays_below_the_proven_limit(seed, radius, supervised):
    torch.manual_seed(seed)
    cls = ModelClass(wide(1, 4), radius, outputs="scores", effort=0.02)
    estimate = rademacher_complexity(cls, torch.randn(100, 8), torch.randint(2, (100,)) if supervised else None)
    assert 0 < estimate.value < estimate.upper < (0.5 if supervised else math.inf)


def test_frozen_weights_and_a_radius_of_zero_stay_put():
    model, x, signs = (
        nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 1, bias=False)),
        torch.randn(30, 8),
        random_signs(4, 30),
    )
    exact = rademacher_complexity(LinearClass(2.0), model[:2](x), signs=signs).value
    start = copy.deepcopy(model.state_dict()) | {"2.weight": torch.zeros(1, 3)}
    pinned = ModelClass(model, {"0.weight": 0, "0.bias": 0, "2.weight": 2.0}, start, outputs="scores")
    assert rademacher_complexity(pinned, x, signs=signs).value == pytest.approx(exact, rel=0.01)
    model[0].requires_grad_(False)
    assert rademacher_complexity(ModelClass(model, 2.0, outputs="scores"), x, signs=signs).value == pytest.approx(
        exact, rel=0.01
    )


def test_a_model_of_zeros_is_fitted_too():
    model = wide(2, 32)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert rademacher_complexity(model, torch.randn(32, 8)).value == 1


def test_the_same_seed_gives_the_same_result_and_nothing_is_touched():
    model, x = nn.Sequential(nn.Linear(8, 2), nn.Dropout(), nn.BatchNorm1d(2)), torch.randn(100, 8)
    before = copy.deepcopy([model.state_dict(), x, torch.get_rng_state()])
    first, again, other = (rademacher_complexity(ModelClass(model, effort=0.02), x, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    torch.testing.assert_close([model.state_dict(), x, torch.get_rng_state()], before, rtol=0, atol=0)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.tensor(1e-40) * 0.5 > 0, "denormal numbers are not flushed afterwards"


def test_a_model_that_views_its_feature_maps_or_is_scripted():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(2, 4, 3), nn.Linear(16, 2)

        def forward(self, x):
            return self.head(self.conv(x).relu().view(-1, 16))

    assert rademacher_complexity(Viewing(), torch.randn(40, 2, 4, 4)).value == 1
    assert rademacher_complexity(torch.jit.script(Viewing()), torch.randn(40, 2, 4, 4)).value == 1
