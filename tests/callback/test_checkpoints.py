import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from rademacher_torch import OptimizerClass, RademacherCallback
from tests.callback import projects
from tests.callback.projects import Recorder, fit


class Repeatable(projects.Plain):
    """No dropout and no shuffling, since Lightning does not store the random state."""

    def build(self):
        return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))


def data():
    return DataLoader(Repeatable.dataset(4096, 1), 64), DataLoader(Repeatable.dataset(64, 2), 64)


def keep_all():
    return ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)


@pytest.mark.parametrize("epoch", [0, 2])
def test_a_resumed_run_logs_what_the_uninterrupted_run_logs(epoch):
    whole, resumed = Recorder(), Recorder()
    fit([RademacherCallback(), whole, keep_all()], Repeatable, data(), max_epochs=4, enable_checkpointing=True)
    state = torch.load(f"saved/epoch={epoch}.ckpt", weights_only=True)["callbacks"]["RademacherCallback()"]
    fit([RademacherCallback(), resumed], Repeatable, data(), f"saved/epoch={epoch}.ckpt", max_epochs=4)
    assert state["version"] == 2
    assert "bound/estimated/optimizer" in resumed.rounds[0]
    assert resumed.rounds == whole.rounds[epoch + 1 :]


def test_the_state_holds_two_copies_of_the_trainable_weights_and_no_frozen_one():
    class Probe(Repeatable):
        def build(self):
            return nn.Sequential(nn.Linear(6, 500).requires_grad_(False), nn.ReLU(), nn.Linear(500, 3))

    classes = {"optimizer": OptimizerClass}
    whole, resumed = Recorder(), Recorder()
    fit([RademacherCallback(classes), whole, keep_all()], Probe, data(), enable_checkpointing=True)
    fit([RademacherCallback(classes), resumed], Probe, data(), "saved/epoch=0.ckpt")
    state = torch.load("saved/epoch=0.ckpt", weights_only=True)["callbacks"]["RademacherCallback()"]
    assert state["start"].keys() == state["estimators"]["optimizer"]["offset"].keys() == {"net.2.weight", "net.2.bias"}
    assert resumed.rounds == whole.rounds[1:]


def test_resuming_from_a_checkpoint_saved_in_mid_epoch_counts_no_check_twice():
    settings = {"val_check_interval": 3, "max_epochs": 2}
    saver = ModelCheckpoint("saved", filename="{step}", save_top_k=-1, save_on_train_epoch_end=False)
    fit([whole := RademacherCallback(classes={}), saver], enable_checkpointing=True, **settings)
    fit([resumed := RademacherCallback(classes={})], ckpt_path="saved/step=3.ckpt", **settings)
    assert resumed.state_dict()["confidence"]["checks"] == whole.state_dict()["confidence"]["checks"] == 4


def test_the_callback_can_be_removed_or_added():
    trainer, _ = fit([RademacherCallback()])
    trainer.save_checkpoint("with.ckpt")
    trainer, _ = fit(ckpt_path="with.ckpt", max_epochs=30)
    trainer.save_checkpoint("without.ckpt")
    fit([added := RademacherCallback()], ckpt_path="without.ckpt", max_epochs=31)
    report = added.report
    assert report.bounds["estimated/optimizer"].terms["gap at the start"] > 0.05
    assert report.bounds["estimated/optimizer"].value > report.val.loss
    assert report.bounds["certified/holdout_loss"].details["ln(candidates)"] > 2 * torch.tensor(30.0).log()


def test_a_plateau_schedulers_decisions_survive_a_resume():
    trainer, _ = fit([first := RademacherCallback(classes={})], projects.Plateau, max_epochs=6)
    trainer.save_checkpoint("saved.ckpt")
    fit([second := RademacherCallback(classes={})], projects.Plateau, ckpt_path="saved.ckpt", max_epochs=8)
    before, after = (callback.state_dict()["confidence"] for callback in (first, second))
    assert (before["decisions"], after["decisions"], after["checks"]) == (5, 7, 8)
    assert after["reductions"] >= before["reductions"] > 0


def test_an_unknown_version_is_refused():
    with pytest.raises(ValueError, match="version 99"):
        RademacherCallback().load_state_dict({"version": 99})


def test_the_tags_can_be_monitored():
    tag, recorder = "bound/certified/holdout_error", Recorder()
    saver, stopper = ModelCheckpoint("saved", monitor=tag), EarlyStopping("bound/estimated/optimizer", patience=1)
    trainer, _ = fit([saver, stopper, RademacherCallback(), recorder], max_epochs=20, enable_checkpointing=True)
    assert float(saver.best_model_score) == min(values[tag] for values in recorder.rounds)
    assert trainer.current_epoch < 20
