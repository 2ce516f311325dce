"""Steps that record what they see record the same with the callback as without, before their loss and after it."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchmetrics import Accuracy

from rademacher_torch import RademacherCallback
from tests.callback.projects import Plain, fit

RECORDS = {}
CORRECT = 0


class Meter:
    def __init__(self):
        self.total = 0.0
        self.values = []

    def update(self, value):
        self.total += value
        self.values.append(value)


def begin_anew():
    global CORRECT
    CORRECT = 0
    RECORDS.update(rows=[], meter=Meter(), array=np.zeros(3), tensor=torch.zeros(3), metric=Accuracy("binary"))
    for file in Path().glob("predictions*"):
        file.unlink()


def record(logits, y, number):
    global CORRECT
    predicted = logits.argmax(1)
    CORRECT += int((predicted == y).sum())
    RECORDS["rows"] += logits.numpy().tolist()
    RECORDS["meter"].update(float(logits.sum()))
    RECORDS["array"][predicted.numpy()] += 1
    RECORDS["tensor"] += predicted.bincount(minlength=3)
    RECORDS["metric"].update(predicted == 0, y == 0)
    with open("predictions.csv", "a") as file:
        file.write(str(predicted.tolist()))
    Path(f"predictions{number}.txt").write_text(str(predicted.tolist()))
    torch.save(predicted, f"predictions{number}.pt")


def recorded():
    files = [
        torch.load(file).tolist() if file.suffix == ".pt" else file.read_text()
        for file in sorted(Path().glob("predictions*"))
    ]
    counts = [RECORDS["array"].tolist(), RECORDS["tensor"].tolist(), int(RECORDS["metric"].tn)]
    return [CORRECT, RECORDS["rows"], vars(RECORDS["meter"]), counts, files]


@pytest.mark.parametrize("is_before_the_loss", [True, False])
def test_globals_closures_and_files_hold_what_they_would_without_the_callback(is_before_the_loss):
    enclosed = []

    class Recording(Plain):
        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            if not is_before_the_loss:
                F.cross_entropy(logits, batch[1])
            record(logits, batch[1], batch_idx)
            enclosed.append(len(logits))
            if is_before_the_loss:
                F.cross_entropy(logits, batch[1])

    found = []
    callback = RademacherCallback()
    for callbacks in ([], [callback]):
        begin_anew()
        enclosed.clear()
        fit(callbacks, Recording)
        found.append([recorded(), list(enclosed)])
    assert found[0] == found[1]
    assert not callback.report.withheld


@pytest.mark.whole_budget
def test_a_metric_and_a_running_sum_before_the_loss_cost_no_estimate():
    class Counting(Plain):
        def __init__(self):
            super().__init__()
            self.accuracy = Accuracy("multiclass", num_classes=3)
            self.total = 0

        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            self.total = self.total + logits.sum()
            self.accuracy(logits, batch[1])
            F.cross_entropy(logits, batch[1])

    callback = RademacherCallback()
    fit([callback], Counting)
    assert not callback.report.withheld
    assert callback.report.complexities["fitted"].converged
