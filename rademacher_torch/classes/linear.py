"""Linear maps in a norm ball."""

import math

import torch
from torch import Tensor

from rademacher_torch import formulas
from rademacher_torch.arguments import check_positive
from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.classes.products import in_working_precision, reduce_products
from rademacher_torch.classes.protocol import Restriction, Sample
from rademacher_torch.data.batches import describe
from rademacher_torch.losses import SoftError, per_example

_DUAL = {1.0: math.inf, 2.0: 2.0, math.inf: 1.0}
_BLOCK_ENTRIES = 2**18  # few enough to stay in the cache, and for float32 to sum them accurately


class LinearClass:
    """``{x -> <w, x> : |w| <= radius}`` in the 1-, 2- or infinity-norm. For a bias, add a constant input.

    The supremum is exact: ``radius |sum_i s_i x_i| / m`` in the dual norm. With targets it has no closed form, and the
    value is the loss's Lipschitz constant times that (the contraction lemma), an upper limit on the loss class's.

    Args:
        radius: The largest norm of the weights.
        norm: 1, 2 or ``float("inf")``.

    >>> from rademacher_torch.functional import rademacher_complexity
    >>> rademacher_complexity(LinearClass(radius=3.0), torch.eye(4)).value  # B C / sqrt(m)
    1.5
    """

    def __init__(self, radius: float, norm: float | str = 2) -> None:
        self.radius = check_positive("radius", radius, or_zero=True)
        if norm not in (*_DUAL, "inf"):
            raise ValueError(f"norm must be 1, 2 or float('inf'), got {norm!r}.")
        self.norm = float(norm)

    def restrict(self, sample: Sample) -> Restriction:
        if not isinstance(sample.x, Tensor) or sample.predict is not None:
            raise ValueError(
                f"LinearClass takes the features themselves as one tensor, without predict. Got {describe(sample.x)}."
            )
        m = len(sample)
        x = in_working_precision(sample.x.reshape(m, -1))
        scale = self.radius
        if sample.supervised:
            scale *= _lipschitz(sample)

        def suprema(signs: Tensor) -> Tensor:
            norms = reduce_products(signs, x, lambda sums: torch.linalg.vector_norm(sums, _DUAL[self.norm], dim=1))
            return scale * norms / m

        limit = scale * self._unit_limit(x)
        if not sample.supervised:
            return Restriction(suprema, upper=limit, symmetric=True, fixed_in_advance=True)
        return Restriction(
            lambda signs: suprema(signs).clamp_max(LOSS_CEILING),
            method="contraction",
            subject="loss",
            upper=min(limit, LOSS_CEILING),
            ceiling=LOSS_CEILING,
            symmetric=True,
            fixed_in_advance=True,
        )

    def _unit_limit(self, x: Tensor) -> float:
        m, d = x.shape
        columns = _column_norms(x)
        if self.norm == math.inf:
            return float(columns.sum()) / m
        euclidean = formulas.linear_bound(1.0, float(columns.norm()) / math.sqrt(m), m)
        if self.norm == 2:
            return euclidean
        return min(euclidean, formulas.massart_bound(float(columns.max()), 2 * d, m))


def _column_norms(x: Tensor) -> Tensor:
    rows = max(1, _BLOCK_ENTRIES // x.shape[1])
    total = torch.zeros(x.shape[1], dtype=torch.float64)
    for block in x.split(rows):
        total += block.square().sum(0).cpu()
    return total.sqrt()


def _lipschitz(sample: Sample) -> float:
    loss = sample.loss or SoftError()
    constant: float = getattr(loss, "lipschitz", math.inf)
    if constant == math.inf or not getattr(loss, "from_logits", True):
        raise ValueError(
            "LinearClass needs a Lipschitz loss of the score: SoftError, Ramp, ClippedCrossEntropy or "
            "ClippedSquaredError. For any other, fit ModelClass(torch.nn.Linear(d, 1), radius)."
        )
    per_example(loss, torch.zeros(len(sample), device=sample.y.device), sample.y)  # one score: two classes at most
    return constant
