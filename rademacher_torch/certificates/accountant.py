"""Divides delta among all the weights that a validation set could have led to. docs/certificates.md derives it."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from rademacher_torch import formulas

RESERVE = 0.04  # of delta, for checks beyond the first plan
SIDE_SHARE = 0.01  # of a check's share: once for runs that branch off there, and once for rates changed by hand

_STORED = (
    "checks",
    "planned",
    "has_planned",
    "extensions",
    "log_reserve",
    "log_planned_share",
    "log_last_share",
    "runs",
    "decisions",
    "reductions",
    "unobserved",
    "rate_changes",
    "schedulers",
    "prices",
    "expected",
    "known",
)


class ConfidenceAccountant:
    """Shares are natural logarithms of fractions of delta. A price is ``ln(1 / share)``, with everything paid.

    Attributes:
        planned: How many checks are left of the plan. They have equal shares.
        extensions: How many parts of the reserve were given out, each to a later plan or an unplanned check.
        runs: How many models were trained from the start under this accountant.
        decisions: Of plateau schedulers, of which ``reductions`` were to lower the rate.
        unobserved: Further decisions whose outcome is unknown. Each costs one bit.
        rate_changes: After how many checks a rate changed that no scheduler sets.
        schedulers: For each plateau scheduler, its steps, best value and cooldown when it was last seen.
        prices: Of each pair of weights and rows that was certified. Asking again costs nothing.
        expected: Checksums of the parameters as training left them, and as they were then checked.
        known: Checksums of all earlier parameters that training could go back to.
    """

    def __init__(self, runs: int = 1) -> None:
        self.checks = 0
        self.planned = 0
        self.has_planned = False
        self.extensions = 0
        self.log_reserve = 0.0
        self.log_planned_share = 0.0
        self.log_last_share = 0.0
        self.runs = runs
        self.decisions = 0
        self.reductions = 0
        self.unobserved = 0
        self.rate_changes = 0
        self.schedulers: dict[int, list[float]] = {}
        self.prices: dict[str, float] = {}
        self.expected: list[str] = []
        self.known: dict[str, bool] = {}

    def plan(self, checks: int) -> None:
        """Gives the next ``checks`` equal shares. A shorter plan raises none, as the rows may have cut it short."""
        if checks == self.planned or checks == 0:
            return
        if self.planned:
            log_total = self.log_planned_share + math.log(min(self.planned, checks))
        elif self.has_planned:
            log_total = self._extend()
        else:
            log_left = self.log_reserve - math.log(self.extensions + 1)
            log_total = log_left + math.log(1 - RESERVE)
            self.log_reserve = log_left + math.log(RESERVE)
            self.extensions = 0
            self.has_planned = True
        self.planned = checks
        self.log_planned_share = log_total - math.log(checks)

    def spend(self, weights: str, rows: str, is_planned: bool) -> float:
        """The price of certifying these weights on these rows."""
        key = f"{weights} {rows}"
        if key in self.prices and not is_planned:
            return self.prices[key]
        self.skip(is_planned)
        return self.prices.setdefault(key, self._steering() + math.log(self.runs) - self.log_last_share)

    def skip(self, is_planned: bool) -> None:
        """Uses up a check's share. One that failed could still have been chosen."""
        self.checks += 1
        if is_planned and self.planned:
            self.planned -= 1
            self.log_last_share = self.log_planned_share
        else:
            self.log_last_share = self._extend()

    def observe(self, parameters: str, was_trained: bool) -> None:
        """Pays for parameters that were set by anything but training steps."""
        if parameters in self.expected:
            return
        if parameters in self.known:
            if not self.checks:  # a validation loop of the user's own may have chosen them
                self.log_last_share = self._extend()
            self._branch(math.log(len(self.known)))
        elif self.checks and self.expected and not was_trained:  # it may have blended any of the earlier weights
            self._branch(self.checks * math.log(2))
        self.expected = [parameters]
        self.known[parameters] = True

    def observe_checked(self, parameters: str, was_trained: bool) -> None:
        """A check may see other parameters than training goes on with, such as their average."""
        trained = self.expected[:1] if was_trained and parameters not in self.known else []
        self.observe(parameters, was_trained)
        self.expected = list(dict.fromkeys([*trained, *self.expected]))

    def stop_early(self) -> None:
        """The validation set may have chosen this moment, so whatever follows branches off here."""
        if self.checks:
            self.planned = 0
            self._branch(0.0)

    def pay_for_unknown_history(self, steps: int, decisions: int) -> None:
        """Any of the ``steps`` may have been a check, and the weights may have been chosen from among them."""
        if steps > self.checks:
            self.checks = steps
            self.planned = 0
            self.has_planned = False
            self.log_reserve += math.log(formulas.sequence_share(steps)) - math.log(self.extensions + 1)
            self.log_last_share = self.log_reserve
            self.log_reserve += math.log(1 - SIDE_SHARE)
            self.extensions = 0
            self.unobserved += decisions

    def watch_schedulers(self, schedulers: Sequence[Any]) -> None:
        """Call it before every training step. A scheduler's state tells its decision, whatever else sets the rate."""
        for number, scheduler in enumerate(schedulers):
            if not isinstance(scheduler, ReduceLROnPlateau):
                continue
            now = [float(scheduler.last_epoch), float(scheduler.best), float(scheduler.cooldown_counter)]
            steps_before, *state = self.schedulers.get(number, [0.0])
            steps = int(now[0] - steps_before if now[0] >= steps_before else now[0])
            if steps == 1 and state:
                best_before, cooldown_before = state
                self.decisions += 1
                if now[1] == best_before and scheduler.num_bad_epochs == 0 and not cooldown_before:
                    self.reductions += 1
            else:
                self.unobserved += steps
            self.schedulers[number] = now

    def state_dict(self) -> dict[str, Any]:
        return {name: _copied(getattr(self, name)) for name in _STORED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An earlier state gives nothing back. If its weights are loaded too, ``observe`` pays for that."""
        is_as_spent = state["checks"] == self.checks and state["log_last_share"] <= self.log_last_share
        if state["checks"] > self.checks or is_as_spent:
            vars(self).update({name: _copied(state[name]) for name in _STORED})

    def _extend(self) -> float:
        self.extensions += 1
        return self.log_reserve + math.log(formulas.sequence_share(self.extensions))

    def _branch(self, log_choices: float) -> None:
        """Begins anew, on a part of the latest check's share. A third goes to each of the three kinds of branch."""
        planned = self.planned
        self.log_reserve = self.log_last_share + math.log(SIDE_SHARE / 3) - log_choices
        self.log_last_share = self.log_reserve
        self.log_reserve += math.log(1 - SIDE_SHARE)  # another branch may follow before the next check
        self.planned = 0
        self.has_planned = False
        self.extensions = 0
        self.plan(planned)

    def _steering(self) -> float:
        price = self.unobserved * math.log(2)
        if self.decisions:
            price += formulas.log_schedule_count(self.decisions, self.reductions)
        if not self.rate_changes:
            return price - math.log(1 - 2 * SIDE_SHARE)
        return price - math.log(SIDE_SHARE) + formulas.log_schedule_count(self.checks, self.rate_changes)


class SingleCheck(ConfidenceAccountant):
    """For a model that is checked once, and takes all of delta."""

    def __init__(self) -> None:
        super().__init__()
        self.has_planned = True

    def spend(self, weights: str, rows: str, is_planned: bool) -> float:
        return 0.0


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, (list, dict)) else value
