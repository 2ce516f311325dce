"""The TensorBoard page: the chart layout, the text panel and the figures."""

import html
import re
from collections.abc import Iterable
from typing import Any

from lightning.fabric.loggers.tensorboard import TensorBoardLogger
from lightning_fabric.loggers.tensorboard import TensorBoardLogger as StandaloneTensorBoardLogger

from rademacher_torch.reporting.report import Report

_CHARTS = {
    "Loss on new data: measured, estimated and certified": (
        "risk/(train|val)",
        "bound/estimated/.*",
        "bound/certified/holdout_loss",
    ),
    "Error rate that can be promised": ("bound/certified/(holdout|norm)_error",),
    "Examples that the model can memorize": ("rademacher/memorized",),
}
_GUIDE = (
    "The loss lies between 0 and 1. A bound of 1 is vacuous: true, and no information. Only the tags under "
    "`bound/certified` are theorems. Choose checkpoints by those, never by an estimate."
)


def writers(trainer: Any) -> list[Any]:
    kinds = (TensorBoardLogger, StandaloneTensorBoardLogger)
    return [logger.experiment for logger in trainer.loggers if isinstance(logger, kinds) and trainer.is_global_zero]


def layout(prefixes: Iterable[str]) -> dict[str, Any]:
    """One layout for all callbacks, since a run keeps only its last. A logger's own prefix ends in a hyphen."""
    return {
        f"Generalization {prefix.rstrip('/')}".strip(): {
            title: ["Multiline", [f"^([^/]*-)?{re.escape(prefix)}{tag}$" for tag in tags]]
            for title, tags in _CHARTS.items()
        }
        for prefix in prefixes
    }


def as_text(text: str) -> str:
    """Names and error messages must not be read as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]|])", lambda match: f"&#{ord(match[1])};", html.escape(" ".join(text.split()), False))


def explanation(report: Report) -> str:
    answers = [f"**{question}** {as_text(answer)}" for question, answer in report.answers().items()]
    table = ["| line | now | meaning |", "|---|---|---|"]
    table += [f"| {as_text(tag)} | {value} | {as_text(meaning)} |" for tag, value, meaning in report.rows()]
    return "\n\n".join([*answers, "\n".join(table), f"Task: {as_text(report.task)}. {_GUIDE}"])


def add_figures(writer: Any, report: Report, prefix: str, step: int) -> None:
    from matplotlib.figure import Figure

    drawings = {
        "complexity_curve": report.curve.plot if report.curve else None,
        "bound_terms": report.plot_terms if report.bounds else None,
        "layers": report.plot_layers if report.by_layer else None,
    }
    for name, draw in drawings.items():
        if draw is not None:
            figure, _ = draw(Figure(figsize=(6.4, 4.0), layout="constrained").subplots())
            writer.add_figure(f"{prefix}generalization/{name}", figure, step, close=False)
