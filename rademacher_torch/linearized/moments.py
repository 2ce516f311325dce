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
from rademacher_torch.linearized.gradients import exact_supremum, placed_start
from rademacher_torch.linearized.passes import Matrices, Passes, Squares, along_path
from rademacher_torch.linearized.rare_features import RareFeatureCheck
from rademacher_torch.runtime.cost import Cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.random_state import seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.task import Task
from rademacher_torch.runtime.weights import Weights
from rademacher_torch.signs import draw_signs

_SMALLEST_PASS = 16  # examples
_LARGEST_PASS = 128
_AXES_ROUNDS = 2
_AXES_PASSES = 4  # in each round
_FEWEST_PASSES = 16  # for each of the two second moments, and for the mean
_FEWEST_PASSES_IN_ALL = _AXES_ROUNDS * _AXES_PASSES + 3 * _FEWEST_PASSES
_MOST_PASSES = 2**40  # a whole number to stand for unlimited work
_FEWEST_BATCHES = 2
_MOST_BATCHES = 16
_BATCH_SHARE = 1 / 32  # of the work
_HELD_OUT_SHARE = 1 / 4  # of the passes, for the second moment, and as much again for the mean
_FEWEST_EFFECTIVE_EXAMPLES = 3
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
    start = placed_start(replica, start)
    batch_work = work if train is None else _BATCH_SHARE * work
    batches = _validation_batches(val, n, cost, batch_work)
    batch_values = _batch_values(replica, task, start, batches, cost, seed, ranks)
    spent = len(batches) * cost.gradient(len(batches[0]))
    if train is None:
        return LinearizedComplexity(LOSS_CEILING, 0.0, batch_values, {}, "there are no training examples", spent)
    passes = Passes(replica, task.loss, start, cost, seed, ranks)
    if not passes.weights:
        return LinearizedComplexity(0.0, 0.0, batch_values, {}, None, spent)

    size = min(_pass_size(passes, work - spent), cost.fast_batch)
    moments = _measure_moments(passes, train, val, size, work - spent)
    by_layer = _by_layer(passes, moments, n)
    value = sum(by_layer.values())
    spent += passes.work
    failure = _failure(value, moments)
    if failure is not None:
        return LinearizedComplexity(LOSS_CEILING, 0.0, batch_values, by_layer, failure, spent)
    return LinearizedComplexity(value, value * moments.relative_error, batch_values, by_layer, None, spent)


@dataclass(frozen=True)
class _Moments:
    """The gradients' moments, for each coordinate on the axes.

    Attributes:
        deviations: The larger of the root mean squares on held-out and on training examples.
        means: On ``held_out_examples`` distinct held-out examples.
        effective_examples: How many examples the second moments really rest on.
    """

    deviations: Matrices
    means: Matrices
    held_out_examples: int
    effective_examples: float
    relative_error: float


def _measure_moments(passes: Passes, train: Examples, val: Examples, size: int, work: float) -> _Moments:
    batches = _batches(val, size, _AXES_ROUNDS * _AXES_PASSES)
    passes.find_axes([along_path(batches[turn::_AXES_ROUNDS], _AXES, turn) for turn in range(_AXES_ROUNDS)])

    affordable = int(min((work - passes.work) / passes.price(size), _MOST_PASSES))
    held_out_passes = min(int(_HELD_OUT_SHARE * affordable), math.ceil(len(val) / size))
    held_out_passes = max(held_out_passes, _FEWEST_PASSES)
    training_passes = max(affordable - 2 * held_out_passes, _FEWEST_PASSES)
    held_out = along_path(_batches(val, size, held_out_passes), _HELD_OUT)

    deviations: Matrices = {}
    squares = Squares(passes.weights)
    passes.add_squares(squares, held_out)
    effective_held_out = _merge(squares, deviations, passes.ranks)

    squares = Squares(passes.weights)
    _add_training(passes, squares, deviations, train, size, training_passes)
    effective_training = _merge(squares, deviations, passes.ranks)
    sizes = sorted(itertools.chain(*passes.ranks.gather(squares.sizes())))

    return _Moments(
        deviations=deviations,
        means=passes.mean_gradient(held_out),
        held_out_examples=min(len(val), sum(len(job.examples) for job in held_out)),
        effective_examples=min(effective_held_out, effective_training),
        relative_error=_relative_error(sizes),
    )


