"""The optimizer fit on the validation examples, and the noise fit.

With ``d`` the bounded loss of the replica minus that of the checked weights, twice the complexity is the mean of ``d``
over the examples with sign - less its mean over those with sign +. It is an estimate, and no theorem.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special
from torch import Tensor

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.classes.optimizer import OptimizerClass
from rademacher_torch.context import EvaluationContext
from rademacher_torch.data.kept import KeptSample
from rademacher_torch.estimators import bounding
from rademacher_torch.estimators.protocol import Estimator, EstimatorResult
from rademacher_torch.fitting.criterion import Criterion
from rademacher_torch.fitting.optimizer_fit import OptimizerFit, Signs, Values, advantage, uniform
from rademacher_torch.fitting.shadow_optimizer import UnfollowableError
from rademacher_torch.results import Estimate, Scalar
from rademacher_torch.runtime.budget import Budget
from rademacher_torch.runtime.cost import Cost, within_memory
from rademacher_torch.runtime.random_state import derive_seed
from rademacher_torch.runtime.training_log import Progress, TrainingLog

_SHARE = 0.85  # of the income, unless the training loss has taken more than the rest
_FEWEST_ROWS = 64
_FEWEST_OF_A_SIGN = 2
# More random labels would harm the replica as label noise does, and the estimate would be of that training's gap.
_RANDOM_LABEL_SHARE = 0.04
_MOST_RANDOM_LABELS = 128
_FEWEST_LAYER_ROWS = 32
_MOST_LAYER_ROWS = 256
_SUBSAMPLE = 100  # a stream of random numbers

_NO_THEOREM = "The user's optimizer stands in for the supremum, so no theorem covers it."
_NO_OPTIMIZER = "No step of an optimizer has been seen. In a loop of your own, pass it: Monitor(model, optimizer)."
_DEFERRED = "The budget does not reach to this check, so the next one makes up for it."
_TOO_FEW = "The validation set has too few distinct examples with labels."
_NOISE_FIT = (
    "How much lower the loss would be on examples with random labels, had they been in the training set. 0 means that "
    "this training would have memorized none of them."
)


class OptimizerEstimator(Estimator):
    """Follows every validation example that the budget allows. One that it drops never comes back."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._offset: dict[str, Tensor] = {}
        self._followed = Progress()
        self._n = 0
        self._rate = 1.0  # the share of the validation examples that is used
        self._unfollowed_gap: float | None = None
        self._criterion: Criterion | None = None
        self._last: dict[tuple[str, str], EstimatorResult] = {}  # by the checksums of the weights and the rows

    def estimate(self, function_class: OptimizerClass, context: EvaluationContext, budget: Budget) -> EstimatorResult:
        log = context.training
        if context.train is None:
            return EstimatorResult()
        if log is None or not log.optimizers or not log.progress.steps:
            return EstimatorResult(reason=_NO_OPTIMIZER)
        done = log.progress.since(self._followed)
        key = (context.checksum, context.held_out.checksum)
        last = self._last.get(key)
        if last is not None and not done.steps and (last.by_layer or not context.is_final):
            return last
        rows = sum(context.ranks.gather(done.rows))
        epochs = rows / context.train.n if done.steps else 0.0
        sample = self._sample(context, budget, epochs)
        work = self._work(context, len(sample), epochs)
        if work > max(budget.balance, budget.income) and not context.is_final:
            return EstimatorResult(reason=_DEFERRED)
        budget.spend(work)
        try:
            result = within_memory(
                context.cost, lambda cost: self._follow(context, log, sample, done, rows, cost, budget), context.ranks
            )
        except UnfollowableError as error:
            return EstimatorResult(reason=f"The optimizer cannot be followed. {error}", is_worth_a_warning=True)
        self._last = {key: result}
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "offset": self._offset,
            "followed": self._followed.state_dict(),
            "n": self._n,
            "rate": self._rate,
            "unfollowed_gap": self._unfollowed_gap,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._offset = {name: part.cpu() for name, part in state["offset"].items()}
        self._followed = Progress.from_state(state["followed"])
        self._n = state["n"]
        self._rate = state["rate"]
        self._unfollowed_gap = state["unfollowed_gap"]

    def _work(self, context: EvaluationContext, rows: int, epochs: float) -> float:
        assert context.train is not None
        batch_size = context.train.batch_size
        trained = min(rows / 2, context.train.expected_n) * (max(1, round(epochs)) if epochs else 0)
        evaluated = rows * (1 + _RANDOM_LABEL_SHARE)
        return trained / batch_size * context.cost.replica_step(batch_size) + context.cost.evaluation(round(evaluated))

    def _sample(self, context: EvaluationContext, budget: Budget, epochs: float) -> KeptSample:
        """Checks within an epoch use no fewer examples. They are put off instead."""
        val = context.val
        if epochs and context.train_risk is not None:
            income = min(_SHARE * budget.income, budget.income - context.cost.evaluation(context.train_risk.examples))
            checks = max(1.0, epochs / max(context.epochs_since_check, 1e-9))
            allowed = income * checks / min(epochs, 1.0)
            affordable = allowed / self._work(context, len(val), epochs)
            self._rate = min(self._rate, max(affordable, _FEWEST_ROWS / len(val)))
        is_labelled = context.held_out.scores_of(val.fingerprints)["targets"] > 0
        return val.select(np.flatnonzero(is_labelled & (uniform(val.fingerprints, self.seed, _SUBSAMPLE) < self._rate)))

    def _signs(self, context: EvaluationContext, sample: KeptSample) -> Signs:
        assert context.train is not None
        assert self._criterion is not None
        # More + examples than training examples would be harder to fit than these were.
        plus_share = min(0.5, context.train.expected_n / max(len(sample), 1))
        random_share = min(_RANDOM_LABEL_SHARE, _MOST_RANDOM_LABELS / (plus_share * len(context.val)))
        return Signs.of(sample.fingerprints, self.seed, plus_share, random_share * self._criterion.has_random_labels)

    def _follow(
        self,
        context: EvaluationContext,
        log: TrainingLog,
        sample: KeptSample,
        done: Progress,
        rows: int,
        cost: Cost,
        budget: Budget,
    ) -> EstimatorResult:
        assert context.train is not None
        n = context.train.n
        replica = context.replica if context.replica.model is context.full_precision.model else context.full_precision
        if self._criterion is None or self._criterion.task != context.task:
            batch = next(context.train.sample(context.train.batch_size).examples.batches())
            self._criterion = Criterion.read(context.task, replica, log.step, batch)
        signs = self._signs(context, sample)
        if min(signs.is_true_plus.sum(), (~signs.is_plus).sum()) < _FEWEST_OF_A_SIGN:
            return EstimatorResult(reason=_TOO_FEW)

        fit = OptimizerFit(replica, self._criterion, log, self._offset, cost, context.ranks)
        random_rows = np.flatnonzero(signs.is_random)
        _, random_before = fit.losses(sample.select(random_rows), signs.seeds[random_rows])
        # While training is still reaching new rows, the average row has had no more of it than before.
        with fit.with_offset(done, shrinking=min(1.0, self._n / n)):
            if done.steps:
                seed = derive_seed(self.seed, log.progress.steps)
                fit.train(sample, signs, done, rows / n, rows / done.steps, seed)
            fit.renew_statistics(sample, signs)
            after, random_after = fit.losses(sample, signs.seeds)
            shares = self._shares_by_layer(context, fit, sample, signs, budget)
        self._offset = fit.offset
        self._followed = log.progress.copy()
        self._n = n

        changes = after - context.held_out.scores_of(sample.fingerprints)["loss"]
        result = self._result(context, log, changes, signs, sample.examples.batch_size)
        assert result.complexity is not None
        by_layer = {layer: share * result.complexity.value for layer, share in shares.items()}
        noise_fit = _noise_fit(random_after[random_rows] - random_before, signs.is_plus[random_rows])
        return replace(result, scalars=noise_fit, by_layer=by_layer)

    def _shares_by_layer(
        self, context: EvaluationContext, fit: OptimizerFit, sample: KeptSample, signs: Signs, budget: Budget
    ) -> dict[str, float]:
        if not context.is_final:
            return {}
        affordable = budget.balance / 2 / (context.cost.gradient(1) - context.cost.gradient(0))
        rows = int(min(len(sample), max(_FEWEST_LAYER_ROWS, min(affordable, _MOST_LAYER_ROWS))))
        budget.spend(context.cost.gradient(rows))
        few = sample.select(np.arange(rows))
        signs = Signs(signs.is_plus[:rows], signs.is_random[:rows], signs.seeds[:rows])
        if not signs.is_true_plus.any() or signs.is_plus.all():
            return {}
        return context.ranks.gather(fit.shares_by_layer(few, signs))[0]

    def _result(
        self, context: EvaluationContext, log: TrainingLog, changes: Values, signs: Signs, batch_size: int
    ) -> EstimatorResult:
        assert context.train is not None
        batches = _batch_values(changes, signs, batch_size)
        gap = max(2 * sum(batches) / len(batches), 0.0)
        _, stderr = advantage(changes, signs.is_true_plus, ~signs.is_plus)
        complexity = Estimate(gap / 2, stderr / 2, LOSS_CEILING, context.train.n, len(changes), "optimizer")
        # An offset that has gone stale, as under very large steps, changes every example and hides what was fitted.
        control = changes[~signs.is_plus]
        drift = abs(float(control.mean()))
        stderr_with_drift = math.sqrt(stderr**2 + 3 * control.var(ddof=1) / len(control))  # the mean enters twice
        terms = {"confidence": -float(special.ndtri(context.delta)) * stderr_with_drift, "drift of the replica": drift}
        if not log.progress.is_whole:
            terms["gap before it was followed"] = self._gap_before(context, gap)
        result = bounding.expected(context, complexity, _NO_THEOREM, terms)
        explained = gap + terms.get("gap before it was followed", 0.0)
        staleness = max(float(control.mean()), 0.0)  # a replica that does better on unseen rows hides nothing
        return replace(result, batches=batches, gap=(explained, math.hypot(stderr, staleness / 2)))

    def _gap_before(self, context: EvaluationContext, explained: float) -> float:
        """For training between the start and the first step that was seen."""
        assert context.val_risk is not None
        assert context.train_risk is not None
        if self._unfollowed_gap is None:
            measured = context.val_risk.loss - context.train_risk.loss - max(context.start_gap, 0.0)
            self._unfollowed_gap = max(measured - explained, 0.0)
        return self._unfollowed_gap


def _batch_values(changes: Values, signs: Signs, batch_size: int) -> list[float]:
    """The rows are dealt out by sign, so that every batch has its share of each."""
    plus = changes[signs.is_true_plus]
    minus = changes[~signs.is_plus]
    count = min(math.ceil(len(changes) / batch_size), len(plus), len(minus))
    return [float(minus[batch::count].mean() - plus[batch::count].mean()) / 2 for batch in range(count)]


def _noise_fit(changes: Values, is_plus: Any) -> dict[str, Scalar]:
    if min(is_plus.sum(), (~is_plus).sum()) < _FEWEST_OF_A_SIGN:
        return {}
    value, stderr = advantage(changes, is_plus, ~is_plus)
    return {"rademacher/noise_fit": Scalar(max(value, 0.0), _NOISE_FIT, stderr)}
