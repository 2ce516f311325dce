"""A module with any weights, or with weights in a ball."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor, nn

from rademacher_torch.arguments import check_positive
from rademacher_torch.certificates.ball import ball_limit
from rademacher_torch.classes.protocol import Restriction, Sample
from rademacher_torch.data.batches import tensors
from rademacher_torch.fitting.planning import plan_for_loss, plan_for_outputs
from rademacher_torch.fitting.problem import Plan, Problem
from rademacher_torch.fitting.search import fit
from rademacher_torch.fitting.steps import Ball
from rademacher_torch.losses import MarginLoss, SoftError
from rademacher_torch.results import Subject
from rademacher_torch.runtime.copying import unwrap
from rademacher_torch.runtime.cost import measure_cost, within_memory
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_task, probe
from rademacher_torch.runtime.weights import (
    Weights,
    check_finite_weights,
    distance_between,
    match_start,
    plain_name,
    trainable,
)

_DEFAULT_WORK = 4e11  # for all draws: a few seconds on one core
# For each draw, where that is more: steps on a minibatch, or passes over all examples.
_DEFAULT_STEPS = 300
_EXAMPLES_IN_A_STEP = 512
_DEFAULT_PASSES = 30
_DRAWS_OF_SCORES = 4
_ONE_DRAW_ABOVE = 1024  # examples
_EXAMPLES_IN_ALL_PAIRS = 256
_MOST_PAIRS = 8


class ModelClass:
    """The module with any trainable weights, or with each tensor within ``radius`` of ``start``.

    The supremum is fitted: copies of the model are trained on the noise, and the value is the true objective of the
    best weights found inside the class. It is a lower limit, and never certifies anything.

    Args:
        model: It is copied, and never changed.
        radius: A Frobenius norm for every trainable tensor, or a dict of them by parameter name. None sets no limit.
        start: The state dict at the ball's centre. The default is zero.
        outputs: What is measured without a loss: the predicted ``labels``, or the real ``scores`` (in a ball only).
        effort: Multiplies the work after which a fit stops unconverged.

    >>> import torch
    >>> from rademacher_torch.functional import rademacher_complexity
    >>> _ = torch.manual_seed(0)
    >>> wide = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 2))
    >>> rademacher_complexity(ModelClass(wide), torch.randn(64, 8)).value
    1.0
    """

    def __init__(
        self,
        model: nn.Module,
        radius: float | Mapping[str, float] | None = None,
        start: Weights | None = None,
        *,
        outputs: Literal["labels", "scores"] = "labels",
        effort: float = 1.0,
    ) -> None:
        self.model = unwrap(model)
        self.outputs = outputs
        self.effort = effort if effort == math.inf else check_positive("effort", effort)
        self._radius = dict(radius) if isinstance(radius, Mapping) else radius
        self._start = start
        self._follows = False
        self._is_provable = True
        self._last: tuple[Any, Plan] | None = None
        if outputs not in ("labels", "scores"):
            raise ValueError(f"outputs must be 'labels' or 'scores', got {outputs!r}.")
        if start is not None:
            match_start(model, start)
            if radius is None:
                raise ValueError("start is the centre of a ball, so it needs a radius. Or use ModelClass.around.")
        if math.inf in self.radii.values() and outputs == "scores":
            raise ValueError(
                "With free weights the scores are unbounded and their complexity is infinite. "
                "Give every tensor a radius, or use outputs='labels'."
            )

    @classmethod
    def around(cls, model: nn.Module, start: Weights, **options: Any) -> "ModelClass":
        """The smallest ball around ``start`` that holds the model's weights. It follows them as they are trained.

        Args:
            model: It is copied, and never changed.
            options: ``outputs`` and ``effort``, as for the class itself.
        """
        match_start(model, start)
        around = cls(model, 0.0, start, **options)
        around._follows = True
        return around

    @property
    def radii(self) -> dict[str, float]:
        """The radius of each tensor that is trainable now."""
        return self._radii({} if self._start is None else match_start(self.model, self._start))

    def _radii(self, centre: Weights) -> dict[str, float]:
        names = trainable(self.model)
        if self._follows:
            check_finite_weights(self.model)
            return {name: distance_between(weight, centre[name]) for name, weight in names.items()}
        if not isinstance(self._radius, dict):
            radius = math.inf if self._radius is None else self._radius
            given = dict.fromkeys(names, radius)
        else:
            plain = {plain_name(name): radius for name, radius in self._radius.items()}
            known = {plain_name(name) for name, _ in self.model.named_parameters()}
            if wrong := (plain.keys() - known) | ({plain_name(name) for name in names} - plain.keys()):
                raise ValueError(
                    f"radius must name each trainable parameter, and no other: {sorted(wrong)[:5]} are missing or "
                    f"unknown. The model has {list(names)[:8]}. Use float('inf') to leave one free."
                )
            given = {name: plain[plain_name(name)] for name in names}
        return {name: r if r == math.inf else check_positive("radius", r, or_zero=True) for name, r in given.items()}

    def ball(self, replica: ModelReplica) -> Ball:
        """The class's weights, on the device and in the type of ``replica``."""
        weights = trainable(replica.model)
        start = {} if self._start is None else match_start(self.model, self._start)
        start = {name: start[name].to(weight) for name, weight in weights.items() if name in start}
        radii = self._radii(start)
        centre = {
            name: start[name] if name in start and radii[name] < math.inf else weight.new_zeros(())
            for name, weight in weights.items()
        }
        return Ball(radii, centre)

    def restrict(self, sample: Sample) -> Restriction:
        replica = ModelReplica(self.model, sample.predict, shares_frozen=True).in_full_precision()
        ball = self.ball(replica)
        check_finite_weights(replica.model)
        plan = self.plan(replica, ball, sample)
        objective = plan.objective
        m = len(sample)
        steps_work = _DEFAULT_STEPS * plan.step_cost(m).gradient(min(m, _EXAMPLES_IN_A_STEP))
        least_work = max(steps_work, _DEFAULT_PASSES * plan.step_cost(m).gradient(m)) + plan.cost.evaluation(m)
        verdicts = []

        def suprema(noise: Tensor) -> Tensor:
            work = self.effort * max(_DEFAULT_WORK / len(noise), least_work)
            gains, converged = within_memory(
                plan.cost,
                lambda cost: fit(
                    Problem(replica, replace(plan, cost=cost), ball, sample.examples), noise, sample.seed, work
                ),
            )
            verdicts.append(converged)
            return gains

        subject: Subject = "multiclass labels" if objective.labels > 2 else self.outputs
        return Restriction(
            suprema,
            method="fitted",
            subject="loss" if sample.supervised else subject,
            upper=min(objective.ceiling, self._proven_limit(replica, ball, sample)),
            ceiling=objective.ceiling,
            draws=_default_draws(m, objective.ceiling),
            enumerate_up_to=6,
            labels=objective.labels,
            converged=lambda: all(verdicts),
        )

    def _proven_limit(self, replica: ModelReplica, ball: Ball, sample: Sample) -> float:
        """A norm bound on the scores, carried over to a Lipschitz loss by the contraction lemma."""
        loss = sample.loss or SoftError()
        constant = 1.0 if self.outputs == "scores" else math.inf
        if sample.supervised:
            constant = loss.lipschitz if isinstance(loss, MarginLoss) and loss.from_logits else math.inf
        if not self._is_provable or math.inf in (constant, *ball.radii.values()):
            return math.inf
        traced = ModelReplica(replica.model, replica.predict)  # tracing leaves hooks behind
        limit = ball_limit(traced, sample.examples, ball.radii, None if self._start is None else ball.centre)
        self._is_provable = limit < math.inf
        return constant * limit

    def plan(self, replica: ModelReplica, ball: Ball, sample: Sample) -> Plan:
        """Checked once for each kind of batch, since a metric asks on every batch."""
        examples = sample.examples
        shapes = tuple((t.shape[1:], t.dtype) for t in tensors(next(examples[:1].batches())))
        key = (sample.supervised, sample.loss, sample.predict, shapes, tuple(ball.radii), replica.dtype, replica.device)
        if self._last is None or self._last[0] != key:
            if sample.supervised:
                loss = check_task(replica, examples, sample.loss, self.model).loss
                plan = plan_for_loss(replica, loss, ball.radii, examples, measure_cost(replica, examples))
            else:
                probe(replica, examples, self.model)
                plan = plan_for_outputs(replica, self.outputs, ball.radii, examples, measure_cost(replica, examples))
            self._last = (key, plan)
        return self._last[1]


def _default_draws(m: int, ceiling: float) -> int:
    """Draws come in pairs of opposite signs. A large sample varies so little that one is enough."""
    if ceiling == math.inf:
        return _DRAWS_OF_SCORES
    if m > _ONE_DRAW_ABOVE:
        return 1
    return 2 * max(1, min(_MOST_PAIRS, _EXAMPLES_IN_ALL_PAIRS // m))
