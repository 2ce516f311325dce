"""Checks a model on its first examples, and chooses the objective."""

from typing import Literal

from torch import Tensor

from rademacher_torch.data.batches import describe
from rademacher_torch.data.examples import Examples
from rademacher_torch.fitting import objectives
from rademacher_torch.fitting.head import find_head
from rademacher_torch.fitting.modes import FEW_EXAMPLES
from rademacher_torch.fitting.problem import Plan
from rademacher_torch.fitting.trunk import Trunk, find_trunk
from rademacher_torch.losses import ClippedSquaredError, Loss, MarginLoss, ZeroOne, per_example
from rademacher_torch.runtime.cost import Cost
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_logits

_LEAST_SAVING = 0.25  # of a step's work, for the trunk's outputs to be worth their memory


def plan_for_loss(replica: ModelReplica, loss: Loss, radii: dict[str, float], examples: Examples, cost: Cost) -> Plan:
    objective, head = _objective_and_head(replica, loss, radii, examples)
    return Plan(objective, cost, head, trunk=_useful_trunk(replica, examples, cost))


def _objective_and_head(
    replica: ModelReplica, loss: Loss, radii: dict[str, float], examples: Examples
) -> tuple[objectives.Objective, tuple[str, ...]]:
    batch = next(examples[:FEW_EXAMPLES].batches())
    outputs, targets = replica(batch)
    _check_gradient(outputs, radii)
    if isinstance(loss, MarginLoss):
        head: tuple[str, ...] = ()
        if loss.from_logits:
            head = find_head(replica, radii, batch, loss.find_class_dim(outputs, targets))
        return objectives.MarginObjective(loss, any_scale=bool(head)), head
    if isinstance(loss, ClippedSquaredError):
        return objectives.SquaredErrorObjective(loss), ()
    differentiable = per_example(loss, outputs, targets).requires_grad
    guide = _error_rate(outputs, targets)
    if guide is not None:
        return objectives.GuidedLoss(loss, guide, differentiable), ()
    if radii and not differentiable:
        raise ValueError(
            "The loss has no gradient and the targets are no class labels, so nothing guides the fit. "
            "Use a differentiable loss, such as ClippedSquaredError(max_error)."
        )
    return objectives.AnyLoss(loss), ()


def plan_for_outputs(
    replica: ModelReplica, kind: Literal["labels", "scores"], radii: dict[str, float], examples: Examples, cost: Cost
) -> Plan:
    batch = next(examples[:FEW_EXAMPLES].batches())
    outputs, _ = replica(batch)
    _check_gradient(outputs, radii)
    columns = outputs[0].numel()
    if columns > 1 and (outputs.dim() > 2 or kind == "scores"):
        wanted = "number" if kind == "scores" else "prediction"
        raise ValueError(
            f"outputs={kind!r} needs one {wanted} for each example, and the "
            f"model gives {describe(outputs)}. Pass the targets y, to measure the class's loss."
        )
    if kind == "scores":
        return Plan(objectives.Scores(), cost, trunk=_useful_trunk(replica, examples, cost))
    class_dim = 1 if columns > 1 else None
    check_logits(replica, batch, outputs, "Pass y and a loss with from_logits=False")
    head = find_head(replica, radii, batch, class_dim)
    return Plan(objectives.Labels(max(columns, 2)), cost, head, trunk=_useful_trunk(replica, examples, cost))


def _useful_trunk(replica: ModelReplica, examples: Examples, cost: Cost) -> Trunk | None:
    trunk = find_trunk(replica, examples, cost)
    if trunk is None or trunk.rest.gradient(cost.fast_batch) > (1 - _LEAST_SAVING) * cost.gradient(cost.fast_batch):
        return None
    return trunk


def _check_gradient(outputs: Tensor, radii: dict[str, float]) -> None:
    if radii and not outputs.requires_grad:
        raise ValueError(
            "The outputs have no gradient by the weights, so the model cannot be fitted. Return the logits, before "
            "any argmax, detach or no_grad."
        )


def _error_rate(outputs: Tensor, targets: Tensor) -> ZeroOne | None:
    """The zero-one loss, if the targets are class labels for these outputs."""
    if targets.is_floating_point() and not ((targets == 0) | (targets.abs() == 1)).all():
        return None
    are_probabilities = bool(((outputs >= 0) & (outputs <= 1)).all())
    loss = ZeroOne(from_logits=not are_probabilities)
    try:
        loss(outputs.detach(), targets)
    except ValueError:
        return None
    return loss
