"""The usual measures of complexity, to rank the same checkpoints."""

import copy
import math

import torch
from torch import Tensor, nn

from benchmarks.study.training import Checkpoint

_WITHOUT_PATHS = (nn.RNNBase, nn.MultiheadAttention, nn.EmbeddingBag)


@torch.no_grad()
def usual_measures(point: Checkpoint) -> dict[str, float]:
    weights = dict(point.model.named_parameters())
    matrices = [weight.flatten(1) for weight in weights.values() if weight.dim() > 1]
    margin = _margin(point.model, *point.data.train)
    return {
        "parameter count": sum(weight.numel() for weight in weights.values()),
        "distance from the start": math.hypot(*(float(p.dist(point.start[name])) for name, p in weights.items())),
        "Frobenius product / margin": math.prod(float(matrix.norm()) for matrix in matrices) / margin,
        "spectral product / margin": math.prod(float(torch.linalg.matrix_norm(m, 2)) for m in matrices) / margin,
        "path norm / margin": _path_norm(point.model, point.data.train[0][:1]) / margin,
    }


def _margin(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """The 10th percentile among training examples that are classified correctly; 1 for regression."""
    if y.is_floating_point():
        return 1.0
    outputs = model(x)
    outputs = outputs if outputs.shape[1] > 1 else nn.functional.pad(outputs, (1, 0))
    margins = outputs.gather(1, y[:, None])[:, 0] - outputs.scatter(1, y[:, None], -math.inf).amax(1)
    return float(margins[margins > 0].quantile(0.1))


def _path_norm(model: nn.Module, x: Tensor) -> float:
    """The root of the output on ones with all weights squared. NaN where gates or attention leave it undefined."""
    if any(isinstance(module, _WITHOUT_PATHS) for module in model.modules()):
        return math.nan
    squared = copy.deepcopy(model).double()
    for module in squared.modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):  # an affine map, once training has stopped
            module.weight.div_((module.running_var + module.eps).sqrt())
            module.bias.sub_(module.weight * module.running_mean)
            module.reset_running_stats()
    for weight in squared.parameters():
        weight.square_()
    return float(squared(torch.ones_like(x).double()).sum().sqrt())
