import pytest
import torch

from rademacher_torch.functional import rademacher_complexity
from rademacher_torch.linearized import LinearizedClass
from rademacher_torch.losses import ZeroOne
from tests.linearized.cases import MODELS, estimate, per_example_gradients, trained


def real(tensor):
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def suprema(model, start, x, y, signs):
    weights, total = dict(model.named_parameters()), 0
    for name, gradients in per_example_gradients(model, x, y).items():
        radii = real(weights[name].detach() - start[name]).abs().flatten().double()
        total = total + (signs.double() @ real(gradients).reshape(len(x), -1).double()).abs() @ radii
    return total / len(x)


@pytest.mark.parametrize("name", MODELS)
def test_supremum_matches_per_example_gradients(name):
    model, start, _, (x, y) = trained(name, steps=10)
    signs = torch.randint(2, (5, 12)) * 2.0 - 1
    found = rademacher_complexity(LinearizedClass(model, start), x[:12], y[:12], signs=signs)
    assert found.value == pytest.approx(float(suprema(model, start, x[:12], y[:12], signs).mean()), rel=1e-4)


def test_batch_value_is_the_class_on_one_batch():
    model, start, data, (x, y) = trained("mlp")
    signs = torch.randint(2, (500, 64)) * 2.0 - 1
    expected = float(suprema(model, start, x[:64], y[:64], signs).mean())
    for training in (data, None):
        values = estimate(model, start, training, (x[:64], y[:64])).batch_values
        assert sum(values) / len(values) == pytest.approx(expected, rel=0.1)


def test_refuses_a_loss_without_gradient_and_data_without_targets():
    model, start, _, (x, y) = trained("mlp", steps=1)
    with pytest.raises(ValueError, match="SoftError"):
        rademacher_complexity(LinearizedClass(model, start), x, y, loss=ZeroOne())
    with pytest.raises(ValueError, match="Pass y"):
        rademacher_complexity(LinearizedClass(model, start), x)
