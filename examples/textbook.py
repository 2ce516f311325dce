"""The cases that can be worked out by hand."""

import math

import torch
from torch import Tensor, nn

from rademacher_torch import FiniteClass, LinearClass, ModelClass, formulas
from rademacher_torch.functional import rademacher_complexity


def f(x: Tensor) -> Tensor:
    return torch.where(x >= 1, 1, -1)


def g(x: Tensor) -> Tensor:
    return torch.where(x >= 0, 1, -1)


torch.manual_seed(0)
points, orthogonal = torch.tensor([0.0, 1.0]), 2 * torch.eye(16)
values = torch.randn(8, 12)
ball = ModelClass(nn.Linear(16, 1, bias=False), radius=3.0, outputs="scores")
wide = nn.Sequential(nn.Linear(5, 128), nn.ReLU(), nn.Linear(128, 1))
finite = rademacher_complexity(FiniteClass.from_values(values), None)

for case, estimate, theory in [
    ("one function", rademacher_complexity(FiniteClass([f]), points), 0.0),
    ("two thresholds", rademacher_complexity(FiniteClass([f, g]), points), 0.5),
    ("their zero-one loss: half as much", rademacher_complexity(FiniteClass([f, g]), points, [1, -1]), 0.25),
    ("linear ball: B C / sqrt(m)", rademacher_complexity(LinearClass(3.0), orthogonal), 3 * 2 / math.sqrt(16)),
    ("the same ball, fitted", rademacher_complexity(ball, orthogonal), 3 * 2 / math.sqrt(16)),
    (
        "shifted, and scaled by -2",
        rademacher_complexity(FiniteClass.from_values(7 - 2 * values), None),
        2 * finite.value,
    ),
    ("a wide network: the ceiling", rademacher_complexity(wide, torch.randn(64, 5)), 1.0),
]:
    print(f"{case:<36} measured {estimate.value:.3f}, theory {theory:.3f}")
print(f"Massart: {finite.value:.3f} <= {formulas.massart_bound(values.norm(dim=1).max(), 8, 12):.3f}")
