"""A proven upper limit on the complexity of a model whose tensors each stay in a ball."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rademacher_torch.certificates.chain import Step
from rademacher_torch.certificates.network import golowich_factor
from rademacher_torch.certificates.tracing import Trace, Tracer
from rademacher_torch.data.examples import Examples
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import Weights, trainable

_Steps = Sequence[tuple[Step, str | None]]  # each with the name of the parameter that is its operand, or None if fixed


def ball_limit(replica: ModelReplica, examples: Examples, radii: Mapping[str, float], centre: Weights | None) -> float:
    """An upper limit on the empirical Rademacher complexity of the score: one output, or the difference of two.

    The class holds the replica's model with each trainable tensor within its radius (Frobenius norm) of ``centre``, or
    of zero. The limit is finite for linear models and fully connected ReLU networks, on frozen features or not, and
    infinite for every other model. Call it under ``isolated``.
    """
    try:
        limit = _limit(replica, examples, radii, centre)
    except Exception:  # a user's model can fail under tracing in any way, and infinity is always a true limit
        return math.inf
    return math.inf if math.isnan(limit) else limit


def _limit(replica: ModelReplica, examples: Examples, radii: Mapping[str, float], centre: Weights | None) -> float:
    tracer = Tracer(replica, {*radii, *trainable(replica.model)})
    first = tracer(*next(examples[:2].counted_batches()))
    names = _operand_names(tracer, first)
    outputs = first.outputs[0].numel()
    if outputs > 2:
        return math.inf

    squares = 0.0
    for batch, count in examples.counted_batches():
        trace = tracer(batch, count)
        if not trace.chain.matches(first.chain) or _operand_names(tracer, trace) != names:
            return math.inf
        squares += float(trace.chain.features.square().sum())
    length = math.sqrt(squares / len(examples))

    steps = list(zip(first.chain.steps, names, strict=True))
    readout = torch.tensor([1.0] if outputs == 1 else [-1.0, 1.0], dtype=torch.float64)
    if _is_linear(steps):
        return _of_linear_model(steps, radii, readout, length) / math.sqrt(len(examples))
    norms = {name: radii[name] for name in names if name is not None}
    if centre is not None:
        norms = {name: radius + _norm(centre[name]) for name, radius in norms.items()}
    layers = _layer_norms(steps, norms, first.chain.features.shape[1])
    return _norm(readout) * _of_network(layers, length) / math.sqrt(len(examples))


def _is_linear(steps: _Steps) -> bool:
    """Whether the score is affine in the parameters: after the first step, no ReLU and no trained matrix."""
    return not any(step.kind == "relu" or (step.kind == "matmul" and name is not None) for step, name in steps[1:])


def _operand_names(tracer: Tracer, trace: Trace) -> list[str | None]:
    """A ball limits a parameter, and says nothing of what is computed from it, as by weight normalisation."""
    names: list[str | None] = []
    for step in trace.chain.steps:
        if step.argument is None or not (sources := tracer.depends_on(step.argument)):
            names.append(None)
            continue
        is_whole = tracer.is_stored(step.argument) and step.argument.numel() == step.operand.numel()
        if step.kind == "scale" or len(sources) > 1 or not is_whole:
            raise ValueError(f"A {step.kind} is computed from {sorted(sources)}.")
        names.extend(sources)
    return names


def _of_linear_model(steps: _Steps, radii: Mapping[str, float], readout: Tensor, length: float) -> float:
    """``sqrt(m)`` times the limit. The score is affine in the parameters, so their centre only shifts the class."""
    total = 0.0
    for step, name in reversed(steps):
        if name is not None:
            total += radii[name] * _norm(readout) * (length if step.kind == "matmul" else 1.0)
        elif step.kind == "matmul":
            readout = step.operand.detach().cpu().double() @ readout
        elif step.kind == "scale":
            readout = step.operand * readout
    return total


@dataclass
class _LayerNorms:
    """An affine map so far. Until it has a matrix, its weight is ``gain`` times an identity of norm ``identity``."""

    gain: float
    bias: float
    identity: float

    @classmethod
    def of_identity(cls, width: int) -> "_LayerNorms":
        return cls(gain=1.0, bias=0.0, identity=math.sqrt(width))

    def scale(self, factor: float) -> None:
        self.gain *= factor
        self.bias *= factor

    def limits(self) -> tuple[float, float]:
        return self.gain * self.identity, self.bias


def _layer_norms(steps: _Steps, norms: Mapping[str, float], width: int) -> list[tuple[float, float]]:
    """Limits on the Frobenius norms of the weight and the bias of each affine map between ReLUs."""
    layers = []
    layer = _LayerNorms.of_identity(width)
    for step, name in steps:
        norm = _norm(step.operand) if name is None else norms[name]
        if step.kind == "matmul":
            layer.scale(norm)
            layer.identity = 1.0
            width = step.operand.shape[1]
        elif step.kind == "scale":
            layer.scale(float(step.operand.abs().max()))
        elif step.kind == "shift":
            layer.bias += norm
        elif step.kind == "relu":
            layers.append(layer.limits())
            layer = _LayerNorms.of_identity(width)
    return [*layers, layer.limits()]


def _of_network(layers: Sequence[tuple[float, float]], length: float) -> float:
    """``sqrt(m)`` times the limit, for inputs whose root mean square length is ``length``."""
    *hidden, (weight, bias) = layers
    if not hidden:
        return weight * length + bias
    # The biases act on a constant input, which is handed from layer to layer.
    has_bias = any(bias_norm > 0 for _, bias_norm in layers)
    constant = 1.0 if has_bias else 0.0
    product = math.prod(math.hypot(*layer, constant) for layer in hidden) * math.hypot(weight, bias)
    return golowich_factor(len(layers)) * product * math.hypot(length, constant)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().cpu().double()))
