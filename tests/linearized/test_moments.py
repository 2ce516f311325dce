import copy
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from rademacher_torch.linearized import linearized_complexity
from rademacher_torch.linearized.axes import Axes
from rademacher_torch.linearized.passes import Passes
from rademacher_torch.runtime.distributed import DistributedContext
from tests.linearized.cases import (
    MODELS,
    arguments,
    estimate,
    logistic,
    mlp,
    noisy_clusters,
    token_model,
    train,
    trained,
    true_loss,
)


def gradients_on_path(model, start, x, y):
    """Per-example gradients of a linear model's soft error in closed form, each batch of 16 at its own point."""
    share = ((torch.arange(len(x)) // 16 + 0.5) / (len(x) // 16))[:, None]
    logits = (1 - share) * x @ start["weight"].T + share * model(x).detach()
    p = logits.softmax(1)
    by_logits = p.gather(1, y[:, None]) * (p - torch.eye(p.shape[1])[y])
    return by_logits[:, :, None] * x[:, None, :]


def in_passes_of(size, *problem):
    """The arguments of an estimate, with memory for only so many examples in a pass."""
    *rest, cost = arguments(*problem)
    return *rest, replace(cost, memory=math.ceil(size * cost.activation_bytes))


@pytest.fixture
def axes_used(monkeypatch):
    found, coordinates = {}, Axes.coordinates_
    monkeypatch.setattr(Axes, "coordinates_", lambda axes, matrix: coordinates(found.update(axes=axes) or axes, matrix))
    return found


def test_value_matches_the_formula_on_per_example_gradients(axes_used):
    torch.manual_seed(0)
    model = nn.Linear(40, 3, bias=False)
    data, val = (noisy_clusters(count, 40, seed=count) for count in (4096, 4800))
    data, val = ((x + 1, y) for x, y in (data, val))
    start = train(model, data, 100)
    # Many passes, so that the noise of the signs is small.
    value = linearized_complexity(*in_passes_of(16, model, start, data, val), n=4096).value

    def turned(matrices):
        return torch.stack([axes_used["axes"].coordinates_(matrix.clone()) for matrix in matrices])

    on_train, on_val = (turned(gradients_on_path(model, start, *pair)) for pair in (data, val))
    moved = turned([model.weight.detach() - start["weight"]])[0]
    deviation = torch.maximum(on_train.square().mean(0), on_val.square().mean(0)).sqrt()
    confirmed = -on_val.mean(0) * moved.sign() > deviation / math.sqrt(4800)
    assert 0.1 < confirmed.float().mean() < 0.9
    radii = moved.abs() * torch.where(confirmed, 0.5, 1.0)
    assert value == pytest.approx(math.sqrt(2 / math.pi / 4096) * float((radii * deviation).sum()), rel=0.04)

    # The formula is the limit of the exact supremum over the box, for sums of many signed gradients.
    signs = torch.randint(2, (300, 4096)) * 2.0 - 1
    exact = ((signs @ on_train.flatten(1)).abs() @ radii.flatten()).mean() / 4096
    assert value == pytest.approx(float(exact), rel=0.06)


@pytest.mark.parametrize("name", MODELS)
def test_covers_the_gap_and_restores_the_model(name):
    model, start, data, val = trained(name)
    replica, *rest = arguments(model, start, data, val)
    result = linearized_complexity(replica, *rest, n=200)
    gap = true_loss(model, MODELS[name][1](5000, seed=2)) - true_loss(model, data)
    assert result.failure is None
    assert 0 < gap < 2 * result.value < 15 * gap
    assert sum(result.by_layer.values()) == pytest.approx(result.value)
    torch.testing.assert_close(replica.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert all(p.grad is None for p in replica.model.parameters())


def test_value_falls_as_the_root_of_n_and_repeats_with_the_seed():
    problem = trained("mlp")
    values = [estimate(*problem, seed=seed) for seed in range(8)]
    assert estimate(*problem, seed=0) == values[0]
    assert estimate(*problem, seed=0, n=800).value == pytest.approx(values[0].value / 2)
    spread = float(torch.tensor([result.value for result in values]).std())
    assert spread / 3 < values[0].stderr < 3 * spread


@pytest.mark.parametrize(("n", "m"), [(1, 1), (3, 200), (200, 2), (17, 129)])
def test_tiny_samples_give_a_finite_answer(n, m):
    model, start, (x, y), val = trained("mlp", steps=5)
    result = estimate(model, start, (x[:n], y[:n]), (val[0][:m], val[1][:m]), work=0)
    assert result.value > 0
    assert math.isfinite(result.value + result.stderr + sum(result.batch_values))


def test_weights_that_did_not_move_have_no_complexity():
    model, start, data, val = trained("mlp", steps=0)
    assert estimate(model, start, data, val).value == 0
    assert estimate(model.requires_grad_(False), start, data, val).value == 0


def test_diverged_weights_give_the_ceiling():
    model, start, data, val = trained("mlp", steps=1)
    model[0].weight.data[0, 0] = math.nan
    result = estimate(model, start, data, val)
    assert (result.value, result.failure) == (0.5, "the gradients are not finite")


def test_an_accurate_model_is_not_taken_for_a_saturated_one():
    torch.manual_seed(0)
    model, (x, y) = mlp(20, 16, 3), noisy_clusters(700, noise=0)
    x = x + 5 * torch.eye(20)[y]
    start = train(model, (x[:500], y[:500]), 200)
    result = estimate(model, start, (x[:500], y[:500]), (x[500:], y[500:]))
    assert result.failure is None
    assert result.value < 0.2


def test_an_error_on_the_path_leaves_the_model_as_it_was():
    model, start, data, val = trained("mlp", steps=5)
    replica, *rest = arguments(model, start, data, val)

    def fail_on_the_path(module, inputs):
        if not torch.equal(module[0].weight, model[0].weight):
            raise ZeroDivisionError

    replica.model.register_forward_pre_hook(fail_on_the_path)
    with pytest.raises(ZeroDivisionError):
        linearized_complexity(replica, *rest, n=200)
    torch.testing.assert_close(replica.model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("passes", [60, 150])
def test_work_is_respected_and_counts_every_example_run(passes):
    torch.manual_seed(0)
    model, data, val = mlp(20, 32, 3), noisy_clusters(20_000), noisy_clusters(20_000, seed=1)
    start = train(model, (data[0][:500], data[1][:500]), 20)
    replica, task, *rest, cost = arguments(model, start, data, val)
    work = passes * Passes(replica, task.loss, start, cost, 0, DistributedContext()).price(128)
    sizes = []
    replica.model.register_forward_hook(lambda _, inputs, outputs: sizes.append(len(outputs)))
    result = linearized_complexity(replica, task, *rest, cost, n=20_000, work=work)
    assert sum(map(cost.gradient, sizes)) <= result.work <= work
    assert result.work > 0.9 * work


def tokens(count, vocabulary, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocabulary, (count, 1), generator=generator), torch.randint(2, (count,), generator=generator)


def test_rare_features_are_sought_in_all_training_examples_whatever_the_work():
    model, data, val = token_model(50_000), tokens(8000, 50_000, 0), tokens(500, 50_000, 1)
    start = train(model, data, 30, 0.1, logistic)
    cheap, full = (estimate(model, start, data, val, work=work) for work in (0, math.inf))
    assert cheap.value == pytest.approx(full.value, rel=0.05)
    assert 2 * cheap.value > 0.5 - true_loss(model, data) > 0.3


class TiedTokens(nn.Module):
    """Scores each token by its own row. The mean of all rows stands in for a tied output layer."""

    def __init__(self, vocabulary, tie):
        super().__init__()
        self.table, self.tie = token_model(vocabulary), tie

    def forward(self, x):
        return self.table(x) + self.tie * self.table.weight.mean()


@pytest.mark.parametrize("tie", [1e-3, 3.0])
def test_rare_features_are_found_where_every_row_has_a_gradient(tie):
    model, data, val = TiedTokens(50_000, tie), tokens(8000, 50_000, 0), tokens(500, 50_000, 1)
    start = train(model, data, 30, 0.1, logistic)
    cheap, full = (estimate(model, start, data, val, work=work) for work in (0, math.inf))
    assert cheap.value == pytest.approx(full.value, rel=0.05)
    assert 2 * cheap.value > 0.5 - true_loss(model, data) > 0.3


def test_dense_features_are_not_taken_for_rare_ones():
    model, data, val = mlp(20, 64, 3), noisy_clusters(20_000), noisy_clusters(500, seed=1)
    start = train(model, (data[0][:2000], data[1][:2000]), 100)
    cheap, full = (estimate(model, start, data, val, work=work) for work in (0, math.inf))
    assert cheap.work < full.work / 3


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(lambda hidden: self[2](self[1](hidden)), self[0](x), use_reentrant=True)


def test_reentrant_checkpointing_changes_nothing():
    model, *rest = trained("mlp", steps=10)
    assert estimate(Checkpointed(*model), *rest).value == pytest.approx(estimate(model, *rest).value, rel=1e-6)


def test_frozen_weights_that_did_not_move_are_never_written_to():
    model, data, val = mlp(20, 8, 3), noisy_clusters(200), noisy_clusters(200, seed=1)
    model[0].requires_grad_(False)
    replica, *rest = arguments(model, train(model, data, 5), data, val)
    # Autograd refuses this backward pass if the frozen weight was written to since, even with the same values.
    witness = (torch.ones(1, requires_grad=True) * replica.model[0].weight).sum()
    assert linearized_complexity(replica, *rest, n=200).value > 0
    witness.backward()


def test_weights_that_only_decayed_do_not_pass_for_rare_features():
    model, data, val = token_model(1000), tokens(8000, 20, 0), tokens(500, 20, 1)
    start = train(model, data, 30, 0.1, logistic)
    plain = estimate(model, start, data, val, work=0)
    model.weight.data[20:] = 1
    decayed = estimate(model, start, data, val, work=0)
    assert (decayed.value, decayed.work) == (plain.value, plain.work)


@dataclass(frozen=True)
class ThreadTeam(DistributedContext):
    slots: list = field(default_factory=list)
    barrier: threading.Barrier | None = None

    def gather(self, value):
        self.slots[self.rank] = copy.deepcopy(value)
        self.barrier.wait()
        values = list(self.slots)
        self.barrier.wait()
        return values

    def sum(self, tensor):
        assert tensor.is_contiguous()  # as all_reduce demands
        return sum(self.gather(tensor))


@pytest.mark.parametrize(("name", "size"), [("normalised cnn", 2), ("tied text", 3), ("functional sparse", 17)])
def test_any_ranks_gives_the_same_answer(name, size):
    problem = trained(name, n=2500, steps=5)
    alone = estimate(*problem, work=0)
    slots, barrier = [None] * size, threading.Barrier(size, timeout=60)
    copies = [arguments(*problem) for _ in range(size)]

    def run(rank):
        return linearized_complexity(*copies[rank], n=2500, work=0, ranks=ThreadTeam(rank, size, None, slots, barrier))

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, range(size)))
    assert all(result == results[0] for result in results)
    for attribute in ("value", "stderr", "batch_values", "work"):
        assert getattr(results[0], attribute) == pytest.approx(getattr(alone, attribute), rel=1e-4)


@pytest.mark.parametrize("widths", [(1024, 512), (512, 512, 512, 512)])
def test_holds_at_most_four_copies_of_the_weights(widths):
    torch.manual_seed(0)
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    x, y = torch.randn(104, widths[0]), torch.randint(widths[-1], (104,))
    start = train(model, (x, y), 1, 1e-3)
    given = in_passes_of(4, model, start, (x[:100], y[:100]), (x[100:], y[100:]))  # activations are not at issue
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        linearized_complexity(*given, n=100, work=0)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert 2 < changes.cumsum(0).max() / sum(p.nbytes for p in model.parameters()) <= 4
