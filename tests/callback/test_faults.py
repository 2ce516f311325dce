import contextlib
import warnings

import pytest
import torch

from rademacher_torch import RademacherCallback
from tests.callback import projects
from tests.callback.projects import Plain, Recorder, assert_identical, everything_training_touches, fit


class Sabotage(Recorder):
    """An adapter that raises during the chosen rounds."""

    def __init__(self, error, rounds):
        super().__init__()
        self.error, self.when, self.armed = error, rounds, False

    def on_validation_start(self, trainer, module):
        self.armed = not trainer.sanity_checking and len(self.rounds) in self.when

    def predict(self, model, batch):
        torch.rand(3)
        if self.armed:
            raise self.error
        return model(batch[0]), batch[1]


@pytest.mark.parametrize("error", [RuntimeError("broken <b>adapter</b>"), StopIteration()])
def test_an_error_in_mid_run_costs_no_training(error):
    expected = everything_training_touches(*fit(max_epochs=3))
    sabotage = Sabotage(error, {0, 1})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer, module = fit([RademacherCallback(predict=sabotage.predict), sabotage], max_epochs=3)
    assert_identical(everything_training_touches(trainer, module), expected)
    assert sum("this check failed" in str(warning.message) for warning in caught) == 1
    assert sabotage.rounds[1].keys() == {"val_loss", "bound/certified/holdout_loss"}
    assert sabotage.rounds[1]["bound/certified/holdout_loss"] == 1
    assert "bound/estimated/optimizer" in sabotage.rounds[2]
    assert sabotage.rounds[2]["bound/certified/holdout_loss"] < 1


def test_ctrl_c_leaves_the_model_and_the_random_state():
    expected = everything_training_touches(*fit(max_epochs=1))
    sabotage = Sabotage(KeyboardInterrupt(), {0})
    projects.L.seed_everything(0, verbose=False)
    module, trainer = Plain(), projects.make_trainer([RademacherCallback(predict=sabotage.predict), sabotage])
    with contextlib.suppress(SystemExit, NameError):  # Lightning ends the program
        trainer.fit(module, *projects.loaders())
    assert trainer.interrupted
    found = everything_training_touches(trainer, module)
    assert_identical([found["state"], found["random"]], [expected["state"], expected["random"]])


class WithoutBatchStatistics(Plain):
    def build(self):
        return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))


def test_running_out_of_memory_shrinks_the_work():
    def predict(model, batch):
        if len(batch[0]) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(batch[0]), batch[1]

    fit([plenty := RademacherCallback()], WithoutBatchStatistics, max_epochs=1)
    fit([scarce := RademacherCallback(predict=predict)], WithoutBatchStatistics, max_epochs=1)
    assert scarce.report.train.loss == pytest.approx(plenty.report.train.loss, abs=1e-6)
    assert scarce.report.batches["optimizer"] == pytest.approx(plenty.report.batches["optimizer"], abs=1e-5)
    assert scarce.report.memorization == plenty.report.memorization


def test_divergence_gives_vacuous_bounds_and_the_run_goes_on():
    class Diverging(Plain):
        def on_train_epoch_start(self):
            self.net[4].weight.data *= float("nan") if self.current_epoch == 1 else 1

    trainer, _ = fit([callback := RademacherCallback()], Diverging, max_epochs=3)
    assert trainer.current_epoch == 3
    scalars = projects.logged(trainer)
    assert {value for tag, value in scalars.items() if tag.startswith(("bound", "risk/val", "risk/train"))} == {1.0}
    assert "diverged" in str(callback.report)
