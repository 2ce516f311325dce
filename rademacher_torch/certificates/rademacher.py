"""The Rademacher margin bound. docs/certificates.md derives it."""

import math

import torch
from torch import Tensor

from rademacher_torch import formulas
from rademacher_torch.certificates.network import Margins, Network, distances_to_centres, golowich_factor, scale_grid
from rademacher_torch.results import Bound

OFFSET_STEP = 1 / 32  # of the ramp's width


class RademacherMargin:
    """Sums what the bound needs over a stream of margins."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._scales = scale_grid()
        self._ramp = torch.zeros_like(self._scales)
        self._shifted_ramp = torch.zeros_like(self._scales)
        self._class_counts = torch.zeros(network.classes, dtype=torch.long)
        self._class_sums = torch.zeros((), dtype=torch.float64)

    def update(self, margins: Margins) -> None:
        scaled = margins.leads.amin(1)[:, None] * self._scales
        self._ramp += (1 - scaled).clamp(0, 1).sum(0)
        self._shifted_ramp += (1 + OFFSET_STEP - scaled).clamp(0, 1).sum(0)
        self._class_counts += margins.labels.bincount(minlength=self._network.classes)
        sums = margins.units.new_zeros(self._network.classes, margins.units.shape[1])
        self._class_sums = self._class_sums + sums.index_add_(0, margins.labels, margins.units)

    def bound(self, delta: float, chord: float | None) -> Bound:
        """``chord`` is the distance from a linear model's unit weights to those of a start that may serve as centre."""
        classes = self._network.classes
        depth = self._network.depth
        if depth > 1:
            factor = golowich_factor(depth)
            if classes > 2:
                factor *= math.sqrt(2) * classes
            name = f"a ReLU network of depth {depth} (Golowich, Rakhlin and Shamir)"
            return self._best_on_grid(name, self._ramp, factor, offsets=0, delta=delta, chord=None)
        factor = 1 if classes == 2 else math.sqrt(2 * (classes - 1))
        plain = self._best_on_grid("a linear model", self._ramp, factor, offsets=0, delta=delta / 2, chord=chord)
        centred = self._best_on_grid(
            "a linear model, with inputs centred in each class",
            self._shifted_ramp,
            factor * math.sqrt(self.variance_limit(delta / 4)),
            offsets=classes * (classes - 1),
            delta=delta / 4,
            chord=chord,
        )
        return min(plain, centred, key=float)

    def variance_limit(self, delta: float) -> float:
        """An upper confidence limit on the mean squared distance of a unit input from the mean of its class."""
        n = int(self._class_counts.sum())
        explained = float((self._class_sums.square().sum(1) / self._class_counts.clamp_min(1)).sum())
        return min(1.0, 1 - explained / n + self._network.classes / n + 4 * formulas.hoeffding_term(n, delta))

    def _best_on_grid(
        self, name: str, ramp: Tensor, factor: float, offsets: int, delta: float, chord: float | None
    ) -> Bound:
        """For a complexity of ``factor * radius / sqrt(n)``, once ``offsets`` numbers are rounded to a grid."""
        n = int(self._class_counts.sum())
        distances, log_centres = distances_to_centres(chord)
        # Each distance is rounded up to the next scale, and beyond the last there is no bound.
        grid = torch.cat([self._scales, torch.tensor([math.inf])])
        radii = grid[torch.searchsorted(self._scales, distances)]
        log_offsets = torch.xlogy(offsets, 2 * radii / OFFSET_STEP + 2)
        log_classes = log_centres + math.log(len(self._scales)) + log_offsets
        terms = {
            "ramp loss": (ramp[:, None] / n).expand_as(radii),
            "2 x complexity": 2 * factor * radii / math.sqrt(n),
            "confidence": ((log_classes - math.log(delta)) / (2 * n)).sqrt(),
        }
        best = int(torch.stack(list(terms.values())).sum(0).argmin())
        return Bound(
            {term: float(values.flatten()[best]) for term, values in terms.items()},
            f"Rademacher margin bound for {name}: error <= ramp loss + 2 R_n + sqrt(ln(classes tried / delta) / 2n)",
            delta,
            n,
            certified=True,
            details={"radius / margin": float(radii.flatten()[best])},
        )
