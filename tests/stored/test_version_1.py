"""Checkpoints that commit 64d0b2e wrote, with ``ModelCheckpoint``'s own entry taken out. Never regenerate them.

``callback_version_1.ckpt`` is from the fourth epoch of ``Stored``, in the middle of a fit on all 4,096 examples.
``callback_version_1_finished.ckpt`` is from the eleventh, when that fit had converged.
"""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

from rademacher_torch import LinearizedClass, RademacherCallback, RademacherComplexity
from tests.callback import projects
from tests.callback.test_checkpoints import Repeatable, data

HERE = Path(__file__).parent
UNFINISHED = HERE / "callback_version_1.ckpt"
FINISHED = HERE / "callback_version_1_finished.ckpt"


class Stored(Repeatable):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def stored_state(path):
    return torch.load(path, weights_only=True)["callbacks"]["RademacherCallback()"]


def resume(path, epochs):
    callback = RademacherCallback()
    projects.fit([callback], Stored, data(), str(path), max_epochs=epochs)
    return callback


def test_a_checkpoint_with_an_unfinished_fit_resumes_with_its_start_and_its_spent_confidence():
    stored = stored_state(UNFINISHED)
    assert stored["version"] == 1
    assert stored["ladders"]["fitted"]["pending"]["size"] == 4096

    callback = resume(UNFINISHED, epochs=5)

    projects.assert_identical(callback.state_dict()["start"], stored["start"])
    # Four checks took all but a fifth of delta, and the scheduler lowered the rate at one of three decisions.
    largest_share = 1 / 5 / (math.comb(3, 1) * 2 * 3)
    paid = callback.report.bounds["certified/holdout_error"].details["ln(candidates)"]
    assert -math.log(largest_share) < paid < -math.log(largest_share / 10)


def test_a_finished_fit_is_not_repeated():
    finished = stored_state(FINISHED)["ladders"]["fitted"]["rungs"][4096]
    complexity = resume(FINISHED, epochs=12).report.complexities["fitted"]
    assert (complexity.size, complexity.value, complexity.converged) == (4096, finished["value"], True)


def test_the_metric_opens_its_state():
    metric = RademacherComplexity(LinearizedClass(nn.Linear(3, 2), nn.Linear(3, 2).state_dict()))
    metric.load_state_dict(torch.load(HERE / "metric_version_1.pt", weights_only=True))
    estimate = metric.estimate()
    assert (estimate.method, estimate.subject, estimate.examples) == ("linearized", "loss", 20)
    assert estimate.value == pytest.approx(0.07331394385546446, rel=1e-12)
