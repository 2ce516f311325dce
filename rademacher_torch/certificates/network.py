"""A chain folded into layers, with the norms and margins that the bounds are stated in."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rademacher_torch.certificates.chain import Chain

_SCALES_PER_OCTAVE = 4
_OCTAVES = 12


def golowich_factor(depth: int) -> float:
    """``Rhat <= factor * (product of Frobenius norms) * sqrt(sum |x|^2) / n`` for a ReLU network with one output."""
    return math.sqrt(2 * depth * math.log(2)) + 1


def scale_grid() -> Tensor:
    """The lengths to which unit weights are scaled. Fixed in advance; 4096 is useful up to 10^7 examples."""
    exponents = torch.arange(_OCTAVES * _SCALES_PER_OCTAVE + 1, dtype=torch.float64) / _SCALES_PER_OCTAVE
    return 2**exponents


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
        return cls(
            units=torch.cat([part.units for part in parts]),
            leads=torch.cat([part.leads for part in parts]),
            labels=torch.cat([part.labels for part in parts]),
        )


class Network:
    """Affine layers with a ReLU between them, in float64 on the host. The last has a centred column for each class."""

    def __init__(self, chain: Chain) -> None:
        *hidden, (weight, bias) = _fold(chain)
        if weight.dim() == 1:
            weight = weight.diag()
        weight = _centred(_with_rival(weight))
        bias = _centred(_with_rival(bias))
        self._layers = [*hidden, (weight, bias)]
        self.has_bias = any(step.kind == "shift" for step in chain.steps)
        self.depth = len(self._layers)
        self.classes = len(bias)
        # A hidden layer also hands the constant input on to the next.
        constant = 1.0 if self.has_bias else 0.0
        hidden_squares = math.prod(_squared_norm(*layer) + constant for layer in hidden)
        self.norm = math.sqrt(hidden_squares * _squared_norm(weight, bias))

    def direction(self) -> Tensor:
        """The weights of a linear model, scaled to length 1."""
        return F.normalize(torch.cat([part.flatten() for part in self._layers[0]]), dim=0, eps=1e-300)

    def margins(self, features: Tensor, outputs: Tensor, labels: Tensor) -> Margins:
        """Takes the lower of the model's own lead and the exact one, so that rounding errors never help."""
        labels = labels.cpu()
        own_scores = _with_rival(outputs.cpu().double().reshape(len(outputs), -1))
        leads = torch.minimum(_leads(self._scores(features), labels), _leads(own_scores, labels))
        inputs = F.pad(features, (0, 1), value=1.0) if self.has_bias else features
        lengths = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
        leads = leads / (math.sqrt(2) * self.norm * lengths)
        leads = leads.nan_to_num(nan=-math.inf, posinf=-math.inf, neginf=-math.inf)
        units = (inputs / lengths).nan_to_num_(0.0)
        return Margins(units, leads, labels)

    def _scores(self, features: Tensor) -> Tensor:
        scores = features
        for index, (weight, bias) in enumerate(self._layers):
            if index > 0:
                scores = scores.relu()
            product = scores * weight if weight.dim() == 1 else scores @ weight
            scores = product + bias
        return scores


def _fold(chain: Chain) -> list[tuple[Tensor, Tensor]]:
    """Multiplies out the steps between ReLUs. A weight of one dimension stands for a diagonal matrix."""
    layers = []
    weight = chain.features.new_ones(chain.features.shape[1])
    bias = torch.zeros_like(weight)
    for step in chain.steps:
        operand = step.operand.detach().cpu().double()
        if step.kind == "matmul":
            weight = weight[:, None] * operand if weight.dim() == 1 else weight @ operand
            bias = bias @ operand
        elif step.kind == "scale":
            weight = weight * operand
            bias = bias * operand
        elif step.kind == "shift":
            bias = bias + operand
        elif step.kind == "relu":
            layers.append((weight, bias))
            weight = torch.ones_like(bias)
            bias = torch.zeros_like(bias)
    return [*layers, (weight, bias)]  # a last log_softmax changes no lead


def _squared_norm(weight: Tensor, bias: Tensor) -> float:
    return float(weight.square().sum() + bias.square().sum())


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(-1, keepdim=True)


def _with_rival(scores: Tensor) -> Tensor:
    """A single logit competes with a score of zero for class 0."""
    return F.pad(scores, (1, 0)) if scores.shape[-1] == 1 else scores


def _leads(scores: Tensor, labels: Tensor) -> Tensor:
    classes = scores.shape[1]
    rivals = (labels[:, None] + torch.arange(1, classes)) % classes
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
    # Half of delta goes to zero, and the other half is split between the scales of the start.
    log_shares = torch.full_like(centres, math.log(2))
    log_shares[1:] += math.log(len(scales))
    return distances, log_shares
