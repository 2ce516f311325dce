"""Ordinary mistakes, on labels that are coin flips. The true error is 0.5, so no certificate may lie below that."""

import copy

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ModelPruning
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, default_collate, random_split

from rademacher_torch import Monitor, RademacherCallback
from rademacher_torch.functional import generalization_report, weights_checksum
from tests.callback import projects
from tests.callback.projects import Recorder, make_trainer
from tests.callback.test_reading_the_step import Holder, packed
from tests.callback.test_watching import Transformed

pytestmark = pytest.mark.filterwarnings("ignore:.*held-out rows count as errors")

TAG = "bound/certified/holdout_error"


def coins(n, seed, width=20):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(n, width, generator=generator), torch.randint(2, (n,), generator=generator))


def signal(n, seed):
    x, y = coins(n, seed).tensors
    return TensorDataset(x + y[:, None] - 0.5, y)


class Memorizer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 2))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def certifying(**options):
    return RademacherCallback({}, verbose=False, **options)


def memorize(callback, train, val, module=None, **loading):
    module = module or Memorizer()
    trainer = make_trainer([callback], max_epochs=20, check_val_every_n_epoch=20)
    trainer.fit(module, DataLoader(train, 64, shuffle=True, **loading), DataLoader(val, 64, **loading))
    return trainer, module


def assert_fooled_and_true(report):
    assert report.val.error < 0.3, "the mistake must be one that flatters the model"
    assert min(bound.value for bound in report.bounds.values()) >= 0.5
    assert "overlap" in report.findings


def price(report):
    return report.bounds["certified/holdout_error"].details["ln(candidates)"]


def test_oversampling_before_the_split():
    x, y = coins(100, 0)[torch.randperm(400) % 100]
    _, module = memorize(callback := certifying(), TensorDataset(x[:300], y[:300]), TensorDataset(x[300:], y[300:]))
    assert_fooled_and_true(callback.report)
    start = callback.state_dict()["start"]
    assert_fooled_and_true(
        generalization_report(module, (x[:300], y[:300]), (x[300:], y[300:]), start=start, classes={})
    )


@pytest.mark.parametrize("by", ["subsets", "samplers", "training on all"])
def test_an_augmented_and_a_plain_dataset_split_twice(by):
    augmented = Transformed(coins(200, 0), lambda x: x + 0.01 * torch.randn(20))
    plain = Transformed(coins(200, 0), torch.clone)
    train_rows, val_rows = torch.randperm(200)[:160].tolist(), torch.randperm(200)[:60].tolist()
    train = DataLoader(augmented if by == "training on all" else Subset(augmented, train_rows), 64)
    val = DataLoader(Subset(plain, val_rows), 64)
    if by == "samplers":
        train = DataLoader(augmented, 64, sampler=SubsetRandomSampler(train_rows))
        val = DataLoader(plain, 64, sampler=SubsetRandomSampler(val_rows))
    make_trainer([callback := certifying()], max_epochs=20, check_val_every_n_epoch=20).fit(Memorizer(), train, val)
    assert_fooled_and_true(callback.report)
    assert callback.report.overlap == (60 if by == "training on all" else len({*train_rows} & {*val_rows}))


@pytest.mark.parametrize("how", ["resume", "second fit", "validate", "validate from a checkpoint"])
def test_a_new_split(how):
    rows = coins(200, 0)
    trainer, module = memorize(callback := certifying(), *random_split(rows, [160, 40]))
    trainer.save_checkpoint("saved.ckpt")
    x, y = rows[torch.randperm(200)]  # in a new dataset, so that only the content tells
    train, val = DataLoader(TensorDataset(x[:100], y[:100]), 64), DataLoader(TensorDataset(x[100:], y[100:]), 64)
    if how == "resume":
        make_trainer([callback := certifying()], max_epochs=21).fit(Memorizer(), train, val, ckpt_path="saved.ckpt")
    elif how == "second fit":
        make_trainer([callback], max_epochs=1).fit(module, train, val)
    elif how == "validate":
        trainer.validate(module, val, verbose=False)
    else:
        make_trainer([callback := certifying()]).validate(Memorizer(), val, ckpt_path="saved.ckpt", verbose=False)
    assert_fooled_and_true(callback.report)


class OnObjects(Memorizer):
    def training_step(self, batch):
        return F.cross_entropy(self(batch.x), batch.y)


class OnMappings(Memorizer):
    def training_step(self, batch):
        return F.cross_entropy(self(torch.stack([batch[f"column {i}"] for i in range(20)], 1)), batch["label"])


class OnPacked(Memorizer):
    def forward(self, x):
        return self.net(F.pad(nn.utils.rnn.pad_packed_sequence(x, True, total_length=3)[0][..., 0], (0, 17)))


class OnTokens(Memorizer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 20)

    def training_step(self, batch):
        pooled = (self.words(batch["input_ids"]) * batch["attention_mask"][..., None]).sum(1)
        return F.cross_entropy(self(pooled), batch["labels"])


