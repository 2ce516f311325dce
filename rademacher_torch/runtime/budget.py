"""The work that a run may spend on estimates, in the units of ``cost.py``."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

# Once for a run, and together about two seconds of one core.
FLOOR_FOR_CHECKS = 8e10
FLOOR_FOR_THE_END = 1.2e11
_UNPLANNED_CHECKS = 10  # how many more to expect where there is no plan
_SECONDS_BEFORE_A_BAR = 2.0


@dataclass
class Budget:
    """Work that is not spent at one check is saved for later ones.

    Attributes:
        balance: What may be spent now.
        income: The part of it that came in at this check.
        floor_for_checks: What is left of the run's floor, for the checks and for the end.
    """

    balance: float = 0.0
    income: float = 0.0
    floor_for_checks: float = FLOOR_FOR_CHECKS
    floor_for_the_end: float = field(default_factory=lambda: FLOOR_FOR_THE_END)
    _bar: Any = field(default=None, repr=False, compare=False)
    _balance_at_start: float = field(default=0.0, repr=False, compare=False)

    @property
    def is_unlimited(self) -> bool:
        return self.balance == math.inf

    def earn(self, work: float, checks_left: int | None) -> None:
        """Adds this check's share of the run's work, and of the floor."""
        released = self.floor_for_checks / (checks_left or _UNPLANNED_CHECKS)
        self.floor_for_checks -= released
        self.income = work + released
        self.balance += self.income

    def release_floor(self) -> None:
        self.balance += self.floor_for_checks + self.floor_for_the_end
        self.floor_for_checks = 0.0
        self.floor_for_the_end = 0.0

    def spend(self, work: float) -> None:
        self.balance -= work

    @contextmanager
    def progress_bar(self, is_shown: bool) -> Iterator[None]:
        """It appears only once the work has taken a while."""
        self._balance_at_start = self.balance
        with tqdm(
            total=None if self.is_unlimited else max(self.balance, 1.0),
            desc="Fitting random labels",
            bar_format="{desc}: {elapsed}"
            if self.is_unlimited
            else "{l_bar}{bar}| {elapsed}, at most {remaining} more",
            delay=_SECONDS_BEFORE_A_BAR,
            leave=False,
            disable=not is_shown,
        ) as self._bar:
            yield
        self._bar = None

    def show_progress(self, unpaid: float) -> bool:
        """Counts work that is under way. Returns False, so that a search can ask it whether to stop."""
        if self._bar is not None and not self._bar.disable:
            done = 0.0 if self.is_unlimited else min(self._balance_at_start - self.balance + unpaid, self._bar.total)
            self._bar.update(done - self._bar.n)
        return False

    def state_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("balance", "floor_for_checks", "floor_for_the_end")}
