"""Reused outputs of frozen modules, against plain passes."""

import math

import pytest
import torch
from torch import nn

from rademacher_torch import LinearClass, ModelClass
from rademacher_torch.data.reading import from_batch
from rademacher_torch.fitting.frozen import FrozenOutputs, Part
from rademacher_torch.fitting.schedule import cycle_steps, cycle_work
from rademacher_torch.fitting.search import fit
from rademacher_torch.fitting.trunk import find_trunk
from rademacher_torch.functional import rademacher_complexity
from rademacher_torch.runtime.cost import measure_cost
from rademacher_torch.runtime.replica import ModelReplica
from tests.fitting.problems import problem_of, random_signs


class Counted(nn.Linear):
    """A frozen layer that counts the rows that it really computes."""

    def __init__(self, inputs=6, outputs=6):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.rows = 0

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


class Probe(nn.Module):
    """``rows`` says how often ``counted`` must run on each example in a pass that is played back."""

    rows = 0

    def __init__(self):
        super().__init__()
        self.counted = Counted()
        self.trunk = nn.Sequential(self.counted, nn.Tanh(), Counted())
        self.adapter = nn.Linear(6, 6)
        self.head = nn.Linear(6, 2)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(self.trunk(x / 2))


class InPlace(Probe):
    def forward(self, x):
        features = self.trunk(x)
        features *= 2
        return self.head(features)


class Twice(Probe):
    def forward(self, x):
        return self.head(self.trunk(self.trunk(x)) - self.trunk(-x))


class BeforeAndAfter(Probe):
    rows = 1

    def forward(self, x):
        return self.head(self.trunk(self.adapter(self.trunk(x))))


class Detached(Probe):
    rows = 1

    def forward(self, x):
        return self.head(self.trunk(x + self.adapter.bias.data))


class Branching(Probe):
    rows = 1

    def forward(self, x):
        return self.head(self.trunk(x if self.adapter.bias.sum() < 5 else -x))


class StoringHook(Probe):
    def __init__(self):
        super().__init__()
        self.trunk[1].register_forward_hook(self.store)

    def store(self, module, inputs, outputs):
        self.stored = outputs

    def forward(self, x):
        return self.head(self.trunk(x) + self.stored)


class AdapterHook(Probe):
    rows = 1

    def __init__(self):
        super().__init__()
        self.trunk[1].register_forward_hook(self.adapt)

    def adapt(self, module, inputs, outputs):
        return outputs + self.adapter(outputs)


class Features(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *, scale):
        x.mul_(scale)
        return {"features": [self.layer(x)], "note": "no tensor"}


class WritesToItsInput(Probe):
    def __init__(self):
        super().__init__()
        self.trunk = Features(self.counted)

    def forward(self, x):
        return self.head(self.trunk(x, scale=3)["features"].pop() + x)


class Structured(WritesToItsInput):
    def forward(self, x):
        return self.head(self.trunk(x + 1, scale=3)["features"].pop())


class BypassesForward(Probe):
    def forward(self, x):
        return self.head(self.trunk[0](x))


KINDS = [Probe, InPlace, Twice, BeforeAndAfter, Detached, Branching, StoringHook, AdapterHook, WritesToItsInput]


@pytest.mark.parametrize("kind", [*KINDS, Structured, BypassesForward])
def test_playback_equals_a_plain_pass_under_any_weights(kind):
    replica, x = ModelReplica(kind()), torch.randn(30, 6)
    examples = from_batch(x)
    trunk = find_trunk(replica, examples, measure_cost(replica, examples))
    frozen = FrozenOutputs(replica.model, trunk.parts if trunk else [])
    for turn in range(3):
        rows = replica.model.counted.rows
        found = []
        for key, batch in enumerate(x.split(10)):
            with frozen.reusing(key):
                found.append(replica(batch)[0])
        assert turn == 0 or replica.model.counted.rows - rows == kind.rows * len(x)
        torch.testing.assert_close(torch.cat(found), replica(x)[0])
        for weight in (*replica.model.adapter.parameters(), *replica.model.head.parameters()):
            nn.init.uniform_(weight, 1, 2)


