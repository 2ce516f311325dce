"""The bounded loss of frozen weights, each example counted once."""

from dataclasses import dataclass

import torch

from rademacher_torch.access.checks import Task, check_finite
from rademacher_torch.access.cost import Cost
from rademacher_torch.access.examples import Examples
from rademacher_torch.access.reader import Reader
from rademacher_torch.access.team import SOLO, Team
from rademacher_torch.losses import MarginLoss, per_example
from rademacher_torch.targets import IGNORED


@dataclass(frozen=True)
class Risk:
    """Mean loss and, for a classifier, mean error on ``examples``. The ``unlabelled`` ones are not among them."""

    loss: float
    error: float | None
    examples: int
    unlabelled: int = 0


@torch.no_grad()
def measure_risk(reader: Reader, task: Task, examples: Examples, cost: Cost, team: Team = SOLO) -> Risk:
    totals = torch.zeros(3, dtype=torch.float64)
    for _, share in team.mine(examples.split(-(-len(examples) // team.size))):
        for batch, count in share.counted_batches(cost.fast_batch):
            outputs, targets = reader(batch)
            if len(outputs) != count:
                raise ValueError(f"{count} examples gave {len(outputs)} outputs. The collate_fn must keep every one.")
            if not outputs.isfinite().all():
                check_finite(batch, targets)
            totals[0] += per_example(task.loss, outputs, targets).sum(dtype=torch.float64).cpu()
            if isinstance(task.loss, MarginLoss):
                totals[1] += task.loss.errors(outputs, targets).sum(dtype=torch.float64).cpu()
                labels = task.loss.labels(outputs, targets, task.loss.find_class_dim(outputs, targets))
                totals[2] += (labels == IGNORED).all(1).sum().cpu()
    loss, error, unlabelled = team.sum(totals).tolist()
    if not (labelled := len(examples) - int(unlabelled)):
        raise ValueError("Every label is the loss's ignore_index. Pass examples with labels.")
    error = None if task.classes is None else min(error / labelled, 1.0)
    return Risk(min(loss / labelled, 1.0), error, labelled, int(unlabelled))
