"""The result of one check, as plain data."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from rademacher_torch.arguments import check_positive
from rademacher_torch.bounds import TRAINING_LOSS
from rademacher_torch.reporting import figures, findings, tags, text
from rademacher_torch.results import Bound, Curve, Estimate, Memorization, Scalar
from rademacher_torch.runtime.risk import Risk

FAILED = "It failed: "  # begins the reason for a part of a check that raised


@dataclass(frozen=True)
class Position:
    """The number of training steps so far, and the number of the epoch, counted from 0 as Lightning's files do."""

    step: int = 0
    epoch: int = 0


@dataclass(frozen=True)
class Best:
    """The lowest held-out certificate of a run, and the weights that it is about."""

    name: str
    value: float
    position: Position
    checksum: str


@dataclass(frozen=True)
class Shift:
    """The latest check at which the measured gap was beyond what overfitting explains, on the validation ``rows``."""

    epoch: int
    measured: float
    explained: float
    rows: str


@dataclass(frozen=True)
class History:
    """What earlier checks add to a report. ``gap_since`` is the epoch from which the model has been overfitting."""

    best: Best | None = None
    gap_since: int | None = None
    shift: Shift | None = None


@dataclass(frozen=True)
class Report:
    """Bounds on the expected loss of one set of weights.

    Attributes:
        task: The task and loss that were inferred.
        checksum: The ``weights_checksum`` of the weights, which the model had at ``position``.
        val: The measured risk on the validation set, or in a test report on the test set.
        rows: A checksum of those held-out examples.
        is_test: It is about a test set.
        train: The measured risk on the training set, or on a random part of it.
        n: The number of distinct training examples that training has reached.
        chance_loss: The loss of a model that has learned nothing.
        max_error: In regression, the error that counts as the worst loss.
        has_diverged: Some weights are not finite.
        bounds: By tag without ``bound/``, such as ``certified/holdout_error`` and ``estimated/optimizer``.
        withheld: The reason for each bound that was not given, by the same names.
        warnings: Those of the reasons that the user should hear of at once.
        complexities: For each class, the complexity that enters its bound. One that has not converged is unknown.
        batches: For each class, its complexity on each validation batch that was measured.
        extras: The estimators' own tags.
        gap_estimate: The gap that overfitting alone explains, and its standard error.
        memorization: Whether the architecture can fit random labels. It is asked at the end of a run.
        curve: The fitted complexity by sample size.
        by_layer: The estimated complexity by module.
        overlap: How many held-out rows the weights had seen, and were counted as the worst loss.
        class_count: The number of classes.
        baseline_error: The error rate of always predicting the commonest class.
        never_predicted: The classes that occur and were never predicted, where each example has one label.
        classes: In a test report, each class's recall and precision, with limits that hold together.
        other_loaders: The reports on further loaders, by their number.
        history: What earlier checks found.
    """

    task: str
    checksum: str
    position: Position
    val: Risk | None
    rows: str = ""
    is_test: bool = False
    train: Risk | None = None
    n: int | None = None
    chance_loss: float | None = None
    max_error: float | None = None
    has_diverged: bool = False
    bounds: dict[str, Bound] = field(default_factory=dict)
    withheld: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    complexities: dict[str, Estimate] = field(default_factory=dict)
    batches: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, Scalar] = field(default_factory=dict)
    gap_estimate: tuple[float, float] | None = None
    memorization: Memorization | None = None
    curve: Curve = field(default_factory=Curve)
    by_layer: dict[str, float] = field(default_factory=dict)
    overlap: int = 0
    class_count: int | None = None
    baseline_error: float | None = None
    never_predicted: list[int] = field(default_factory=list)
    classes: list[dict[str, float | None]] = field(default_factory=list)
    other_loaders: dict[int, "Report"] = field(default_factory=dict)
    history: History = field(default_factory=History)

    @property
    def findings(self) -> dict[str, str]:
        """What happened in this run and what to do about it, by key. A key is absent where it does not apply."""
        return findings.of(self)

    def answers(self) -> dict[str, str]:
        """The findings, each under the question that it answers."""
        return {findings.QUESTIONS[key]: sentence for key, sentence in self.findings.items()}

    @property
    def best(self) -> Best | None:
        return self.history.best

    @property
    def memorized(self) -> int | None:
        """The largest sample whose random labels were fitted. None if that was not asked, or none was."""
        return (self.memorization and self.memorization.memorized) or None

    @property
    def promise(self) -> tuple[str, Bound] | None:
        """The certificate to quote, with its name: on the error rate if there is one, and held out if it can be."""
        held_out = "test" if self.is_test else "holdout"
        names = (f"certified/{held_out}_error", f"certified/{held_out}_loss", "certified/norm_error")
        return next(((name, self.bounds[name]) for name in names if name in self.bounds), None)

    def is_measured(self, name: str) -> bool:
        """Whether the bound ``name`` rests on a measurement, and not on a ceiling that stands in for one."""
        complexity = self.complexities.get(name.removeprefix("estimated/"))
        return not name.startswith("estimated/") or complexity is None or complexity.converged

    def scalars(self) -> dict[str, float]:
        """The callback's tags. ``rademacher/batch/NAME`` is the mean over the batches."""
        return {tag: float(scalar.value) for tag, scalar in tags.of(self).items()}

    @property
    def estimated_gap(self) -> float | None:
        """How far the optimizer's bound, or else the linearized one, lies above the training loss. It has no cap."""
        for method in ("optimizer", "linearized"):
            for name, estimate in self.complexities.items():
                terms = self.bounds[f"estimated/{name}"].terms
                if estimate.method == method and estimate.converged and "refuted" not in terms:
                    return sum(value for term, value in terms.items() if term != TRAINING_LOSS)
        return None

    def examples_needed(self, gap: float) -> int:
        """The training examples at which ``estimated_gap`` would fall to ``gap``, if it falls as ``1 / sqrt(n)``.

        It holds the weights fixed. As many epochs on more data move them further, and need more.
        """
        gap = check_positive("gap", gap)
        if self.estimated_gap is None or self.n is None:
            raise ValueError("The forecast needs an optimizer or linearized estimate. The report says why it has none.")
        return math.ceil(self.n * (self.estimated_gap / gap) ** 2)

    def plot_terms(self, ax: Any = None) -> tuple[Any, Any]:
        """Each bound on the loss as a bar of its terms, on ``ax`` or new axes. Returns the figure and axes."""
        return figures.plot_terms({name: bound for name, bound in self.bounds.items() if self.is_measured(name)}, ax)

    def plot_layers(self, ax: Any = None) -> tuple[Any, Any]:
        """The layers with the most estimated complexity, on ``ax`` or new axes. Returns the figure and axes."""
        return figures.plot_layers(self.by_layer, ax)

    def to_dict(self) -> dict[str, Any]:
        """Everything, ready for ``json.dumps``. What was not measured is left out, with its reason in ``withheld``."""
        unknown = {name: bound.notes[0] for name, bound in self.bounds.items() if not self.is_measured(name)}
        complexities = {name: each for name, each in self.complexities.items() if each.converged}
        return {
            "task": self.task,
            "checksum": self.checksum,
            "rows": self.rows,
            "step": self.position.step,
            "epoch": self.position.epoch,
            "n": self.n,
            "train": self.train and asdict(self.train),
            "test" if self.is_test else "val": self.val and asdict(self.val),
            "findings": self.findings,
            "bounds": {name: bound.to_dict() for name, bound in self.bounds.items() if name not in unknown},
            "withheld": self.withheld | unknown,
            "best": self.best and asdict(self.best),
            "complexities": {name: estimate.to_dict() for name, estimate in complexities.items()},
            "batches": self.batches,
            "curve": [estimate.to_dict() for estimate in self.curve],
            "by_layer": self.by_layer,
            "memorization": self.memorization and asdict(self.memorization),
            "overlap": self.overlap,
            "baseline_error": self.baseline_error,
            "classes": self.classes,
            "scalars": self.scalars(),
            "other_loaders": {str(number): report.to_dict() for number, report in self.other_loaders.items()},
        }

    def __str__(self) -> str:
        return text.plain(self)
