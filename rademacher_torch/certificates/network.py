"""A chain folded into layers, with the norms and margins that the bounds are stated in."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rademacher_torch.certificates.chain import Chain


def golowich_factor(depth: int) -> float:
    """``Rhat <= factor * (product of Frobenius norms) * sqrt(sum |x|^2) / n`` for a ReLU network with one output."""
    return math.sqrt(2 * depth * math.log(2)) + 1


def scale_grid() -> Tensor:
    """The lengths to which unit weights are scaled. Fixed in advance; 4096 is useful up to 10^7 examples."""
    return 2 ** (torch.arange(49, dtype=torch.float64) / 4)


@dataclass(frozen=True)
class Margins:
    """Examples as a network of norm 1 sees them.

    Attributes:
        units: The features, with a constant input for the biases, scaled to length 1.
        leads: The true label's score minus each rival's, over sqrt(2). At most 1, and -inf for NaN.
    """

    units: Tensor
    leads: Tensor
    labels: Tensor

    @classmethod
    def join(cls, parts: list["Margins"]) -> "Margins":
        return cls(*(torch.cat(column) for column in zip(*((p.units, p.leads, p.labels) for p in parts), strict=True)))


class Network:
    """Affine layers with a ReLU between them, in float64. The last has one column for each class, centred."""

    def __init__(self, chain: Chain) -> None:
        self.has_bias = any(step.kind == "shift" for step in chain.steps)
        self._layers = _fold(chain)
        weight, bias = self._layers.pop()
        weight = weight.diag() if weight.dim() == 1 else weight
        weight, bias = (_with_rival(part) - _with_rival(part).mean(-1, keepdim=True) for part in (weight, bias))
        self._layers.append((weight, bias))
        self.depth, self.classes = len(self._layers), len(bias)
        *hidden, last = (float(weight.square().sum() + bias.square().sum()) for weight, bias in self._layers)
        # A hidden layer also hands the constant input on to the next.
        self.norm = math.sqrt(math.prod(square + self.has_bias for square in hidden) * last)

    def direction(self) -> Tensor:
        """The weights of a linear model, scaled to length 1."""
        return F.normalize(torch.cat([part.flatten() for part in self._layers[0]]), dim=0, eps=1e-300)

    def margins(self, features: Tensor, outputs: Tensor, labels: Tensor) -> Margins:
        """Takes the lower of the model's own lead and the exact one, so that rounding errors never help."""
        scores = features
        for index, (weight, bias) in enumerate(self._layers):
            scores = scores.relu() if index else scores
            scores = (scores * weight if weight.dim() == 1 else scores @ weight) + bias
        own_scores = _with_rival(outputs.double().reshape(len(outputs), -1))
        leads = torch.minimum(_leads(scores, labels), _leads(own_scores, labels))
        inputs = F.pad(features, (0, int(self.has_bias)), value=1.0)
        lengths = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
        leads = (leads / (math.sqrt(2) * self.norm * lengths)).nan_to_num(-math.inf, -math.inf, -math.inf)
        return Margins(inputs.div_(lengths).nan_to_num_(0.0), leads, labels)


def _fold(chain: Chain) -> list[tuple[Tensor, Tensor]]:
    """Multiplies out the steps between ReLUs. A weight of one dimension stands for a diagonal matrix."""
    layers = []
    weight = chain.features.new_ones(chain.features.shape[1])
    bias = torch.zeros_like(weight)
    for step in chain.steps:
        operand = step.operand.detach().double()
        if step.kind == "matmul":
            weight, bias = weight[:, None] * operand if weight.dim() == 1 else weight @ operand, bias @ operand
        elif step.kind == "scale":
            weight, bias = weight * operand, bias * operand
        elif step.kind == "shift":
            bias = bias + operand
        elif step.kind == "relu":
            layers.append((weight, bias))
            weight, bias = torch.ones_like(bias), torch.zeros_like(bias)
    return [*layers, (weight, bias)]  # a last log_softmax changes no lead


def _with_rival(scores: Tensor) -> Tensor:
    """A single logit competes with a score of zero for class 0."""
    return F.pad(scores, (1, 0)) if scores.shape[-1] == 1 else scores


def _leads(scores: Tensor, labels: Tensor) -> Tensor:
    classes = scores.shape[1]
    rivals = (labels[:, None] + torch.arange(1, classes, device=labels.device)) % classes
    return scores.gather(1, labels[:, None]) - scores.gather(1, rivals)


def distances_to_centres(chord: float | None) -> tuple[Tensor, Tensor]:
    """Distances (scales, centres) from the scaled weights to each centre, and ``ln(1/share of delta)`` of each centre.

    The centres are zero and, given the distance ``chord`` between the unit weights and the unit start, the start at
    every scale.
    """
    scales = scale_grid()
    if chord is None:
        return scales[:, None], scales.new_zeros(1)
    centres = F.pad(scales, (1, 0))
    distances = ((scales[:, None] - centres).square() + scales[:, None] * centres * chord**2).sqrt()
    return distances, math.log(2) + (centres > 0).double() * math.log(len(scales))
