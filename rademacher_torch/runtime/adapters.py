"""The way from a batch to outputs and targets where there is no step to read: through ``forward``."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch

Predict = Callable[[Any, Batch], tuple[Tensor, Tensor | None]]

_TAKE_FEATURES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.LayerNorm, nn.RNNBase)


def default_predict(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Reads ``x``, ``(x, y)`` and mappings with ``labels``, and outputs that are tensors or have ``logits``."""
    if isinstance(batch, Mapping):
        targets = batch.get("labels")
        passed = [key for key in batch if key != "labels" or takes_labels(model)]
        outputs = model(**{key: batch[key] for key in passed})
    elif isinstance(batch, Tensor) or isinstance(batch[0], str):
        targets = None
        outputs = _call(model, batch)
    elif len(batch) <= 2:
        targets = batch[1] if len(batch) == 2 else None
        outputs = _call(model, batch[0])
    else:
        raise TypeError(f"the batch has {len(batch)} parts, and it is not clear which are inputs and targets")
    if isinstance(outputs, Mapping):
        return outputs.get("logits", outputs), targets
    return getattr(outputs, "logits", outputs), targets


def takes_labels(model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(p.name == "labels" or p.kind is p.VAR_KEYWORD for p in parameters)


def _call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    # Whole numbers are features where a layer multiplies them. Bytes are pixels, whose scale only the user knows.
    with ExitStack() as hooks:
        if isinstance(inputs, Tensor) and not inputs.is_floating_point() and inputs.dtype != torch.uint8:
            for layer in _first_layers(model):
                hooks.enter_context(layer.register_forward_pre_hook(_as_features, prepend=True))
        return model(inputs)


def _first_layers(model: nn.Module) -> list[nn.Module]:
    if any(isinstance(module, (nn.Embedding, nn.EmbeddingBag)) for module in model.modules()):
        return []
    return [module for module in model.modules() if isinstance(module, _TAKE_FEATURES)]


def _as_features(layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not arguments or not isinstance(arguments[0], Tensor) or arguments[0].is_floating_point():
        return None
    weight = next(layer.parameters(), torch.empty(0))
    return (arguments[0].to(weight.dtype), *arguments[1:])
