"""Runs a step on a replica, and sees what it hands to the losses of ``torch.nn.functional``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.utils.weak import WeakTensorKeyDictionary

from rademacher_torch.data.batches import Batch, tensors
from rademacher_torch.runtime.memory import is_out_of_memory

Step = Callable[[Any, Batch], object]  # of the model and a batch

_COMPARED_VALUES = 512
_TO_NUMPY = (Tensor.numpy, Tensor.__array__)


class Scored(Enum):
    """What a loss function takes for its outputs."""

    CLASSES = "a logit for each class"
    LOGITS = "one logit for each label"
    PROBABILITIES = "one probability for each label"
    VALUES = "predicted values"


KNOWN_LOSSES: dict[Callable[..., Tensor], Scored] = {
    F.cross_entropy: Scored.CLASSES,
    F.nll_loss: Scored.CLASSES,
    F.multi_margin_loss: Scored.CLASSES,
    F.binary_cross_entropy_with_logits: Scored.LOGITS,
    F.binary_cross_entropy: Scored.PROBABILITIES,
    F.mse_loss: Scored.VALUES,
    F.l1_loss: Scored.VALUES,
    F.smooth_l1_loss: Scored.VALUES,
    F.huber_loss: Scored.VALUES,
}


@dataclass
class LossCall:
    """``stand_in`` took the place of the result. Its gradient tells what the step made of each entry."""

    number: int
    function: Callable[..., Tensor]
    outputs: Tensor
    targets: Tensor
    options: dict[str, Any]
    stand_in: Tensor | None = None

    @property
    def is_reduced(self) -> bool:
        return self.options.get("reduction") != "none" and self.options.get("reduce") is not False


class _ReachedLoss(BaseException):
    """No ``except Exception`` in the step can swallow it."""


class Interceptor(TorchFunctionMode):
    """Stops the step at loss number ``wanted``. An unreduced loss may yet be masked, so then the step goes on.

    Args:
        stops_at_any: Stop at an unreduced loss too.

    Attributes:
        selections: For each result of ``tensor[mask]``, by its id: the result, the tensor and the mask.
        error: What the step raised, if anything.
    """

    def __init__(self, wanted: int | None, stops_at_any: bool = False) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self.selections: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self.error: Exception | None = None
        self._wanted = wanted
        self._stops_at_any = stops_at_any
        self._scalars: list[Tensor] = []
        self._is_following = False

    def run(self, step: Step, model: nn.Module, batch: Batch) -> None:
        try:
            with suppress(_ReachedLoss), _fast_paths_kept(model), self:
                step(model, batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.error = error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in KNOWN_LOSSES:
            return self._at_loss(LossCall(len(self.calls), func, args[0], args[1], kwargs))
        if func in _TO_NUMPY:  # the step was written to run without gradients
            return func(args[0].detach(), *args[1:], **kwargs)
        if self._is_following and any(_has_history(each) for each in _given(args, kwargs)):
            with torch.enable_grad():
                result = func(*args, **kwargs)
            if _has_history(result) and result.numel() == 1:
                self._scalars.append(result)
        else:
            result = func(*args, **kwargs)
        if func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
            self.selections[id(result)] = (result, args[0], args[1])
        return result

    def counted(self, call: LossCall) -> Tensor | None:
        """Which entries of an unreduced loss entered any number that the step computed. None if it computed none."""
        if call.stand_in is None or call.is_reduced or not self._scalars:
            return None
        ones = [torch.ones_like(scalar) for scalar in self._scalars]
        (gradient,) = torch.autograd.grad(self._scalars, call.stand_in, ones, retain_graph=True, allow_unused=True)
        return None if gradient is None else gradient != 0

    def weights_in_total(self, calls: list[LossCall]) -> list[float] | None:
        """The factor of each loss in the last number that the step computed from all of them."""
        stand_ins = [call.stand_in for call in calls if call.stand_in is not None]
        for scalar in reversed(self._scalars):
            gradients = torch.autograd.grad(scalar, stand_ins, retain_graph=True, allow_unused=True)
            if all(gradient is not None for gradient in gradients):
                return [float(gradient.sum()) for gradient in gradients]
        return None

    def _at_loss(self, call: LossCall) -> Tensor:
        self.calls.append(call)
        if call.number == self._wanted and (call.is_reduced or self._stops_at_any):
            raise _ReachedLoss
        result = call.function(call.outputs, call.targets, **call.options)
        if self._wanted not in (None, call.number):
            return result
        # Ones, so that no mask can depend on how well an example was predicted.
        call.stand_in = torch.ones_like(result).requires_grad_()
        self._is_following = True
        with torch.enable_grad():
            return call.stand_in.clone()


class StepTrace(Interceptor):
    """Runs the whole step, and also notes what it computed from the weights and which parts of the batch it used."""

    def __init__(self, step: Step, model: nn.Module, batch: Batch) -> None:
        super().__init__(wanted=None)
        self.layer_outputs: list[tuple[int, Tensor]] = []  # the id of a weight, and the first values made from it
        self.made_scalar = False
        self.batch = batch
        self._unused = {id(tensor): tensor for tensor in tensors(batch)}
        self._weights = {id(weight) for weight in model.parameters()}
        self._from_weights = WeakTensorKeyDictionary()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            self.run(step, model, batch)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        given = _given(args, kwargs or {})
        for each in given:
            self._unused.pop(id(each), None)
        first = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(first, Tensor) or first.layout != torch.strided or first.is_nested:
            return result
        weight = next((id(each) for each in given if id(each) in self._weights), None)
        if weight is not None or any(map(self.is_from_weights, given)):
            for each in _given([result], {}):
                self._from_weights[each] = True
            self.made_scalar |= first.dim() == 0 and first.is_floating_point()
        if weight is not None and first.dim() > 0 and first.is_floating_point():
            self.layer_outputs.append((weight, first.detach().flatten()[:_COMPARED_VALUES].float().clone()))
        return result

    def has_used(self, tensor: Tensor) -> bool:
        """For a tensor of the batch."""
        return id(tensor) not in self._unused

    def is_from_weights(self, tensor: Tensor) -> bool:
        return tensor in self._from_weights

    def may_choose_targets(self, call: LossCall) -> bool:
        """Whether the weights could have a say in which targets count."""
        return id(call.outputs) in self.selections or self.is_from_weights(call.targets) or not call.is_reduced

    def includes(self, other: "StepTrace") -> bool:
        """Whether it computed what ``other`` computed in its first and its last layer."""
        if not self.layer_outputs or not other.layer_outputs:
            return True
        return all(self._has(*other.layer_outputs[end]) for end in (0, -1))

    def _has(self, weight: int, values: Tensor) -> bool:
        return any(source == weight and are_close(seen, values) for source, seen in self.layer_outputs)


def are_close(first: Tensor, second: Tensor) -> bool:
    if first.numel() != second.numel():
        return False
    return torch.allclose(first.flatten().float(), second.flatten().float(), rtol=1e-3, atol=1e-6, equal_nan=True)


def _given(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    values = [*args, *kwargs.values()]
    items = [item for value in values for item in (value if isinstance(value, (list, tuple)) else [value])]
    return [item for item in items if isinstance(item, Tensor)]


def _has_history(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


@contextmanager
def _fast_paths_kept(model: nn.Module) -> Iterator[None]:
    """An encoder that sees a mode leaves its fast path, and then gives other values at padded positions.

    Each is presented to the mode as one operation, inside which the mode is off.
    """
    encoders = [module for module in model.modules() if isinstance(module, nn.TransformerEncoder)]
    encoders = [encoder for encoder in encoders if "forward" not in vars(encoder)]
    for encoder in encoders:
        vars(encoder)["forward"] = wrap_torch_function(lambda *args, **kwargs: _given(args, kwargs))(encoder.forward)
    try:
        yield
    finally:
        for encoder in encoders:
            del vars(encoder)["forward"]
