import re
import runpy
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys):
    return lambda name: (runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out)


def test_quickstart(run):
    _, output = run("quickstart.py")
    assert "Generalization report" in output
    assert output.strip().endswith("tensorboard --logdir lightning_logs")
    events = EventAccumulator("lightning_logs/version_0").Reload()
    bounds, losses = events.Scalars("bound/estimated/linearized"), events.Scalars("risk/val")
    assert len(bounds) == 15
    assert all(bound.value > loss.value for bound, loss in zip(bounds, losses, strict=True))
    assert bounds[-1].value < 1


def test_plain_loop(run):
    _, output = run("plain_loop.py")
    assert "The error rate on new data is at most" in output
    assert "on 400 examples: between" in output


def test_textbook(run):
    cases = re.findall(r"measured (\S+), theory (\S+)", run("textbook.py")[1])
    assert len(cases) == 7
    assert [float(found) for found, _ in cases] == pytest.approx([float(theory) for _, theory in cases], abs=0.002)


def test_certify_probe(run):
    assert run("certify_probe.py")[1].count("Certified bound") >= 2


def test_randomisation(run):
    names, _ = run("randomisation.py")
    assert Path("randomisation.png").stat().st_size > 10_000
    for report, test_loss in zip(names["reports"], names["test_losses"], strict=True):
        noise = 2 * 0.5 / 397**0.5  # two standard errors of the test loss, at most
        assert min(bound.value for name, bound in report.bounds.items() if "error" not in name) > test_loss - noise
    assert (
        names["reports"][0].bounds["estimated/linearized"].value
        < 1
        == names["reports"][-1].bounds["estimated/linearized"].value
    )


def test_finetune_text(run):
    _, output = run("finetune_text.py")
    validation, bound = (
        float(re.search(rf"{tag} +(\S+)", output)[1]) for tag in ("risk/val", "certified/holdout_loss")
    )
    assert validation < bound < 0.6