def with_ids(rows):
    x, y = default_collate(rows)
    ids = {"id": torch.randint(10**9, y.shape), "path": [f"{torch.rand(()):.9f}" for _ in y]}
    return ids | {f"column {i}": column for i, column in enumerate(x.T)} | {"label": y}


def padded_on_the_left(rows):
    x, y = default_collate(rows)
    tokens = (x.abs() * 1e4).long() % 499
    mask = (torch.arange(20) >= 8 + tokens[:, :1] % 8).long()
    first = int(torch.randint(8, ()))
    return {"input_ids": tokens.where(mask > 0, 499)[:, first:], "attention_mask": mask[:, first:], "labels": y}


@pytest.mark.parametrize(
    ("shape", "collate"),
    [(OnObjects, Holder), (OnMappings, with_ids), (OnPacked, packed), (OnTokens, padded_on_the_left)],
)
def test_any_batch_type(shape, collate):
    train = coins(100, 0)
    memorize(
        callback := certifying(), train, TensorDataset(*train[torch.randperm(100)[:70]]), shape(), collate_fn=collate
    )
    assert callback.report.overlap == 70
    assert_fooled_and_true(callback.report)


@pytest.mark.parametrize("as_stream", [False, True])
def test_repeats_and_unlabelled_rows_are_no_fresh_examples(as_stream):
    module = Memorizer()
    x = torch.randn(1000, 20)
    y = module(x).argmax(1)  # five rows that it happens to get right
    rows = [(x[i % 5], y[i % 5]) for i in range(500)] + [(row, torch.tensor(-100)) for row in x[500:]]
    val = DataLoader(projects.Stream(rows) if as_stream else rows, 250)
    make_trainer([callback := certifying()]).validate(module, val, verbose=False)
    assert callback.report.val.error == 0
    assert [(bound.n, bound.value > 0.5) for bound in callback.report.bounds.values()] == [(5, True)] * 2


def test_rows_that_a_loader_drops_count_as_errors():
    module, val = Memorizer(), signal(100, 1)
    make_trainer([callback := certifying()]).validate(module, DataLoader(val, 64, drop_last=True), verbose=False)
    errors = int((module(val.tensors[0]).argmax(1) != val.tensors[1])[:64].sum()) + 36
    assert callback.report.bounds["certified/holdout_error"].terms["held-out error"] == pytest.approx(errors / 100)


def test_one_duplicate_costs_one_error():
    train, val = signal(300, 0), signal(400, 1)
    memorize(clean := certifying(), train, val)
    torch.manual_seed(0)
    leaky = TensorDataset(*(torch.cat([part, own[:1]]) for part, own in zip(val.tensors, train.tensors, strict=True)))
    memorize(callback := certifying(), train, leaky)
    errors = round(clean.report.val.error * 400) + 1
    expected = stats.beta.isf(0.05 * 0.96 * 0.98, errors + 1, 401 - errors)
    assert callback.report.bounds["certified/holdout_error"].value == pytest.approx(expected)
    assert expected < 0.1


def test_rows_that_recur_by_nature_get_a_useful_certificate_once_that_is_stated():
    def discrete(n, seed):
        x = coins(n, seed).tensors[0].sign() * (torch.arange(20) < 3)
        return TensorDataset(x, (x.sum(1) > 0).long())

    memorize(callback := certifying(rows_recur=True), discrete(200, 0), discrete(300, 1))
    bound = callback.report.bounds["certified/holdout_error"]
    assert (callback.report.n, bound.n, bound.value < 0.02) == (200, 300, True)
    assert any("separate draws" in assumption for assumption in bound.assumptions)


def test_different_datasets_of_one_length_and_a_fresh_model_for_each_fold_are_no_overlap():
    memorize(callback := certifying(), Subset(signal(200, 0), range(100)), Subset(signal(200, 1), range(100)))
    assert callback.report.overlap == 0
    memorize(callback, Subset(signal(200, 1), range(100)), Subset(signal(200, 0), range(100)))
    assert callback.report.overlap == 0


def error_of(state, data):
    module = Memorizer()
    module.load_state_dict(state)
    return float((module(data.tensors[0]).argmax(1) != data.tensors[1]).float().mean())


class Forgetful(Memorizer):
    def on_train_epoch_end(self):
        self.net[2].weight.data.normal_()


@pytest.mark.parametrize("how", ["pruning", "the module's hook", "saving between checks"])
def test_a_checkpoint_never_carries_the_certificate_of_other_weights(how):
    val = signal(500, 1)
    saver = ModelCheckpoint(
        "saved", monitor=TAG, save_top_k=-1, every_n_train_steps=5 if how.startswith("saving") else None
    )
    pruning = [ModelPruning("l1_unstructured", amount=0.7, parameter_names=["weight"])] if how == "pruning" else []
    module = Forgetful() if how == "the module's hook" else Memorizer()
    trainer = make_trainer([callback := certifying(), *pruning, saver], enable_checkpointing=True)
    trainer.fit(module, DataLoader(signal(500, 0), 64), DataLoader(val, 64))
    assert saver.best_k_models
    for path, certificate in saver.best_k_models.items():
        assert certificate > error_of(torch.load(path)["state_dict"], val)
        assert certificate == 1 or not how.startswith("saving")
    assert callback.report.checksum == weights_checksum(module)
    assert callback.report.val.error == pytest.approx(error_of(module.state_dict(), val))


