"""A plain loop gets the callback's numbers, its accounting and its page."""

import subprocess
import sys

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

from rademacher_torch import Monitor, OptimizerClass, RademacherCallback
from rademacher_torch.functional import generalization_report
from tests.callback import projects
from tests.callback.projects import Plain, Recorder, assert_identical
from tests.callback.test_reading_the_step import Known

EPOCHS = 3
QUICK = {"optimizer": OptimizerClass}


class Shallow(Known):
    def build(self):
        return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))


def data():
    return DataLoader(Plain.dataset(200, 1), 16), DataLoader(Plain.dataset(90, 2), 16)


def fresh():
    L.seed_everything(0, verbose=False)
    module = Shallow()
    return module, module.configure_optimizers()


def train_epoch(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def loop(monitor, model, optimizer, epochs=EPOCHS):
    train, val = data()
    rounds = []
    for _ in range(epochs):
        train_epoch(model, optimizer, monitor.watch(train))
        rounds.append(monitor.check(val).scalars())
    return rounds


def points(folder):
    events = EventAccumulator(folder).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }, events.Tags()


def test_the_callbacks_numbers_and_page():
    logger = L.pytorch.loggers.TensorBoardLogger("lightning", name="", version="", default_hp_metric=False)
    projects.fit([RademacherCallback(QUICK), recorder := Recorder()], Shallow, data(), max_epochs=EPOCHS, logger=logger)
    model, optimizer = fresh()
    with SummaryWriter("plain") as writer:
        monitor = Monitor(model, optimizer, writer=writer, checks=EPOCHS, classes=QUICK)
        rounds = loop(monitor, model, optimizer)
        assert monitor.finish() is monitor.report
    for ours, theirs in zip(rounds, recorder.rounds, strict=True):
        assert ours == pytest.approx({tag: value for tag, value in theirs.items() if tag != "val_loss"}, abs=1e-6)
    (scalars, tags), (expected_scalars, expected_tags) = points("plain"), points("lightning")
    assert scalars == {tag: each for tag, each in expected_scalars.items() if tag not in ("val_loss", "epoch")}
    assert [sorted(tags[kind]) for kind in ("images", "tensors")] == [
        sorted(expected_tags[kind]) for kind in ("images", "tensors")
    ]
    assert "generalization/layers" in tags["images"]


def test_training_and_the_random_state_are_untouched():
    def run(is_monitored):
        model, optimizer = fresh()
        train = DataLoader(projects.Augmented(Plain.dataset(96, 1)), 16, shuffle=True)
        monitor = Monitor(model, optimizer, checks=2) if is_monitored else None
        for _ in range(2):
            train_epoch(model, optimizer, monitor.watch(train) if monitor else train)
            if monitor:
                monitor.check(DataLoader(projects.Augmented(Plain.dataset(40, 2)), 16, shuffle=True))
        if monitor:
            monitor.finish()
            monitor.test(Plain.dataset(40, 3))
        return model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state(), np.random.rand()

    assert_identical(run(True), run(False))


