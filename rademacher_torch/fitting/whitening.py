"""Whitens a layer's step by the main directions of its inputs, which would otherwise drown out the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rademacher_torch.runtime.weights import trainable

_DIRECTIONS = 192
_ROWS = 1024
_DAMPING = 0.4  # of the mean eigenvalue
_WEIGHT_AND_BIAS = {
    nn.Linear: ("weight", "bias"),
    nn.Conv1d: ("weight", "bias"),
    nn.Conv2d: ("weight", "bias"),
    nn.MultiheadAttention: ("in_proj_weight", "in_proj_bias"),
    nn.RNNBase: ("weight_ih_l0", "bias_ih_l0"),
}


@dataclass(frozen=True)
class Layer:
    """A module that multiplies its input by the trainable tensor named ``weight``."""

    module: nn.Module
    weight: str
    bias: str | None


def find_layers(model: nn.Module) -> list[Layer]:
    names = {id(weight): name for name, weight in trainable(model).items()}
    layers: dict[str, Layer] = {}
    for module in model.modules():
        for kind, keys in _WEIGHT_AND_BIAS.items():
            if isinstance(module, kind) and getattr(module, "groups", 1) == 1:
                weight, bias = (names.get(id(module._parameters.get(key))) for key in keys)
                layers |= {} if weight is None else {weight: Layer(module, weight, bias)}
    return list(layers.values())


def record_inputs(layers: list[Layer], run: Callable[[], object]) -> dict[Layer, Tensor]:
    """What each layer receives during ``run``, in the order of their calls."""
    inputs: dict[Layer, Tensor] = {}

    def record(layer: Layer, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and isinstance(arguments[0], Tensor):
            inputs[layer] = arguments[0]

    hooks = [layer.module.register_forward_pre_hook(partial(record, layer)) for layer in layers]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return inputs


def input_rows(module: Any, inputs: Tensor) -> Tensor:
    """A sample of the vectors that the weight matrix multiplies."""
    if isinstance(module, (nn.Conv1d, nn.Conv2d)):
        kernel = (1, *module.kernel_size)[-2:]
        images = inputs[: max(8, _ROWS // inputs[0, 0].numel())]
        images = images.reshape(*images.shape[:2], -1, images.shape[-1])
        inputs = F.unfold(images, kernel, padding=(kernel[0] // 2, kernel[1] // 2)).mT
    rows = inputs.detach().reshape(-1, inputs.shape[-1])
    return rows[:: max(1, len(rows) // _ROWS)]


class Whitener:
    """``(covariance / damping + 1)^(-1/2)`` within the leading directions, for rows of shape (draws, rows, width)."""

    def __init__(self, rows: Tensor, centred: bool) -> None:
        rows = rows.nan_to_num(0.0, 0.0, 0.0)
        self.mean = rows.mean(1, keepdim=True) if centred else None
        rows = rows if self.mean is None else rows - self.mean
        self.spread = torch.linalg.vector_norm(rows, dim=(1, 2), keepdim=True) / rows[0].numel() ** 0.5
        rows = (rows / self.spread).nan_to_num_(0.0, 0.0, 0.0)
        count, width = rows.shape[1:]
        if count > _DIRECTIONS < width:  # a few mixtures of the rows hold their leading directions
            rows = torch.linalg.qr(rows @ rows[:, :_DIRECTIONS].mT).Q.mT @ rows
        by_rows = rows.shape[1] < width
        energies, vectors = torch.linalg.eigh((rows @ rows.mT if by_rows else rows.mT @ rows).double())
        energies, vectors = energies.clamp_min(1e-6).to(rows.dtype)[:, None], vectors.to(rows.dtype)
        damping = _DAMPING * max(count, width)
        self._directions: Tensor = rows.mT @ (vectors * energies.rsqrt()) if by_rows else vectors
        self._removed: Tensor = (self._directions * (1 - (energies / damping + 1).rsqrt())).mT.contiguous()

    def __call__(self, step: Tensor) -> Tensor:
        return step - (step @ self._directions) @ self._removed
