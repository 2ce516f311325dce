import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scipy import stats

from tests.callback import on_two_ranks, projects
from tests.callback.on_two_ranks import TRAIN_SET, VAL_SET


def results(name):
    return [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in range(2)]


def trained(name, shape=projects.Plain):
    module = shape()
    module.load_state_dict(torch.load(f"{name}-0.pt")["state"])
    return module


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks(strategy):
    root = str(Path(__file__).parents[2])
    environment = os.environ | {"PYTHONPATH": root, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, on_two_ranks.__file__, strategy], env=environment, check=True, timeout=200)

    first, second = results("with")
    scalars, module = first["logged"], trained("with")
    assert scalars == second["logged"]
    assert scalars["risk/val"] == pytest.approx(projects.true_loss(module, VAL_SET), abs=1e-6)
    assert scalars["risk/train"] == pytest.approx(projects.true_loss(module, TRAIN_SET), abs=1e-6)

    assert scalars["uncertainty/optimizer/size"] == len(TRAIN_SET)
    errors = round(scalars["error/val"] * len(VAL_SET))
    limit = stats.beta.isf(0.05 * 0.96 / 2 * 0.98, errors + 1, len(VAL_SET) - errors)
    assert scalars["bound/certified/holdout_error"] == pytest.approx(limit), "padding is not counted"

    assert first["own"] != second["own"], "the metric's signs are independent across ranks"
    assert first["pooled"] == second["pooled"] == pytest.approx((first["own"] + second["own"]) / 2)
    assert (first["examples"], first["idle"], second["idle"]) == (2 * 101, 0.5, 0.5)

    if strategy == "ddp":
        for rank in range(2):
            projects.assert_identical(torch.load(f"with-{rank}.pt"), torch.load(f"without-{rank}.pt"))
        first, second = results("idle")
        assert first["logged"] == second["logged"]
        assert first["logged"]["risk/val"] == pytest.approx(
            projects.true_loss(trained("idle", on_two_ranks.WithoutBuffers), VAL_SET), abs=1e-6
        )
        assert [each["logged"]["bound/certified/holdout_loss"] for each in results("fault")] == [1, 1]
        check_the_same_in_a_plain_loop()
        for each in results("split"):
            assert each["logged"]["bound/certified/holdout_error"] > 0.9 > 0.6 > each["logged"]["error/val"]


def check_the_same_in_a_plain_loop():
    expected = results("shallow")[0]["logged"]
    assert expected["rademacher/optimizer"] > 0
    for each in results("loop"):
        assert each["logged"] == pytest.approx(expected, abs=1e-5)
