"""The callback only looks at what passes, whatever state the data and the module keep."""

import functools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from rademacher_torch import OptimizerClass, RademacherCallback, RademacherComplexity
from tests.callback import projects
from tests.callback.projects import BATCH, TRAIN, VAL, Plain, assert_identical, everything_training_touches, fit, logged
from tests.callback.test_reading_the_step import Known

TRAIN_SET, VAL_SET = Plain.dataset(TRAIN, 1), Plain.dataset(VAL, 2)
OUTSIDE = {}


def quick(**options):
    return RademacherCallback({"optimizer": OptimizerClass}, **options)


class Transformed(Dataset):
    def __init__(self, dataset, transform):
        self.dataset, self.transform = dataset, transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        return self.transform(self.dataset[row][0]), self.dataset[row][1]


def count_calls(callbacks):
    calls = Counter()

    def counted(name, value):
        calls[name] += 1
        return value

    class Hooked(Known):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return counted("before", batch)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return counted("transfer", batch)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return counted("after", batch)

        test_step = Known.validation_step

    parts = [Transformed(Plain.dataset(40, seed), functools.partial(counted, "row")) for seed in range(3)]
    train, val, test = (
        DataLoader(part, BATCH, collate_fn=lambda rows: counted("collate", default_collate(rows))) for part in parts
    )
    trainer, module = fit(callbacks, Hooked, (train, val), val_check_interval=2)
    trainer.validate(module, val, verbose=False)
    trainer.test(module, test, verbose=False)
    return calls


def test_data_code_is_called_exactly_as_often_as_without_the_callback():
    without = count_calls([])
    assert without.keys() == {"row", "collate", "before", "transfer", "after"}
    assert count_calls([callback := RademacherCallback()]) == without
    assert callback.report.n == callback.test_report.val.examples == 40


def by_global(x):
    return x + 0.1 * float(OUTSIDE["generator"].normal())


def by_closure():
    generator = torch.Generator().manual_seed(0)
    return lambda x: x + 0.1 * torch.randn(6, generator=generator)


class Curriculum:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x * (1 + self.calls / 100)


class NoisyStep(Known):
    def training_step(self, batch, batch_idx):
        return self.loss([by_global(batch[0]), batch[1]])


class CountingHook(Known):
    transfers = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        return [batch[0] + self.transfers / 100, batch[1]]


class RemembersValidation(Known):
    """What validation saw steers training, so one extra call on the live state would show."""

    seen = []

    def setup(self, stage):
        self.seen.clear()
        self.table = torch.zeros(2**19)
        self.array = np.zeros(2**18)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + len(self.seen) + self.table[0] + float(self.array[0]))

    def validation_step(self, batch, batch_idx):
        self.seen.append(batch_idx)
        self.table[:2].add_(1)
        self.loss(batch)
        self.array[0] += 1


class FeatureHook(Known):
    def __init__(self):
        super().__init__()
        features = self.features = {}
        self.net[2].register_forward_hook(lambda layer, inputs, output: features.update(hidden=output))

    def scored(self, batch):
        return self(batch[0]) + self.features["hidden"][:, :3], batch[1]


