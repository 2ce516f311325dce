"""Every entry point gives the host's numbers on the device that the variable DEVICE names."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, default_collate

import rademacher_torch as rt
from rademacher_torch import functional
from tests.callback import projects

if os.environ["DEVICE"] == "real":
    DEVICE = torch.accelerator.current_accelerator()
    SETTINGS = lambda: {"accelerator": "auto", "devices": 1}  # noqa: E731
else:
    from tests.devices.stand_in import DEVICE, METER
    from tests.devices.stand_in import trainer_settings as SETTINGS

    METER.has_float64 = "without float64" not in os.environ["DEVICE"]

X, Y = projects.Plain.columns(96, torch.Generator().manual_seed(0))
CLOSE = {"rel": 1e-3, "abs": 1e-4}


class Tensors(projects.Plain):
    collate = staticmethod(default_collate)

    def build(self):
        return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.loss(batch)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Packed(Tensors):
    @staticmethod
    def collate(rows):
        sequences = [x[: 3 + y, None] for x, y in rows]
        return rnn.pack_sequence(sequences, enforce_sorted=False), torch.stack([y for _, y in rows])

    def build(self):
        return nn.Linear(6, 3)

    def forward(self, x):
        assert x.batch_sizes.is_cpu
        return self.net(rnn.pad_packed_sequence(x, batch_first=True, total_length=6)[0][..., 0])


class Holder:
    def __init__(self, rows):
        self.x, self.y = default_collate(rows)

    def to(self, device, **_):
        moved = copy.copy(self)
        moved.x = self.x.to(device)
        moved.y = self.y.to(device)
        return moved


class Objects(Tensors):
    collate = Holder

    def loss(self, batch):
        return F.cross_entropy(self(batch.x), batch.y)


def on_both(measure):
    torch.manual_seed(0)
    on_host = measure(torch.device("cpu"))
    torch.manual_seed(0)
    return measure(DEVICE), on_host


def numbers(*reports):
    assert not [reason for report in reports for reason in report.withheld.values() if "failed" in reason]
    return {tag: value for report in reports for tag, value in report.scalars().items()}


@pytest.mark.filterwarnings("error:RademacherCallback")
@pytest.mark.parametrize("shape", [Tensors, Packed, Objects])
def test_the_callback(shape):
    def measure(device):
        settings = {} if device.type == "cpu" else SETTINGS()
        data = [DataLoader(shape.dataset(64, seed), 16, collate_fn=shape.collate) for seed in range(3)]
        callback = rt.RademacherCallback(None if shape is Tensors else {"optimizer": rt.OptimizerClass})
        trainer, module = projects.fit([callback], shape, data[:2], **settings)
        trainer.test(module, data[2], verbose=False)
        return numbers(callback.report, callback.test_report)

    found, expected = on_both(measure)
    assert {"bound/estimated/optimizer", "bound/certified/holdout_error", "bound/certified/test_error"} <= found.keys()
    searched = [tag for tag in found.keys() | expected.keys() if "fitted" in tag or "memorized" in tag]
    assert {tag: found[tag] for tag in found if tag not in searched} == pytest.approx(
        {tag: expected[tag] for tag in expected if tag not in searched}, **CLOSE
    )


def test_training_on_the_device_is_untouched():
    def state(callbacks):
        trainer, module = projects.fit(callbacks, **SETTINGS())
        random_state = torch.get_device_module(DEVICE).get_rng_state()
        return [projects.everything_training_touches(trainer, module), random_state]

    callback = rt.RademacherCallback({"optimizer": rt.OptimizerClass})
    projects.assert_identical(state([callback]), state([]))
    assert "estimated/optimizer" in callback.report.bounds


def trained(device, monitor_options=None):
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)).to(device)
    start = {name: weight.cpu().clone() for name, weight in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    monitor = rt.Monitor(model, optimizer, **monitor_options or {"classes": {}})
    batches = list(zip(X.split(16), Y.split(16), strict=True))
    for x, y in monitor.watch(batches[:4] * 3):
        optimizer.zero_grad()
        F.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
    return model, start, optimizer, monitor


def test_the_monitor_with_batches_on_the_host():
    def measure(device):
        options = {"classes": {"optimizer": rt.OptimizerClass}, "certify": True}
        return numbers(trained(device, options)[-1].check([(X[64:], Y[64:])]))

    found, expected = on_both(measure)
    assert "bound/certified/norm_error" in found
    assert found == pytest.approx(expected, **CLOSE)


def test_the_certificates():
    def measure(device):
        model, start, _, _ = trained(device)
        known = {"start": start, "start_independent": True}
        data = (X.to(device), Y.to(device))
        errors = (model(data[0]).argmax(1) != data[1]).int()
        bounds = [functional.certify(model, data, **known), functional.holdout_bound(errors.sum(), len(errors))]
        bounds.append(functional.certify_rounded(model, data, steps=4, progress=False, **known))
        return [sum(bound.terms.values()) for bound in bounds]

    found, expected = on_both(measure)
    assert found[:2] == pytest.approx(expected[:2], **CLOSE)
    assert found[2] == pytest.approx(expected[2], abs=0.05), "its search draws on the device's random numbers"


def test_the_report():
    def measure(device):
        model, start, _, _ = trained(device)
        classes = {"linearized": rt.LinearizedClass}
        data = ((X[:64], Y[:64]), (X[64:], Y[64:]))
        return numbers(functional.generalization_report(model, *data, start=start, classes=classes))

    found, expected = on_both(measure)
    assert "bound/estimated/linearized" in found
    assert found == pytest.approx(expected, rel=0.01, abs=1e-4)


@pytest.mark.parametrize("kind", ["linear", "finite", "model", "optimizer"])
def test_the_metric(kind):
    def measure(device):
        model, _, optimizer, _ = trained(device)
        line = nn.Linear(6, 1, bias=False).to(device)
        classes = {
            "linear": rt.LinearClass(1.0),
            "finite": rt.FiniteClass([line, nn.Linear(6, 1).to(device)]),
            "model": rt.ModelClass(line, 1.0, outputs="scores"),
            "optimizer": rt.OptimizerClass(model, optimizer),
        }
        metric = rt.RademacherComplexity(classes[kind], draws=4).to(device)
        metric.update(X.to(device), Y.to(device) if kind == "optimizer" else None)
        assert metric.compute().device.type == device.type
        return float(metric.compute())

    found, expected = on_both(measure)
    assert found == pytest.approx(expected, rel=0.01, abs=1e-4)