def test_a_resumed_monitor_goes_on_as_if_uninterrupted():
    model, optimizer = fresh()
    whole = loop(Monitor(model, optimizer, checks=EPOCHS, classes=QUICK), model, optimizer)
    model, optimizer = fresh()
    loop(monitor := Monitor(model, optimizer, checks=EPOCHS, classes=QUICK), model, optimizer, epochs=1)
    torch.save([part.state_dict() for part in (model, optimizer, monitor)], "saved.pt")

    model, optimizer = fresh()
    monitor = Monitor(model, optimizer, checks=EPOCHS, classes=QUICK)
    for part, state in zip((model, optimizer, monitor), torch.load("saved.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    assert loop(monitor, model, optimizer, epochs=2) == whole[1:]


def test_fabric():
    model, optimizer = fresh()
    expected = loop(Monitor(model, optimizer, checks=EPOCHS, classes=QUICK), model, optimizer)
    fabric = Fabric(accelerator="cpu")
    model, optimizer = fresh()
    model, optimizer = fabric.setup(model.net, optimizer)
    train, val = fabric.setup_dataloaders(*data())
    monitor = Monitor(model, optimizer, checks=EPOCHS, classes=QUICK)
    for scalars in expected:
        train_epoch(model, optimizer, monitor.watch(train))
        assert monitor.check(val).scalars() == scalars


def test_without_an_optimizer_or_a_plan():
    model, optimizer = fresh()
    monitor = Monitor(model, classes=QUICK)
    loop(monitor, model, optimizer)
    assert "Monitor(model, optimizer)" in monitor.report.withheld["estimated/optimizer"]
    paid = monitor.finish().bounds["certified/holdout_error"].details["ln(candidates)"]
    assert paid == pytest.approx(np.log(3 * 4 / 0.98))


def test_finish_measures_again_where_training_went_on():
    model, optimizer = fresh()
    loop(monitor := Monitor(model, optimizer, classes=QUICK), model, optimizer, epochs=1)
    train_epoch(model, optimizer, monitor.watch(data()[0]))
    report = monitor.finish()
    assert report.val.loss == pytest.approx(projects.true_loss(model, data()[1].dataset), abs=1e-6)
    assert report.bounds["certified/holdout_error"].step == 26


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda monitor: monitor.finish(), "Call check"),
        (lambda monitor: monitor.check(), "needs validation data"),
        (lambda monitor: monitor.check(DataLoader([])), "empty"),
        (lambda monitor: next(monitor.watch([(torch.zeros(4, 5), torch.zeros(4).long())])), "Could not run the model"),
        (lambda monitor: Monitor(monitor.model, checks=0), "checks"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call(Monitor(Shallow()))


def test_it_imports_no_lightning():
    code = (
        "import sys; from rademacher_torch import Monitor; assert not any('lightning' in name for name in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


FORMS = {
    "a frame with a bool column": lambda x, y: (
        pd.DataFrame(x[:, 1:].numpy()).assign(flag=x[:, 0].bool().numpy()).iloc[:, [5, 0, 1, 2, 3, 4]],
        y,
    ),
    "nullable columns": lambda x, y: (pd.DataFrame(x.numpy()).convert_dtypes(), pd.Series(y.numpy(), dtype="Int64")),
    "one-hot frame": lambda x, y: (x, pd.get_dummies(y.numpy())),
    "unsigned labels": lambda x, y: (x.numpy(), y.numpy().astype("uint16")),
    "a list of batches": lambda x, y: list(zip(x.split(48), y.split(48), strict=True)),
    "a batch sampler": lambda x, y: DataLoader(
        TensorDataset(x, y), None, sampler=BatchSampler(range(len(x)), 32, False)
    ),
    "single examples": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=None),
    "a sampler over batches": lambda x, y: DataLoader([(x, y), (-x, y)], batch_size=None, sampler=[0]),
}


def with_a_flag(n, seed):
    x, y = Plain.dataset(n, seed).tensors
    return torch.cat([(x[:, :1] > 0).float(), x[:, 1:]], 1), y


def report_on(form):
    model, _ = fresh()
    parts = (form(*with_a_flag(*part)) for part in ((128, 1), (64, 2)))
    return generalization_report(model, *parts, start=Shallow().state_dict(), classes={})


@pytest.mark.parametrize("name", FORMS)
def test_ordinary_forms_of_data_give_the_clean_result(name):
    report = report_on(FORMS[name])
    assert report.n == 128
    assert report.scalars() == pytest.approx(report_on(lambda x, y: (x, y)).scalars(), abs=1e-6)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda x, y: (x, y + 1), "count from 1, subtract 1"),
        (lambda x, y: pd.DataFrame(x.numpy()).assign(label=y.numpy()), r"Pass a pair \(features, targets\)"),
        (lambda x, y: (pd.DataFrame(x.numpy()).convert_dtypes().mask(x.numpy() > 2), y), "<NA>.*Impute"),
        (lambda x, y: (x.byte(), y), "uint8"),
    ],
)
def test_bad_forms_name_their_cause(form, message):
    with pytest.raises(ValueError, match=message):
        report_on(form)
