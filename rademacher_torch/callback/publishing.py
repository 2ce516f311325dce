"""Sends a check's results to the loggers, the monitors and the console."""

import time
import warnings
from typing import Any

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.callback import dashboard
from rademacher_torch.reporting.report import Report
from rademacher_torch.runtime.random_state import isolated

_SECONDS_BETWEEN_FIGURES = 300


class Publisher:
    """``scalars`` are the latest values by tag, and ``batch_steps`` the x-axis of each class's per-batch tag."""

    def __init__(self, prefix: str, with_dashboard: bool, verbose: bool) -> None:
        self.prefix, self._with_dashboard, self._verbose = prefix, with_dashboard, verbose
        self.scalars: dict[str, float] = {}
        self.batch_steps: dict[str, int] = {}
        self._said: set[str] = set()
        self._last_figures = time.monotonic()

    def say(self, trainer: Any, text: str) -> None:
        if self._verbose and trainer.is_global_zero:
            trainer.print(text)

    def warn_once(self, trainer: Any, topic: str, text: str) -> None:
        if topic not in self._said and trainer.is_global_zero:
            warnings.warn(f"RademacherCallback: {text}", stacklevel=2)
        self._said.add(topic)

    def log(self, module: Any, scalars: dict[str, float]) -> None:
        """A monitor raises on a missing tag and trusts a stale one, so a bound that was lost is logged as vacuous."""
        self.scalars = {tag: 1.0 for tag in self.scalars if tag.startswith("bound/")} | scalars
        # The ranks hold the same value, and the maximum leaves it exactly as it is.
        options = {"batch_size": 1, "sync_dist": True, "reduce_fx": "max", "add_dataloader_idx": False}
        for tag, value in self.scalars.items():
            has_own_axis = tag.startswith("rademacher/batch/")
            module.log(self.prefix + tag, value, logger=False if has_own_axis else None, **options)

    def log_failure(self, trainer: Any, module: Any, expected: list[str], error: Exception) -> None:
        text = f"this check failed, so its bounds are vacuous. Training goes on. {type(error).__name__}: {error}"
        self.warn_once(trainer, type(error).__name__, text)
        worst = {"bound": 1.0, "risk": 1.0, "rademacher": LOSS_CEILING}
        scalars = {tag: worst[tag.partition("/")[0]] for tag in (*self.scalars, *expected)}
        scalars |= {tag: value for tag, value in self.scalars.items() if tag.endswith(("/size", "/memorized"))}
        self.log(module, scalars | {tag: 0.0 for tag in scalars if tag.endswith(("/stderr", "/converged"))})
        self._write_text(trainer, dashboard.as_text(f"RademacherCallback: {text}"))

    def publish(self, trainer: Any, report: Report) -> None:
        for name, values in report.batches.items():
            first = self.batch_steps.get(name, 0)
            self.batch_steps[name] = first + len(values)
            for logger in trainer.loggers:
                for step, value in enumerate(values, first):
                    logger.log_metrics({f"{self.prefix}rademacher/batch/{name}": value}, step)
        for reason in report.withheld.values():
            self.warn_once(trainer, reason[:12], f"a certificate is withheld. {reason}")
        self._write_text(trainer, dashboard.explanation(report))
        if time.monotonic() - self._last_figures > _SECONDS_BETWEEN_FIGURES:
            self.draw(trainer, report)

    def draw(self, trainer: Any, report: Report) -> None:
        for writer in self._writers(trainer):
            with isolated():  # importing Matplotlib may draw random numbers
                dashboard.add_figures(writer, report, self.prefix, _step(trainer))
        self._last_figures = time.monotonic()

    def lay_out(self, trainer: Any, everyone: list["Publisher"]) -> None:
        for writer in self._writers(trainer):
            writer.add_custom_scalars(dashboard.layout(each.prefix for each in everyone if each._with_dashboard))

    def _writers(self, trainer: Any) -> list[Any]:
        return dashboard.writers(trainer) if self._with_dashboard else []

    def _write_text(self, trainer: Any, markdown: str) -> None:
        for writer in self._writers(trainer):
            writer.add_text(f"{self.prefix}generalization/explanation", markdown, _step(trainer))


def _step(trainer: Any) -> int:
    return max(int(trainer.global_step) - 1, 0)
