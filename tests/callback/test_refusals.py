"""A project that would get a wrong number gets an error with the remedy, before any training."""

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

from rademacher_torch import LinearizedClass, ModelClass, RademacherCallback
from rademacher_torch.losses import ZeroOne
from tests.callback import projects
from tests.callback.projects import Plain, fit, loaders, make_trainer


class BatchMates(Plain):
    def forward(self, x):
        return self.net(x - x.mean(0))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (projects.Probabilities, {}, "from_logits=False"),
        (projects.Regression, {}, "ClippedSquaredError"),
        (projects.MultiLabel, {}, "NaN"),
        (projects.Segmentation, {}, "ignore_index"),
        (projects.Autoencoder, {}, r"without the batch's labels(.|\n)*return model\(batch\[0\]\), batch\[0\]"),
        (projects.NoForward, {}, r"return model.net\(batch\[0\]\), batch\[1\]"),
        (projects.Preprocessing, {}, "preprocesses the inputs.*No adapter can be offered"),
        (projects.OtherWeights, {}, r"other weights(.|\n)*return model.other\(batch\[0\]\), batch\[1\]"),
        (projects.WithIndex, {}, r"\(float32\[16, 6\], int64\[16\], int64\[16\]\)"),
        (BatchMates, {}, "other examples in its batch"),
        (Plain, {"loss": nn.CrossEntropyLoss(reduction="none")}, r"in \[0, 1\]"),
        (Plain, {"loss": ZeroOne(), "classes": {"linearized": LinearizedClass}}, "needs the gradient"),
        (Plain, {"certify": True}, "No norm bound covers"),
        (Plain, {"start": {"weight": torch.zeros(1)}}, "start has no"),
    ],
)
def test_refused_before_the_first_step(shape, options, message):
    trainer = make_trainer([RademacherCallback(**options)])
    with pytest.raises(ValueError, match=message):
        trainer.fit(shape(), *loaders(shape))
    assert trainer.global_step == 0


def test_an_adapter_that_reaches_the_live_weights():
    module = Plain()
    callback = RademacherCallback(predict=lambda _, batch: (module(batch[0]), batch[1]))
    with pytest.raises(ValueError, match="private copy"):
        make_trainer([callback], num_sanity_val_steps=0).fit(module, *loaders())
    assert module.net[1].num_batches_tracked == 0


def test_without_a_sanity_check_the_refusal_still_comes_before_the_first_step():
    trainer = make_trainer([RademacherCallback()], num_sanity_val_steps=0)
    with pytest.raises(ValueError, match="preprocesses the inputs"):
        trainer.fit(projects.Preprocessing(), *loaders())
    assert trainer.global_step == 0


@pytest.mark.parametrize("shape", [projects.NoForward, projects.OtherWeights, projects.WithIndex, projects.Autoencoder])
def test_the_printed_adapter_gives_the_right_loss(shape):
    with pytest.raises(ValueError, match="def predict") as refusal:
        fit([RademacherCallback()], shape)
    names = {}
    exec(str(refusal.value).partition("\n\n")[2], names)
    trainer, module = fit([RademacherCallback({}, predict=names["predict"], loss=shape.options.get("loss"))], shape)
    expected = projects.true_loss(module, shape.dataset(projects.VAL, 2))
    assert projects.logged(trainer)["risk/val"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"delta": 95}, ValueError, "between 0 and 1"),
        ({"budget": -1}, ValueError, "budget"),
        ({"loss": ZeroOne}, TypeError, "instance"),
        ({"classes": {"mine": ModelClass(nn.Linear(1, 1))}}, TypeError, "callables of"),
        ({"memory": 10}, ValueError, "memory"),
        ({"classes": {"batch": ModelClass.around}}, ValueError, "taken"),
        ({"start": nn.Linear(1, 1)}, TypeError, "state dict"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        RademacherCallback(**options)


def test_a_sharding_strategy():
    trainer = type("Trainer", (), {"strategy": FSDPStrategy()})  # a real one refuses FSDP on a CPU
    with pytest.raises(ValueError, match="shards the model"):
        RademacherCallback().setup(trainer, Plain(), "fit")


def test_no_validation_warns():
    with pytest.warns(UserWarning, match="no validation"):
        fit([RademacherCallback()], data=(loaders()[0], None))
