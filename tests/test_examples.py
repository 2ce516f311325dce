import re
import runpy
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoConfig

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys):
    return lambda name: (runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out)


@pytest.mark.whole_budget
def test_quickstart(run):
    output = run("quickstart.py")[1]
    assert "Is it overfitting? Yes, from epoch" in output
    assert "The best of the run is" in output
    assert "Can it memorize its data? Yes" in output
    assert output.strip().endswith("tensorboard --logdir lightning_logs")
    events = EventAccumulator("lightning_logs/version_0").Reload()
    bounds, losses, gaps = map(events.Scalars, ("bound/estimated/optimizer", "risk/val", "risk/gap"))
    assert len(bounds) == 30
    assert all(loss.value < bound.value < 1 for bound, loss in zip(bounds, losses, strict=True))
    assert gaps[0].value < 0.05 < 0.15 < gaps[-1].value


def test_plain_loop(run):
    output = run("plain_loop.py")[1]
    assert output.count("The error rate on new data is at most") == 2
    assert len(EventAccumulator("runs/plain_loop").Reload().Scalars("bound/certified/holdout_error")) == 20


def test_no_validation_set(run):
    names, _ = run("no_validation_set.py")
    assert names["error_rate"] < names["bound"].value < 0.1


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
    try:
        AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    output = run("finetune_text.py")[1]
    assert "Are training and validation data alike? Probably not" in output
    measured, bound = (
        float(re.search(rf"  {tag} +(\S+)", output)[1]) for tag in ("risk/test", "bound/certified/test_loss")
    )
    assert measured < bound < 0.4
