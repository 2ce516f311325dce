"""Sends reports to TensorBoard, to other loggers and to the user. Nothing that goes wrong here ends a run."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rademacher_torch.reporting import tags, text
from rademacher_torch.reporting.report import FAILED, Report
from rademacher_torch.reporting.tensorboard import Dashboard
from rademacher_torch.results import Scalar
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.settings import Settings

Logger = Callable[[dict[str, float], int], None]  # of scalars by tag, and their step

_SECONDS_BETWEEN_FIGURES = 300
_TOPIC_LENGTH = 48  # of a warning's beginning, by which a repeat is known


class Publisher:
    """``name`` begins each warning.

    Attributes:
        loggers: They get the scalars alone.
        is_silent: As on every rank but the first.
    """

    def __init__(self, settings: Settings, name: str) -> None:
        self.name = name
        self.dashboards: list[Dashboard] = []
        self.loggers: list[Logger] = []
        self.is_silent = False
        self._settings = settings
        self._warned: set[str] = set()
        self._last: tuple[int, dict[str, Scalar]] = (-1, {})
        self._last_report: Report | None = None
        self._last_figures = time.monotonic()

    def add_writer(self, writer: Any, logger_prefix: str = "") -> None:
        self.dashboards.append(Dashboard(writer, self._settings.prefix, logger_prefix))

    def lay_out(self, prefixes: Iterable[str]) -> None:
        for dashboard in self._pages():
            with self._guarded():
                dashboard.lay_out(prefixes)

    def warn(self, message: str) -> None:
        if message[:_TOPIC_LENGTH] not in self._warned and not self.is_silent:
            warnings.warn(f"{self.name}: {message}", stacklevel=2)
        self._warned.add(message[:_TOPIC_LENGTH])

    def warn_of_failures(self, report: Report) -> None:
        for reason in report.warnings:
            self.warn(reason)
        for name, reason in report.withheld.items():
            if reason.startswith(FAILED):
                self.warn(f"bound/{name} is withheld. {reason}")

    def publish(self, report: Report, step: int, batch_steps: dict[str, int], has_scalars: bool = True) -> None:
        """A second report at the same step adds only what it changed.

        Args:
            batch_steps: For each class, the position on its per-batch axis. It is moved on.
            has_scalars: False if the caller logs the scalars itself, which then only need their descriptions.
        """
        if report is self._last_report:
            return
        self._last_report = report
        self._warn_about(report)
        scalars = tags.of(report)
        last_step, last_scalars = self._last
        new = {tag: each for tag, each in scalars.items() if step != last_step or last_scalars.get(tag) != each}
        self._last = (step, scalars)
        self.write_text("test" if report.is_test else "explanation", text.markdown(report), step)
        for dashboard in self.dashboards:
            with self._guarded():
                _write(dashboard, report, new, step, batch_steps, has_scalars)
        for name, values in report.batches.items():
            if tags.BATCH_TAGS + name in new:
                batch_steps[name] = batch_steps.get(name, 0) + len(values)
        for logger in self.loggers if has_scalars and new else ():
            with self._guarded():
                logger({self._settings.prefix + tag: float(each.value) for tag, each in new.items()}, step)
        if time.monotonic() - self._last_figures > _SECONDS_BETWEEN_FIGURES and not report.is_test:
            self.draw(report, step)

    def write_text(self, name: str, markdown: str, step: int) -> None:
        for dashboard in self._pages():
            with self._guarded():
                dashboard.add_text(name, markdown, step)

    def draw(self, report: Report, step: int) -> None:
        for dashboard in self._pages():
            with self._guarded():
                dashboard.add_figures(report, step)
                dashboard.flush()
        self._last_figures = time.monotonic()

    def _pages(self) -> list[Dashboard]:
        return self.dashboards if self._settings.dashboard else []

    def _warn_about(self, report: Report) -> None:
        self.warn_of_failures(report)
        for name, reason in report.withheld.items():
            if name.startswith("certified/") and not reason.startswith(FAILED):
                self.warn(f"a certificate is withheld. {reason}")
        if report.overlap:
            self.warn(f"some held-out rows count as errors. Are they all unseen? {report.findings['overlap']}")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with isolated():  # a logger, or importing Matplotlib, may draw random numbers
                yield
        except Exception as error:
            self.warn(f"something could not be logged. Training goes on. {type(error).__name__}: {error}")


def _write(
    dashboard: Dashboard,
    report: Report,
    scalars: dict[str, Scalar],
    step: int,
    batch_steps: dict[str, int],
    has_scalars: bool,
) -> None:
    for tag, scalar in scalars.items():
        name = tag.removeprefix(tags.BATCH_TAGS)
        if name in report.batches:
            for position, value in enumerate(report.batches[name], batch_steps.get(name, 0)):
                dashboard.add_scalar(tag, replace(scalar, value=value), position)
        elif has_scalars:
            dashboard.add_scalar(tag, scalar, step)
        else:
            dashboard.describe(tag, scalar, step, is_repeated=True)
