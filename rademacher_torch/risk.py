"""The bounded loss of frozen weights, each example counted once."""

from dataclasses import dataclass

import torch

from rademacher_torch.access.checks import Task, check_finite
from rademacher_torch.access.cost import Cost
from rademacher_torch.access.examples import Examples
from rademacher_torch.access.reader import Reader
from rademacher_torch.access.team import SOLO, Team
from rademacher_torch.losses import MarginLoss, per_example


@dataclass(frozen=True)
class Risk:
    """Mean loss and, for a classifier, mean error on ``examples``."""

    loss: float
    error: float | None
    examples: int


@torch.no_grad()
def measure_risk(reader: Reader, task: Task, examples: Examples, cost: Cost, team: Team = SOLO) -> Risk:
    totals = torch.zeros(2, dtype=torch.float64)
    for _, share in team.mine(examples.split(-(-len(examples) // team.size))):
        for batch in share.batches(cost.fast_batch):
            outputs, targets = reader(batch)
            if not outputs.isfinite().all():
                check_finite(batch, targets)
            totals[0] += per_example(task.loss, outputs, targets).sum(dtype=torch.float64).cpu()
            if isinstance(task.loss, MarginLoss):
                totals[1] += task.loss.errors(outputs, targets).sum(dtype=torch.float64).cpu()
    loss, error = (team.sum(totals) / len(examples)).clamp(0, 1).tolist()
    return Risk(loss, None if task.classes is None else error, len(examples))
