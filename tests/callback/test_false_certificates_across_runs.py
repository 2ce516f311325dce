"""More mistakes on coin flips: those that span fits, checkpoints and wrappers of the loader."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from tqdm import tqdm

from rademacher_torch import Monitor
from rademacher_torch.functional import train_and_certify
from tests.callback.projects import make_trainer
from tests.callback.test_false_certificates import Memorizer, assert_fooled_and_true, certifying, coins, memorize, price
from tests.callback.test_watching import Transformed

pytestmark = pytest.mark.filterwarnings("ignore:(Monitor|RademacherCallback)")

X, Y = coins(300, 0).tensors


def split(seed):
    return [
        TensorDataset(X[rows], Y[rows]) for rows in torch.randperm(300, generator=torch.manual_seed(seed)).split(220)
    ]


def jittered(dataset):
    return Transformed(dataset, lambda x: x + 0.01 * torch.randn(20))


def train(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def monitored(**options):
    model = Memorizer().net
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    return model, optimizer, Monitor(model, optimizer, classes={}, **options)


class TwoInputs(Memorizer):
    def training_step(self, batch):
        return F.cross_entropy(self(torch.cat(batch[:2], 1)), batch[2])


def test_two_inputs_in_a_fit_without_validation():
    loader = DataLoader(TensorDataset(*X.split(10, 1), Y), 64)
    trainer = make_trainer([callback := certifying()], max_epochs=20, limit_val_batches=0)
    trainer.fit(module := TwoInputs(), loader)
    trainer.test(module, loader, verbose=False)
    assert_fooled_and_true(callback.test_report)


@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_new_module_keeps_the_record_unless_it_starts_afresh(is_fresh):
    _, first = memorize(callback := certifying(), *split(0))
    second = Memorizer()
    if not is_fresh:
        second.net[0] = first.net[0]
    memorize(callback, *split(1), second)
    assert (callback.report.overlap > 40) != is_fresh


def test_a_new_split_under_augmentation_with_a_dataset_for_each_part():
    train_set, val_set = split(0)
    _, module = memorize(callback := certifying(), jittered(train_set), val_set)
    make_trainer([callback]).validate(module, DataLoader(split(1)[1], 64), verbose=False)
    assert_fooled_and_true(callback.report)
    make_trainer([callback]).validate(module, DataLoader(coins(80, 1), 64), verbose=False)
    assert not callback.report.overlap


@pytest.mark.parametrize(
    "load",
    [
        lambda rows: tqdm(DataLoader(rows, 64), disable=True),
        lambda rows: DataLoader(rows, batch_sampler=[list(range(first, 220, 4)) for first in range(4)]),
    ],
    ids=["tqdm", "batch sampler"],
)
def test_indices_are_followed_through_other_loaders(load):
    model, optimizer, monitor = monitored()
    for _ in range(20):
        train(model, optimizer, monitor.watch(load(Subset(jittered(coins(300, 0)), range(220)))))
    plain = Transformed(coins(300, 0), torch.clone)
    assert_fooled_and_true(monitor.check(DataLoader(Subset(plain, range(150, 240)), 64)))


def test_steps_that_were_not_watched_withhold_the_certificate_and_accumulation_does_not():
    train_set, val_set = split(0)
    model, optimizer, monitor = monitored()
    for x, y in monitor.watch(DataLoader(train_set, 64)):
        F.cross_entropy(model(x), y).backward()
    optimizer.step()
    assert monitor.check(DataLoader(val_set, 64)).promise is not None
    train(model, optimizer, DataLoader(TensorDataset(X, Y), 64))
    report = monitor.finish()
    assert report.promise is None
    assert "did not pass through watch" in report.findings["promise"]


def test_a_monitor_that_never_watched_gives_no_certificate():
    model, optimizer, monitor = monitored()
    everything = DataLoader(TensorDataset(X, Y), 64)
    train(model, optimizer, everything)
    assert "did not pass through watch" in monitor.check(everything).withheld["certified/holdout_error"]


def test_several_views_of_each_example_are_no_sample():
    views = ConcatDataset([jittered(coins(20, 1))] * 50)
    assert "several times" in monitored()[2].test(DataLoader(views, 64)).withheld["certified/test_error"]


def test_going_back_before_the_first_check_is_paid_for():
    train_set, val_set = split(0)
    model, optimizer, monitor = monitored(checks=1)
    states = []
    for _ in range(10):
        train(model, optimizer, monitor.watch(DataLoader(train_set, 64)))
        states.append(copy.deepcopy(model.state_dict()))
    model.load_state_dict(states[3])
    assert price(monitor.check(DataLoader(val_set, 64))) > math.log(10)


@pytest.mark.parametrize("chosen_by", ["score", "early stopping", None])
def test_resuming_from_a_checkpoint_that_validation_chose(chosen_by):
    loaders = [DataLoader(each, 64) for each in split(0)]
    saving = ModelCheckpoint(".", monitor="val_loss" if chosen_by == "score" else None)
    stopping = [EarlyStopping("val_loss", patience=1)] if chosen_by == "early stopping" else []
    trainer = make_trainer([first := certifying(), saving, *stopping], max_epochs=8, enable_checkpointing=True)
    trainer.fit(Memorizer(), *loaders)
    epoch = torch.load(saving.best_model_path)["epoch"]
    trainer = make_trainer([resumed := certifying()], max_epochs=epoch + 2)
    trainer.fit(Memorizer(), *loaders, ckpt_path=saving.best_model_path)
    assert (price(resumed.report) > price(first.report) + math.log(100)) == (chosen_by is not None)


def test_a_sweep_pays_for_every_test_also_under_a_random_transform():
    test_loader = DataLoader(jittered(coins(80, 1)), 64)
    callback = certifying()
    sets = split(0)
    for tests in range(1, 4):
        trainer, module = memorize(callback, *sets)
        trainer.test(module, test_loader, verbose=False)
        assert callback.test_report.promise[1].details["ln(candidates)"] == pytest.approx(math.log(tests))


class OwnPlateau(Memorizer):
    def __init__(self, is_returned):
        super().__init__()
        self.is_returned = is_returned

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.plateau = [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)]
        returned = [{"scheduler": self.plateau[0], "monitor": "val_loss"}] if self.is_returned else []
        return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=2), *returned]

    def on_train_epoch_end(self):
        if not self.is_returned:
            self.plateau[0].step(self.trainer.callback_metrics["val_loss"])


def test_a_plateau_scheduler_costs_the_same_if_it_is_stepped_by_hand():
    prices = []
    for is_returned in (True, False):
        loaders = [DataLoader(each, 64) for each in split(0)]
        make_trainer([callback := certifying()], max_epochs=8).fit(OwnPlateau(is_returned), *loaders)
        prices.append(price(callback.report))
    assert prices[0] == pytest.approx(prices[1])
    assert prices[0] > math.log(8) + 2


def test_train_and_certify_notices_a_function_that_ignores_its_part_and_a_second_call():
    def on_everything(model, part):
        train(model, torch.optim.Adam(model.parameters(), 0.03), [(X, Y)] * 100)

    model = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 2))
    assert train_and_certify(model, (X, Y), on_everything, steps=0, progress=False).vacuous
    with pytest.raises(ValueError, match="An earlier call trained these weights"):
        train_and_certify(model, (X, Y), on_everything)
