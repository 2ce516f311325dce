import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from rademacher_torch.certificates.ball import ball_limit
from rademacher_torch.data.reading import read_examples
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.runtime.replica import ModelReplica
from tests.certificates.problems import Custom, blobs, seeded_model

X, Y = blobs(257)  # the last batch holds one example
LENGTH, ROOT = float(X.square().sum(1).mean().sqrt()), math.sqrt(257)


def limit(model, radii, centre=None, data=X):
    if not isinstance(radii, dict):
        radii = {name: radii for name, weight in model.named_parameters() if weight.requires_grad}
    with isolated():
        return ball_limit(ModelReplica(model).in_full_precision(), read_examples(data), radii, centre)


@pytest.mark.parametrize("data", [X, (X, Y)], ids=["inputs", "pairs"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_a_linear_model_has_the_closed_form_wherever_its_centre_is(outputs, data):
    model, radii = nn.Linear(6, outputs), {"weight": 2.0, "bias": 0.5}
    far = {name: 100 + tensor for name, tensor in model.state_dict().items()}
    expected = pytest.approx(math.sqrt(outputs) * (2 * LENGTH + 0.5) / ROOT)
    assert limit(model, radii, None, data) == expected
    assert limit(model, radii, far, data) == expected


def test_the_linear_limit_is_attained_on_orthogonal_inputs():
    x = torch.diag(torch.tensor([1.0, 2.0, 3.0]))
    signs = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=3)))
    exact = 2 * (signs @ x).norm(dim=1).mean() / 3
    assert limit(nn.Linear(3, 1, bias=False), 2.0, data=x) == pytest.approx(float(exact))


def test_frozen_layers_before_and_after_are_fixed_maps():
    trunk, last = nn.Sequential(nn.Linear(6, 5), nn.Tanh()).requires_grad_(False), nn.Linear(4, 2).requires_grad_(False)
    model = Custom(lambda m, x: m.last(m.head(m.trunk(x)) / 4).squeeze(), trunk=trunk, head=nn.Linear(5, 4), last=last)
    length, readout = trunk(X).square().sum(1).mean().sqrt(), (last.weight[1] - last.weight[0]).norm() / 4
    assert limit(model, 3.0) == pytest.approx(float(readout * 3 * (length + 1) / ROOT), rel=1e-5)


def test_two_trained_factors_multiply_their_norms():
    model, centre = seeded_model(lambda: nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 1)))
    first, first_bias, second, second_bias = (float(tensor.norm()) + 0.5 for tensor in centre.values())
    expected = (second * (first * LENGTH + first_bias) + second_bias) / ROOT
    assert limit(model, 0.5, centre) == pytest.approx(expected, rel=1e-5)


def test_a_relu_network_has_golowichs_limit():
    layers = nn.Linear(6, 4, bias=False), nn.ReLU(), nn.Linear(4, 4, bias=False), nn.ReLU(), nn.Linear(4, 1, bias=False)
    expected = (math.sqrt(6 * math.log(2)) + 1) * 2 * 3 * 5 * LENGTH / ROOT
    radii = {"0.weight": 2.0, "2.weight": 3.0, "4.weight": 5.0}
    assert limit(nn.Sequential(*layers), radii) == pytest.approx(expected)


def test_a_relu_network_pays_for_its_centre_its_biases_and_two_logits():
    model, centre = seeded_model(lambda: nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 2)))
    first, first_bias, last, last_bias = (float(tensor.norm()) + 0.5 for tensor in centre.values())
    product = math.hypot(first, first_bias, 1) * math.hypot(last, last_bias) * math.sqrt(2)
    expected = (math.sqrt(4 * math.log(2)) + 1) * product * math.hypot(LENGTH, 1) / ROOT
    assert limit(model, 0.5, centre) == pytest.approx(expected, rel=1e-5)


def test_a_relu_limit_lies_above_what_single_neurons_attain():
    x = X[:8]
    signs = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=8)))
    neurons = (x @ F.normalize(torch.cat([signs @ x, x])).T).relu()
    attained = float((signs @ neurons).abs().amax(1).mean() / 8)
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.ReLU(), nn.Linear(4, 1, bias=False))
    assert attained < limit(model, 1.0, data=x) < 5 * attained


def max_norm(m, x):
    m.b.weight.data = m.b.weight.data.renorm(2, 0, 1.0)
    return m.b(x)


UNCOVERED = {
    "tanh": lambda m, x: m.b(m.a(x).tanh()),
    "skip": lambda m, x: m.b(x + m.a(x).relu()),
    "six outputs": lambda m, x: m.a(x),
    "probabilities": lambda m, x: m.b(x).sigmoid(),
    "computed weight": lambda m, x: F.linear(x, 100 * m.b.weight),
    "weight norm": lambda m, x: m.normed(x),
    "rewritten weight": max_norm,
    "repeated weight": lambda m, x: F.linear(x, m.b.bias.expand(1, 6)),
    "repeated bias": lambda m, x: m.b(x + m.b.bias),
    "trained divisor": lambda m, x: m.b(x) / m.b.bias,
    "another path for one row": lambda m, x: m.b(x) if len(x) > 1 else m.twin(x),
    "a failing forward": lambda m, x: m.missing(x),
}


@pytest.mark.parametrize("case", UNCOVERED)
def test_every_other_model_has_no_limit(case):
    last = nn.Linear(6, 1)
    layers = {"a": nn.Linear(6, 6), "b": last, "twin": copy.deepcopy(last), "normed": weight_norm(nn.Linear(6, 1))}
    assert limit(Custom(UNCOVERED[case], **layers), 1.0) == math.inf


def test_an_unbounded_tensor_or_input_has_no_limit():
    assert limit(nn.Linear(6, 1), {"weight": 1.0}) == math.inf
    assert limit(nn.Linear(6, 1), {"weight": 1.0, "bias": math.inf}) == math.inf
    assert limit(nn.Linear(6, 1), 1.0, data=X * math.nan) == math.inf


@pytest.mark.parametrize(("activation", "rows"), [(nn.ReLU, 2 + 257), (nn.Tanh, 2)])
def test_it_costs_at_most_one_pass_and_leaves_no_hooks(activation, rows):
    sizes = []
    layers = nn.Sequential(nn.Linear(6, 4), activation(), nn.Linear(4, 1))
    replica = ModelReplica(Custom(lambda m, x: sizes.append(len(x)) or m.layers(x), layers=layers))
    ball_limit(replica, read_examples(X), dict.fromkeys(replica.model.state_dict(), 1.0), None)
    assert sum(sizes) == rows
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in replica.model.modules())
