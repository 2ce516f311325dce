"""Tells a model that is built from trained weights from one that starts afresh."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_SAMPLED_NUMBERS = 1024
_STANDARD_ERRORS = 6.0


def sketch(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The first numbers of each, on the host."""
    return [tensor.detach().flatten()[:_SAMPLED_NUMBERS].cpu().float().clone() for tensor in tensors]


def descends_from(model: nn.Module, trained: list[Tensor], start: list[Tensor]) -> bool:
    """Whether a tensor that is none of the start's resembles a trained one, whatever their names. Both are sketches."""
    for own in sketch(model.parameters()):
        if not len(own) or own.min() == own.max() or any(own.equal(each) for each in start):
            continue
        alike = [each for each in trained if len(each) == len(own)]
        if any(own.equal(each) for each in alike):
            return True
        correlations = torch.corrcoef(torch.stack([own, *alike]))[0, 1:] if alike else torch.empty(0)
        if (correlations * math.sqrt(len(own)) > _STANDARD_ERRORS).any():
            return True
    return False
