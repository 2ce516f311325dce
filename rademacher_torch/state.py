"""What carries over from check to check, and its stored format. docs/checkpoints.md lists the names."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rademacher_torch.certificates.accountant import ConfidenceAccountant
from rademacher_torch.data.intake import RowKeys
from rademacher_torch.data.record import RowRecord
from rademacher_torch.estimators.protocol import Estimator
from rademacher_torch.reporting.report import Best, History, Position, Shift
from rademacher_torch.runtime.budget import Budget
from rademacher_torch.runtime.start import Start
from rademacher_torch.runtime.training_log import Progress
from rademacher_torch.settings import Settings

STATE_VERSION = 2

UNRECORDED = "Part of the training was not recorded. No held-out example was among its rows."


@dataclass
class RunState:
    """Everything that is known about one model's training.

    Attributes:
        trained, validated, tested: The rows that were used in each way.
        tests: The checksums of the weights that were tested.
        scale: The ``max_error`` of a regression loss, once it is fixed.
        longest_pass: The most rows that a rank has seen in one pass over the training data.
        at_last_check: ``progress`` as it was then.
        noted_at: After how many batches the accountant last saw the parameters.
        scheduled_checks: How many checks the user has asked for.
        rates: The learning rates that no scheduler sets, at the last check.
        stored_estimators: State for estimators that have not been made yet.
        batch_steps: For each class, how many per-batch values were drawn.
    """

    start: Start
    keys: RowKeys
    accountant: ConfidenceAccountant = field(default_factory=ConfidenceAccountant)
    budget: Budget = field(default_factory=Budget)
    trained: RowRecord = field(default_factory=RowRecord)
    validated: RowRecord = field(default_factory=RowRecord)
    tested: RowRecord = field(default_factory=RowRecord)
    tests: list[str] = field(default_factory=list)
    scale: float | None = None
    longest_pass: int = 0
    position: Position = field(default_factory=Position)
    progress: Progress = field(default_factory=Progress)
    at_last_check: Progress = field(default_factory=Progress)
    noted_at: int = 0
    scheduled_checks: int = 0
    rates: list[float] | None = None
    history: History = field(default_factory=History)
    estimators: dict[str, Estimator] = field(default_factory=dict)
    stored_estimators: dict[str, dict[str, Any]] = field(default_factory=dict)
    batch_steps: dict[str, int] = field(default_factory=dict)

    @classmethod
    def new(cls, settings: Settings, runs: int = 1) -> "RunState":
        start = Start(settings.start, settings.start_independent)
        return cls(start, RowKeys(settings.seed, settings.rows_recur), ConfidenceAccountant(runs))

    @property
    def has_trained_since_check(self) -> bool:
        return self.progress.batches > self.at_last_check.batches

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        best = self.history.best
        shift = self.history.shift
        estimators = {name: estimator.state_dict() for name, estimator in self.estimators.items()}
        return {
            "version": STATE_VERSION,
            **self.start.state_dict(model),
            "inputs": list(self.keys.inputs),
            "confidence": self.accountant.state_dict(),
            "budget": self.budget.state_dict(),
            "rows": {name: getattr(self, name).state_dict() for name in ("trained", "validated", "tested")},
            "tests": list(self.tests),
            "scale": self.scale,
            "longest_pass": self.longest_pass,
            "position": [self.position.step, self.position.epoch],
            "progress": self.progress.state_dict(),
            "at_last_check": self.at_last_check.state_dict(),
            "noted_at": self.noted_at,
            "scheduled_checks": self.scheduled_checks,
            "rates": self.rates,
            "best": best and [best.name, best.value, best.position.step, best.position.epoch, best.checksum],
            "gap_since": self.history.gap_since,
            "shift": shift and [shift.epoch, shift.measured, shift.explained, shift.rows],
            "estimators": self.stored_estimators | estimators,
            "batch_steps": dict(self.batch_steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rows that were seen stay seen, and spent confidence stays spent, also if ``state`` is an earlier one."""
        state = migrated(state)
        is_same_start = self.start.load_state_dict(state)
        self.keys.inputs = self.keys.inputs or tuple(state["inputs"])
        if state["confidence"]["checks"] >= self.accountant.checks:
            best = None
            if state["best"] is not None:
                name, value, step, epoch, checksum = state["best"]
                best = Best(name, value, Position(step, epoch), checksum)
            self.history = History(best, state["gap_since"], state["shift"] and Shift(*state["shift"]))
            self.budget = Budget(**state["budget"])
            self.batch_steps = dict(state["batch_steps"])
        self.accountant.load_state_dict(state["confidence"])
        for name, record in state["rows"].items():
            getattr(self, name).load_state_dict(record)
        self.tests = list(dict.fromkeys([*self.tests, *state["tests"]]))
        self.scale = self.scale or state["scale"]
        self.longest_pass = state["longest_pass"]
        self.position = Position(*state["position"])
        self.progress = Progress.from_state(state["progress"])
        self.at_last_check = Progress.from_state(state["at_last_check"])
        self.noted_at = state["noted_at"]
        self.scheduled_checks = state["scheduled_checks"]
        self.rates = state["rates"]
        self.estimators = {}
        self.stored_estimators = dict(state["estimators"]) if is_same_start else {}


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    version = state.get("version")
    if version == 1:
        return _from_version_1(state)
    if version != STATE_VERSION:
        raise ValueError(
            f"The checkpoint holds rademacher-torch state of version {version}, and this release reads versions 1 "
            f"and {STATE_VERSION}. Upgrade rademacher-torch, or load it without the callback."
        )
    return state


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """It keeps the start, the spent confidence and the finished fits. It had no record of rows."""
    selection = old["selection"]
    checks = selection["checks"]
    confidence = ConfidenceAccountant().state_dict() | {
        "checks": checks,
        # Check t took 1 / (t (t + 1)), as an unplanned one does. The next such share pays for any branch.
        "extensions": checks + 1,
        "log_last_share": -math.log((checks + 1) * (checks + 2)),
        "decisions": selection["decisions"],
        "reductions": selection["reductions"],
        "unobserved": selection["unobserved"],
        "schedulers": {number: seen[:1] for number, seen in selection["schedulers"].items()},
    }
    estimators = {
        name: {
            "checks": checks,
            "batches": {number: _fit_of_version_1(fit) for number, fit in ladder["batches"].items()},
            "samples": {size: _fit_of_version_1(fit) for size, fit in ladder["rungs"].items()},
        }
        for name, ladder in old["ladders"].items()
    }
    memorized = max((ladder["memorized"] for ladder in old["ladders"].values()), default=0)
    rows = RowRecord()
    rows.assume(UNRECORDED)
    return {
        "version": STATE_VERSION,
        "start": old["start"],
        "start_independent": old["start_independent"],
        "start_gap": old["start_gap"],
        "start_gap_rows": None,
        "inputs": [],
        "confidence": confidence,
        "budget": Budget().state_dict(),
        "rows": {"trained": rows.state_dict()},
        "tests": [],
        "scale": None,
        "longest_pass": 0,
        "position": [0, 0],
        "progress": Progress(batches=old["steps"], is_whole=False).state_dict(),
        "at_last_check": Progress().state_dict(),
        "noted_at": 0,
        "scheduled_checks": checks,
        "rates": None,
        "best": None,
        "gap_since": None,
        "shift": None,
        "estimators": estimators | {"memorization": {"memorized": memorized}},
        "batch_steps": old["batch_steps"],
        "scalars": old["scalars"],
    }


def _fit_of_version_1(fit: dict[str, Any]) -> dict[str, Any]:
    return {"sample": None} | {name: fit[name] for name in ("size", "radii", "fixed", "value", "converged")}
