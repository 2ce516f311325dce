"""Training is bit-identical with and without the callback, and what it logs matches an independent computation."""

import math

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from scipy import stats
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, WeightedRandomSampler

from rademacher_torch import LinearizedClass, ModelClass, OptimizerClass, RademacherCallback
from tests.callback import projects
from tests.callback.projects import BATCH, TRAIN, VAL, Plain, fit, loaders, logged, true_loss

TRAIN_SET, VAL_SET = Plain.dataset(TRAIN, 1), Plain.dataset(VAL, 2)
QUICK = {"optimizer": OptimizerClass}
ALL = QUICK | {"fitted": ModelClass.around, "linearized": LinearizedClass}


def run_twice(shape=Plain, data=lambda: None, extra=list, options=None, settings=dict, classes=QUICK):
    without = projects.everything_training_touches(*fit(extra(), shape, data(), **settings()))
    callback = RademacherCallback(classes, **(shape.options if options is None else options))
    trainer, module = fit([*extra(), callback], shape, data(), **settings())
    projects.assert_identical(projects.everything_training_touches(trainer, module), without)
    assert callback.report is not None
    return callback, logged(trainer), module


def check_bound(name, complexity, report, scalars):
    terms = report.bounds[f"estimated/{name}"].terms
    confidence = math.sqrt(math.log(20) / (2 * report.n))
    if name == "fitted":
        sizes = ((2, complexity.examples), (1, report.n))
        confidence = sum(factor * math.sqrt(math.log(40) / (2 * size)) for factor, size in sizes)
    if name == "optimizer":
        # The standard error of the estimate plus the drift is one to two times that of the estimate.
        assert 1 <= (terms["confidence"] - confidence) / (stats.norm.isf(0.05) * 2 * complexity.stderr) <= 2
        confidence = terms["confidence"] + terms["drift of the replica"]
        assert complexity.value == pytest.approx(max(sum(report.batches[name]) / len(report.batches[name]), 0))
    expected = scalars["risk/train"] + 2 * scalars[f"rademacher/{name}"] + terms.get("gap at the start", 0) + confidence
    assert scalars[f"bound/estimated/{name}"] == pytest.approx(min(1, expected), abs=1e-5)


def check_numbers(callback, scalars, module, train, val, tolerance=1e-5):
    assert scalars["risk/train"] == pytest.approx(true_loss(module, train), abs=tolerance)
    assert scalars["risk/val"] == pytest.approx(true_loss(module, val), abs=tolerance)
    assert callback.report.n == len(train)
    assert scalars["risk/gap"] == pytest.approx(scalars["risk/val"] - scalars["risk/train"], abs=1e-6)
    report = callback.report
    assert not [reason for reason in report.withheld.values() if "failed" in reason]
    for name, complexity in report.complexities.items():
        if complexity.converged:
            check_bound(name, complexity, report, scalars)
    assert scalars["risk/val"] < scalars["bound/certified/holdout_loss"] <= 1


@pytest.mark.parametrize("shape", projects.SHAPES, ids=lambda shape: shape.__name__)
def test_model_shapes(shape):
    callback, scalars, module = run_twice(shape, classes=ALL)
    assert all(callback.report.complexities[name].converged for name in ("optimizer", "linearized"))
    assert callback.report.batches.keys() >= {"optimizer", "linearized"}
    assert "fitted" in callback.report.complexities
    assert callback.report.memorization is not None
    check_numbers(callback, scalars, module, shape.dataset(TRAIN, 1), shape.dataset(VAL, 2))


