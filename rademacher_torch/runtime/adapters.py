"""The default way from a batch to outputs and targets."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from rademacher_torch.data.batches import Batch, describe

Predict = Callable[[Any, Batch], tuple[Tensor, Tensor | None]]


def default_predict(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Reads ``x``, ``(x, y)`` and mappings with ``labels``, and outputs that are tensors or have ``logits``."""
    if isinstance(batch, Mapping):
        inputs, targets = batch, batch.get("labels")
        if targets is not None and not _takes_labels(model):
            inputs = {key: value for key, value in batch.items() if key != "labels"}
    elif isinstance(batch, Tensor) or isinstance(batch[0], str):
        inputs, targets = batch, None
    elif len(batch) <= 2:
        inputs, targets = batch[0], batch[1] if len(batch) == 2 else None
    else:
        raise TypeError(f"the batch has {len(batch)} parts, and it is not clear which are inputs and targets")
    outputs = model(**inputs) if isinstance(inputs, Mapping) else _call(model, inputs)
    if isinstance(outputs, Mapping):
        return outputs.get("logits", outputs), targets
    return getattr(outputs, "logits", outputs), targets


def _call(model: nn.Module, inputs: Any) -> Any:
    """Whole numbers are indices to one model and features to another, and only the model can tell."""
    try:
        return model(inputs)
    except RuntimeError as error:
        if not isinstance(inputs, Tensor) or inputs.is_floating_point() or "type" not in str(error):
            raise
        return model(inputs.to(next(model.parameters()).dtype))


def _takes_labels(model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(p.name == "labels" or p.kind is p.VAR_KEYWORD for p in parameters)


def adapter_help(batch: Batch, outputs: str | None = None, targets: str = "y") -> str:
    """The batch's structure, and an adapter for it to paste."""
    if isinstance(batch, Mapping) and batch:
        keys = list(batch)
        target = next((key for key in keys if key in ("labels", "label", "y", "target", "targets")), keys[-1])
        source = next((key for key in keys if key != target), target)
        unpack = f"x, y = batch[{source!r}], batch[{target!r}]"
    elif isinstance(batch, (list, tuple)) and len(batch) > 1 and not isinstance(batch[0], str):
        unpack = "x, y = batch[0], batch[1]"
    else:
        unpack = "x = y = batch"
    return (
        f"The batch is {describe(batch)}. Pass predict=predict, with an adapter like this one:\n\n"
        "def predict(model, batch):\n"
        f"    {unpack}\n"
        "    # As in your validation step. Use the `model` argument: it is a private copy.\n"
        f"    return {outputs or 'model(x)'}, {targets}  # outputs (logits for a classifier), targets\n"
    )
