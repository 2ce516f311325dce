"""The callback's certificates pay for every use of the validation set, and are withheld when a condition fails."""

import itertools
import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from rademacher_torch import RademacherCallback
from rademacher_torch.bounds import holdout_error_bound
from rademacher_torch.callback.selection import Selection
from rademacher_torch.functional import certify
from tests.callback import projects
from tests.callback.projects import BATCH, TRAIN, VAL, Plain, fit, loaders, logged

TRAIN_SET, VAL_SET = Plain.dataset(TRAIN, 1), Plain.dataset(VAL, 2)


def binomial_limit(module, delta):
    errors = int((module.eval()(VAL_SET.tensors[0]).argmax(1) != VAL_SET.tensors[1]).sum())
    return pytest.approx(stats.beta.isf(delta, errors + 1, VAL - errors), abs=1e-6)


def test_check_t_of_c_candidates_takes_its_share_of_delta():
    trainer, module = fit([RademacherCallback(classes={}, candidates=7)], max_epochs=5)
    assert logged(trainer)["bound/certified/holdout_error"] == binomial_limit(module, 0.05 / (5 * 6) / 7)


def test_a_plateau_scheduler_is_paid_for():
    class Rates(projects.L.Callback):
        seen = []

        def on_train_epoch_start(self, trainer, module):
            self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])

    trainer, module = fit([RademacherCallback(classes={}), Rates()], projects.Plateau, max_epochs=6)
    r = sum(later < earlier for earlier, later in itertools.pairwise(Rates.seen))
    assert r > 0
    delta = 0.05 / (6 * 7) / (math.comb(5, r) * (r + 1) * (r + 2))
    assert logged(trainer)["bound/certified/holdout_error"] == binomial_limit(module, delta)


@pytest.mark.parametrize(("n", "risk"), [(200, 0.5), (8, 0.3)])
def test_the_best_of_100_checkpoints_is_covered_and_an_unpaid_choice_is_caught(n, risk):
    errors = stats.binom.rvs(n, risk, size=(1000, 100), random_state=0)
    paid = [
        holdout_error_bound(int(row.min()), n, 0.05, Selection(int(row.argmin()) + 1).log_candidates())
        for row in errors
    ]
    unpaid = [holdout_error_bound(int(row.min()), n, 0.05, 0.0) for row in errors]
    assert sum(bound.value < risk for bound in paid) <= 50
    assert n == 8 or sum(bound.value < risk for bound in unpaid) > 500


def copied_rows():
    x, y = (torch.cat([val, train[:3]]) for val, train in zip(VAL_SET.tensors, TRAIN_SET.tensors, strict=True))
    return DataLoader(TensorDataset(x, y), BATCH)


@pytest.mark.parametrize(
    ("val", "settings", "reason"),
    [
        (lambda: DataLoader(Subset(TRAIN_SET, range(20)), BATCH), {}, "training examples too"),
        (copied_rows, {}, "At least 3 "),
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


def test_discrete_data_that_repeats_by_chance_is_no_overlap():
    data = [DataLoader(TensorDataset(d.tensors[0].sign(), d.tensors[1]), BATCH) for d in (TRAIN_SET, VAL_SET)]
    trainer, _ = fit([RademacherCallback(classes={})], data=data)
    assert "bound/certified/holdout_error" in logged(trainer)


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


def test_batchnorm_drifting_in_a_frozen_trunk_withholds_it():
    class Probe(Plain):
        def build(self):
            net = projects.mlp()
            net[:2].requires_grad_(False)
            return net

    with pytest.warns(UserWarning, match="frozen tensors differ"):
        trainer, _ = fit([RademacherCallback(classes={}, certify=True, start_independent=True)], Probe)
    assert "bound/certified/norm_error" not in logged(trainer)
