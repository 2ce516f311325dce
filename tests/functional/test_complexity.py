"""Ordinary variation gives the clean result, and bad input an error with its remedy."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rademacher_torch import FiniteClass, LinearClass, ModelClass
from rademacher_torch.functional import complexity_curve, rademacher_complexity
from rademacher_torch.losses import SoftError

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randint(-4, 5, (30, 3), generator=GENERATOR).float(), torch.randint(2, (30,), generator=GENERATOR)


@pytest.mark.parametrize("cls", [LinearClass(0.1), ModelClass(nn.Linear(3, 1), 0.5, effort=0.01)], ids=type)
def test_ordinary_variation(cls):
    clean = rademacher_complexity(cls, X, Y).value
    with torch.inference_mode():
        assert rademacher_complexity(cls, X.clone(), Y.clone()).value == clean
    for x, y in [(X.double().numpy(), Y.numpy()), (X.half(), Y.float()[:, None]), (X.tolist(), (2 * Y - 1).tolist())]:
        assert rademacher_complexity(cls, x, y).value == pytest.approx(clean)
    loader = DataLoader(TensorDataset(X, Y), batch_size=7)
    assert rademacher_complexity(cls, loader, loss=SoftError()).value == pytest.approx(clean)


def test_integer_pixels_for_a_float_model():
    cls = ModelClass(nn.Linear(3, 1), effort=0.01)
    assert rademacher_complexity(cls, X.long()).value == rademacher_complexity(cls, X).value


def holding_a_list():
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)
            self.weights = [self.layer.weight]

        def forward(self, x):
            return x @ self.weights[0].T

    return Holder()


def test_a_weight_that_is_read_through_a_plain_list_is_fitted():
    signs = torch.randint(2, (4, len(X))) * 2 - 1
    fitted = rademacher_complexity(ModelClass(holding_a_list(), 1.0, outputs="scores"), X, signs=signs)
    assert fitted.value == pytest.approx(rademacher_complexity(LinearClass(1.0), X, signs=signs).value, rel=0.01)


LINE = nn.Linear(3, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rademacher_complexity(LINE, X[:0]), "empty"),
        (lambda: rademacher_complexity(LINE, X, Y[:5]), "differ in length"),
        (lambda: rademacher_complexity(LinearClass(1), X / 0), "NaN"),
        (lambda: rademacher_complexity(LINE, X / 0), "NaN"),
        (lambda: rademacher_complexity(LINE, torch.randn(3000, 3).index_fill(0, torch.tensor(2999), torch.nan)), "NaN"),
        (lambda: rademacher_complexity(LINE, X, Y, loss=lambda o, t: o[:, 0] - t), r"\[0, 1\]"),
        (lambda: rademacher_complexity(LINE, X, torch.randn(30)), "ClippedSquaredError"),
        (lambda: rademacher_complexity(LINE, X[:, :2]), "No adapter can be offered"),
        (lambda: rademacher_complexity(LINE, X.byte()), "uint8"),
        (lambda: rademacher_complexity(nn.Sequential(LINE, nn.Sigmoid()), X), "probabilities"),
        (lambda: rademacher_complexity(LINE, X, signs=torch.ones(2, 29)), "shape"),
        (lambda: rademacher_complexity(LINE, X, signs=torch.zeros(2, 30)), r"-1 and \+1"),
        (lambda: rademacher_complexity(LINE, X, draws=10**12), "limited to"),
        (lambda: ModelClass(LINE, outputs="scores"), "infinite"),
        (lambda: ModelClass(LINE, {"weight": 1.0}), "bias"),
        (lambda: ModelClass.around(LINE, LINE.state_dict()), "deepcopy"),
        (lambda: LinearClass(float("inf")), "finite"),
        (lambda: FiniteClass([]), "non-empty"),
        (lambda: complexity_curve(LINE, X, sizes=[31]), "30 examples"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_curve_draws_random_samples_from_sorted_data():
    x = torch.cat([torch.zeros(2000, 50), torch.randn(2000, 50)])
    curve = complexity_curve(LinearClass(1.0), x, progress=False)
    assert [each.size for each in curve] == [128, 512, 2048, 4000]
    assert [each.value for each in curve] == pytest.approx([(25 / each.size) ** 0.5 for each in curve], rel=0.15)
    assert list(curve.plot()[1].lines[0].get_xdata()) == [128, 512, 2048, 4000]


def test_the_functions_do_not_import_lightning():
    code = "import sys, rademacher_torch.functional; assert not any('lightning' in name for name in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
