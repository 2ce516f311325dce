"""The PAC-Bayes margin bound for linear models. docs/certificates.md derives it."""

import math

import torch
from torch import Tensor

from rademacher_torch import formulas
from rademacher_torch.certificates.network import Margins, Network, distances_to_centres, scale_grid
from rademacher_torch.results import Bound

NARROWED_DIRECTIONS = 32


class PacBayesMargin:
    """Sums the training error of Gaussian posteriors around the scaled weights, one for each scale.

    Each posterior is narrow along the directions in which the ``first`` inputs are large. A posterior may depend on the
    examples in any way, so this choice affects only how tight the bound is.
    """

    def __init__(self, network: Network, first: Margins) -> None:
        self._rivals = network.classes - 1
        self._scales = scale_grid()
        self.directions, energies = _main_directions(first.units)
        self.variances = 1 / (1 + self._scales[:, None].square() * energies / self._rivals)
        self._errors = torch.zeros_like(self._scales)
        self._n = 0

    def update(self, margins: Margins) -> None:
        along_directions = (margins.units @ self.directions.T).square()
        noise = (1 - along_directions @ (1 - self.variances).T).sqrt()
        for index, signal_to_noise in enumerate((self._scales / noise).T):
            flips = torch.special.ndtr(-margins.leads * signal_to_noise[:, None])
            self._errors[index] += flips.sum(1).clamp_max(1).sum()
        self._n += len(margins.units)

    def bound(self, delta: float, chord: float | None) -> Bound:
        """``chord`` is the distance from the unit weights to those of a start that may serve as the prior's mean."""
        distances, log_centres = distances_to_centres(chord)
        narrowing = self._rivals * (self.variances - 1 - self.variances.log()).sum(1) / 2
        divergences = (distances.square() / 2 + log_centres).amin(1) + narrowing
        confidence = math.log(2 * math.sqrt(self._n) / delta)
        candidates = []
        for error, divergence in zip((self._errors / self._n).tolist(), divergences.tolist(), strict=True):
            limit = formulas.kl_inverse(error, (divergence + confidence) / self._n)
            candidates.append((limit, error, divergence))
        limit, error, divergence = min(candidates)
        return Bound(
            {"2 x training error under noise": 2 * error, "divergence and confidence": 2 * (limit - error)},
            "PAC-Bayes margin bound for a linear model: error <= 2 klinv(q, (KL + ln(2 sqrt(n) / delta)) / n)",
            delta,
            self._n,
            certified=True,
            details={"KL": divergence},
        )


def _main_directions(units: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows found on half of the inputs, and the mean square along each on the other half.

    Measured on the same half, chance directions would look large and be paid for in vain.
    """
    directions = torch.linalg.svd(units[::2], full_matrices=False).Vh[:NARROWED_DIRECTIONS]
    others = units[1::2]
    return directions, (others @ directions.T).square().sum(0) / max(len(others), 1)
