"""Whitens a layer's step on both sides, so that a few large directions do not drown out the rest."""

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
_WHOLE_WIDTH = 384  # up to which all directions are whitened, at no greater cost
_ROWS = 1024
_FEWEST_IMAGES = 8
_LEAST_ENERGY = 1e-6
_LEAST_TRACE = 1e-30
# Shares of the mean eigenvalue. In a ball, directions with little variance use up the radius and move nothing.
_DAMPING = 0.4
_FREE_DAMPING = 0.12
_OUTPUT_DAMPING = 0.4
_OUTPUT_MEMORY = 0.9  # how much of the gradients' covariance is kept from one step to the next


@dataclass(frozen=True)
class Layer:
    """A module that multiplies its input, or its own state if ``is_recurrent``, by the trainable ``weight``."""

    module: nn.Module
    weight: str
    bias: str | None
    is_recurrent: bool = False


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
        for weight_attribute, bias_attribute, is_recurrent in _products(module):
            own = dict(module.named_parameters(recurse=False))
            weight = names.get(id(own.get(weight_attribute)))
            bias = names.get(id(own.get(bias_attribute)))
            if weight is not None:
                layers[weight] = Layer(module, weight, bias, is_recurrent)
    return list(layers.values())


def _products(module: nn.Module) -> list[tuple[str, str, bool]]:
    """The weights and biases whose inputs a hook can see, and whether those are the module's own states."""
    if isinstance(module, nn.Linear) or (isinstance(module, (nn.Conv1d, nn.Conv2d)) and module.groups == 1):
        return [("weight", "bias", False)]
    if isinstance(module, nn.MultiheadAttention):
        return [("in_proj_weight", "in_proj_bias", False)]
    if not isinstance(module, nn.RNNBase):
        return []
    products = [("weight_ih_l0", "bias_ih_l0", False)]
    if not module.bidirectional:  # the outputs are the states of the last layer
        last = module.num_layers - 1
        products.append((f"weight_hh_l{last}", f"bias_hh_l{last}", True))
    return products


def record_inputs(layers: list[Layer], run: Callable[[], object]) -> dict[Layer, LayerInputs]:
    """What each layer receives during ``run``, in the order of their calls."""
    inputs: dict[Layer, LayerInputs] = {}

    def record(layer: Layer, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and isinstance(arguments[0], Tensor):
            # Without gradients, as inside a reentrant checkpoint, there is no telling what came before.
            is_fixed = torch.is_grad_enabled() and not arguments[0].requires_grad
            inputs[layer] = LayerInputs(arguments[0].detach(), is_fixed)

    def record_states(layer: Layer, module: nn.Module, arguments: Any, outputs: Any) -> None:
        if isinstance(outputs[0], Tensor):
            inputs[layer] = LayerInputs(outputs[0].detach(), is_fixed=False)

    with ExitStack() as hooks:
        for layer in layers:
            if layer.is_recurrent:
                hooks.enter_context(layer.module.register_forward_hook(partial(record_states, layer)))
            else:
                hooks.enter_context(layer.module.register_forward_pre_hook(partial(record, layer)))
        run()
    return inputs


def input_rows(module: nn.Module, inputs: Tensor, passes: int) -> Tensor:
    """One of so many passes' share of a sample of the vectors that the weight matrix multiplies."""
    if isinstance(module, (nn.Conv1d, nn.Conv2d)):
        inputs = _patches(inputs, module.kernel_size)
    rows = inputs.reshape(-1, inputs.shape[-1])
    stride = max(1, passes * len(rows) // _ROWS)
    wide = torch.promote_types(rows.dtype, torch.float32)
    return rows[::stride].to(wide, copy=True)  # a view would keep all the inputs in memory


def _patches(inputs: Tensor, kernel_size: tuple[int, ...]) -> Tensor:
    """Of the first few images. A sequence is an image of height 1."""
    height, width = (1, *kernel_size)[-2:]
    positions = inputs[0, 0].numel()
    images = inputs[: max(_FEWEST_IMAGES, _ROWS // positions)]
    images = images.reshape(*images.shape[:2], -1, images.shape[-1])
    return F.unfold(images, (height, width), padding=(height // 2, width // 2)).mT


class Whitener:
    """A root of ``(covariance / damping + 1)^-1``, for a layer's input rows of shape (draws, rows, width).

    A wide layer is whitened only within the leading directions of its inputs.

    Attributes:
        mean: Of the rows, if they were ``centred``.
        spread: The root mean square of their entries.
    """

    def __init__(self, rows: Tensor, is_free: bool, centred: bool) -> None:
        rows = rows.nan_to_num(0.0, 0.0, 0.0)
        self.mean = None
        if centred:
            self.mean = rows.mean(1, keepdim=True)
            rows = rows - self.mean
        count, width = rows.shape[1:]
        self.spread = torch.linalg.vector_norm(rows, dim=(1, 2), keepdim=True) / math.sqrt(count * width)
        rows = (rows / self.spread).nan_to_num_(0.0, 0.0, 0.0)
        damping = (_FREE_DAMPING if is_free else _DAMPING) * max(count, width)
        self._root = None
        if width <= _WHOLE_WIDTH:
            self._root = _inverse_root(rows.mT @ rows / damping)
        else:
            energies, self._directions = _leading_directions(rows)
            removed_share = 1 - (energies / damping + 1).rsqrt()
            self._removed = (self._directions * removed_share).mT.contiguous()

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """The gradient by the weights of a layer that gets whitened inputs."""
        if self._root is None:
            return self._shrink_leading(gradient)
        return gradient @ self._root.mT

    def step_of_weights(self, step: Tensor) -> Tensor:
        """What a step of that layer means for the real weights."""
        if self._root is None:
            return self._shrink_leading(step)
        return step @ self._root

    def _shrink_leading(self, matrix: Tensor) -> Tensor:
        return matrix - (matrix @ self._directions) @ self._removed


class OutputWhitener:
    """The same for a layer's outputs, from the covariance of its latest gradients, as in Shampoo (Gupta et al., 2018).

    It is renewed at every step. A direction in which the weights begin to oscillate is then damped at once.
    """

    def __init__(self) -> None:
        self._covariance: Tensor | None = None

    def root(self, gradient: Tensor) -> Tensor:
        covariance = (gradient @ gradient.mT).to(torch.promote_types(gradient.dtype, torch.float32))
        if self._covariance is not None:
            covariance.add_(self._covariance, alpha=_OUTPUT_MEMORY)
        self._covariance = covariance
        trace = covariance.diagonal(dim1=1, dim2=2).sum(1).clamp_min_(_LEAST_TRACE)
        damping = trace * (_OUTPUT_DAMPING / covariance.shape[1])
        return _inverse_root(covariance / damping[:, None, None])


def _inverse_root(covariance: Tensor) -> Tensor:
    """``R`` with ``R' R = (covariance + 1)^-1``. It checks nothing, and so does not wait for the device."""
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    try:
        factor = torch.linalg.cholesky_ex(covariance + identity).L
        root: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    except NotImplementedError:
        if covariance.device.type == "cpu":
            raise
        return _inverse_root(covariance.cpu()).to(covariance.device)
    return root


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
