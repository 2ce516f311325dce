"""The complexity on ``n`` examples of the loss linearized along the path from the start to the current weights.

The change of an example's loss is ``<g, theta - start>``, with ``g`` its gradient averaged over that line. The class
replaces ``theta - start`` by any ``D`` in a box on the axes of ``axes.py``: each coordinate may go as far as training
moved it, either way, or only training's way where held-out examples confirm it. With ``r_j`` half the box's side, by
the central limit theorem

    R_n ~ sqrt(2/pi) sum_j r_j sqrt(E g_j^2 / n).

Each example's gradient is taken at one point of the line, which can only raise ``E g_j^2``.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.data.examples import Examples
from rademacher_torch.linearized.gradients import exact_supremum
from rademacher_torch.linearized.passes import Matrices, Passes, Squares, along_path
from rademacher_torch.runtime.cost import Cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.random_state import seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import Task
from rademacher_torch.runtime.weights import Weights
from rademacher_torch.signs import draw_signs

_SMALLEST_PASS, _LARGEST_PASS = 16, 128
_AXES_ROUNDS, _AXES_PASSES = 2, 4
_FEWEST_PASSES = 16  # for each of the two second moments, and for the mean
_FEWEST_BATCHES, _MOST_BATCHES = 2, 16
_BATCH_SHARE = 1 / 32  # of the work
_FEWEST_EFFECTIVE_EXAMPLES = 3
_UNSEEN_SHARE = 0.01
_BATCH, _AXES, _HELD_OUT, _TRAINING, _REST = range(5)  # streams of signs


@dataclass(frozen=True)
class LinearizedComplexity:
    """
    Attributes:
        value: The complexity on the training set, or the ceiling if there is a ``failure``.
        stderr: Roughly how much ``value`` varies with the signs.
        batch_values: The exact suprema of ``LinearizedClass`` on some validation batches.
        by_layer: The parts of the formula's value, by module name.
        failure: Why the linearization says nothing about this model, if so.
        work: What the estimate cost.
    """

    value: float
    stderr: float
    batch_values: list[float]
    by_layer: dict[str, float]
    failure: str | None
    work: float


def linearized_complexity(
    replica: ModelReplica,
    task: Task,
    start: Weights,
    train: Examples | None,
    val: Examples,
    cost: Cost,
    *,
    n: int,
    work: float = math.inf,
    seed: int = 0,
    ranks: DistributedContext = SINGLE_PROCESS,
) -> LinearizedComplexity:
    """For each coordinate, ``E g^2`` is the larger of its values on held-out and on training examples.

    ``replica`` is float32 or wider, ``start`` has its names, and the examples are in random order. At most ``work`` is
    spent, unless it cannot buy 58 small passes or the features are so rare that a subsample would miss them. Without
    ``train`` only ``batch_values`` means anything. The caller adds the gap measured at the start.
    """
    size = min(val.batch_size, n, len(val))
    count = min(work * (1 if train is None else _BATCH_SHARE) / cost.gradient(size), _MOST_BATCHES)
    batches = _batches(val[: len(val) // size * size], size, max(_FEWEST_BATCHES, int(count)))
    batch_values = _batch_values(replica, task, start, batches, cost, seed, ranks)
    spent = len(batches) * cost.gradient(size)
    if train is None:
        return LinearizedComplexity(LOSS_CEILING, 0.0, batch_values, {}, "there are no training examples", spent)
    passes = Passes(replica, task.loss, start, cost, seed, ranks)
    if not passes.weights:
        return LinearizedComplexity(0.0, 0.0, batch_values, {}, None, spent)

    size = min(_pass_size(passes, work - spent), cost.fast_batch)
    batches = _batches(val, size, _AXES_ROUNDS * _AXES_PASSES)
    passes.find_axes([along_path(batches[turn::_AXES_ROUNDS], _AXES, turn) for turn in range(_AXES_ROUNDS)])
    affordable = int(min((work - spent - passes.work) / passes.price(size), 2**40))
    batches = _batches(val, size, max(_FEWEST_PASSES, min(affordable // 4, -(-len(val) // size))))
    held_out = along_path(batches, _HELD_OUT)

    squares = Squares(passes.weights)
    passes.add_squares(squares, held_out)
    deviations: Matrices = {}
    effective = _merge(squares, deviations, ranks)
    squares = Squares(passes.weights)
    _add_training(passes, squares, deviations, train, size, max(_FEWEST_PASSES, affordable - 2 * len(held_out)))
    effective = min(effective, _merge(squares, deviations, ranks))

    pulls = passes.mean_gradient(held_out)
    distinct = min(len(val), sum(map(len, batches)))
    by_layer: dict[str, float] = {}
    for name in passes.weights:
        part = _box_sum(passes.movement(name), deviations.pop(name), pulls.pop(name), distinct)
        layer = name.rpartition(".")[0] or name
        by_layer[layer] = by_layer.get(layer, 0.0) + math.sqrt(2 / math.pi / n) * part
    value, failure = sum(by_layer.values()), None
    if not math.isfinite(value):
        failure = "the gradients are not finite"
    elif effective < _FEWEST_EFFECTIVE_EXAMPLES:
        failure = "the outputs are saturated, so hardly any example has a gradient"
    spread = _relative_error(sorted(itertools.chain(*ranks.gather(squares.sizes))))
    value, stderr = (LOSS_CEILING, 0.0) if failure else (value, value * spread)
    return LinearizedComplexity(value, stderr, batch_values, by_layer, failure, spent + passes.work)


def _pass_size(passes: Passes, work: float) -> int:
    """Small enough for ``work`` to buy the fewest passes, but not so small that their fixed costs dominate."""
    fixed = passes.price(0)
    spare = work / (_AXES_ROUNDS * _AXES_PASSES + 3 * _FEWEST_PASSES) - fixed
    return int(min(max(max(spare, fixed) / (passes.price(1) - fixed), _SMALLEST_PASS), _LARGEST_PASS))


def _batches(examples: Examples, size: int, count: int) -> list[Examples]:
    """``count`` batches of about equal size. A small sample is used again, with other signs."""
    used = examples[: count * size]
    return (_divide(used, -(-len(used) // size)) * count)[:count]


def _divide(examples: Examples, parts: int) -> list[Examples]:
    edges = [len(examples) * number // parts for number in range(parts + 1)]
    return [examples[first:last] for first, last in itertools.pairwise(edges)]


def _batch_values(
    replica: ModelReplica,
    task: Task,
    start: Weights,
    batches: list[Examples],
    cost: Cost,
    seed: int,
    ranks: DistributedContext,
) -> list[float]:
    suprema = torch.zeros(len(batches), dtype=torch.float64)
    for number, batch in ranks.share(batches):
        signs = draw_signs(1, len(batch), seeded(seed, _BATCH, number))[0]
        suprema[number] = exact_supremum(replica, task.loss, start, batch, signs, cost.fast_batch)
    replica.model.zero_grad()
    return ranks.sum(suprema).tolist()


def _add_training(
    passes: Passes, squares: Squares, deviations: Matrices, train: Examples, size: int, count: int
) -> None:
    """Adds ``count`` passes, and then all other examples if those could still reach many weights that moved."""
    count = min(count, len(train), max(_FEWEST_PASSES, -(-len(train) // size)))
    used, rest = train[: count * size], train[count * size :]
    jobs = along_path(_divide(used, count), _TRAINING)
    if not len(rest):
        passes.add_squares(squares, jobs)
        return
    passes.add_squares(squares, jobs[::2])
    before, half = _unseen(passes, squares, deviations), squares.examples
    passes.add_squares(squares, jobs[1::2])
    after = _unseen(passes, squares, deviations)
    # New weights turn up ever more slowly, so the rate so far limits what is left to find. Weights that only decayed
    # never turn up.
    to_find = torch.minimum(after, (before - after) * len(rest) / (len(used) - half))
    if to_find.max() > _UNSEEN_SHARE:
        passes.add_squares(squares, along_path(rest.split(size), _REST))


def _unseen(passes: Passes, squares: Squares, deviations: Matrices) -> Tensor:
    """For each tensor, the share of its movement in coordinates for which no example has given a gradient."""
    shares = []
    for name, sums in squares.sums.items():
        seen = passes.ranks.sum(sums).bool().logical_or_(deviations[name])
        moved = passes.movement(name).abs_()
        total = float(moved.sum())
        shares.append(float(moved.masked_fill_(seen, 0).sum()) / total if total else 0.0)
    return torch.tensor(shares)


def _merge(squares: Squares, deviations: Matrices, ranks: DistributedContext) -> float:
    """Raises ``deviations`` to the root mean squares, and returns how many examples those really rest on."""
    for name in list(squares.sums):
        root = ranks.sum(squares.sums.pop(name)).div_(squares.examples).sqrt_().bfloat16()  # half the memory
        deviations[name] = torch.maximum(root, deviations.get(name, root), out=root)
    total, total_of_squares = ranks.sum(squares.activity)
    return float((total**2 / total_of_squares).nan_to_num(0.0))


def _box_sum(moved: Tensor, deviation: Tensor, pull: Tensor, examples: int) -> float:
    """``sum_j r_j sqrt(E g_j^2)``. Overwrites ``moved`` and ``pull``, the mean gradient of held-out ``examples``."""
    # Confirmed: the held-out loss fell along the coordinate's movement, by more than its standard error.
    terms = moved.mul_(deviation)
    confirmed = pull.mul_(terms.sign()).mul_(-math.sqrt(examples)) > deviation
    terms.abs_()
    # Half the side, and no less: shrinking it to the noise's share of the pull undercuts the gap of correlated inputs.
    return float(terms.sum()) - float(terms.mul_(confirmed).sum()) / 2


def _relative_error(sizes: list[tuple[float, float]]) -> float:
    """Of the mean size. Differences between neighbours on the path leave out the trend along it."""
    values = torch.tensor([size for _, size in sizes], dtype=torch.float64)
    variance = values.diff().square().mean() / 2
    return float((variance / len(values)).sqrt().div(values.mean()).nan_to_num(0.0))
