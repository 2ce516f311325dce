"""The bounded loss of frozen weights, example by example."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rademacher_torch.data.examples import Examples
from rademacher_torch.formulas import betting_upper
from rademacher_torch.losses import per_example
from rademacher_torch.runtime.cost import Cost, within_memory
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.task import Task
from rademacher_torch.runtime.validators import check_finite

# In the order of Task.score. An example with no target is unlabelled.
SCORE = np.dtype([(name, np.float64) for name in ("loss", "error", "targets", "label", "prediction", "label_share")])
Scores = np.ndarray[Any, np.dtype[np.void]]


@dataclass(frozen=True)
class Risk:
    """Mean loss and, for a classifier, mean error on ``examples``. The ``unlabelled`` ones are not among them.

    Attributes:
        stderr: The standard error of ``loss``.
        limit: Where the examples are a random part of the training set, an upper limit on the loss on all of it.
    """

    loss: float
    error: float | None
    examples: int
    unlabelled: int = 0
    stderr: float = 0.0
    limit: float | None = None

    @classmethod
    def of(cls, scores: Scores, task: Task) -> "Risk":
        labelled = scores[scores["targets"] > 0]
        if not len(labelled):
            raise ValueError("Every label is the loss's ignore_index. Pass examples with labels.")
        error = None if task.classes is None else float(labelled["error"].mean())
        stderr = float(labelled["loss"].std() / np.sqrt(len(labelled)))
        return cls(float(labelled["loss"].mean()), error, len(labelled), len(scores) - len(labelled), stderr)


def risk_of_a_part(scores: Scores, task: Task, population: int, delta: float) -> Risk:
    risk = Risk.of(scores, task)
    if len(scores) >= population:
        return risk
    losses = np.random.default_rng(0).permutation(scores["loss"][scores["targets"] > 0])
    return replace(risk, limit=max(betting_upper(losses, -math.log(delta), population), risk.loss))


def score_examples(
    replica: ModelReplica, task: Task, examples: Examples, cost: Cost, ranks: DistributedContext = SINGLE_PROCESS
) -> Scores:
    """In the order of ``examples``, which every rank holds and the ranks divide among them."""
    shares = examples.split(-(-len(examples) // ranks.size))
    own = [within_memory(cost, partial(_score, replica, task, share)) for _, share in ranks.share(shares)]
    return np.concatenate([scores for part in ranks.gather(own) for scores in part])


def measure_risk(
    replica: ModelReplica, task: Task, examples: Examples, cost: Cost, ranks: DistributedContext = SINGLE_PROCESS
) -> Risk:
    return Risk.of(score_examples(replica, task, examples, cost, ranks), task)


@torch.no_grad()
def _score(replica: ModelReplica, task: Task, examples: Examples, cost: Cost) -> Scores:
    parts = []
    for batch, count in examples.counted_batches(cost.fast_batch):
        outputs, targets = replica(batch)
        if len(outputs) != count:
            raise ValueError(f"{count} examples gave {len(outputs)} outputs. The collate_fn must keep every one.")
        has_overflown = ~outputs.reshape(count, -1).sum(1, keepdim=True).isfinite()
        parts.append(torch.cat([task.score(outputs, targets), has_overflown.to(outputs.dtype)], 1))
    found = torch.cat(parts).cpu().double().numpy()
    if np.isnan(found[:, 0]).any() or found[:, -1].any():
        _refuse_bad_data(replica, task, examples, cost)
    return np.ascontiguousarray(np.nan_to_num(found[:, :-1], nan=1.0)).view(SCORE)[:, 0]


def _refuse_bad_data(replica: ModelReplica, task: Task, examples: Examples, cost: Cost) -> None:
    """Goes through the examples again, with every check. A model's own NaN passes, and counts as an error."""
    for batch in examples.batches(cost.fast_batch):
        outputs, targets = replica(batch)
        per_example(task.loss, outputs, targets)
        if not outputs.isfinite().all():
            check_finite(batch, targets)