STATEFUL = {
    "a global generator": (Known, lambda: by_global),
    "a generator in a closure": (Known, by_closure),
    "a transform that counts": (Known, Curriculum),
    "a generator in the training step": (NoisyStep, lambda: torch.clone),
    "a transfer hook that counts": (CountingHook, lambda: torch.clone),
    "a step that writes to the module": (RemembersValidation, lambda: torch.clone),
    "a hook that stores features": (FeatureHook, lambda: torch.clone),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_stateful_cases_are_bit_identical(name):
    shape, make_transform = STATEFUL[name]

    def run(callbacks):
        OUTSIDE["generator"] = np.random.default_rng(0)
        train = DataLoader(Transformed(TRAIN_SET, make_transform()), BATCH, shuffle=True)
        return everything_training_touches(*fit(callbacks, shape, (train, DataLoader(VAL_SET, BATCH)), max_epochs=3))

    assert_identical(run([callback := quick()]), run([]))
    assert callback.report.n == TRAIN
    assert callback.report.withheld == {}


def test_a_list_of_batches_and_a_loader_without_a_batch_size_give_the_clean_result():
    fit([clean := quick()], Known, [DataLoader(part, BATCH) for part in (TRAIN_SET, VAL_SET)])
    batches = [list(DataLoader(part, BATCH)) for part in (TRAIN_SET, VAL_SET)]
    fit([unbatched := quick()], Known, [DataLoader(part, batch_size=None) for part in batches])
    assert unbatched.report.scalars() == clean.report.scalars()


def test_labels_that_are_corrected_in_mid_run_are_not_stale():
    parts = [[list(row) for row in part] for part in (TRAIN_SET, VAL_SET)]

    class Correcting(Known):
        def on_train_epoch_start(self):
            for row in parts[0][50:] + parts[1][20:]:
                row[1] = (row[1] + 1) % 3

    trainer, module = fit([quick()], Correcting, [DataLoader(part, BATCH) for part in parts])
    expected = [projects.true_loss(module, part) for part in parts]
    assert [logged(trainer)[tag] for tag in ("risk/train", "risk/val")] == pytest.approx(expected, abs=1e-5)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(64, 2048)
            yield x, (x[:, 0] > 0).long()


class Wide(Known):
    def build(self):
        return nn.Linear(2048, 3)


def test_past_the_memory_cap_every_row_is_still_counted_and_scored():
    val = torch.utils.data.TensorDataset(torch.randn(600, 2048), torch.randint(2, (600,)))
    data = DataLoader(Endless(), batch_size=None), DataLoader(val, 64)
    callback = quick(memory=2**21)
    _, module = fit(
        [callback], Wide, data, max_epochs=-1, max_steps=60, val_check_interval=30, check_val_every_n_epoch=None
    )
    report = callback.report
    assert (report.n, report.bounds["certified/holdout_error"].n) == (60 * 64, 600)
    assert report.val.loss == pytest.approx(projects.true_loss(module, val), abs=1e-5)
    assert 50 < report.train.examples <= 2**20 / (4 * 2048)
    assert 50 < report.complexities["optimizer"].examples <= 2**20 / (4 * 2048)


def test_the_replica_shares_a_large_array():
    class Holding(Known):
        def __init__(self):
            super().__init__()
            self.array = array

    array = np.ones(2**23)
    fit([quick()], Holding, max_epochs=1)  # for the imports
    tracemalloc.start()
    fit([quick()], Holding, max_epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4


def test_a_step_on_the_replica_logs_nothing_and_updates_no_metric():
    class Talkative(Known):
        def __init__(self):
            super().__init__()
            self.complexity = RademacherComplexity(self.net)

        def validation_step(self, batch, batch_idx):
            self.logger.log_metrics({"from_the_step": 1.0})
            self.complexity.update(batch[0][:4])
            F.cross_entropy(self(batch[0]), batch[1])

    def run(callbacks):
        trainer, module = fit(callbacks, Talkative, logger=CSVLogger("."), max_epochs=1)
        with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
            header, *lines = (line.strip().split(",") for line in file)
        return sum(line[header.index("from_the_step")] != "" for line in lines), module.complexity.estimate().examples

    assert run([quick()]) == run([]) == (5, 20)


def test_a_new_head_between_two_fits():
    _, module = fit([callback := quick()], Known)
    first = callback.state_dict()["start"]["net.0.weight"]
    module.net[4] = nn.Linear(16, 5)
    projects.make_trainer([callback]).fit(module, *projects.loaders())
    assert torch.equal(callback.state_dict()["start"]["net.0.weight"], first)
    assert callback.report.val.loss == pytest.approx(projects.true_loss(module, VAL_SET), abs=1e-5)
    assert "5 classes" in callback.report.task
