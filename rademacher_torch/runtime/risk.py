"""The bounded loss of frozen weights, each example counted once."""

from dataclasses import dataclass

import torch

from rademacher_torch.data.examples import Examples
from rademacher_torch.losses import MarginLoss, per_example
from rademacher_torch.runtime.cost import Cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import Task, check_finite
from rademacher_torch.targets import IGNORED


@dataclass(frozen=True)
class Risk:
    """Mean loss and, for a classifier, mean error on ``examples``. The ``unlabelled`` ones are not among them."""

    loss: float
    error: float | None
    examples: int
    unlabelled: int = 0


@torch.no_grad()
def measure_risk(
    replica: ModelReplica, task: Task, examples: Examples, cost: Cost, ranks: DistributedContext = SINGLE_PROCESS
) -> Risk:
    totals = torch.zeros(3, dtype=torch.float64)
    for _, share in ranks.share(examples.split(-(-len(examples) // ranks.size))):
        for batch, count in share.counted_batches(cost.fast_batch):
            outputs, targets = replica(batch)
            if len(outputs) != count:
                raise ValueError(f"{count} examples gave {len(outputs)} outputs. The collate_fn must keep every one.")
            if not outputs.isfinite().all():
                check_finite(batch, targets)
            totals[0] += per_example(task.loss, outputs, targets).sum(dtype=torch.float64).cpu()
            if isinstance(task.loss, MarginLoss):
                totals[1] += task.loss.errors(outputs, targets).sum(dtype=torch.float64).cpu()
                labels = task.loss.labels(outputs, targets, task.loss.find_class_dim(outputs, targets))
                totals[2] += (labels == IGNORED).all(1).sum().cpu()
    loss, error, unlabelled = ranks.sum(totals).tolist()
    if not (labelled := len(examples) - int(unlabelled)):
        raise ValueError("Every label is the loss's ignore_index. Pass examples with labels.")
    error = None if task.classes is None else min(error / labelled, 1.0)
    return Risk(min(loss / labelled, 1.0), error, labelled, int(unlabelled))
