import json

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rademacher_torch import Monitor
from rademacher_torch.functional import weights_checksum
from tests.callback.projects import make_trainer
from tests.callback.test_false_certificates import Memorizer, certifying, coins, memorize, signal


def errors_of(module, data):
    return int((module(data.tensors[0]).argmax(1) != data.tensors[1]).sum())


def test_the_test_set_takes_all_of_delta_and_someone_else_can_recompute_it():
    trainer, module = memorize(callback := certifying(candidates=9), signal(200, 0), signal(100, 1))
    test = signal(300, 2)
    (results,) = trainer.test(module, DataLoader(test, 64), verbose=False)
    errors = errors_of(module, test)
    assert results["bound/certified/test_error"] == pytest.approx(stats.beta.isf(0.05, errors + 1, 300 - errors))
    assert results["risk/test"] < results["bound/certified/test_loss"] < 0.15

    record = json.loads(json.dumps(callback.test_report.to_dict(), allow_nan=False))
    bound = record["bounds"]["certified/test_error"]
    assert (bound["n"], bound["delta"], bound["checksum"]) == (300, 0.05, weights_checksum(module.state_dict()))
    assert bound["terms"]["held-out error"] == errors / 300
    assert "binomial" in bound["theorem"]
    assert "imbalance" not in record["findings"]
    predicted, labels = module(test.tensors[0]).argmax(1), test.tensors[1]
    for label, entry in enumerate(record["classes"]):
        hits = int(((predicted == label) & (labels == label)).sum())
        for measure, total in (
            ("recall", int((labels == label).sum())),
            ("precision", int((predicted == label).sum())),
        ):
            assert entry[measure] == pytest.approx(hits / total)
            assert entry[f"{measure}_at_least"] == pytest.approx(stats.beta.ppf(0.05 / 4, hits, total - hits + 1))


def test_testing_again_on_the_same_rows_pays_for_every_test():
    model, test = nn.Linear(20, 2), signal(100, 2)
    monitor = Monitor(model)

    def candidates(data):
        return round(
            float(torch.tensor(monitor.test(data).bounds["certified/test_error"].details["ln(candidates)"]).exp())
        )

    assert [candidates(test), candidates(test)] == [1, 1]
    model.reset_parameters()
    assert candidates(test) == 2
    model.reset_parameters()
    assert [candidates(test), candidates(signal(100, 3))] == [3, 1]


@pytest.mark.parametrize("seed", [0, 1], ids=["training rows", "validation rows"])
def test_test_rows_that_were_used_before_count_as_errors(seed):
    trainer, module = memorize(callback := certifying(), coins(100, 0), coins(100, 1))
    with pytest.warns(UserWarning, match="100 of the 100 test examples"):
        trainer.test(module, DataLoader(coins(100, seed), 64), verbose=False)
    assert callback.test_report.bounds["certified/test_error"].vacuous
    assert {entry["recall_at_least"] for entry in callback.test_report.classes} == {0}


def test_a_fit_without_validation_still_records_its_rows():
    module, trainer = Memorizer(), make_trainer([callback := certifying()])
    with pytest.warns(UserWarning, match="no validation"):
        trainer.fit(module, DataLoader(coins(100, 0), 64))
    with pytest.warns(UserWarning, match="100 of the 100 test examples"):
        trainer.test(module, DataLoader(coins(100, 0), 64), verbose=False)
    assert callback.test_report.bounds["certified/test_error"].vacuous


def test_a_promise_no_better_than_the_commonest_class_is_imbalance():
    model = nn.Linear(20, 2)
    model.load_state_dict({"weight": torch.zeros(2, 20), "bias": torch.tensor([1.0, 0.0])})
    report = Monitor(model).test(TensorDataset(torch.randn(1000, 20), (torch.arange(1000) < 30).long()))
    assert report.baseline_error == pytest.approx(0.03)
    assert "never predicts class 1" in report.findings["imbalance"]
    assert "no better" in report.findings["imbalance"]
    assert report.classes[1] | {"class": 1} == {
        **{"class": 1, "examples": 30, "recall": 0, "recall_at_least": 0},
        **{"predicted": 0, "precision": None, "precision_at_least": 0},
    }


def test_thousands_of_classes():
    labels = torch.arange(20_000) % 5000
    model = nn.Linear(16, 5000, bias=False)
    codes = nn.functional.normalize(model.weight.detach())
    model.weight.data = codes
    report = Monitor(model).test((codes[labels] + 1e-4 * torch.randn(20_000, 16), labels))
    assert len(report.classes) == 5000
    assert report.classes[-1]["recall_at_least"] == pytest.approx((0.05 / 10_000) ** (1 / 4))


def test_an_error_averaged_within_each_example_says_so():
    tokens = torch.randint(5, (200, 9))
    report = Monitor(nn.Embedding.from_pretrained(torch.eye(5))).test((tokens, tokens))
    assert "averaged within each example" in report.findings["promise"]
    assert report.classes == []
