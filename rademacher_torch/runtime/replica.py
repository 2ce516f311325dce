"""Runs a private copy of the user's model on batches."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch, map_tensors, row_count
from rademacher_torch.runtime.adapters import Predict, default_predict
from rademacher_torch.runtime.copying import private_copy


def with_rows(result: Any, batch: Batch) -> Any:
    """Gives outputs and targets back the dimension that ``squeeze()`` takes from a batch of one."""
    if row_count(batch) != 1 or not isinstance(result, (tuple, list)):
        return result
    return tuple(part[None] if isinstance(part, Tensor) and part.shape[:1] != (1,) else part for part in result)


class ModelReplica:
    """A private evaluation-mode copy of ``model`` with its adapter. Build and use it under ``isolated``.

    Args:
        precision: The context in which the user's own validation runs, such as autocast.
    """

    FULL_PRECISION = nullcontext

    def __init__(
        self,
        model: nn.Module,
        predict: Predict | None = None,
        precision: Callable[[], AbstractContextManager[Any]] = FULL_PRECISION,
    ) -> None:
        self.model = private_copy(model)
        self.predict: Predict = predict or default_predict
        self.precision = precision
        weights = [t for t in (*self.model.parameters(), *self.model.buffers()) if t.is_floating_point()]
        self.device = weights[0].device if weights else torch.device("cpu")
        self.dtype = weights[0].dtype if weights else torch.get_default_dtype()

    def in_full_precision(self) -> "ModelReplica":
        """The same model in float32 or wider, for gradients. It shares this copy if that is wide enough."""
        wide = copy.copy(self)
        wide.precision, wide.dtype = self.FULL_PRECISION, torch.promote_types(self.dtype, torch.float32)
        if wide.dtype != self.dtype:
            wide.model = private_copy(self.model).to(wide.dtype)
        return wide

    def place(self, batch: Batch, copy: bool = False) -> Batch:
        """Moves a batch to the model's device and floating type."""
        return map_tensors(
            lambda t: t.to(self.device, self.dtype if t.is_floating_point() else t.dtype, copy=copy), batch
        )

    def run(self, batch: Batch) -> tuple[Tensor, Any]:
        """Outputs and targets of a batch that is already placed, in the caller's precision."""
        outputs, targets = with_rows(self.predict(self.model, batch), batch)
        return outputs, targets

    def __call__(self, batch: Batch) -> tuple[Tensor, Any]:
        """Outputs, in float32 or wider, and targets (None if the batch has none)."""
        # Copied, because a model may change its input in place, and the batch may be a view of the user's data.
        with self.precision():
            outputs, targets = self.run(self.place(batch, copy=True))
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32)), targets
