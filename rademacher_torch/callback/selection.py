"""Counts how far the validation set has steered a run, which the held-out certificates must pay for."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from rademacher_torch import formulas


@dataclass
class Selection:
    """Plain data, stored in checkpoints.

    Attributes:
        checks: Each is a checkpoint that could be chosen.
        decisions: Of plateau schedulers, of which ``reductions`` lowered the learning rate.
        unobserved: Further decisions whose outcome is unknown. Each costs one bit.
        schedulers: For each plateau scheduler, its step count and learning rates when last seen.
    """

    checks: int = 0
    decisions: int = 0
    reductions: int = 0
    unobserved: int = 0
    schedulers: dict[int, list[float]] = field(default_factory=dict)

    def watch(self, schedulers: list[Any]) -> None:
        """Call it before every training step."""
        for number, scheduler in enumerate(schedulers):
            if not isinstance(scheduler, ReduceLROnPlateau):
                continue
            now = [float(scheduler.last_epoch), *(float(group["lr"]) for group in scheduler.optimizer.param_groups)]
            before = self.schedulers.get(number, [0.0])
            steps = int(now[0] - before[0] if now[0] >= before[0] else now[0])
            is_alone = sum(other.optimizer is scheduler.optimizer for other in schedulers) == 1
            if steps == 1 and is_alone and len(before) == len(now):
                self.decisions += 1
                self.reductions += now[1:] != before[1:]
            else:
                self.unobserved += steps
            self.schedulers[number] = now

    def log_candidates(self) -> float:
        """``ln(1 / share of delta)`` for the latest check."""
        schedule = formulas.log_schedule_count(self.decisions, self.reductions) if self.decisions else 0.0
        return -math.log(formulas.sequence_share(self.checks)) + schedule + self.unobserved * math.log(2)
