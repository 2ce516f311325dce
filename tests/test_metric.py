import copy
import pickle

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torchmetrics import MetricCollection

from rademacher_torch import LinearClass, ModelClass, RademacherComplexity
from rademacher_torch.functional import rademacher_complexity
from tests.callback import projects


def test_the_size_weighted_mean_by_update_and_by_forward():
    updated, called = RademacherComplexity(LinearClass(1.0)), RademacherComplexity(LinearClass(1.0))
    for m in (16, 4):
        updated.update(torch.eye(m))
        assert float(called(torch.eye(m))) == pytest.approx(m**-0.5)
    assert float(updated.compute()) == float(called.compute()) == pytest.approx((16 / 4 + 4 / 2) / 20)
    assert (updated.estimate().size, updated.estimate().examples) == (16, 20)


def test_signs_are_fresh_for_each_batch_and_repeat_after_reset():
    metric, x = RademacherComplexity(LinearClass(1.0), draws=1, seed=5), torch.randn(30, 3)
    values = [float(metric(x)) for _ in range(3)]
    metric.reset()
    assert len(set(values)) == 3
    assert [float(metric(x)) for _ in range(3)] == values
    assert values[0] == pytest.approx(rademacher_complexity(LinearClass(1.0), x, draws=1, seed=5).value)


def test_a_collection_keeps_metrics_apart_that_agree_on_the_first_batch():
    collection = MetricCollection({f"r{r}": RademacherComplexity(LinearClass(r)) for r in (1, 2)})
    collection.update(torch.zeros(4, 4))
    collection.update(torch.eye(4))
    assert {name: float(value) for name, value in collection.compute().items()} == {"r1": 0.25, "r2": 0.5}


def test_clone_follows_the_live_model_and_a_pickle_or_a_copied_owner_does_not():
    owner, x = nn.ModuleDict({"net": nn.Linear(3, 1, bias=False)}), torch.eye(3)
    owner["metric"] = RademacherComplexity(ModelClass(owner["net"], 1.0, outputs="scores"))
    assert list(owner.state_dict()) == ["net.weight"]
    clone, pickled, copied = owner["metric"].clone(), pickle.loads(pickle.dumps(owner["metric"])), copy.deepcopy(owner)
    owner["net"].requires_grad_(False)
    assert float(clone(x)) == pytest.approx(0, abs=1e-7)
    assert float(pickled(x)) == float(copied["metric"](x)) == pytest.approx(3**-0.5, rel=0.01)


def test_casting_loses_no_precision_and_plot_draws():
    metric = RademacherComplexity(LinearClass(1.0))
    metric.update(torch.eye(3))
    assert metric.to(torch.bfloat16).estimate().value == pytest.approx(3**-0.5, rel=1e-12)
    assert metric.plot()[1].lines[0].get_ydata() == pytest.approx(3**-0.5)


class Owner(projects.Plain):
    def __init__(self):
        super().__init__()
        self.complexity = RademacherComplexity(self)

    def validation_step(self, batch, batch_idx):
        self.complexity.update(batch[0])
        self.log("complexity", self.complexity)


def test_logged_by_the_module_that_it_measures():
    trainer, module = projects.fit(shape=Owner)
    found = projects.everything_training_touches(trainer, module)
    expected = projects.everything_training_touches(*projects.fit())
    projects.assert_identical([found["state"], found["random"]], [expected["state"], expected["random"]])
    assert projects.logged(trainer)["complexity"] == 1
    assert trainer.validate(module, projects.loaders()[1], verbose=False) == [{"complexity": 1}]
    assert isinstance(copy.deepcopy(module), L.LightningModule)


def test_a_ball_around_the_start_follows_the_model():
    model, x, signs = nn.Linear(5, 1, bias=False), torch.randn(30, 5), torch.randint(2, (4, 30)) * 2 - 1
    start = {"weight": torch.zeros(1, 5)}
    nn.init.zeros_(model.weight)
    metric = RademacherComplexity(ModelClass.around(model, start, outputs="scores"))
    assert float(metric(x, signs=signs)) == 0
    nn.init.ones_(model.weight)
    expected = rademacher_complexity(LinearClass(5**0.5), x, signs=signs).value
    assert float(metric(x, signs=signs)) == pytest.approx(expected, rel=0.01)


def test_predictions_in_place_of_inputs():
    model = nn.Linear(5, 3)
    with pytest.raises(ValueError, match="inputs and not its predictions"):
        RademacherComplexity(model).update(model(torch.randn(8, 5)), torch.randint(3, (8,)))


def test_an_unconverged_fit_is_no_plain_number():
    metric = RademacherComplexity(ModelClass(nn.Linear(2, 1), effort=1e-6))
    metric.update(torch.randn(400, 2))
    with pytest.warns(UserWarning, match="had not converged"):
        assert metric.compute().isnan()
    assert not metric.estimate().converged
