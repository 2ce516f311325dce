"""Callbacks that outlive their data, and modules and loaders that do more than the plain ones."""

import copy
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset, get_worker_info

from rademacher_torch import LinearizedClass, RademacherCallback
from rademacher_torch.functional import generalization_report
from tests.callback import projects
from tests.callback.projects import BATCH, TRAIN, VAL, Plain, fit, loaders, logged, make_trainer, true_loss

TRAIN_SET, VAL_SET = Plain.dataset(TRAIN, 1), Plain.dataset(VAL, 2)


def quick(**options):
    return RademacherCallback({"linearized": LinearizedClass}, **options)


def check_risks(trainer, module, train=TRAIN_SET, val=VAL_SET):
    found = [logged(trainer)[tag] for tag in ("risk/train", "risk/val")]
    assert found == pytest.approx([true_loss(module, train), true_loss(module, val)], abs=1e-5)


def test_one_callback_for_two_folds_of_one_dataset():
    callback, halves = quick(), [range(48), range(48, TRAIN)]
    for seed, folds in enumerate([halves, halves[::-1]]):
        torch.manual_seed(seed)
        module, trainer = Plain(), make_trainer([callback])
        start = module.net[0].weight.detach().clone()
        trainer.fit(module, *(DataLoader(TRAIN_SET, BATCH, sampler=SubsetRandomSampler(rows)) for rows in folds))
        check_risks(trainer, module, *(Subset(TRAIN_SET, rows) for rows in folds))
        assert torch.equal(callback.state_dict()["start"]["net.0.weight"], start)
    assert pickle.loads(pickle.dumps(callback)).report == copy.deepcopy(callback).report == callback.report


def test_a_dataset_that_changes_in_mid_run():
    val = [list(example) for example in VAL_SET]

    class Changing(Plain):
        def on_train_epoch_start(self):
            for example in val:
                example[0] = -example[0]

    check_risks(*fit([quick()], Changing, (loaders()[0], DataLoader(val, BATCH))), val=val)


def test_loading_an_earlier_checkpoint_gives_back_no_delta():
    trainer, module = fit([callback := quick()], max_epochs=1)
    trainer.save_checkpoint("early.ckpt")
    first = callback.report
    trainer = make_trainer([callback], max_epochs=3)
    trainer.fit(module, *loaders())
    trainer.validate(module, loaders()[1], ckpt_path="early.ckpt", verbose=False)
    assert callback.state_dict()["confidence"]["checks"] == 4
    assert callback.report.bounds["certified/holdout_error"] == first.bounds["certified/holdout_error"]


class Annealed(Plain):
    def forward(self, x):
        return self.net(x) * (1 + self.current_epoch) / self.trainer.max_epochs

    def on_validation_end(self):
        self.last = true_loss(self, VAL_SET)


def test_a_forward_that_reads_the_trainer():
    trainer, module = fit([quick()], Annealed)
    assert logged(trainer)["risk/val"] == pytest.approx(module.last, abs=1e-5)


class Mixup(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6, affine=False)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = self.norm(batch[0]), batch[1]
        return (
            [(x + x.flip(0)) / 2, F.one_hot(y, 3) / 2 + F.one_hot(y.flip(0), 3) / 2]
            if self.trainer.training
            else [x, y]
        )

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def true_losses(self, batch):
        return self.losses([self.norm(batch[0]), batch[1]])


def test_mixup_in_a_transfer_hook_is_watched_and_train_data_gives_the_plain_loss():
    expected = projects.everything_training_touches(*fit(shape=Mixup))
    trainer, module = fit([quick()], Mixup)
    projects.assert_identical(projects.everything_training_touches(trainer, module), expected)
    assert logged(trainer)["risk/val"] == pytest.approx(true_loss(module, VAL_SET), abs=1e-5)
    assert logged(trainer)["risk/train"] > true_loss(module, TRAIN_SET)

    trainer, module = fit([quick(train_data=TRAIN_SET)], projects.TransferHooks)
    check_risks(trainer, module)


class OnlyInWorkers(Dataset):
    """Like a dataset that opens its file in each worker."""

    def __len__(self):
        return TRAIN

    def __getitem__(self, row):
        assert self.opened_by == os.getpid()
        return TRAIN_SET[row]


def open_in_worker(_):
    get_worker_info().dataset.opened_by = os.getpid()


def test_a_dataset_that_works_only_in_workers():
    train = DataLoader(OnlyInWorkers(), BATCH, num_workers=1, worker_init_fn=open_in_worker)
    check_risks(*fit([quick()], data=(train, loaders()[1])))


class Packed(Plain):
    def build(self):
        return nn.ModuleList([nn.GRU(1, 8), nn.Linear(8, 3)])

    def forward(self, x):
        lengths = (x != 0).sum(1)
        return self.net[1](self.net[0](rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True))[1][0])


def longest_first(examples):
    examples = sorted(((x[: 2 + y], y) for x, y in examples), key=lambda example: -len(example[0]))
    return rnn.pad_sequence([x for x, _ in examples], batch_first=True), torch.stack([y for _, y in examples])


def test_sequences_that_are_sorted_and_padded_by_the_collate():
    data = [DataLoader(part, BATCH, collate_fn=longest_first) for part in (TRAIN_SET, VAL_SET)]
    trainer, module = fit([RademacherCallback()], Packed, data)
    check_risks(trainer, module, *(TensorDataset(*longest_first(part)) for part in (TRAIN_SET, VAL_SET)))


def test_a_validation_stream_that_repeats_counts_each_row_once():
    fit([callback := quick()], data=(loaders()[0], DataLoader(projects.Stream([*VAL_SET] * 2), BATCH)))
    assert callback.report.bounds["certified/holdout_error"].n == VAL


def report_on(module, start, val=VAL_SET):
    return generalization_report(module, TRAIN_SET, val, start=start, classes={"linearized": LinearizedClass})


def test_freezing_after_training_hides_no_complexity():
    _, module = fit([callback := quick()])
    start = callback.state_dict()["start"]
    before = report_on(module, start).scalars()
    module.freeze()
    assert report_on(module, start).scalars() == before


def test_examples_without_a_label_do_not_count_as_correct():
    module, (x, y) = Plain(), VAL_SET.tensors
    report = report_on(module, Plain().state_dict(), (x, y.masked_fill(torch.arange(VAL) >= 10, -100)))
    assert report.val.loss == pytest.approx(true_loss(module, Subset(VAL_SET, range(10))), abs=1e-6)
    assert report.bounds["certified/holdout_error"].n == 10


def test_every_hook_runs_on_the_copy_and_records_into_a_list_of_its_own():
    def silence(layer, inputs, output):
        output[:, :9] *= 0

    module, seen = Plain(), []
    module.net[0].register_forward_hook(silence)
    module.net[0].register_forward_hook(lambda layer, inputs, output: seen.append(output))
    report = report_on(module, Plain().state_dict())
    assert not seen
    assert report.val.loss == pytest.approx(true_loss(module, VAL_SET), abs=1e-6)


def test_a_model_that_squeezes_a_last_batch_of_one():
    class Squeezing(Plain):
        def forward(self, x):
            return self.net(x).squeeze()

    val = DataLoader(Subset(VAL_SET, range(33)), BATCH)
    report = generalization_report(module := Squeezing(), TRAIN_SET, val, start=Plain().state_dict())
    assert report.val.loss == pytest.approx(true_loss(module, val.dataset), abs=1e-6)
