"""Reads real runs from their event files, and through TensorBoard's own server on loopback."""

import html
import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from rademacher_torch import LinearizedClass, OptimizerClass, RademacherCallback
from rademacher_torch.reporting import figures
from rademacher_torch.results import rounded_up
from tests.callback.projects import Plain, fit, loaders, logged

ODD_NAME = "<i>a|b*c*</i>"
QUICK = {"optimizer": OptimizerClass}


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
    callbacks = [RademacherCallback(QUICK | {ODD_NAME: LinearizedClass}), RademacherCallback({}, prefix="second")]
    trainer, _ = fit(callbacks, logger=TensorBoardLogger("events", name="", version="run", prefix="p"))
    drawn_figures = {"generalization/bound_terms", "generalization/layers", "second/generalization/bound_terms"}
    for _ in range(300):  # the server loads in the background
        if set(get("plugin/images/tags").get("run", ())) == drawn_figures:
            break
        time.sleep(0.1)
    assert set(get("plugin/images/tags")["run"]) == drawn_figures

    tags = get("plugin/scalars/tags")
    assert list(tags) == ["run"]
    own = {tag: about for tag, about in tags["run"].items() if tag not in ("p-val_loss", "p-epoch", "p-hp_metric")}
    assert [tag for tag, about in own.items() if not about["description"]] == []
    assert "not your own val_loss" in html.unescape(own["p-risk/val"]["description"])
    points = get("plugin/scalars/scalars", run="run", tag="p-bound/certified/holdout_loss")
    assert [step for _, step, _ in points] == [5, 11]
    assert points[-1][2] == logged(trainer)["bound/certified/holdout_loss"]
    points = get("plugin/scalars/scalars", run="run", tag="p-rademacher/batch/optimizer")
    assert [step for _, step, _ in points] == list(range(2 * 3))

    categories = get("plugin/custom_scalars/layout")["category"]
    assert [category["title"] for category in categories] == ["Generalization", "Generalization second"]
    lines = [
        {tag for tag in tags["run"] if any(re.match(pattern, tag) for pattern in chart["multiline"]["tag"])}
        for chart in categories[0]["chart"]
    ]
    assert lines[0] == {"p-bound/certified/holdout_error", "p-error/val"}
    assert {"p-risk/gap", "p-risk/estimated_gap"} in lines
    assert max(map(len, lines)) == 2

    text = get("plugin/text/text", run="run", tag="generalization/explanation/text_summary")[-1]["text"]
    assert "What error is promised?" in text
    assert ODD_NAME in html.unescape(text)
    assert "<i>" not in text
    assert "<em>" not in text


def written(callback, shape=Plain, data=None, **settings):
    logger = TensorBoardLogger("events", name="", version="run")
    fit([callback], shape, data, logger=logger, **settings)
    return EventAccumulator(logger.log_dir).Reload()


def texts(events):
    return [
        each.tensor_proto.string_val[0].decode() for each in events.Tensors("generalization/explanation/text_summary")
    ]


def test_a_certificate_has_one_value_everywhere():
    callback = RademacherCallback({})
    events = written(callback)
    bound = callback.report.bounds["certified/holdout_error"]
    printed = rounded_up(bound.value)
    assert bound.value <= float(printed) < bound.value + 0.001
    assert [text.count(printed) for text in (str(callback.report), texts(events)[-1], str(bound))] == [2, 2, 1]


def test_a_withheld_certificate_is_explained_and_not_drawn():
    with pytest.warns(UserWarning, match="withheld"):
        events = written(RademacherCallback({}), limit_val_batches=1)
    assert [tag for tag in events.Tags()["scalars"] if tag.startswith("bound/")] == []
    assert len(events.Scalars("risk/val")) == 2
    assert "Withheld. Only part of the validation set" in texts(events)[-1]


class FailsAtFirst(Plain):
    def on_fit_start(self):
        self.live = id(self)

    def forward(self, x):
        if id(self) != self.live and self.global_step == 6:
            raise RuntimeError("not *now*")
        return self.net(x)


def test_a_failed_check_is_explained_and_not_drawn():
    with pytest.warns(UserWarning, match="this check failed"):
        events = written(RademacherCallback({}), FailsAtFirst)
    assert [point.step for point in events.Scalars("bound/certified/holdout_error")] == [11]
    assert "not &#42;now&#42;" in texts(events)[0]


def test_further_loaders_have_their_own_tags_and_lines():
    train, val = loaders()
    other = DataLoader(Plain.dataset(24, 5), 8)
    events = written(RademacherCallback({}), data=(train, [val, other]))
    first, second = (events.Scalars(f"risk/val{suffix}")[-1].value for suffix in ("", "_dataloader_idx_1"))
    assert first != second
    assert "Measured on 24 validation examples" in texts(events)[-1]


class HundredLayers(Plain):
    def build(self):
        return nn.ModuleList([nn.Linear(6, 3) for _ in range(100)])

    def forward(self, x):
        return sum(layer(x) for layer in self.net) / 10


def test_a_hundred_layers_make_a_short_figure():
    callback = RademacherCallback(QUICK, budget=None)
    events = written(callback, HundredLayers)
    assert len(events.Images("generalization/layers")) == 1
    assert len(callback.report.by_layer) == 100
    figure, axes = callback.report.plot_layers(figures.new_axes())
    assert [label.get_text() for label in axes.get_yticklabels()][8:] == ["the other 92"]
    assert "carries the most complexity" in figure.get_suptitle()


def test_a_figure_that_raises_ends_no_fit(monkeypatch):
    monkeypatch.setattr(figures, "new_axes", lambda: 1 / 0)
    with pytest.warns(UserWarning, match="could not be logged.*ZeroDivisionError"):
        events = written(RademacherCallback({}))
    assert len(events.Scalars("risk/val")) == 2
