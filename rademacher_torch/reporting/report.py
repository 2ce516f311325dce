"""The result of one check: what the callback logs, and ``generalization_report`` returns."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

from rademacher_torch.arguments import check_positive
from rademacher_torch.functional.curve import Curve
from rademacher_torch.reporting.figures import plot_layers, plot_terms
from rademacher_torch.results import Bound, Estimate
from rademacher_torch.runtime.risk import Risk

TRAINING_LOSS = "training loss"


@dataclass
class Report:
    """Bounds on the expected loss of one set of weights.

    Attributes:
        task: The task and loss that were inferred.
        n: The number of distinct training examples, if they were given.
        bounds: By tag without ``bound/``, such as ``certified/holdout_error`` and ``estimated/linearized``.
        withheld: The reason for each certificate that was not given, by the same names.
        complexities: For each class, the complexity that enters its bound.
        batches: For each class, its complexity on each validation batch that was measured.
        memorized: The largest sample whose random labels were fitted in full.
        curve: The fitted complexity by sample size.
        by_layer: The linearized complexity by module.
    """

    task: str
    val: Risk
    train: Risk | None = None
    n: int | None = None
    bounds: dict[str, Bound] = field(default_factory=dict)
    withheld: dict[str, str] = field(default_factory=dict)
    complexities: dict[str, Estimate] = field(default_factory=dict)
    batches: dict[str, list[float]] = field(default_factory=dict)
    memorized: int | None = None
    curve: Curve = field(default_factory=Curve)
    by_layer: dict[str, float] = field(default_factory=dict)

    def scalars(self) -> dict[str, float]:
        """The callback's tags. ``rademacher/batch/NAME`` is the mean over the batches."""
        scalars = {"risk/val": self.val.loss} | ({} if self.train is None else {"risk/train": self.train.loss})
        scalars |= {f"bound/{name}": bound.value for name, bound in self.bounds.items()}
        for name, estimate in self.complexities.items():
            scalars[f"rademacher/{name}"] = estimate.value
            scalars[f"rademacher/{name}/stderr"] = estimate.stderr
            scalars[f"rademacher/{name}/converged"] = float(estimate.converged)
            scalars[f"rademacher/{name}/size"] = float(estimate.size)
        scalars |= {f"rademacher/batch/{name}": sum(v) / len(v) for name, v in self.batches.items() if v}
        return scalars | ({} if self.memorized is None else {"rademacher/memorized": float(self.memorized)})

    @property
    def estimated_gap(self) -> float | None:
        """How far the linearized estimate lies above the training loss, before the cap at 1. None if it failed."""
        for name, estimate in self.complexities.items():
            if estimate.method == "linearized" and estimate.converged:
                return sum(v for term, v in self.bounds[f"estimated/{name}"].terms.items() if term != TRAINING_LOSS)
        return None

    def examples_needed(self, gap: float) -> int:
        """The training examples at which the linearized estimate of the gap would fall to ``gap``.

        It holds the weights fixed. As many epochs on more data move them further, and need more.
        """
        gap = check_positive("gap", gap)
        if self.estimated_gap is None or self.n is None:
            raise ValueError(
                "The forecast needs a usable linearized estimate. Print the report to see why it has none."
            )
        return math.ceil(self.n * (self.estimated_gap / gap) ** 2)

    def plot_terms(self, ax: Any = None) -> tuple[Any, Any]:
        """Each bound as a bar of its terms. Returns the Matplotlib figure and axes."""
        return plot_terms(self.bounds, ax)

    def plot_layers(self, ax: Any = None) -> tuple[Any, Any]:
        """The layers with the most linearized complexity. Returns the Matplotlib figure and axes."""
        return plot_layers(self.by_layer, ax)

    def answers(self) -> dict[str, str]:
        """The report in plain words, by question."""
        answers = {"What error is promised?": self._promise()}
        if self.memorized is not None and self.n is not None:
            answers["Can it memorize its data?"] = self._memory(self.memorized, self.n)
        if (total := sum(self.by_layer.values())) > 0:
            largest = sorted(self.by_layer.items(), key=lambda item: -item[1])[:3]
            answers["Which layers carry the complexity?"] = ", ".join(f"{k} ({v / total:.0%})" for k, v in largest)
        if (gap := self.estimated_gap) and self.n:
            answers["How much data would halve the gap?"] = (
                f"About {self.examples_needed(gap / 2):,} examples, against {self.n:,} now, would bring the estimated "
                f"gap from {gap:.3f} to {gap / 2:.3f} at these weights. Retraining for as many epochs needs more."
            )
        return answers

    def rows(self) -> list[tuple[str, str, str]]:
        """Tag, value and meaning of each line of the main chart."""
        rows = [("risk/val", f"{self.val.loss:.4f}", f"Loss on {self.val.examples:,} validation examples.")]
        if self.train is not None:
            rows.insert(
                0, ("risk/train", f"{self.train.loss:.4f}", f"Loss on {self.train.examples:,} training examples.")
            )
        for name, bound in self.bounds.items():
            what = "error rate" if name.endswith("_error") else "loss"
            meaning = f"Estimated limit on the {what} on new data; no theorem."
            if bound.certified:
                meaning = f"Proven limit on the {what} on new data, at {1 - bound.delta:.4g} confidence."
            if bound.vacuous:
                meaning = f"Vacuous. {_why_vacuous(bound)}"
            rows.append((f"bound/{name}", f"{bound.value:.4f}", meaning))
        return rows + [(f"bound/{name}", "none", f"Withheld. {reason}") for name, reason in self.withheld.items()]

    def __str__(self) -> str:
        rows = self.rows()
        width = max(len(tag) for tag, _, _ in rows)
        lines = [f"Generalization report: {self.task}"]
        for tag, value, meaning in rows:
            lead = f"  {tag:<{width}}  {value:>6}  "
            lines.append(
                textwrap.fill(meaning, max(118, len(lead) + 40), initial_indent=lead, subsequent_indent=" " * len(lead))
            )
        lines += [textwrap.fill(f"{q} {answer}", 118, subsequent_indent="  ") for q, answer in self.answers().items()]
        return "\n".join(lines)

    def _promise(self) -> str:
        for name, what in (("certified/holdout_error", "error rate"), ("certified/holdout_loss", "loss")):
            if (bound := self.bounds.get(name)) is not None:
                limit = math.ceil(bound.value * 1000) / 1000
                return (
                    f"The {what} on new data is at most {limit:.3f}, at {1 - bound.delta:.4g} confidence, if that "
                    "data is drawn like the validation set and nothing else was tuned on it."
                )
        return f"None from the validation set. {self.withheld.get('certified/holdout_loss', '')}".strip()

    def _memory(self, memorized: int, n: int) -> str:
        if memorized >= n:
            return (
                f"Yes: it fitted random labels on all {n:,} training examples, so a low training loss proves nothing."
            )
        found = f"It fitted random labels on {memorized:,} examples in full." if memorized else ""
        resisted = [e for e in self.curve if e.converged and e.value < 0.45]
        if resisted:
            last = resisted[-1]
            fit = f"on {last.size:,} examples it fitted {2 * last.value:.0%} of the noise"
            return f"Not as far as the search found: {fit}. {found}".strip()
        return f"Not settled within the budget, for its {n:,} examples. {found}".strip()


def _why_vacuous(bound: Bound) -> str:
    if bound.notes:
        return bound.notes[0]
    term = max(bound.terms, key=bound.terms.__getitem__)
    return f"Its terms add up to 1 or more; the largest is {term} ({bound.terms[term]:.3f})."
