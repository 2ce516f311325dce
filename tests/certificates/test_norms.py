import copy
import json

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from rademacher_torch.certificates import certify
from rademacher_torch.data.reading import read_examples
from rademacher_torch.runtime.random_state import seeded
from tests.certificates.problems import Custom, fit_least_squares, true_error, two_gaussians

X, Y = two_gaussians(700, 5, 2.5)


@pytest.fixture
def model():
    return fit_least_squares(nn.Linear(5, 1), X, Y)


class Rows(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row], int(Y[row])


class Module(lightning.LightningModule):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[:, 0]


FORMS = {
    "numpy": lambda: (X.double().numpy(), Y.numpy()),
    "signs": lambda: (X, 2.0 * Y - 1),
    "column": lambda: (X, Y[:, None].float()),
    "booleans": lambda: (X, Y.bool()),
    "dataset": Rows,
    "loader": lambda: DataLoader(TensorDataset(X, Y), 33, shuffle=True, drop_last=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_data_gives_the_same_certificate(model, form):
    bound = certify(model, FORMS[form]())
    assert bound.n == 700
    assert bound.value == pytest.approx(certify(model, (X, Y)).value, rel=1e-5)


def test_every_way_to_call_the_model_gives_the_same_certificate(model):
    expected = pytest.approx(certify(model, (X, Y)).value, rel=1e-5)
    two_logits = nn.Linear(5, 2)
    two_logits.load_state_dict({name: torch.cat([3 - t, 3 + t]) for name, t in model.state_dict().items()})
    assert certify(two_logits, (X, F.one_hot(Y))).value == expected
    assert certify(Module(model), (X, Y)).value == expected
    assert certify(model, {"a": X, "b": Y}, predict=lambda m, batch: (m(batch["a"]), batch["b"])).value == expected
    assert certify(model, read_examples((X, Y), shuffle=seeded(0))).value == expected
    with torch.inference_mode(), torch.autocast("cpu"):
        assert certify(copy.deepcopy(model), (X.clone(), Y.clone())).value == expected
    assert certify(model.bfloat16(), (X, Y)).value == pytest.approx(expected.expected, rel=1e-2)


def test_the_certificate_is_informative_and_explains_itself(model):
    bound = certify(model, (X, Y))
    assert true_error(model, 2.5) < bound.value < 0.2
    assert bound.details["training error"] == pytest.approx(float(((model(X)[:, 0] > 0) != Y).float().mean()))
    assert json.loads(json.dumps(bound.to_dict(), allow_nan=False))["certified"] is True
    assert "PAC-Bayes" in str(bound)


@pytest.mark.parametrize("method", ["rademacher", "pac_bayes"])
def test_a_good_independent_start_tightens_the_bound(method):
    x, y = two_gaussians(1000, 300, 3.0)
    model = nn.Linear(300, 1)
    start = {"weight": torch.eye(1, 300), "bias": torch.zeros(1)}
    model.load_state_dict({"weight": 2 * start["weight"] + 0.002, "bias": torch.zeros(1)})
    centred = certify(model, (x, y), method=method, start=start, start_independent=True)
    assert true_error(model, 3.0) < centred.value < 0.6 * certify(model, (x, y), method=method).value


@pytest.mark.parametrize("method", ["rademacher", "pac_bayes"])
def test_ties_count_as_errors(method):
    model = nn.Linear(5, 2, bias=False)
    nn.init.ones_(model.weight)
    bound = certify(model, (X * Y[:, None], Y), method=method)
    assert (bound.vacuous, bound.details["training error"]) == (True, 1)


def test_it_streams_the_data_in_little_more_than_one_pass(model):
    sizes = []
    counting = Custom(lambda m, x: sizes.append(len(x)) or m.layer(x), layer=model)
    certify(
        counting,
        DataLoader(Rows(), 50),
        start=nn.ModuleDict({"layer": nn.Linear(5, 1)}).state_dict(),
        start_independent=True,
    )
    assert 700 <= sum(sizes) < 800
    assert max(sizes) == 50


def test_the_model_and_the_random_state_stay_untouched(model):
    wrapped = nn.Sequential(nn.Dropout(), model)
    start = {name: torch.ones_like(tensor) for name, tensor in wrapped.state_dict().items()}
    before, state = copy.deepcopy(wrapped.state_dict()), torch.get_rng_state()
    certify(wrapped, DataLoader(Rows(), 64, shuffle=True), start=start, start_independent=True)
    torch.testing.assert_close(wrapped.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training and not module._forward_hooks for module in wrapped.modules())
    assert model.weight.grad is None


def test_methods_that_do_not_apply_are_refused(model):
    with pytest.raises(ValueError, match="'best', 'rademacher', 'pac_bayes'"):
        certify(model, (X, Y), method="pacbayes")
    with pytest.raises(ValueError, match="depth 2"):
        certify(nn.Sequential(nn.Linear(5, 5), nn.ReLU(), model), (X, Y), method="pac_bayes")


def test_rows_without_a_label_are_left_out(model):
    bound = certify(model, (X, Y.masked_fill(torch.arange(700) >= 200, -100)), method="rademacher")
    assert bound.n == 200
    assert bound.value == pytest.approx(certify(model, (X[:200], Y[:200]), method="rademacher").value)
    with pytest.raises(ValueError, match="Every label"):
        certify(model, (X, torch.full_like(Y, -100)))
