"""The gradients of the surrogates by the scores, written out. Autograd takes as long for them as for a small model.

Scores have shape (draws, classes, examples): operations along a few classes are slow when those lie side by side in
memory. Labels, signs and margins have size 1 in place of the classes.
"""

import math

import torch
from torch import Tensor

TINY = 1e-20


def by_class(outputs: Tensor) -> Tensor:
    """The scores of outputs that hold one prediction for each example."""
    return outputs.reshape(*outputs.shape[:2], -1).mT.contiguous()


def soft_margins(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The log-odds of the ``labels``, and their gradients by the scores."""
    if scores.shape[1] == 1:
        signs = 2.0 * labels - 1
        return scores * signs, signs
    if scores.shape[1] == 2:
        signs = 2.0 * labels - 1
        return (scores[:, 1:] - scores[:, :1]) * signs, torch.cat([-signs, signs], dim=1)
    labels = labels.expand(len(scores), -1, -1)
    rivals = scores.scatter(1, labels, -math.inf)
    best_rival = rivals.amax(1, keepdim=True)
    odds = rivals.sub_(best_rival).exp_()
    total = odds.sum(1, keepdim=True)
    margins = scores.gather(1, labels) - best_rival - total.log()
    return margins, odds.div_(-total).scatter_(1, labels, 1.0)


def _smooth_step_slope(wrongness: Tensor, pull: Tensor) -> Tensor:
    """Of ``sigmoid(wrongness) + pull * softplus(wrongness)``."""
    sigmoid = torch.sigmoid(wrongness)
    return sigmoid * (1 + pull - sigmoid)


def scale_free_descent(
    scores: Tensor, labels: Tensor, signs: Tensor | float, weights: Tensor | float, pull: Tensor, sharpness: Tensor
) -> Tensor:
    """Minus the gradient of the weighted smooth steps of ``signs`` times the margins, on scores of a set size."""
    if scores.shape[1] > 1:
        scores = scores - scores.mean(1, keepdim=True)
    mean_square = scores.square().mean((1, 2), keepdim=True) + TINY
    scale = sharpness[..., None] * mean_square.rsqrt()
    margins, by_scores = soft_margins(scores * scale, labels)
    by_margins = _smooth_step_slope(signs * margins, pull[..., None]) * (signs * weights * -scale)
    descent = by_scores * by_margins
    # Scaling all scores changes nothing, so the gradient has no part along them.
    along = (descent * scores).mean((1, 2), keepdim=True) / mean_square
    return descent.addcmul_(scores, along, value=-1)
