"""Runs the private model under substitute weights, for several draws at once."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch, map_tensors
from rademacher_torch.fitting.frozen import FrozenOutputs
from rademacher_torch.runtime.memory import is_out_of_memory
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import Weights, trainable

Stack = dict[str, Tensor]  # weights by name, with a leading dimension of draws
# From the outputs of some draws, and which draws those are, to the gradient by those outputs.
Slopes = Callable[[Tensor, slice], Tensor]

_TOLERANCE = 1e-3  # of a faster mode's outputs and gradients, relative to their norms
_BFLOAT16_TOLERANCE = 0.2


@dataclass(frozen=True)
class Mode:
    """Faster ways to run a model. Not every model allows them, so ``StackedModel.agrees`` tries each."""

    vmap: bool = False
    channels_last: bool = False
    bfloat16: bool = False
    keeps_inputs: bool = False


def count_draws(weights: Mapping[str, Tensor]) -> int:
    """A model without trainable weights is a single function."""
    return max((len(weight) for weight in weights.values()), default=1)


def unstack(weights: Mapping[str, Tensor]) -> list[Stack]:
    return [{name: weight[draw] for name, weight in weights.items()} for draw in range(count_draws(weights))]


class StackedModel:
    """Substitutes only the trainable weights, and never writes to the memory of any weight.

    ``torch.func.functional_call`` is slower, and puts the old weights back before the backward pass, in which
    activation checkpointing runs the model again.

    A pass with a ``key`` reuses the ``frozen`` outputs that are kept under it.
    """

    def __init__(self, replica: ModelReplica, frozen: FrozenOutputs | None = None) -> None:
        self.replica = replica
        self._frozen = frozen
        self._parameters = trainable(replica.model)
        self.own = {name: parameter.detach() for name, parameter in self._parameters.items()}
        self._recurrent = [module for module in replica.model.modules() if _is_trainable_rnn(module)]

    def one(self, weights: Weights, batch: Batch, mode: Mode, key: Hashable = None) -> tuple[Tensor, Any]:
        """Outputs and targets of a batch that is already placed."""
        with self._holding(weights, mode):
            return self._run(batch, mode, key)

    def backward(self, weights: Stack, batch: Batch, mode: Mode, slopes: Slopes, key: Hashable = None) -> Stack:
        """Each draw's gradient by its weights, given the ``slopes`` by its outputs."""
        if mode.vmap and count_draws(weights) > 1:
            return self._backward_at_once(weights, batch, mode, slopes, key)
        gradients = []
        for number, draw in enumerate(unstack(weights)):
            with self._holding(draw, mode):
                outputs, _ = self._run(batch, mode, key)
                # Reentrant checkpointing refuses torch.autograd.grad.
                outputs.backward(slopes(outputs.detach()[None], slice(number, number + 1))[0])
                gradients.append(_gradients(self._parameters))
        if len(gradients) == 1:  # no copy
            return {name: gradient[None] for name, gradient in gradients[0].items()}
        return {name: torch.stack([draw[name] for draw in gradients]) for name in weights}

    def agrees(self, mode: Mode, batch: Batch) -> bool:
        """Whether ``mode`` gives the plain outputs and gradients."""
        plain = self._outputs_and_gradients(batch, Mode())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # vmap warns where it falls back to a slow loop
                fast = self._outputs_and_gradients(batch, replace(mode, keeps_inputs=False))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False
        tolerance = _BFLOAT16_TOLERANCE if mode.bfloat16 else _TOLERANCE
        return all(torch.dist(a, b) <= tolerance * a.norm() for a, b in zip(plain, fast, strict=True))

    def _outputs_and_gradients(self, batch: Batch, mode: Mode) -> tuple[Tensor, Tensor]:
        """Of two different draws, for arbitrary but fixed slopes."""
        seen = []

        def slopes(outputs: Tensor, draws: slice) -> Tensor:
            seen.append(outputs)
            positions = torch.arange(outputs[0].numel(), device=outputs.device, dtype=outputs.dtype)
            return positions.cos().view_as(outputs[0]).expand_as(outputs)

        weights = {name: torch.stack([weight, 0.9 * weight]) for name, weight in self.own.items()}
        gradients = self.backward(weights, batch, mode, slopes)
        return torch.cat(seen), torch.cat([gradient.flatten() for gradient in gradients.values()])

    def _backward_at_once(self, weights: Stack, batch: Batch, mode: Mode, slopes: Slopes, key: Hashable) -> Stack:
        def outputs_of(draw: Stack) -> Tensor:
            with self._shadowing(draw):
                return self._run(batch, mode, key)[0]

        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        outputs = torch.vmap(outputs_of)(leaves)
        outputs.backward(slopes(outputs.detach(), slice(None)))
        return _gradients(leaves)

    def _run(self, batch: Batch, mode: Mode, key: Hashable) -> tuple[Tensor, Any]:
        if not mode.keeps_inputs:
            batch = map_tensors(Tensor.clone, batch)
        with _precision(mode), self._reusing(key, mode):
            outputs, targets = self.replica.run(batch)
        return outputs.to(self.replica.dtype), targets

    def _reusing(self, key: Hashable, mode: Mode) -> AbstractContextManager[None]:
        if self._frozen is None or key is None:
            return nullcontext()
        if key not in self._frozen and (mode.bfloat16 or mode.vmap):  # values rest on what is recorded
            return nullcontext()
        return self._frozen.reusing(key)

    @contextmanager
    def _holding(self, weights: Weights, mode: Mode) -> Iterator[None]:
        """Points the model's own parameters at ``weights``, so that every reference to them sees the substitutes."""
        try:
            for name, parameter in self._parameters.items():
                weight = weights[name]
                if mode.channels_last and weight.dim() == 4:
                    weight = weight.to(memory_format=torch.channels_last)
                parameter.data = weight
                parameter.grad = None
            for module in self._recurrent:
                module.flatten_parameters()  # cuDNN wants them in one block
            yield
        finally:
            for name, parameter in self._parameters.items():
                parameter.grad = None
                parameter.data = self.own[name]

    @contextmanager
    def _shadowing(self, weights: Weights) -> Iterator[None]:
        """A parameter cannot hold a tensor of ``vmap``, but an instance attribute of the same name hides it."""
        try:
            for module, attribute, name in self._attributes:
                vars(module)[attribute] = weights[name]
            yield
        finally:
            for module, attribute, _ in self._attributes:
                vars(module).pop(attribute, None)

    @cached_property
    def _attributes(self) -> list[tuple[nn.Module, str, str]]:
        """Each place that holds a trainable weight: the module, its attribute and the weight's name in the model."""
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        return [
            (module, attribute, names[id(parameter)])
            for module in self.replica.model.modules()
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if id(parameter) in names
        ]


def _is_trainable_rnn(module: nn.Module) -> TypeGuard[nn.RNNBase]:
    return isinstance(module, nn.RNNBase) and all(parameter.requires_grad for parameter in module.parameters())


def _precision(mode: Mode) -> AbstractContextManager[Any]:
    if mode.bfloat16:
        return torch.autocast("cpu", torch.bfloat16, cache_enabled=False)
    return nullcontext()


def _gradients(weights: Weights) -> Stack:
    """Dense, and zero for a weight that was not used."""
    return {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        for name, weight in weights.items()
    }
