"""The linearized complexity on ``n`` examples, from second moments of gradients.

``R_n ~ sqrt(2/pi) sum_j r_j sqrt(mean_i g_ij^2 / n)``. The square of a signed gradient estimates ``sum_i g_ij^2``.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.access.checks import Task
from rademacher_torch.access.cost import Cost
from rademacher_torch.access.examples import Examples
from rademacher_torch.access.guard import seeded
from rademacher_torch.access.reader import Reader
from rademacher_torch.access.team import SOLO, Team
from rademacher_torch.access.weights import Weights, trainable
from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.linearized.gradients import distance_moved, path_of, signed_gradient
from rademacher_torch.losses import per_example
from rademacher_torch.signs import draw_signs

_FEWEST_PASSES = 16
_FEWEST_EFFECTIVE_EXAMPLES = 3
_UNSEEN_SHARE = 0.01

Moments = dict[str, Tensor]


@dataclass(frozen=True)
class LinearizedComplexity:
    """
    Attributes:
        value: The complexity on the training set, or the ceiling if there is a ``failure``.
        batch_value: The exact complexity on one validation batch, averaged.
        by_layer: The parts of the formula's value, by module name.
        failure: Why the linearization says nothing about this model, if so.
        work: What the estimate cost.
    """

    value: float
    stderr: float
    batch_value: float
    by_layer: dict[str, float]
    failure: str | None
    work: float


def linearized_complexity(
    reader: Reader,
    task: Task,
    start: Weights,
    train: Examples | None,
    val: Examples,
    cost: Cost,
    *,
    n: int,
    work: float = math.inf,
    seed: int = 0,
    team: Team = SOLO,
) -> LinearizedComplexity:
    """Per weight, the larger of the held-out second moment and the one on training data along the path from the start.

    ``reader`` is float32 or wider, ``start`` has its names, and the examples are in random order. About ``work`` is
    spent, and more where the features are so rare that a subsample would miss them. Without ``train`` only
    ``batch_value`` means anything. The caller adds the gap measured at the start.
    """
    weights = trainable(reader.model)
    size = min(val.batch_size, n, len(val))
    affordable = max(_FEWEST_PASSES, int(min(work / 2 / cost.gradient(size), 2**40)))
    batches = val[: affordable * size].split(size)
    batches *= -(-_FEWEST_PASSES // len(batches))  # a small set needs several draws
    suprema = torch.zeros(len(batches), dtype=torch.float64)

    def squares(jobs: list[Examples], stream: int, visit: Callable[[float], None], record: bool = False) -> Moments:
        moments = {name: torch.zeros_like(p) for name, p in weights.items()}
        for number, job in team.mine(jobs):
            visit((number + 0.5) / len(jobs))
            signs = draw_signs(1, len(job), seeded(seed, stream, number))[0]
            for name, gradient in signed_gradient(reader, task.loss, job, signs, cost.fast_batch).items():
                moments[name].addcmul_(gradient, gradient)
                if record:
                    suprema[number] += gradient.abs_().mul_(distance_moved(weights[name], start[name])).sum().cpu()
        return {name: team.sum(moment).div_(sum(map(len, jobs))) for name, moment in moments.items()}

    moments = squares(batches, 0, lambda _: None, record=True)
    spent = len(batches) * cost.gradient(size)
    suprema = team.sum(suprema)
    sizes = torch.tensor([len(batch) for batch in batches])
    if train is not None:
        size = max(1, min(128, len(train) // _FEWEST_PASSES))
        used = train[: size * max(_FEWEST_PASSES, int(min(work / 2 / cost.gradient(size), 2**40)))]
        while True:
            jobs = used.split(size)
            with path_of(reader, start) as path:
                along = squares(jobs, 1, path.go)
            spent += len(jobs) * cost.gradient(size)
            if len(used) == len(train) or _unseen_share(weights, start, along, moments) <= _UNSEEN_SHARE:
                break
            used = train
        moments = {name: torch.maximum(moment, along[name], out=moment) for name, moment in moments.items()}

    by_layer: Counter[str] = Counter()
    for name, moment in moments.items():
        part = (distance_moved(weights[name], start[name]) * moment.sqrt_()).sum(dtype=torch.float64)
        by_layer[name.rpartition(".")[0] or name] += math.sqrt(2 / math.pi / n) * float(part)  # type: ignore[assignment]
    value, failure = float(sum(by_layer.values())), None
    if not math.isfinite(value):
        failure = "the gradients are not finite"
    elif _effective_examples(reader, task, val[:2048], cost) < _FEWEST_EFFECTIVE_EXAMPLES:
        failure = "the outputs are saturated, so hardly any example has a gradient"
    scaled = suprema / sizes.sqrt()
    spread = float((scaled.std() / scaled.mean()).nan_to_num(0.0)) / math.sqrt(len(batches))
    return LinearizedComplexity(
        LOSS_CEILING if failure else value,
        0.0 if failure else value * spread,
        float(suprema.sum() / sizes.sum()),
        dict(by_layer),
        failure,
        spent,
    )


def _unseen_share(weights: Weights, start: Weights, along: Moments, held_out: Moments) -> float:
    """The largest share of a tensor's movement that lies in weights for which no example gave a gradient."""
    shares = [0.0]
    for name, weight in weights.items():
        moved = distance_moved(weight, start[name])
        shares.append(float((moved * ((along[name] == 0) & (held_out[name] == 0))).sum() / (moved.sum() + 1e-30)))
    return max(shares)


def _effective_examples(reader: Reader, task: Task, examples: Examples, cost: Cost) -> float:
    """``(sum w)^2 / sum w^2`` for the squared norms ``w`` of the loss's gradients by the outputs."""
    norms = []
    for batch in examples.batches(cost.fast_batch):
        with torch.no_grad():
            outputs, targets = reader(batch)
        (gradient,) = torch.autograd.grad(per_example(task.loss, outputs.requires_grad_(), targets).sum(), outputs)
        norms.append(gradient.reshape(len(outputs), -1).double().square().sum(1))
    w = torch.cat(norms)
    w = w / w.max()
    return float((w.sum() ** 2 / w.square().sum()).nan_to_num(0.0))
