"""The TensorBoard page: described scalars, the chart layout, the text panel and the figures."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from rademacher_torch.reporting import figures
from rademacher_torch.reporting.report import Report
from rademacher_torch.reporting.text import escaped
from rademacher_torch.results import Scalar

# One question for each chart. Lines take their run's colour, so more than three cannot be told apart.
_CHARTS = {
    "What error can I promise? (promised above, measured below)": ("bound/certified/holdout_error", "error/val"),
    "Is it overfitting? (validation and training loss)": ("risk/val", "risk/train"),
    "Does overfitting explain the gap? (measured and estimated)": ("risk/gap", "risk/estimated_gap"),
    "Does the estimated bound hold? (bound above, validation loss below)": ("bound/estimated/optimizer", "risk/val"),
    "What share of random labels would it have memorized?": ("rademacher/noise_fit",),
}

# By name, what draws each figure. It returns None where the report has nothing to show.
_FIGURES: dict[str, Callable[[Report], Callable[[Any], Any] | None]] = {
    "bound_terms": lambda report: report.plot_terms if report.bounds else None,
    "layers": lambda report: report.plot_layers if len(report.by_layer) > 1 else None,
    "complexity_curve": lambda report: (
        (lambda ax: figures.plot_curve(report.curve, ax, report.n)) if len(report.curve) > 1 else None
    ),
}


class Dashboard:
    """Writes to one ``SummaryWriter``.

    Args:
        logger_prefix: What a Lightning logger puts before each scalar's tag.
    """

    def __init__(self, writer: Any, prefix: str, logger_prefix: str = "") -> None:
        self._writer = writer
        self._prefix = prefix
        self._scalar_prefix = logger_prefix + prefix
        self._described: set[str] = set()

    def lay_out(self, prefixes: Iterable[str]) -> None:
        """One layout for all monitors, since a run keeps only its last. A logger's own prefix ends in a hyphen."""
        layout = {
            f"Generalization {prefix.rstrip('/')}".strip(): {
                title: ["Multiline", [f"^([^/]*-)?{re.escape(prefix + tag)}$" for tag in tags]]
                for title, tags in _CHARTS.items()
            }
            for prefix in prefixes
        }
        self._writer.add_custom_scalars(layout)

    def add_scalar(self, tag: str, scalar: Scalar, step: int) -> None:
        if not self.describe(tag, scalar, step, is_repeated=False):
            self._writer.add_scalar(self._scalar_prefix + tag, scalar.value, step)

    def describe(self, tag: str, scalar: Scalar, step: int, is_repeated: bool) -> bool:
        """TensorBoard takes a tag's description from its first point, so this writes that point. Says whether it did.

        Args:
            is_repeated: Someone else writes the same point too. This one then takes the form that readers of plain
                scalars pass over.
        """
        from torch.utils.tensorboard import summary

        if tag in self._described:
            return False
        self._described.add(tag)
        point = summary.scalar(self._scalar_prefix + tag, scalar.value, new_style=is_repeated)
        point.value[0].metadata.summary_description = escaped(scalar.description)
        if self._writer.file_writer is None:  # it was closed, and this opens it again without writing anything
            self._writer.add_scalars("", {})
        self._writer.file_writer.add_summary(point, step)
        return True

    def add_text(self, name: str, markdown: str, step: int) -> None:
        self._writer.add_text(f"{self._prefix}generalization/{name}", markdown, step)

    def add_figures(self, report: Report, step: int) -> None:
        for name, drawing_for in _FIGURES.items():
            if (draw := drawing_for(report)) is not None:
                figure, _ = draw(figures.new_axes())
                self._writer.add_figure(f"{self._prefix}generalization/{name}", figure, step, close=False)

    def flush(self) -> None:
        self._writer.flush()
