"""Runs a private copy of the user's model on batches."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch, RowsOf, map_leaves, map_tensors, row_count
from rademacher_torch.runtime.adapters import Predict, default_predict
from rademacher_torch.runtime.copying import private_copy

Precision = Callable[[], AbstractContextManager[Any]]

FULL_PRECISION: Precision = nullcontext


class ModelReplica:
    """A private evaluation-mode copy of ``model`` with its adapter. Build and use it under ``isolated``.

    Args:
        precision: The context in which the user's own validation runs, such as autocast.
        shares_frozen: Frozen parameters keep the original's memory, so they must not be written to.
    """

    def __init__(
        self,
        model: nn.Module,
        predict: Predict | None = None,
        precision: Precision = FULL_PRECISION,
        shares_frozen: bool = False,
    ) -> None:
        self.model = private_copy(model, shares_frozen)
        self.predict: Predict = predict or default_predict
        self.precision = precision
        weights = [t for t in (*self.model.parameters(), *self.model.buffers()) if t.is_floating_point()]
        self.device = weights[0].device if weights else torch.device("cpu")
        self.dtype = weights[0].dtype if weights else torch.get_default_dtype()
        self._input_dtype = self.dtype
        self._shares_frozen = shares_frozen

    def reading(self, predict: Predict) -> "ModelReplica":
        """The same copy of the model, with another adapter."""
        other = copy.copy(self)
        other.predict = predict
        return other

    def to(self, device: torch.device) -> "ModelReplica":
        self.model.to(device)
        self.device = device
        return self

    def in_full_precision(self) -> "ModelReplica":
        """The same model with trainable weights in float32 or wider. It shares this copy if that is wide enough.

        Shared frozen weights stay as they are, and so does the arithmetic: each wide weight is narrowed as it is read.
        """
        other = copy.copy(self)
        other.dtype = torch.promote_types(self.dtype, torch.float32)
        is_narrow = other.dtype != self.dtype
        if is_narrow and self._shares_frozen and not all(weight.requires_grad for weight in self.model.parameters()):
            other.model = private_copy(self.model, shares_frozen=True)
            _widen_trainable(other.model, other.dtype)
            return other
        other.precision = FULL_PRECISION
        other._input_dtype = other.dtype
        if is_narrow:
            other.model = private_copy(self.model).to(other.dtype)
        return other

    def place(self, batch: Batch, copy: bool = False) -> Batch:
        """Moves a batch to the model's device and floating type."""

        def move(tensor: Tensor) -> Tensor:
            dtype = self._input_dtype if tensor.is_floating_point() else tensor.dtype
            if self.device.type != "cpu" and tensor.is_cpu:  # the device may lack the host's type
                return tensor.to(dtype).to(self.device, non_blocking=True)
            return tensor.to(self.device, dtype, copy=copy)

        def move_leaf(leaf: Any) -> Any:
            if isinstance(leaf, (Tensor, tuple)):
                return map_tensors(move, leaf)
            return leaf.to(self.device) if hasattr(leaf, "to") else leaf

        return map_leaves(move_leaf, batch)

    def run(self, batch: Batch) -> tuple[Tensor, Any]:
        """Outputs and targets of a batch that is already placed, in the caller's precision."""
        if isinstance(batch, RowsOf):
            outputs, targets = self.run(batch.batch)
            return outputs[batch.rows], None if targets is None else targets[batch.rows]
        # A model's own autocast would reuse the casts of weights that have been overwritten since.
        torch.clear_autocast_cache()
        with nullcontext() if self._input_dtype == self.dtype else self.precision():
            result: Any = self.predict(self.model, batch)
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(f"predict must return (outputs, targets), and returned {type(result).__name__}")
        if row_count(batch) == 1:  # squeeze() takes its dimension from a batch of one
            result = [part[None] if isinstance(part, Tensor) and part.shape[:1] != (1,) else part for part in result]
        return result[0], result[1]

    def __call__(self, batch: Batch) -> tuple[Tensor, Any]:
        """Outputs, in float32 or wider, and targets (None if the batch has none)."""
        # Copied, because a model may change its input in place, and the batch may be a view of the user's data.
        with self.precision():
            outputs, targets = self.run(self.place(batch, copy=True))
        if not isinstance(outputs, Tensor):
            raise TypeError(f"the outputs must be one tensor, and are {type(outputs).__name__}")
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32)), targets


def _widen_trainable(model: nn.Module, dtype: torch.dtype) -> None:
    """A property of the module's class narrows the weight, as parametrizations do, but under its old name."""
    narrow = {weight: weight.dtype for weight in model.parameters() if weight.requires_grad and weight.dtype != dtype}
    for module in model.modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        properties = {name: property(partial(_narrowed, name, narrow[each])) for name, each in own if each in narrow}
        if properties:
            module.__class__ = type(type(module).__name__, (type(module),), properties)
    for weight in narrow:
        weight.data = weight.data.to(dtype)


def _narrowed(name: str, dtype: torch.dtype, module: nn.Module) -> Tensor | nn.Module:
    return nn.Module.__getattr__(module, name).to(dtype)