def _by_layer(passes: Passes, moments: _Moments, n: int) -> dict[str, float]:
    """The formula's parts. It uses up the moments."""
    by_layer: dict[str, float] = {}
    for name in passes.weights:
        deviation = moments.deviations.pop(name)
        mean = moments.means.pop(name)
        part = _box_sum(passes.movement(name), deviation, mean, moments.held_out_examples)
        layer = name.rpartition(".")[0] or name
        by_layer[layer] = by_layer.get(layer, 0.0) + math.sqrt(2 / math.pi / n) * part
    return by_layer


def _failure(value: float, moments: _Moments) -> str | None:
    if not math.isfinite(value):
        return "the gradients are not finite"
    if moments.effective_examples < _FEWEST_EFFECTIVE_EXAMPLES:
        return "the outputs are saturated, so hardly any example has a gradient"
    return None


def _validation_batches(val: Examples, n: int, cost: Cost, work: float) -> list[Examples]:
    """Whole batches, none larger than the training set, as many as ``work`` buys."""
    size = min(val.batch_size, n, len(val))
    affordable = int(min(work / cost.gradient(size), _MOST_BATCHES))
    whole = val[: len(val) // size * size]
    return _batches(whole, size, max(affordable, _FEWEST_BATCHES))


def _pass_size(passes: Passes, work: float) -> int:
    """Small enough for ``work`` to buy the fewest passes, but not so small that their fixed costs dominate."""
    fixed = passes.price(0)
    per_example = passes.price(1) - fixed
    for_examples = max(work / _FEWEST_PASSES_IN_ALL - fixed, fixed)
    size = max(for_examples / per_example, _SMALLEST_PASS)
    return int(min(size, _LARGEST_PASS))


def _batches(examples: Examples, size: int, count: int) -> list[Examples]:
    """``count`` batches of about equal size. A small sample is used again, with other signs."""
    used = examples[: count * size]
    distinct = _divide(used, math.ceil(len(used) / size))
    return list(itertools.islice(itertools.cycle(distinct), count))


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
    for_all = max(math.ceil(len(train) / size), _FEWEST_PASSES)
    count = min(count, for_all, len(train))
    used = train[: count * size]
    rest = train[count * size :]
    jobs = along_path(_divide(used, count), _TRAINING)
    if not len(rest):
        passes.add_squares(squares, jobs)
        return
    passes.add_squares(squares, jobs[::2])
    check = RareFeatureCheck(passes, squares, deviations)
    passes.add_squares(squares, jobs[1::2])
    if check.could_find_more(len(rest)):
        passes.add_squares(squares, along_path(rest.split(size), _REST))


def _merge(squares: Squares, deviations: Matrices, ranks: DistributedContext) -> float:
    """Raises ``deviations`` to the root mean squares, and returns how many examples those really rest on."""
    for name in list(squares.sums):
        root = ranks.sum(squares.sums.pop(name)).div_(squares.examples).sqrt_().bfloat16()  # half the memory
        deviations[name] = torch.maximum(root, deviations.get(name, root), out=root)
    total, total_of_squares = ranks.sum(squares.activity())
    return float((total**2 / total_of_squares).nan_to_num(0.0))


def _box_sum(moved: Tensor, deviation: Tensor, mean: Tensor, examples: int) -> float:
    """``sum_j r_j sqrt(E g_j^2)``. Overwrites ``moved`` and ``mean``, the mean gradient of held-out ``examples``."""
    terms = moved.mul_(deviation)
    # Confirmed: the held-out loss fell along the coordinate's movement, by more than its standard error.
    fall = mean.mul_(terms.sign()).neg_()
    confirmed = fall.mul_(math.sqrt(examples)) > deviation
    whole = terms.abs_().sum()
    # Half the side, and no less: shrinking it to the noise's share of the mean undercuts the gap of correlated inputs.
    saved = terms.mul_(confirmed).sum() / 2
    return float(whole - saved)


def _relative_error(sizes: list[tuple[float, float]]) -> float:
    """Of the mean size. Differences between neighbours on the path leave out the trend along it."""
    values = torch.tensor([size for _, size in sizes], dtype=torch.float64)
    variance = values.diff().square().mean() / 2
    return float((variance / len(values)).sqrt().div(values.mean()).nan_to_num(0.0))
