"""The optimizer fit against a closed form, and against the true gap of runs that train in many ways."""

import math

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rademacher_torch import Monitor, OptimizerClass, RademacherCallback, RademacherComplexity
from tests.callback import projects
from tests.callback.projects import Recorder, soft_error

QUICK = {"optimizer": OptimizerClass}
N, VAL, BATCH = 512, 1024, 32


def own_ids(first, count):
    return TensorDataset(torch.arange(first, first + count)[:, None], torch.randint(2, (count,)))


class Table(L.LightningModule):
    """One logit for each example. Under plain SGD its margin follows ``margin += rate / batch * sigmoid(-margin)``."""

    loss_options = {}

    def __init__(self, **options):
        super().__init__()
        self.net = nn.EmbeddingBag.from_pretrained(torch.zeros(N + VAL, 1), freeze=False, mode="sum")
        self.options = {"lr": 8.0} | options

    def forward(self, x):
        return self.net(x)[:, 0]

    def training_step(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1].float(), **self.loss_options)

    def validation_step(self, batch):
        F.binary_cross_entropy_with_logits(self(batch[0]), batch[1].float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **self.options)


def run(module, train, val, callback=None, val_batch=BATCH, extra=(), **settings):
    callback = callback or RademacherCallback(QUICK, verbose=False)
    trainer = projects.make_trainer([callback, *extra], **{"max_epochs": 3} | settings)
    trainer.fit(module, DataLoader(train, BATCH, shuffle=True), DataLoader(val, val_batch))
    return callback.report


def test_the_closed_form_of_a_table():
    report = run(Table(), own_ids(0, N), own_ids(N, VAL))
    margin = 0.0
    for _ in range(3):
        margin += 8.0 / BATCH / (1 + math.exp(margin))
    gap = 0.5 - 1 / (1 + math.exp(margin))
    assert report.scalars()["risk/gap"] == pytest.approx(gap, rel=1e-5)
    assert 2 * report.complexities["optimizer"].value == pytest.approx(gap, rel=1e-4)
    assert report.batches["optimizer"] == pytest.approx([gap / 2] * (VAL // BATCH), rel=1e-4)
    assert report.scalars()["rademacher/noise_fit"] == pytest.approx(gap, rel=1e-4)
    assert report.by_layer == pytest.approx({"net": gap / 2}, rel=1e-4)


class Summed(Table):
    loss_options = {"reduction": "sum", "pos_weight": torch.tensor(3.0)}


class Scheduled(Table):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / 40))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Grouped(Table):
    def __init__(self):
        super().__init__()
        self.other = nn.EmbeddingBag.from_pretrained(torch.zeros(N + VAL, 1), freeze=False, mode="sum")

    def forward(self, x):
        return (self.net(x) + self.other(x))[:, 0]

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": self.net.parameters(), "lr": 0.1}, {"params": self.other.parameters()}], 8.0)


class UnfrozenLater(Grouped):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 1.0)


class Unfreezer(BaseFinetuning):
    def freeze_before_training(self, module):
        module.other.requires_grad_(False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.other, optimizer, lr=20.0, initial_denom_lr=1.0)


def with_optimizer(kind, **options):
    return lambda: type("Other", (Table,), {"configure_optimizers": lambda self: kind(self.parameters(), **options)})()


WAYS = {
    "momentum": (lambda: Table(lr=1.0, momentum=0.8), {}, 0.15),
    "weight decay": (lambda: Table(weight_decay=2e-3), {}, 0.2),
    "the step's own loss": (lambda: Summed(lr=0.1), {}, 0.05),
    "a schedule that ends at zero": (Scheduled, {}, 0.02),
    "parameter groups": (Grouped, {}, 0.01),
    "a layer unfrozen later": (UnfrozenLater, {"extra": [Unfreezer()]}, 0.01),
    "accumulation": (Table, {"accumulate_grad_batches": 4}, 0.01),
    "clipping": (Table, {"gradient_clip_val": 0.02}, 0.05),
    "clipping by value": (Table, {"gradient_clip_val": 0.004, "gradient_clip_algorithm": "value"}, 0.01),
    "mixed precision": (Table, {"precision": "bf16-mixed"}, 0.02),
    "checks in mid-epoch": (Table, {"val_check_interval": 0.25}, 0.05),
    "a check every third epoch": (Table, {"check_val_every_n_epoch": 3}, 0.01),
    "a single epoch, half done": (Table, {"max_steps": 8, "val_check_interval": 2}, 0.05),
    "another validation batch size": (Table, {"val_batch": 500}, 0.01),
    "Adagrad": (with_optimizer(torch.optim.Adagrad, lr=0.2), {"max_epochs": 1}, 0.01),
}


@pytest.mark.parametrize("name", WAYS)
def test_it_follows_the_real_training(name):
    build, settings, tolerance = WAYS[name]
    report = run(build(), own_ids(0, N), own_ids(N, VAL), RademacherCallback(QUICK, budget=None), **settings)
    gap = report.val.loss - report.train.loss
    assert gap > 0.015
    assert 2 * report.complexities["optimizer"].value == pytest.approx(gap, rel=tolerance)
    assert report.bounds["estimated/optimizer"].value > report.val.loss
    assert "shift" not in report.findings