SETTINGS = {
    "float64": ({"precision": "64-true"}, 1e-5),
    "bfloat16": ({"precision": "bf16-true"}, 5e-3),
    "bfloat16 mixed": ({"precision": "bf16-mixed"}, 1e-2),
    "float16": ({"precision": "16-true"}, 5e-3),
    "mid-epoch with accumulation": ({"val_check_interval": 3, "accumulate_grad_batches": 2}, 1e-5),
    "no sanity check": ({"num_sanity_val_steps": 0}, 1e-5),
    "every second epoch": ({"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}, 1e-5),
    "reloaded": ({"reload_dataloaders_every_n_epochs": 1, "gradient_clip_val": 0.1}, 1e-5),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_trainer_settings(name):
    settings, tolerance = SETTINGS[name]
    classes = ALL if "precision" in settings else QUICK
    check_numbers(*run_twice(settings=lambda: settings, classes=classes), TRAIN_SET, VAL_SET, tolerance)


def test_lazy_layers_without_a_sanity_check():
    check_numbers(*run_twice(projects.Lazy, settings=lambda: {"num_sanity_val_steps": 0}), TRAIN_SET, VAL_SET)


EVEN, FIRST_80 = list(range(0, TRAIN, 2)), Subset(TRAIN_SET, range(80))
TRAINING_DATA = {
    "subset": (lambda: DataLoader(Subset(TRAIN_SET, EVEN), BATCH, shuffle=True), Subset(TRAIN_SET, EVEN)),
    "subset sampler": (
        lambda: DataLoader(TRAIN_SET, BATCH, sampler=SubsetRandomSampler(EVEN)),
        Subset(TRAIN_SET, EVEN),
    ),
    "dropped tail": (lambda: DataLoader(TRAIN_SET, 40, drop_last=True), FIRST_80),
    "iterable": (lambda: DataLoader(projects.Stream(TRAIN_SET), BATCH), TRAIN_SET),
    "augmented": (lambda: DataLoader(projects.Augmented(TRAIN_SET), BATCH, shuffle=True), TRAIN_SET),
    "persistent workers": (
        lambda: DataLoader(projects.Augmented(TRAIN_SET), BATCH, shuffle=True, num_workers=1, persistent_workers=True),
        TRAIN_SET,
    ),
}


@pytest.mark.parametrize("name", TRAINING_DATA)
def test_training_data(name):
    make, seen = TRAINING_DATA[name]
    mid_epoch = {"val_check_interval": 3} if name == "persistent workers" else {}
    check_numbers(*run_twice(data=lambda: (make(), loaders()[1]), settings=lambda: mid_epoch), seen, VAL_SET, 1e-4)


class Remembering(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        rows = (batch[0][:, None] == TRAIN_SET.tensors[0]).all(2).nonzero()[:, 1]
        self.reached = getattr(self, "reached", set()) | set(rows.tolist())


class NumpyBatches:
    """No length, and arrays for batches."""

    def __iter__(self):
        return iter(torch.randperm(TRAIN).view(-1, BATCH).numpy())


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": BATCH, "shuffle": True},
        {"batch_size": BATCH, "sampler": WeightedRandomSampler(range(1, TRAIN + 1), 192)},
        {"batch_size": BATCH, "sampler": range(90, 0, -1)},
        {"batch_sampler": NumpyBatches()},
    ],
)
def test_n_counts_the_rows_that_training_reached(options):
    data = lambda: (DataLoader(TRAIN_SET, **options), loaders()[1])  # noqa: E731
    callback, scalars, module = run_twice(Remembering, data, settings=lambda: {"limit_train_batches": 3})
    assert len(module.reached) < TRAIN
    check_numbers(callback, scalars, module, Subset(TRAIN_SET, sorted(module.reached)), VAL_SET)


def test_training_limited_to_its_first_batches():
    data = lambda: (DataLoader(TRAIN_SET, BATCH), loaders()[1])  # noqa: E731
    check_numbers(*run_twice(data=data, settings=lambda: {"limit_train_batches": 5}), FIRST_80, VAL_SET)


def test_iterable_validation_data():
    check_numbers(
        *run_twice(data=lambda: (loaders()[0], DataLoader(projects.Stream(VAL_SET), BATCH))), TRAIN_SET, VAL_SET
    )


class TwoSources(Plain):
    def training_step(self, batch, batch_idx):
        return self.losses(batch["labelled"]).mean() + 0.1 * self(batch["extra"][0]).square().mean()


def combined():
    parts = {"labelled": loaders()[0], "extra": DataLoader(Plain.dataset(32, 5), BATCH)}
    return CombinedLoader(parts, "max_size_cycle"), loaders()[1]


def test_combined_loader():
    check_numbers(*run_twice(TwoSources, combined, options={"train_data": TRAIN_SET}), TRAIN_SET, VAL_SET)
    with pytest.raises(ValueError, match="train_data=loader"):
        fit([RademacherCallback()], TwoSources, combined())


def test_several_validation_loaders():
    other = Plain.dataset(24, 7)
    callback, scalars, module = run_twice(data=lambda: (loaders()[0], [loaders()[1], DataLoader(other, 7)]))
    check_numbers(callback, scalars, module, TRAIN_SET, VAL_SET)
    assert scalars["risk/val_dataloader_idx_1"] == pytest.approx(true_loss(module, other), abs=1e-5)
    assert scalars["bound/certified/holdout_loss_dataloader_idx_1"] > true_loss(module, other)


@pytest.mark.skipif(not hasattr(L.callbacks, "WeightAveraging"), reason="Lightning 2.6 added it")
def test_weight_averaging_listed_first():
    averaging = lambda: [L.callbacks.WeightAveraging()]  # noqa: E731
    check_numbers(*run_twice(extra=averaging), TRAIN_SET, VAL_SET)  # the module ends with the averaged weights


def test_two_callbacks_and_several_loggers():
    second = lambda: [RademacherCallback({}, prefix="strict", delta=0.001)]  # noqa: E731
    loggers = lambda: {"logger": [CSVLogger("csv"), TensorBoardLogger("events")]}  # noqa: E731
    callback, scalars, module = run_twice(extra=second, settings=loggers)
    check_numbers(callback, scalars, module, TRAIN_SET, VAL_SET)
    assert scalars["strict/risk/val"] == scalars["risk/val"]
    assert scalars["strict/bound/certified/holdout_loss"] > scalars["bound/certified/holdout_loss"]
    with open("csv/lightning_logs/version_1/metrics.csv") as file:
        assert set(scalars) <= set(file.readline().strip().split(","))


def test_the_other_namespace():
    class Standalone(projects.Steps, pytorch_lightning.LightningModule):
        pass

    check_numbers(*run_twice(Standalone, settings=lambda: {"namespace": pytorch_lightning}), TRAIN_SET, VAL_SET)


def test_a_compiled_module():
    class Silent(Plain):
        def validation_step(self, batch, batch_idx):  # older versions of torch cannot compile self.log
            return self.losses(batch).mean()

    def compiled():
        return torch.compile(Silent(), backend="eager")

    compiled.options, compiled.dataset = {}, Plain.dataset
    callback, scalars, module = run_twice(compiled)
    check_numbers(callback, scalars, module._orig_mod, TRAIN_SET, VAL_SET)


def test_fast_dev_run():
    callback, scalars, module = run_twice(settings=lambda: {"fast_dev_run": True})
    assert scalars["risk/val"] == pytest.approx(true_loss(module, Subset(VAL_SET, range(BATCH))), abs=1e-5)
    assert "Only part" in callback.report.withheld["certified/holdout_error"]


def test_validate_alone_logs_what_needs_no_start():
    module, trainer = Plain(), projects.make_trainer([RademacherCallback()])
    (scalars,) = trainer.validate(module, loaders()[1], verbose=False)
    errors = int((module.eval()(VAL_SET.tensors[0]).argmax(1) != VAL_SET.tensors[1]).sum())
    certificates = {"bound/certified/holdout_loss", "bound/certified/holdout_error"}
    assert set(scalars) == {"val_loss", "risk/val", "error/val", *certificates}
    expected = stats.beta.isf(0.05 / 2 * 0.98, errors + 1, VAL - errors)
    assert scalars["bound/certified/holdout_error"] == pytest.approx(expected)


def test_validate_in_inference_mode_with_a_start():
    L.seed_everything(0, verbose=False)
    callback = RademacherCallback(ALL, start=Plain().state_dict(), train_data=TRAIN_SET.tensors)
    _, module = fit()
    trainer = projects.make_trainer([callback])
    trainer.validate(module, loaders()[1], verbose=False)
    check_numbers(callback, logged(trainer), module, TRAIN_SET, VAL_SET)


def test_validate_after_fit_and_before_it():
    callback, module = RademacherCallback(), Plain()
    trainer = projects.make_trainer([callback])
    trainer.validate(module, loaders()[1], verbose=False)
    trainer.fit(module, *loaders())
    trainer.validate(module, loaders()[1], verbose=False)
    check_numbers(callback, logged(trainer), module, TRAIN_SET, VAL_SET)


def test_lightning_cli_reads_yaml(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    (tmp_path / "config.yaml").write_text(
        "trainer:\n  max_epochs: 1\n  logger: false\n  accelerator: cpu\n  callbacks:\n"
        "  - class_path: rademacher_torch.RademacherCallback\n    init_args:\n      delta: 0.01\n"
        "      classes: {linearized: rademacher_torch.LinearizedClass}\n"
        "      loss: {class_path: rademacher_torch.losses.Ramp, init_args: {margin: 2.0}}\n"
    )
    monkeypatch.setattr("sys.argv", ["train.py"])
    cli = LightningCLI(Plain, args=["--config", "config.yaml"], run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, *loaders())
    logits, labels = cli.model.eval()(VAL_SET.tensors[0]).detach(), VAL_SET.tensors[1]
    margins = logits[range(VAL), labels] - logits.scatter(1, labels[:, None], -1e9).amax(1)
    assert logged(cli.trainer)["risk/val"] == pytest.approx(float((1 - margins / 2).clamp(0, 1).mean()), abs=1e-5)
