import copy
import json
import math
import random

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rademacher_torch.certificates import certify_rounded
from rademacher_torch.certificates.coding import decode
from rademacher_torch.certificates.rounding import _changes_at_start_buffers
from tests.certificates.problems import Custom, blobs, probe_on_batch_norm, seeded_model, train

X, Y = blobs(2000)


def convolutional():
    layers = nn.Conv1d(1, 4, 3, padding=1), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(0.1), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 6)), *layers, nn.Linear(24, 3))


def run(model, start, data=(X, Y), **options):
    return certify_rounded(model, data, start=start, start_independent=True, **{"progress": False} | options)


@pytest.fixture(scope="module")
def trained():
    model, start = seeded_model(convolutional)
    return train(model, X, Y, steps=25), start


@pytest.fixture(scope="module")
def bound(trained):
    return run(*trained, steps=200)


def test_the_counted_bits_and_the_start_rebuild_the_certified_model(trained, bound):
    receiver = convolutional()
    receiver.load_state_dict(trained[1])
    weights = dict(receiver.named_parameters())
    changes = decode(iter(bound.message), {name: weight.shape for name, weight in weights.items()})
    for name, change in changes.items():
        weights[name].data += (change.levels.double() * 2 ** (change.exponent / 16)).float()
    assert changes
    assert len(bound.message) <= bound.details["bits"]
    torch.testing.assert_close(bound.model.state_dict(), receiver.state_dict(), rtol=0, atol=0)


def test_the_value_is_the_finite_class_bound_of_the_returned_model(bound):
    error = float((bound.model(X).argmax(1) != Y).double().mean())
    assert bound.terms["training error of the rounded model"] == pytest.approx(error)
    kl = stats.entropy([error, 1 - error], [bound.value, 1 - bound.value])
    assert kl == pytest.approx((len(bound.message) * math.log(2) + math.log(20)) / 2000)
    fresh_x, fresh_y = blobs(20_000, seed=1)
    assert (bound.model(fresh_x).argmax(1) != fresh_y).float().mean() < bound.value < 0.15
    assert json.loads(json.dumps(bound.to_dict()))["details"]["bits"] == len(bound.message)
    assert "not the original" in str(bound)


def test_fine_tuning_beats_plain_rounding(trained, bound):
    assert bound.value < 0.9 * run(*trained, steps=0).value


def test_moving_batch_norm_statistics_into_the_weights_keeps_the_function(trained):
    model, start = copy.deepcopy(trained[0]).eval(), trained[1]
    expected = model(X)
    _changes_at_start_buffers(model, start)
    assert torch.equal(model[2].running_var, start["2.running_var"])
    torch.testing.assert_close(model(X), expected, rtol=1e-4, atol=1e-4)


def test_a_frozen_trunk_stays_as_it_was():
    model, start = seeded_model(probe_on_batch_norm)
    bound = run(train(model.eval(), X, Y, steps=20), start, steps=30)
    torch.testing.assert_close(bound.model[0].state_dict(), model[0].state_dict(), rtol=0, atol=0)
    assert [p.requires_grad for p in bound.model.parameters()] == [p.requires_grad for p in model.parameters()]
    assert bound.value < 0.15


def test_the_form_of_the_call_does_not_change_the_result(trained):
    model, start = trained
    expected = run(model, start, steps=10).message
    assert run(model, start, (X.double().numpy(), Y.numpy()), steps=10).message == expected
    with torch.inference_mode():
        frozen = copy.deepcopy(model).requires_grad_(False)
        assert run(frozen, start, DataLoader(TensorDataset(X, Y), 128, shuffle=True), steps=10).message == expected


def test_it_leaves_everything_untouched_and_reads_batches_of_the_users_size(trained):
    model, start = trained
    sizes = set()

    def predict(private, batch):
        sizes.add(len(batch[0]))
        return private(batch[0]), batch[1]

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        return copy.deepcopy([model.state_dict(), start, gradients, torch.get_rng_state(), random.getstate()[1]])

    before = state()
    run(model, start, DataLoader(TensorDataset(X, Y), 100, shuffle=True), steps=5, predict=predict)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert model.training
    assert max(sizes) == 100


def test_tokens_are_averaged_within_an_example_and_tied_weights_stay_tied():
    def build():
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    model, start = seeded_model(build)
    model[0].weight.data = nn.functional.normalize(model[0].weight.data)
    tokens = torch.randint(5, (600, 7))
    bound = run(model, start, (tokens, tokens), steps=20)
    assert bound.n == len(tokens.unique(dim=0))
    assert "averaged over examples" in bound.notes[1]
    assert bound.model[1].weight is bound.model[0].weight
    assert (bound.model(tokens).argmax(-1) != tokens).float().mean() < bound.value < 0.3


def test_a_model_without_gradients_can_still_be_rounded():
    model, start = seeded_model(lambda: Custom(lambda m, x: m.layer(x).detach(), layer=nn.Linear(6, 3)))
    train(model.layer, X, Y, steps=20)
    with pytest.raises(ValueError, match="steps=0"):
        run(model, start)
    assert run(model, start, steps=0).value < 0.15


def test_progress_is_shown_unless_declined(trained, capsys):
    run(*trained, steps=0)
    assert capsys.readouterr().err == ""
    certify_rounded(trained[0], (X, Y), start=trained[1], start_independent=True, steps=0)
    assert "certify_rounded" in capsys.readouterr().err
