"""Reads a real run through TensorBoard's own server, on loopback."""

import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from rademacher_torch import LinearizedClass, ModelClass, RademacherCallback
from tests.callback.projects import fit, logged

ODD_NAME = "<i>a|b*c*</i>"


@pytest.fixture
def get():
    command = [sys.executable, "-m", "tensorboard.main", "--logdir=events", "--host=127.0.0.1", "--port=0"]
    servers = []

    def get(path, **query):
        if not servers:
            server = subprocess.Popen([*command, "--load_fast=false"], stderr=subprocess.PIPE, text=True)
            servers.extend([server, next(m[0] for line in server.stderr if (m := re.search(r"http://[\d.:]+", line)))])
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{servers[1]}/data/{path}?{urllib.parse.urlencode(query)}") as response:
            return json.load(response)

    yield get
    for server in servers[:1]:
        server.kill()
        server.communicate()


def test_the_page(get):
    classes = {"fitted": ModelClass.around, ODD_NAME: LinearizedClass}
    callbacks = [RademacherCallback(classes), RademacherCallback({}, prefix="second")]
    trainer, _ = fit(callbacks, logger=TensorBoardLogger("events", name="", version="run", prefix="p"))
    for _ in range(300):  # the server loads in the background
        if len(get("plugin/images/tags").get("run", ())) == 4:
            break
        time.sleep(0.1)

    tags = get("plugin/scalars/tags")
    assert list(tags) == ["run"]
    points = get("plugin/scalars/scalars", run="run", tag="p-bound/certified/holdout_loss")
    assert [step for _, step, _ in points] == [5, 11]
    assert points[-1][2] == logged(trainer)["bound/certified/holdout_loss"]
    assert len(get("plugin/scalars/scalars", run="run", tag="p-rademacher/batch/fitted")) == 2 * 3

    categories = get("plugin/custom_scalars/layout")["category"]
    assert [category["title"] for category in categories] == ["Generalization", "Generalization second"]
    patterns = categories[0]["chart"][0]["multiline"]["tag"]
    drawn = {tag for tag in tags["run"] if any(re.match(pattern, tag) for pattern in patterns)}
    expected = ["risk/train", "risk/val", "bound/estimated/fitted", f"bound/estimated/{ODD_NAME}"]
    assert drawn == {f"p-{tag}" for tag in [*expected, "bound/certified/holdout_loss"]}

    text = get("plugin/text/text", run="run", tag="generalization/explanation/text_summary")[-1]["text"]
    assert "What error is promised?" in text
    assert "Vacuous." in text
    assert "<i>" not in text
    assert "<em>" not in text
    figures = {f"generalization/{name}" for name in ("complexity_curve", "bound_terms", "layers")}
    assert figures <= set(get("plugin/images/tags")["run"])