class Encoder(nn.Module):
    """Its fast path turns padded positions into zeros, which the head then reads."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(2, 2, 8, batch_first=True)
        self.trunk = nn.TransformerEncoder(layer, 1).requires_grad_(False)
        self.head = nn.Linear(2, 2)

    def forward(self, x):
        tokens = x.view(-1, 3, 2)
        padding = torch.tensor([False, False, True]).expand(len(x), 3)
        return self.head(self.trunk(tokens, src_key_padding_mask=padding).flatten(1)[:, -2:] + tokens[:, 0])


def scripted_trunk():
    return nn.Sequential(torch.jit.script(nn.Linear(6, 6).requires_grad_(False)), nn.Linear(6, 2))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("build", [Encoder, scripted_trunk])
def test_fast_paths_and_scripts_give_what_they_give_without_reuse(build):
    replica, x = ModelReplica(build()), torch.randn(30, 6)
    examples = from_batch(x)
    frozen = FrozenOutputs(replica.model, find_trunk(replica, examples, measure_cost(replica, examples)).parts)
    for _ in range(2):
        with frozen.reusing("all"):
            outputs, _ = replica(x)
        torch.testing.assert_close(outputs, replica(x)[0])
    assert frozen.nbytes == x.nbytes


def rows_computed(model, frozen, keys):
    before = model.counted.rows
    for key in keys:
        with frozen.reusing(key):
            model(torch.ones(10, 6))
    return model.counted.rows - before


def test_a_module_in_training_mode_always_runs():
    model = Probe().eval()
    model.trunk[1].train()
    assert rows_computed(model, FrozenOutputs(model, [Part("trunk")]), "aaa") == 30
    frozen = FrozenOutputs(model.eval(), [Part("trunk")])
    assert rows_computed(model, frozen, "aaa") == 10
    assert rows_computed(model.train(), frozen, "aaa") == 30


def test_the_memory_is_capped():
    model = Probe().eval()
    frozen = FrozenOutputs(model, [Part("trunk")], memory=500)
    assert rows_computed(model, frozen, "abc") == 30
    assert rows_computed(model, frozen, "abc") == 10
    assert frozen.nbytes == 2 * 10 * 6 * 4


def test_an_error_leaves_the_model_as_it_was():
    model = Probe().eval()
    frozen = FrozenOutputs(model, [Part("trunk")])
    with pytest.raises(RuntimeError), frozen.reusing("a"):
        model(torch.ones(10, 7))
    assert "forward" not in vars(model.trunk)
    assert rows_computed(model, frozen, "aa") == 10


def linear_probe():
    return nn.Sequential(Counted(400, 1000), nn.Tanh(), Counted(1000, 8), nn.Linear(8, 1, bias=False))


def test_a_fit_on_frozen_features_has_the_closed_form_and_runs_the_trunk_once():
    model, x, signs = linear_probe(), torch.randn(2000, 400), random_signs(3, 2000)
    exact = rademacher_complexity(LinearClass(2.0), model[:3](x), signs=signs).value
    problem = problem_of(ModelClass(model, 2.0, outputs="scores"), x)
    problem.fast_mode(len(signs))  # its trials run the whole model
    before = problem.replica.model[0].rows
    gains, converged = fit(problem, signs, 0, math.inf)
    assert converged
    assert 0.99 * exact <= gains.mean() <= exact
    assert problem.replica.model[0].rows - before <= len(x) + 1024  # the examples for whitening may run again


def test_a_cycle_is_charged_for_the_trunk_only_where_its_outputs_are_not_kept():
    problem = problem_of(ModelClass(linear_probe()), torch.randn(2000, 400))
    trunk_flops = 2 * (400 * 1000 + 1000 * 8)
    assert problem.plan.step_cost(2000).forward_flops == 2 * 8
    twice_too_many = 2 * problem.plan.frozen_memory // (8 * 4)
    assert problem.plan.step_cost(twice_too_many).forward_flops == pytest.approx(trunk_flops / 2, rel=0.01)
    assert cycle_work(problem, 3, 1) < cycle_steps(problem, 3) * problem.step_size.examples * trunk_flops / 5
