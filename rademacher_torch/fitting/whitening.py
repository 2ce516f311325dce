"""Whitens a layer's step by the main directions of its inputs, which would otherwise drown out the rest."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rademacher_torch.runtime.weights import trainable

_DIRECTIONS = 192
_ROWS = 1024
_FEWEST_IMAGES = 8
_LEAST_ENERGY = 1e-6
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


class LayerInputs(NamedTuple):
    """``is_fixed`` if no trainable weight comes before the layer."""

    tensor: Tensor
    is_fixed: bool

    @classmethod
    def join(cls, parts: list["LayerInputs"]) -> "LayerInputs":
        return cls(torch.cat([part.tensor for part in parts]), all(part.is_fixed for part in parts))


def find_layers(model: nn.Module) -> list[Layer]:
    names = {id(weight): name for name, weight in trainable(model).items()}
    layers: dict[str, Layer] = {}
    for module in model.modules():
        for kind, (weight_attribute, bias_attribute) in _WEIGHT_AND_BIAS.items():
            if not isinstance(module, kind) or getattr(module, "groups", 1) != 1:
                continue
            own = dict(module.named_parameters(recurse=False))
            weight = names.get(id(own.get(weight_attribute)))
            bias = names.get(id(own.get(bias_attribute)))
            if weight is not None:
                layers[weight] = Layer(module, weight, bias)
    return list(layers.values())


def record_inputs(layers: list[Layer], run: Callable[[], object]) -> dict[Layer, LayerInputs]:
    """What each layer receives during ``run``, in the order of their calls."""
    inputs: dict[Layer, LayerInputs] = {}

    def record(layer: Layer, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and isinstance(arguments[0], Tensor):
            # Without gradients, as inside a reentrant checkpoint, there is no telling what came before.
            is_fixed = torch.is_grad_enabled() and not arguments[0].requires_grad
            inputs[layer] = LayerInputs(arguments[0].detach(), is_fixed)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_pre_hook(partial(record, layer)))
        run()
    return inputs


def input_rows(module: nn.Module, inputs: Tensor, passes: int) -> Tensor:
    """One of so many passes' share of a sample of the vectors that the weight matrix multiplies."""
    if isinstance(module, (nn.Conv1d, nn.Conv2d)):
        inputs = _patches(inputs, module.kernel_size)
    rows = inputs.reshape(-1, inputs.shape[-1])
    stride = max(1, passes * len(rows) // _ROWS)
    return rows[::stride]


def _patches(inputs: Tensor, kernel_size: tuple[int, ...]) -> Tensor:
    """Of the first few images. A sequence is an image of height 1."""
    height, width = (1, *kernel_size)[-2:]
    positions = inputs[0, 0].numel()
    images = inputs[: max(_FEWEST_IMAGES, _ROWS // positions)]
    images = images.reshape(*images.shape[:2], -1, images.shape[-1])
    return F.unfold(images, (height, width), padding=(height // 2, width // 2)).mT


class Whitener:
    """``(covariance / damping + 1)^(-1/2)`` within the leading directions, for rows of shape (draws, rows, width).

    Attributes:
        mean: Of the rows, if they were ``centred``.
        spread: The root mean square of their entries.
    """

    def __init__(self, rows: Tensor, centred: bool) -> None:
        rows = rows.nan_to_num(0.0, 0.0, 0.0)
        self.mean = None
        if centred:
            self.mean = rows.mean(1, keepdim=True)
            rows = rows - self.mean
        count, width = rows.shape[1:]
        self.spread = torch.linalg.vector_norm(rows, dim=(1, 2), keepdim=True) / math.sqrt(count * width)
        rows = (rows / self.spread).nan_to_num_(0.0, 0.0, 0.0)
        energies, self._directions = _leading_directions(rows)
        damping = _DAMPING * max(count, width)
        removed_share = 1 - (energies / damping + 1).rsqrt()
        self._removed = (self._directions * removed_share).mT.contiguous()

    def __call__(self, step: Tensor) -> Tensor:
        return step - (step @ self._directions) @ self._removed


def _leading_directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' sums of squares along them, of shape (draws, 1, directions), and the directions as columns."""
    count, width = rows.shape[1:]
    if min(count, width) > _DIRECTIONS:  # a few mixtures of the rows hold their leading directions
        overlaps = rows @ rows[:, :_DIRECTIONS].mT
        mixtures = torch.linalg.qr(overlaps.cpu()).Q.to(rows.device)
        rows = mixtures.mT @ rows
    if rows.shape[1] >= width:
        return _eigen(rows.mT @ rows)
    energies, mixtures = _eigen(rows @ rows.mT)
    return energies, rows.mT @ (mixtures * energies.rsqrt())


def _eigen(gram: Tensor) -> tuple[Tensor, Tensor]:
    """On the host, which has float64 and the factorisation whatever the device lacks."""
    energies, vectors = torch.linalg.eigh(gram.cpu().double())
    energies = energies.clamp_min(_LEAST_ENERGY)[:, None]
    return energies.to(gram.dtype).to(gram.device), vectors.to(gram.dtype).to(gram.device)