def test_the_closing_report_is_about_the_weights_that_fit_returns():
    module, val = Memorizer(), coins(300, 1)
    trainer = make_trainer([callback := certifying(), recorder := Recorder()], max_epochs=3, check_val_every_n_epoch=2)
    trainer.fit(module, DataLoader(coins(200, 0), 64), DataLoader(val, 64))
    bound = callback.report.bounds["certified/holdout_error"]
    assert (bound.step, bound.checksum) == (12, weights_checksum(module))
    assert callback.report.val.error == pytest.approx(error_of(module.state_dict(), val))
    assert projects.logged(trainer)[TAG] == pytest.approx(bound.value)
    assert recorder.rounds[-1]["risk/val"] != pytest.approx(callback.report.val.loss)


def test_a_hook_that_writes_to_its_output_is_part_of_the_model():
    def favour_class_one(layer, inputs, output):
        output[:, 1] += 100

    _, module = memorize(callback := certifying(), signal(200, 0), signal(100, 1))
    module.net.register_forward_hook(favour_class_one)
    report = generalization_report(
        module, signal(200, 0), signal(500, 1), start=callback.state_dict()["start"], classes={}
    )
    assert report.val.error == pytest.approx(float((signal(500, 1).tensors[1] == 0).float().mean()))


def test_going_back_to_the_best_weights():
    model = nn.Linear(100, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    monitor = Monitor(model, optimizer, checks=300, classes={})
    val = coins(100, 1, 100).tensors
    best, reports = (1.0, None), []
    for x, y in monitor.watch(DataLoader(coins(300 * 16, 0, 100), 16)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        reports.append(monitor.check(val))
        if reports[-1].val.loss < best[0]:
            best = (reports[-1].val.loss, copy.deepcopy(model.state_dict()))
        model.load_state_dict(best[1])
    assert reports[-1].val.error < 0.25
    assert min(report.bounds["certified/holdout_error"].value for report in reports) >= 0.5


def test_a_second_fit_pays_for_the_moment_of_an_early_stop():
    def second_fit(first_callbacks, epochs):
        module, callback = Memorizer(), certifying()
        data = DataLoader(coins(100, 0), 64), DataLoader(coins(100, 1), 64)
        first = make_trainer([callback, *first_callbacks], max_epochs=epochs)
        first.fit(module, *data)
        make_trainer([callback], max_epochs=1).fit(module, *data)
        return first.current_epoch, price(callback.report)

    stopped_at, after_a_stop = second_fit([EarlyStopping("val_loss", patience=1)], 50)
    _, after_the_plan = second_fit([], 50)
    assert stopped_at < 50
    assert after_a_stop > after_the_plan + torch.tensor(50.0).log()


def test_a_checkpoint_with_weights_alone_pays_for_every_step():
    trainer, _ = memorize(certifying(), coins(200, 0), coins(100, 1))
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    val = DataLoader(coins(100, 1), 64)
    make_trainer([callback := certifying()]).validate(Memorizer(), val, ckpt_path="weights.ckpt", verbose=False)
    assert price(callback.report) > torch.tensor(80.0 * 81).log()
    assert any("not recorded" in each for each in callback.report.bounds["certified/holdout_error"].assumptions)


def test_a_plateau_scheduler_counts_its_own_decisions_beside_another_change_of_the_rate():
    class Both(Memorizer):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.99)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

        def on_train_batch_start(self, batch, batch_idx):
            self.optimizers().param_groups[0]["lr"] *= 0.99

    make_trainer([callback := certifying()], max_epochs=10).fit(
        Both(), *(DataLoader(coins(100, s), 64) for s in (0, 1))
    )
    confidence = callback.state_dict()["confidence"]
    assert (confidence["decisions"], confidence["reductions"], confidence["rate_changes"]) == (9, 4, 0)


@pytest.mark.parametrize("how", ["plateau", "by hand", "cosine"])
def test_a_plain_loop_pays_for_rates_that_the_validation_set_could_have_chosen(how):
    model = nn.Linear(20, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor = Monitor(model, optimizer, checks=6, classes={})
    if how == "plateau":
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.99)
    elif how == "cosine":
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for epoch in range(6):
        for x, y in monitor.watch(DataLoader(coins(64, 0), 32)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        report = monitor.check(coins(50, 1))
        if how == "by hand":
            optimizer.param_groups[0]["lr"] /= 2 if epoch == 2 else 1
        else:
            scheduler.step(*[report.val.loss] * (how == "plateau"))
    # Two reductions in five decisions; one change after one of six checks, from a hundredth of the share.
    factor = {"plateau": 10 * 3 * 4 / 0.98, "by hand": 6 * 2 * 3 / 0.01, "cosine": 1 / 0.98}[how]
    assert price(report) == pytest.approx(float(torch.tensor(6 / 0.96 * factor).log()))
