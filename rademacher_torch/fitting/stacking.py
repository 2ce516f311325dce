"""Runs the private model under substitute weights, for several draws at once."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rademacher_torch.data.batches import Batch, map_tensors
from rademacher_torch.runtime.copying import is_out_of_memory
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import Weights, trainable

Stack = dict[str, Tensor]  # weights by name, with a leading dimension of draws


@dataclass(frozen=True)
class Mode:
    """Faster ways to run a model. Not every model allows them, so ``StackedModel.agrees`` tries each."""

    vmap: bool = False
    channels_last: bool = False
    bfloat16: bool = False
    keeps_inputs: bool = False


def unstack(weights: Mapping[str, Tensor]) -> list[Stack]:
    if all(len(weight) == 1 for weight in weights.values()):  # the gradient of a squeeze copies nothing
        return [{name: weight.squeeze(0) for name, weight in weights.items()}]
    return [dict(zip(weights, draw, strict=True)) for draw in zip(*(w.unbind() for w in weights.values()), strict=True)]


class StackedModel:
    def __init__(self, replica: ModelReplica) -> None:
        self.replica = replica
        names = {id(weight): name for name, weight in trainable(replica.model).items()}
        # functional_call would do, but it is slow, and leaves the substitutes in a submodule that is registered twice.
        self._slots = [
            (module._parameters, key, names[id(weight)], weight)
            for module in replica.model.modules()
            for key, weight in module._parameters.items()
            if id(weight) in names
        ]

    def one(self, weights: Weights, batch: Batch, mode: Mode) -> tuple[Tensor, Any]:
        """Outputs and targets of a batch that is already placed."""
        batch = batch if mode.keeps_inputs else map_tensors(Tensor.clone, batch)
        try:
            for slots, key, name, _ in self._slots:
                weight: Any = weights[name]
                as_images = mode.channels_last and weight.dim() == 4
                slots[key] = weight.to(memory_format=torch.channels_last) if as_images else weight
            with torch.autocast("cpu", torch.bfloat16, enabled=mode.bfloat16, cache_enabled=False):
                outputs, targets = self.replica.run(batch)
        finally:
            for slots, key, _, original in self._slots:
                slots[key] = original
        return outputs.to(self.replica.dtype), targets

    def __call__(self, weights: Stack, batch: Batch, mode: Mode) -> Tensor:
        if mode.vmap and len(next(iter(weights.values()))) > 1:
            outputs: Tensor = torch.vmap(lambda draw: self.one(draw, batch, mode)[0])(weights)
            return outputs
        return torch.stack([self.one(draw, batch, mode)[0] for draw in unstack(weights)])

    def agrees(self, mode: Mode, batch: Batch) -> bool:
        """Whether ``mode`` gives the plain outputs and gradients."""

        def outputs_and_gradients(mode: Mode) -> list[Tensor]:
            originals = trainable(self.replica.model)
            weights = {name: torch.stack([w, 0.9 * w]).detach().requires_grad_() for name, w in originals.items()}
            outputs = self(weights, batch, mode)
            slopes = torch.arange(outputs.numel(), device=outputs.device).view_as(outputs).cos()
            gradients = torch.autograd.grad((outputs * slopes).sum(), list(weights.values()), materialize_grads=True)
            return [outputs, torch.cat([gradient.flatten() for gradient in gradients])]

        plain = outputs_and_gradients(Mode())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # vmap warns where it falls back to a slow loop
                fast = outputs_and_gradients(replace(mode, keeps_inputs=False))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False
        tolerance = 0.2 if mode.bfloat16 else 1e-3
        return all(torch.dist(a, b) <= tolerance * a.norm() for a, b in zip(plain, fast, strict=True))
