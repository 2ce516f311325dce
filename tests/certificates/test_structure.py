"""certify reads the model's structure from what it computes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from rademacher_torch.certificates import certify
from tests.certificates.problems import Custom, blobs, seeded_model, train

X, Y = blobs(1025)  # the last batch holds one example


@pytest.fixture(scope="module")
def linear():
    return train(seeded_model(lambda: nn.Linear(6, 3))[0], X, Y)


def factored(linear):
    rotation = torch.linalg.qr(torch.randn(6, 6)).Q
    first, second = nn.Linear(6, 6, bias=False), copy.deepcopy(linear)
    first.weight.data, second.weight.data = 5 * rotation, linear.weight.data @ rotation.T / 5
    return nn.Sequential(first, second)


def standardising(linear):
    """The same function, with a shift and a scale in buffers that the layer undoes."""
    model = Custom(lambda m, x: m.layer(x.sub_(m.mean).div_(m.std)), layer=copy.deepcopy(linear))
    model.register_buffer("mean", torch.arange(6.0))
    model.register_buffer("std", torch.arange(1.0, 7.0))
    model.layer.bias.data += linear.weight.data @ model.mean
    model.layer.weight.data *= model.std
    return model


SAME_LINEAR_MODEL = {
    "flatten and dropout": lambda m: nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Flatten(), nn.Dropout(), m),
    "log_softmax": lambda m: nn.Sequential(m, nn.LogSoftmax(1)),
    "by hand": lambda m: Custom(lambda m, x: m.layer.bias + x @ m.layer.weight.T, layer=m),
    "temperature": lambda m: Custom(lambda m, x: -(m.layer(x) / -7), layer=m),
    "squeezed": lambda m: Custom(lambda m, x: m.layer(x[:, None]).squeeze(), layer=m),
    "unused layers": lambda m: Custom(lambda m, x: (m.layer(x), m.extra(x).tanh())[0], extra=nn.Linear(6, 9), layer=m),
    "weight norm": lambda m: weight_norm(copy.deepcopy(m)),
    "two factors": factored,
    "standardising": standardising,
    "float64": lambda m: copy.deepcopy(m).double(),
    "frozen after training": lambda m: copy.deepcopy(m).requires_grad_(False),
}


@pytest.mark.parametrize("form", SAME_LINEAR_MODEL)
def test_one_function_has_one_certificate(linear, form):
    expected = certify(linear, (X, Y)).value
    assert expected < 0.3
    assert certify(SAME_LINEAR_MODEL[form](linear), (X, Y)).value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("relu", [F.relu, torch.relu_, lambda h: h.clamp(min=0)])
def test_the_order_of_attributes_and_the_spelling_of_relu_do_not_matter(relu):
    plain = seeded_model(lambda: nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3)))[0]
    shuffled = Custom(lambda m, x: m.last(relu(m.first(x))), last=plain[2], unused=nn.Tanh(), first=plain[0])
    expected = certify(plain, (X, Y))
    assert "depth 2" in expected.theorem
    assert certify(shuffled, (X, Y)).terms == expected.terms


def overwrite_one_unit(m, x):
    hidden = m.a(x)
    hidden[:, 0].mul_(100)
    return m.b(hidden)


def through_a_blank_tensor(m, x):
    hidden = torch.zeros_like(x)
    hidden[:, :3] = m.a(x)[:, :3]
    return m.b(hidden)


UNCOVERED = {
    r"'tanh' in the forward of the model \(Custom\)": lambda m, x: m.b(m.a(x).tanh()),
    r"layer 'norm' \(LayerNorm\)": lambda m, x: m.b(m.norm(m.a(x))),
    r"layer 'batch' \(BatchNorm1d\)": lambda m, x: m.b(m.batch(m.a(x))),
    r"layer 'conv' \(Conv1d\)": lambda m, x: m.b(m.conv(x[:, None]).flatten(1)),
    "'add' of two values": lambda m, x: m.b(x + m.a(x).relu()),
    "'mul' of two values": lambda m, x: m.b(m.a(x) * x),
    "'clamp'": lambda m, x: m.b(m.a(x).clamp(0, 6)),
    "'addmm'": lambda m, x: m.b(m.a(x).log_softmax(1)),
    "'mul' in": overwrite_one_unit,
    "'copy'": through_a_blank_tensor,
    "sliced": lambda m, x: m.a(x)[:, :3],
    "read into Python": lambda m, x: m.b(x) if x.abs().max() < 1e3 else m.b(m.a(x)),
    "into Python in the forward": lambda m, x: m.b(torch.from_numpy(m.a(x).detach().numpy())),
    "one batch to the next": lambda m, x: m.b(x) if len(x) > 1 else m.b(m.a(x)),
    "sparse": lambda m, x: m.b(x.to_sparse().to_dense()),
    "not computed from": lambda m, x: x[:, :3] * 2,
}


@pytest.mark.parametrize("cause", UNCOVERED)
def test_other_models_are_refused_by_name(cause):
    layers = {"norm": nn.LayerNorm(6), "batch": nn.BatchNorm1d(6), "conv": nn.Conv1d(1, 1, 3, padding=1)}
    model = Custom(UNCOVERED[cause], a=nn.Linear(6, 6), b=nn.Linear(6, 3), **layers)
    with pytest.raises(ValueError, match=cause) as refusal:
        certify(model, (X, Y))
    assert "certify_rounded" in str(refusal.value)
    assert "holdout_bound" in str(refusal.value)


def test_a_prediction_for_each_position_is_refused():
    with pytest.raises(ValueError, match="each position"):
        certify(nn.Linear(6, 3), (X[:1000].view(250, 4, 6), Y[:1000].view(250, 4)))


def encoder():
    def checked(m, x):
        assert x.isfinite().all()  # a frozen part may read values
        return m.norm(m.layer(x) + x).tanh()

    return Custom(checked, layer=nn.Linear(6, 6), norm=nn.LayerNorm(6))


def without_gradient(m, x):
    with torch.no_grad():
        features = m.trunk(x)
    return m.head(features)


@pytest.mark.parametrize("freezing", ["requires_grad", "no_grad", "left out of the optimizer"])
def test_a_head_on_frozen_features_is_certified_like_a_model_of_those_features(freezing):
    forward = without_gradient if freezing == "no_grad" else lambda m, x: m.head(m.trunk(x))
    model, start = seeded_model(lambda: Custom(forward, head=nn.Linear(6, 3), trunk=encoder()))
    model.trunk.requires_grad_(freezing != "requires_grad")
    head_start, features = copy.deepcopy(model.head.state_dict()), model.trunk(X).detach()
    if freezing == "left out of the optimizer":  # before training, nothing shows that the trunk will stay
        with pytest.raises(ValueError, match="'trunk'"):
            certify(model, (X, Y), start=start, start_independent=True)
    else:
        assert certify(model, (X, Y), start=start, start_independent=True).certified
    train(model.head, features, Y)

    bound = certify(model, (X, Y), start=start, start_independent=True)

    expected = certify(model.head, (features, Y), start=head_start, start_independent=True)
    assert bound.value == pytest.approx(expected.value, rel=1e-4)
    assert bound.value < 0.3


def test_frozen_features_need_a_start():
    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.ReLU(), nn.Linear(6, 3))
    with pytest.raises(ValueError, match=r"frozen weights \(0.bias, 0.weight\).*pass start"):
        certify(model, (X, Y))
