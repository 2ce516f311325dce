"""The estimated bound of each class in one check."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from rademacher_torch import formulas
from rademacher_torch.bounds import LOSS_CEILING, generalization_bound
from rademacher_torch.classes.model import ModelClass
from rademacher_torch.classes.protocol import FunctionClass, Sample
from rademacher_torch.data.examples import Examples
from rademacher_torch.fitting.planning import plan_for_loss
from rademacher_torch.fitting.search import MEMORIZED
from rademacher_torch.functional.complexity import estimate
from rademacher_torch.functional.curve import Curve
from rademacher_torch.functional.ladder import Climb, Ladder
from rademacher_torch.linearized import LinearizedClass, linearized_complexity
from rademacher_torch.pooling import pooled
from rademacher_torch.reporting.report import TRAINING_LOSS, Report
from rademacher_torch.results import Bound, Estimate
from rademacher_torch.runtime.adapters import default_predict
from rademacher_torch.runtime.cost import Cost, measure_cost
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.random_state import derive_seed
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.risk import Risk
from rademacher_torch.runtime.validators import Task
from rademacher_torch.runtime.weights import Weights, match_start, trainable

ClassMaker = Callable[[Any, Any], Any]  # of the model and the start

_BATCH_SHARE = 0.2  # of a fitted class's work; the ladder gets the rest


@dataclass(frozen=True)
class Check:
    """What the classes of one check share. ``replica`` is float32 or wider, and the examples are in random order.

    Attributes:
        start_gap: How much better the start did on the training set than on the validation set.
        every_batch: Fit all validation batches, whatever they cost.
    """

    replica: ModelReplica
    task: Task
    cost: Cost
    train: Examples | None
    val: Examples
    start_gap: float
    delta: float
    every_batch: bool
    ranks: DistributedContext

    @property
    def batches(self) -> list[Examples]:
        """A batch larger than the training set would understate its complexity."""
        return self.val.split(min(self.val.batch_size, len(self.train or self.val)))


def add_class(
    report: Report, name: str, cls: FunctionClass, check: Check, ladder: Ladder, work: float, seed: int
) -> None:
    if isinstance(cls, LinearizedClass):
        complexity, flaw = _linearized(report, name, cls, check, work, seed)
    elif isinstance(cls, ModelClass):
        complexity, flaw = _fitted(report, name, cls, check, ladder, work, seed)
    else:
        complexity, flaw = _on_batches(report, name, cls, check, seed), None
    add_bound(report, name, complexity, flaw, check)


def unknown_complexity(size: int) -> Estimate:
    return Estimate(LOSS_CEILING, 0.0, LOSS_CEILING, size, size, "fitted", converged=False)


def add_bound(report: Report, name: str, complexity: Estimate, flaw: str | None, check: Check) -> None:
    """With a ``flaw``, or where the validation set refutes the bound, the ceiling stands in for the complexity."""
    if report.train is None or report.n is None:
        return
    if flaw is None:
        bound = _bound(report.train, report.n, complexity, check)
        at_least = 1 - formulas.kl_inverse(1 - report.val.loss, -math.log(check.delta) / report.val.examples)
        if at_least > bound.value:
            flaw = (
                f"The validation set refutes the estimate of {bound.value:.3f}: it puts the loss above {at_least:.3f}."
            )
        elif complexity.method == "fitted" and complexity.value >= MEMORIZED * LOSS_CEILING:
            reason = f"The class fits any labels on {complexity.size:,} examples, the most on which a fit converged."
            bound = replace(bound, notes=(reason, *bound.notes))
        elif bound.vacuous:
            bound = replace(bound, notes=(f"The terms add up to {sum(bound.terms.values()):.3g}.", *bound.notes))
    if flaw is not None:
        complexity = replace(complexity, value=LOSS_CEILING, stderr=0.0, converged=False)
        bound = replace(_bound(report.train, report.n, complexity, check), notes=(flaw,))
    report.complexities[name], report.bounds[f"estimated/{name}"] = complexity, bound


def _bound(train: Risk, n: int, complexity: Estimate, check: Check) -> Bound:
    loss, measured = train.loss, train.examples + train.unlabelled
    delta = check.delta if measured == n else check.delta / 2
    if complexity.method == "linearized":  # it stands for the expectation on n examples
        bound = generalization_bound(loss, complexity.value, n, delta=delta, empirical=False)
        bound = replace(bound, notes=("The linearized class depends on the training data, so no theorem covers it.",))
    else:
        bound = generalization_bound(loss, replace(complexity, certifiable=False), n, delta=delta)
    terms = dict(bound.terms)
    if measured < n:
        terms["confidence"] += formulas.hoeffding_term(measured, delta)
    for term in terms.keys() - {TRAINING_LOSS}:  # examples without a label dilute these, and not the loss
        terms[term] *= measured / train.examples
    if check.start_gap > 0:
        terms["gap at the start"] = check.start_gap
    return replace(bound, terms=terms, delta=check.delta)


def _replica_of(cls: ModelClass | LinearizedClass, check: Check) -> tuple[ModelReplica, Cost]:
    if cls.model is check.replica.model:
        return check.replica, check.cost
    replica = ModelReplica(cls.model, check.replica.predict).in_full_precision()
    return replica, replace(measure_cost(replica, check.val), memory=check.cost.memory)


def _linearized(
    report: Report, name: str, cls: LinearizedClass, check: Check, work: float, seed: int
) -> tuple[Estimate, str | None]:
    (replica, cost), n = _replica_of(cls, check), len(check.train or check.val)
    start = match_start(replica.model, cls.start)
    found = linearized_complexity(
        replica, check.task, start, check.train, check.val, cost, n=n, work=work, seed=seed, ranks=check.ranks
    )
    report.batches[name] = [value for value in found.batch_values if math.isfinite(value)]
    if found.failure is None and check.train is not None:
        report.by_layer = report.by_layer or found.by_layer
    flaw = found.failure and f"The linearization says nothing here: {found.failure}."
    return Estimate(found.value, found.stderr, math.inf, n, n, "linearized"), flaw


def _fitted(
    report: Report, name: str, cls: ModelClass, check: Check, ladder: Ladder, work: float, seed: int
) -> tuple[Estimate, str | None]:
    replica, cost = _replica_of(cls, check)
    ball = cls.ball(replica)
    plan = plan_for_loss(replica, check.task.loss, ball.radii, check.val, cost)
    climb = Climb(ladder, replica, plan, ball, seed, check.ranks)
    share = work if check.train is None else _BATCH_SHARE * work
    on_batches = climb.fit_batches(check.batches, share, check.every_batch)
    report.batches[name] = [each.value for each in on_batches]
    curve = Curve([pooled(on_batches)] if on_batches else [])
    if check.train is not None:
        rungs = climb.climb(check.train, len(check.batches[0]), (1 - _BATCH_SHARE) * work)
        curve = Curve([*(each for each in curve if not rungs or each.size < rungs[0].size), *rungs])
    report.memorized, report.curve = max(report.memorized or 0, ladder.memorized), report.curve or curve
    converged = [each for each in curve if each.converged]
    if not converged:
        return unknown_complexity(len(check.batches[0])), "No fit has converged within the budget yet."
    return converged[-1], _outside(trainable(replica.model), ball.centre, ball.radii)


def _outside(weights: Weights, centre: Weights, radii: dict[str, float]) -> str | None:
    for name, weight in weights.items():
        if (distance := float(torch.dist(weight.detach().double(), centre[name].double()))) > radii[name] * (1 + 1e-6):
            return f"The model is not in the class: {name} lies {distance:.4g} from the centre, beyond its radius."
    return None


def _on_batches(report: Report, name: str, cls: FunctionClass, check: Check, seed: int) -> Estimate:
    predict = None if check.replica.predict is default_predict else check.replica.predict
    mine = {
        number: estimate(cls, Sample(batch, True, check.task.loss, predict, derive_seed(seed, number)))
        for number, batch in check.ranks.share(check.batches)
    }
    found = {number: each for part in check.ranks.gather(mine) for number, each in part.items()}
    report.batches[name] = [found[number].value for number in sorted(found)]
    return pooled(found[number] for number in sorted(found))