def test_rare_ids_under_adam_are_not_understated():
    """The replica meets each id with an empty second moment, so its k-th step is up to sqrt(k) times too long."""
    module = with_optimizer(torch.optim.Adam, lr=0.03)()
    report = run(module, own_ids(0, N), own_ids(N, VAL), RademacherCallback(QUICK, budget=None))
    gap = report.val.loss - report.train.loss
    assert 0.05 < gap <= 2 * report.complexities["optimizer"].value <= 2 * gap


def noisy(count, seed, shift=0.0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(4, (count,), generator=generator)
    x = torch.randn(count, 30, generator=generator) + 1.5 * F.one_hot(y, 30)
    return TensorDataset(x - shift * F.one_hot(y, 30), y)


class Network(L.LightningModule):
    def __init__(self, width=64, rate=3e-3):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(30, width), nn.ReLU(), nn.Linear(width, 4))
        self.rate = rate

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


def test_a_network_is_bounded_and_sorted_or_shuffled_validation_gives_the_same():
    val = noisy(VAL, 1)
    report = run(module := Network(), noisy(N, 0), val, extra=[recorder := Recorder()], max_epochs=15)
    x, y = noisy(50_000, 2).tensors
    true_loss = soft_error(module(x), y).mean().item()
    assert true_loss < report.bounds["estimated/optimizer"].value < true_loss + 0.2
    assert 2 * report.complexities["optimizer"].value == pytest.approx(true_loss - report.train.loss, rel=0.3)
    assert all("rademacher/optimizer" in scalars for scalars in recorder.rounds)
    assert report.complexities["optimizer"].examples == VAL
    assert sum(report.by_layer.values()) == pytest.approx(report.complexities["optimizer"].value)

    torch.manual_seed(0)
    by_class = TensorDataset(*val[val.tensors[1].argsort()])
    assert run(Network(), noisy(N, 0), by_class, max_epochs=15).batches["optimizer"] == pytest.approx(
        report.batches["optimizer"], abs=1e-5
    )


def test_an_optimizer_that_cannot_be_followed_costs_only_this_estimate():
    with pytest.warns(UserWarning, match="LBFGS evaluates the loss itself"):
        report = run(
            with_optimizer(torch.optim.LBFGS, max_iter=2)(), own_ids(0, 64), own_ids(N, 64), RademacherCallback()
        )
    assert report.withheld.keys() == {"estimated/optimizer"}
    assert {"certified/holdout_error", "estimated/fitted"} <= report.bounds.keys()


def test_training_before_the_monitor_is_not_taken_for_a_shift():
    module, train = Table(), own_ids(0, N)
    start = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    projects.make_trainer(max_epochs=20).fit(module, DataLoader(train, BATCH))
    report = run(module, train, own_ids(N, VAL), RademacherCallback(QUICK, start=start), max_epochs=1)
    assert report.bounds["estimated/optimizer"].terms["gap before it was followed"] > 0.2
    assert 0.5 < report.bounds["estimated/optimizer"].value < 0.6
    assert "shift" not in report.findings


def test_a_small_budget_takes_fewer_examples_and_never_exceeds_itself():
    calls = []

    def predict(model, batch):
        calls.append(len(batch[0]) * (3 if torch.is_grad_enabled() else 1))
        return model(batch[0]), batch[1]

    model = nn.Sequential(nn.Linear(30, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monitor = Monitor(model, optimizer, classes=QUICK, checks=1000, predict=predict)
    train, val = DataLoader(noisy(2048, 0), 256), DataLoader(noisy(1024, 1), 256)
    for _ in range(2):
        calls.clear()
        for x, y in monitor.watch(train):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        report = monitor.check(val)
    assert 64 <= report.complexities["optimizer"].examples < 1024
    assert sum(calls) < 0.35 * (3 * 2048 + 1024)


@pytest.mark.parametrize("in_lightning", [True, False])
def test_the_metric_follows_a_model_in_training(in_lightning):
    class Measuring(Table):
        def __init__(self):
            super().__init__()
            self.complexity = RademacherComplexity(OptimizerClass(self))

        def validation_step(self, batch):
            self.complexity(*batch)
            self.log("complexity", self.complexity)

    module, train, val = Measuring(), own_ids(0, N), own_ids(N, VAL)
    if in_lightning:
        trainer = projects.make_trainer(max_epochs=3)
        trainer.fit(module, DataLoader(train, BATCH), DataLoader(val, 128, shuffle=True))
        value = projects.logged(trainer)["complexity"]
        with pytest.warns(UserWarning, match="no training to follow"):
            [alone] = projects.make_trainer().validate(Measuring(), DataLoader(val, 128), verbose=False)
        assert math.isnan(alone["complexity"])
    else:
        optimizer = module.configure_optimizers()
        metric = RademacherComplexity(OptimizerClass(module, optimizer))
        for _ in range(3):
            for batch in DataLoader(train, BATCH):
                optimizer.zero_grad()
                module.training_step(batch).backward()
                optimizer.step()
            metric.reset()
            for batch in DataLoader(val, BATCH):
                metric(*batch)
        value = float(metric.compute())
        assert (metric.estimate().method, metric.estimate().certifiable) == ("optimizer", False)
    x, y = train.tensors
    assert 2 * value == pytest.approx(0.5 - (module(x).sigmoid() - y).abs().mean().item(), rel=1e-3)
