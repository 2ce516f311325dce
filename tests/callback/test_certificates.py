"""The callback's certificates pay for every use of the validation set, and are withheld when a condition fails."""

import itertools
import math

import pytest
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from rademacher_torch import RademacherCallback
from rademacher_torch.functional import certify
from tests.callback import projects
from tests.callback.projects import BATCH, TRAIN, VAL, Plain, fit, loaders, logged

TRAIN_SET, VAL_SET = Plain.dataset(TRAIN, 1), Plain.dataset(VAL, 2)


def binomial_limit(module, delta):
    errors = int((module.eval()(VAL_SET.tensors[0]).argmax(1) != VAL_SET.tensors[1]).sum())
    return pytest.approx(stats.beta.isf(delta, errors + 1, VAL - errors), abs=1e-6)


def planned_share(checks):
    """A twenty-fifth of delta is the reserve, and a fiftieth of each share is for what may branch off."""
    return 0.96 / checks * 0.98


@pytest.mark.parametrize(
    ("settings", "checks"),
    [
        ({"max_epochs": 5}, 5),
        ({"max_epochs": 3, "val_check_interval": 2}, 9),
        ({"max_epochs": 6, "check_val_every_n_epoch": 3}, 2),
        ({"max_epochs": -1, "max_steps": 20, "check_val_every_n_epoch": None, "val_check_interval": 4}, 5),
        ({"max_epochs": -1, "max_steps": 6, "accumulate_grad_batches": 2}, 2),
    ],
)
def test_planned_checks_of_c_candidates_take_equal_shares_of_delta(settings, checks):
    trainer, module = fit([RademacherCallback(classes={}, candidates=7), recorder := projects.Recorder()], **settings)
    assert len(recorder.rounds) == checks
    assert logged(trainer)["bound/certified/holdout_error"] == binomial_limit(module, 0.05 * planned_share(checks) / 7)


def test_a_plateau_scheduler_is_paid_for():
    class Rates(projects.L.Callback):
        seen = []

        def on_train_epoch_start(self, trainer, module):
            self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])

    trainer, module = fit([RademacherCallback(classes={}), Rates()], projects.Plateau, max_epochs=6)
    r = sum(later < earlier for earlier, later in itertools.pairwise(Rates.seen))
    assert r > 0
    delta = 0.05 * planned_share(6) / (math.comb(5, r) * (r + 1) * (r + 2))
    assert logged(trainer)["bound/certified/holdout_error"] == binomial_limit(module, delta)


@pytest.mark.parametrize(
    ("val", "settings", "reason"),
    [
        (lambda: DataLoader(VAL_SET, BATCH, sampler=WeightedRandomSampler(range(1, VAL + 1), VAL)), {}, "weights"),
        (lambda: DataLoader(VAL_SET, BATCH), {"limit_val_batches": 2}, "Only part"),
        (lambda: DataLoader(projects.Stream(VAL_SET), BATCH), {"limit_val_batches": 2}, "Only part"),
    ],
)
def test_withheld_with_the_reason(val, settings, reason):
    with pytest.warns(UserWarning, match=reason):
        trainer, _ = fit(
            [callback := RademacherCallback(classes={})], data=(DataLoader(TRAIN_SET, BATCH), val()), **settings
        )
    assert not [tag for tag in logged(trainer) if "certified" in tag]
    assert reason in callback.report.withheld["certified/holdout_error"]


class Linear(Plain):
    def build(self):
        return nn.Linear(6, 3)


def test_the_norm_certificate_on_request():
    train = Plain.dataset(3000, 1)
    trainer, module = fit(
        [RademacherCallback(classes={}, certify=True)], Linear, (DataLoader(train, 100), loaders()[1])
    )
    assert logged(trainer)["bound/certified/norm_error"] == pytest.approx(certify(module, train).value, abs=1e-3)
    assert logged(trainer)["bound/certified/norm_error"] < 1


def test_the_norm_certificate_needs_no_validation_loader():
    train = Plain.dataset(3000, 1)
    trainer, module = fit([callback := RademacherCallback(certify=True)], Linear, (DataLoader(train, 100), None))
    assert logged(trainer)["bound/certified/norm_error"] == pytest.approx(certify(module, train).value, abs=1e-3)
    assert "training set" in callback.report.findings["promise"]


def test_augmented_rows_withhold_it():
    train = DataLoader(projects.Augmented(TRAIN_SET), BATCH)
    with pytest.warns(UserWarning, match="change from pass to pass"):
        fit([callback := RademacherCallback(classes={}, certify=True)], Linear, (train, loaders()[1]))
    assert "certified/norm_error" in callback.report.withheld


def test_batchnorm_drifting_in_a_frozen_trunk_withholds_it():
    class Probe(Plain):
        def build(self):
            net = projects.mlp()
            net[:2].requires_grad_(False)
            return net

    with pytest.warns(UserWarning, match="frozen tensors differ"):
        trainer, _ = fit([RademacherCallback(classes={}, certify=True, start_independent=True)], Probe)
    assert "bound/certified/norm_error" not in logged(trainer)
