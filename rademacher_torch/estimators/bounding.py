"""From a complexity to an estimated bound, with the safeguards that all estimators share."""

import math
from dataclasses import replace

from rademacher_torch import formulas
from rademacher_torch.bounds import LOSS_CEILING, TRAINING_LOSS, generalization_bound
from rademacher_torch.context import EvaluationContext
from rademacher_torch.estimators.protocol import EstimatorResult
from rademacher_torch.results import Bound, Estimate, Method


def measured(context: EvaluationContext, complexity: Estimate, note: str | None = None) -> EstimatorResult:
    """For a complexity found on samples. The confidence term covers their size."""
    if context.train is None or context.train_risk is None:
        return EstimatorResult()
    complexity = replace(complexity, certifiable=False)
    bound = generalization_bound(context.train_risk.loss, complexity, context.train.n, delta=_delta(context))
    if note is not None:
        bound = replace(bound, notes=(note, *bound.notes))
    return EstimatorResult(complexity, _safeguarded(bound, context))


def expected(
    context: EvaluationContext, complexity: Estimate, note: str, added: dict[str, float] | None = None
) -> EstimatorResult:
    """For a complexity that stands for its expectation on the whole training set. ``added`` are further terms."""
    if context.train is None or context.train_risk is None:
        return EstimatorResult()
    loss = context.train_risk.loss
    bound = generalization_bound(loss, complexity.value, context.train.n, delta=_delta(context), empirical=False)
    terms = bound.terms | {name: bound.terms.get(name, 0.0) + value for name, value in (added or {}).items() if value}
    return EstimatorResult(complexity, _safeguarded(replace(bound, terms=terms, notes=(note,)), context))


def unknown(context: EvaluationContext, method: Method, reason: str) -> EstimatorResult:
    """The ceiling stands in, which gives a vacuous bound. It is marked as unconverged, and so never drawn."""
    result = measured(context, Estimate(LOSS_CEILING, 0.0, LOSS_CEILING, 1, 1, method, converged=False))
    if result.bound is None:
        return result
    return replace(result, bound=replace(result.bound, notes=(reason,)))


def _delta(context: EvaluationContext) -> float:
    """A limit on the training loss takes the other half."""
    assert context.train_risk is not None
    return context.delta if context.train_risk.limit is None else context.delta / 2


def _safeguarded(bound: Bound, context: EvaluationContext) -> Bound:
    train = context.train_risk
    assert train is not None
    dilution = (train.examples + train.unlabelled) / train.examples  # unlabelled examples dilute all but the loss
    terms = {name: value if name == TRAINING_LOSS else dilution * value for name, value in bound.terms.items()}
    if train.limit is not None:
        terms["confidence"] += train.limit - train.loss
    if context.start_gap > 0:
        terms["gap at the start"] = context.start_gap
    bound = replace(bound, terms=terms, delta=context.delta)

    val = context.val_risk
    assert val is not None
    at_least = 1 - formulas.kl_inverse(1 - val.loss, -math.log(context.delta) / val.examples)
    if at_least > bound.value:
        note = f"The validation set refutes the estimate of {bound.value:.3f}: it puts the loss above {at_least:.3f}."
        return replace(bound, terms=terms | {"refuted": 1.0}, notes=(note, *bound.notes))
    return bound
