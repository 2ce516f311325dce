"""Gradients under substitute weights, against those of a plain copy that holds them."""

import copy
import sys
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rademacher_torch import ModelClass
from rademacher_torch.fitting.objectives import Phase
from rademacher_torch.fitting.stacking import Mode, StackedModel
from rademacher_torch.fitting.start import SearchStart
from rademacher_torch.functional import certify, rademacher_complexity
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.replica import ModelReplica
from tests.fitting.problems import problem_of, random_signs


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 2)

    def rest(self, hidden):
        return self.head(self.second(hidden.relu()).relu())

    def forward(self, x):
        return self.rest(self.first(x))


class Reentrant(Plain):
    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=True)


class NonReentrant(Plain):
    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=False)


class Listed(Plain):
    def __init__(self):
        super().__init__()
        self.listed = [self.first.weight, self.first.bias]

    def forward(self, x):
        return self.rest(nn.functional.linear(x, *self.listed))


class Routed(Plain):
    """Which examples reach the second layer depends on the weights. None reaches the third."""

    def __init__(self):
        super().__init__()
        self.third = nn.Linear(16, 16)

    def forward(self, x):
        hidden = self.first(x).relu()
        for layer, is_chosen in ((self.second, hidden[:, 0] > 0), (self.third, hidden[:, 0] < 0)):
            hidden = hidden.index_put((is_chosen,), layer(hidden[is_chosen]), accumulate=True)
        return self.head(hidden)


@pytest.mark.parametrize(
    ("kind", "vmap"), [(Plain, False), (Plain, True), (Reentrant, False), (NonReentrant, False), (Listed, False)]
)
def test_gradients_are_those_at_the_substitute_weights(kind, vmap):
    replica, x, slopes = ModelReplica(kind()), torch.randn(5, 8), torch.randn(2, 5, 2)
    before = copy.deepcopy(replica.model.state_dict())
    draws = [Plain(), Plain()]
    weights = {name: torch.stack([draw.state_dict()[name] for draw in draws]) for name in before}

    found = StackedModel(replica).backward(weights, x, Mode(vmap=vmap), lambda outputs, which: slopes[which])

    for number, draw in enumerate(draws):
        draw(x).backward(slopes[number])
        for name, weight in draw.named_parameters():
            torch.testing.assert_close(found[name][number], weight.grad)
    torch.testing.assert_close(replica.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("kind", [Reentrant, NonReentrant, Listed, Routed])
def test_such_models_memorise(kind):
    estimate = rademacher_complexity(kind(), torch.randn(60, 8), draws=2)
    assert (estimate.value, estimate.converged) == (1.0, True)


def test_a_model_that_writes_to_its_inputs_leaves_the_data_alone():
    x = torch.randn(60, 8)
    before = x.clone()
    assert rademacher_complexity(nn.Sequential(nn.LeakyReLU(0.5, inplace=True), Plain()), x, draws=2).value == 1
    assert torch.equal(x, before)


@dataclass(frozen=True)
class Counting(DistributedContext):
    """One of two ranks. It keeps what it would send, and receives nothing."""

    sent: list = field(default_factory=list)

    def sum(self, tensor):
        self.sent.append(tensor)
        return tensor


def test_a_step_takes_one_collective_and_the_ranks_add_up_to_one_process():
    cls, x, signs = ModelClass(Plain()), torch.randn(40, 8), random_signs(1, 40)
    ranks = [Counting(rank=0, size=2), Counting(rank=1, size=2)]

    def descents(context):
        problem = problem_of(cls, x, context)
        deltas, _ = SearchStart(problem).origin
        getattr(context, "sent", []).clear()
        # The surrogate sets the size of the scores within each pass, so only a linear one adds up exactly.
        problem.plan.objective.descent = lambda outputs, targets, noise, phase: noise[..., None].expand_as(outputs)
        return problem.descents(deltas, signs, 0, Phase(0.0, torch.ones(1, 1), torch.ones(1, 1)), Mode())

    first, second = map(descents, ranks)
    assert [len(context.sent) for context in ranks] == [1, 1]
    torch.testing.assert_close({name: first[name] + second[name] for name in first}, descents(SINGLE_PROCESS))


def test_torch_without_its_private_names(monkeypatch):
    model, x = nn.Sequential(nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 2)), torch.randn(400, 200)
    rademacher_complexity(model, x[:8])  # torch's own lazy imports need them
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    assert rademacher_complexity(model, x, draws=1).value == 1

    monkeypatch.setitem(sys.modules, "torch.utils._python_dispatch", None)
    with pytest.raises(NotImplementedError, match="TorchDispatchMode"):
        certify(model, (x, (x[:, 0] > 0).long()))
