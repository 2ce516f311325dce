"""What the callback takes from the stand-in device, as counted there."""

import gc
import io

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.networks import LowRank
from rademacher_torch import OptimizerClass, RademacherCallback
from tests.callback import projects
from tests.devices.stand_in import METER, trainer_settings

WIDTH = 1024
BATCH = 32
ONLY_OPTIMIZER = {"optimizer": OptimizerClass}


class Tuned(L.LightningModule):
    def __init__(self, how, depth=8, width=WIDTH):
        super().__init__()
        layers = [nn.Linear(width, width).requires_grad_(how == "full") for _ in range(depth)]
        layers = [LowRank(layer) if how == "LoRA" else layer for layer in layers]
        self.net = nn.Sequential(nn.Linear(8, width).requires_grad_(False), *layers, nn.Linear(width, 3))
        self.held = []

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def on_train_epoch_start(self):
        self.held.append(METER.allocated)

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 1e-4)


def run(build, callbacks, batches=2, **settings):
    """The module, and the peak of the device's memory."""
    torch.manual_seed(0)
    gc.collect()
    METER.restart()
    before = METER.allocated
    sets = [TensorDataset(torch.randn(batches * BATCH, 8), torch.randint(3, (batches * BATCH,))) for _ in range(2)]
    _, module = projects.fit(
        callbacks, build, [DataLoader(each, BATCH) for each in sets], **trainer_settings(), **settings
    )
    module.held = [each - before for each in module.held]
    return module, METER.peak - before


@pytest.fixture(autouse=True)
def no_limit():
    yield
    METER.limit = float("inf")


@pytest.mark.filterwarnings("error:RademacherCallback")
@pytest.mark.parametrize(
    ("how", "precision", "most"),
    [("frozen", "32-true", 1.2), ("LoRA", "32-true", 1.2), ("LoRA", "bf16-true", 1.2), ("full", "32-true", 2)],
)
def test_memory_checkpoint_and_uploads(how, precision, most):
    alone, peak_alone = run(lambda: Tuned(how), [], precision=precision)
    callback = RademacherCallback(ONLY_OPTIMIZER)
    module, peak = run(lambda: Tuned(how), [callback], precision=precision)
    assert "estimated/optimizer" in callback.report.bounds
    assert peak <= most * peak_alone
    assert module.held[-1] - alone.held[-1] < 2**16, "nothing but small tables stays between checks"

    in_float32 = 4 * sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    stored = io.BytesIO()
    torch.save(callback.state_dict(), stored)
    assert stored.tell() <= 2 * in_float32 + 2**15
    assert sum(METER.uploads.values()) <= 2 * 2 * in_float32 + 2**17, "two for each check, and the examples"


def test_no_loop_over_batches_or_steps_waits_for_the_device():
    def syncs(batches):
        run(lambda: Tuned("full", 1, 16), [RademacherCallback(ONLY_OPTIMIZER, budget=None)], batches)
        return sum(METER.syncs.values())

    assert syncs(40) <= syncs(10) + 10


@pytest.mark.parametrize("spare", [0.001, 0.1, 0.3, 0.6])
def test_a_run_that_only_just_fits_still_trains(spare):
    def build():
        return Tuned("full", 2, 512)

    alone, peak = run(build, [])
    expected = alone.state_dict()
    gc.collect()
    METER.limit = METER.allocated + (1 + spare) * peak
    callback = RademacherCallback()
    module, _ = run(build, [callback])
    projects.assert_identical(module.state_dict(), expected)
    if spare >= 0.1:
        assert "certified/holdout_error" in callback.report.bounds
