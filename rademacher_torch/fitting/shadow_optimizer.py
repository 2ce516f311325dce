"""A new optimizer of the user's type and settings, for a short pass over other examples on a replica."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

from rademacher_torch.runtime.training_log import Progress, TrainingLog

_CORRECT_THEIR_BIAS = (optim.Adam, optim.AdamW, optim.NAdam, optim.Adamax)
_ADD_UP_MOMENTUM = (optim.SGD, optim.RMSprop)
_MOSTLY = 0.5


class UnfollowableError(ValueError):
    """Nothing but the optimizer fit is lost."""


def followed_weights(log: TrainingLog) -> dict[str, tuple[int, int]]:
    """The weights that are being trained, by name, each with the number of its optimizer and of its group."""
    names = {id(weight): name for name, weight in log.model.named_parameters()}
    followed = {}
    for number, optimizer in enumerate(log.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            for weight in group["params"]:
                name = names.get(id(weight))
                if name is not None and (weight.requires_grad or name in log.trainable):
                    followed[name] = (number, index)
    return followed


def decay_factors(log: TrainingLog, done: Progress) -> dict[str, float]:
    """By how much the real steps' weight decay has shrunk any offset of each weight."""
    factors = {}
    for name, (number, index) in followed_weights(log).items():
        optimizer = log.optimizers[number]
        group = optimizer.param_groups[index]
        total_rate = done.rates.get(f"{number}.{index}", 0.0) * _momentum_gain(optimizer, group)
        factors[name] = math.exp(-total_rate * float(group.get("weight_decay") or 0))
    return factors


def _momentum_gain(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> float:
    """Momentum applies each gradient again and again, and a short pass would lose that tail."""
    if not isinstance(optimizer, _ADD_UP_MOMENTUM) or not 0 < group.get("momentum", 0) < 1:
        return 1.0
    return float((1 - group.get("dampening", 0)) / (1 - group["momentum"]))


class ShadowOptimizer:
    """Steps at ``exposure`` times the mean rates of the steps that were ``done``.

    A new Adam finds the scale of dense gradients within a step. Coordinates that few examples touch, and optimizers
    with no such correction, take the live optimizer's scales, without its momentum.
    """

    def __init__(self, log: TrainingLog, replica: nn.Module, done: Progress, exposure: float) -> None:
        self._log = log
        self._done = done
        self._exposure = exposure
        self._groups = followed_weights(log)
        self.weights = {name: weight for name, weight in replica.named_parameters() if name in self._groups}
        embeddings = (module for module in replica.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag)))
        self._embeddings = {id(module.weight) for module in embeddings}
        self._optimizers: list[optim.Optimizer] = []

    def step(self) -> None:
        if not self._optimizers:
            self._build()
        if self._log.clip is not None:
            self._log.clip(list(self.weights.values()))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups if isinstance(optimizer, optim.SparseAdam) else ():
                for weight in group["params"]:
                    weight.grad = weight.grad.to_sparse(1)
            optimizer.step()

    def _build(self) -> None:
        reached: dict[str, Tensor] = {name: w.grad for name, w in self.weights.items() if w.grad is not None}
        if not reached:
            raise UnfollowableError(
                "The outputs do not depend on any weight that the optimizer trains. If the step scores averaged "
                "weights, a second callback whose predict runs the trained ones can follow it."
            )
        zeros = torch.stack([(gradient == 0).float().mean() for gradient in reached.values()]).tolist()
        rare = {name for name, share in zip(reached, zeros, strict=True) if share > _MOSTLY}
        rare |= {name for name in reached if id(self.weights[name]) in self._embeddings}
        for number, live in enumerate(self._log.optimizers):
            names = [name for name in reached if self._groups[name][0] == number]
            warm = rare if isinstance(live, _CORRECT_THEIR_BIAS) else set(names)
            if names:
                self._optimizers.append(self._like(live, number, names, warm))

    def _like(self, live: optim.Optimizer, number: int, names: list[str], warm: set[str]) -> optim.Optimizer:
        members: dict[tuple[int, bool], list[Tensor]] = {}
        for name in names:
            members.setdefault((self._groups[name][1], name in warm), []).append(self.weights[name])
        groups = [self._group(live, number, *key) | {"params": weights} for key, weights in members.items()]
        kind = type(live)
        closure = inspect.signature(kind.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise UnfollowableError(f"{kind.__name__} evaluates the loss itself, so its steps cannot be repeated.")
        accepted = inspect.signature(kind.__init__).parameters
        try:
            new = kind(groups, **{name: value for name, value in live.defaults.items() if name in accepted})
        except (TypeError, ValueError, AttributeError) as error:
            raise UnfollowableError(f"No new {kind.__name__} can be made from parameter groups ({error}).") from error
        live_weights = dict(self._log.model.named_parameters())
        for name in warm.intersection(names):
            state = {
                key: value for key, value in live.state.get(live_weights[name], {}).items() if key != "momentum_buffer"
            }
            if state:
                new.state[self.weights[name]] = {key: _like(value, self.weights[name]) for key, value in state.items()}
        return new

    def _group(self, live: optim.Optimizer, number: int, index: int, is_warm: bool) -> dict[str, Any]:
        group = {key: value for key, value in live.param_groups[index].items() if key not in ("params", "param_names")}
        mean_rate = self._done.rates.get(f"{number}.{index}", 0.0) / self._done.steps
        if group.get("lr") is not None:
            group["lr"] = self._exposure * mean_rate * _momentum_gain(live, group)
        if "weight_decay" in group:  # it is applied to the offset instead
            group["weight_decay"] = 0.0
        if isinstance(live, _ADD_UP_MOMENTUM):
            group["momentum"] = 0.0
        if is_warm and "betas" in group:
            group["betas"] = (0.0, *group["betas"][1:])
        return group


def _like(value: Any, weight: Tensor) -> Any:
    """A copy of an optimizer's state, for a weight that may be wider or elsewhere."""
    if isinstance(value, Tensor) and value.shape == weight.shape and value.is_floating_point():
        return value.detach().to(weight, copy=True)
    return copy.deepcopy(value)
