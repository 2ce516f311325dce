"""Trains on every example and still promises an error rate, on scikit-learn's breast cancer data.

The data are from Wolberg, Street and Mangasarian (1995).
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn

from rademacher_torch.functional import train_and_certify


def train(model: nn.Module, part: tuple[Tensor, Tensor]) -> None:
    """It uses the examples that it is given, and no others."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(model(part[0]), part[1]).backward()
        optimizer.step()


torch.manual_seed(0)
features, labels = load_breast_cancer(return_X_y=True)
order = torch.randperm(len(labels))
x = torch.tensor(features).float().log1p()[order]
y = torch.tensor(labels)[order]

model = nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 2))
bound = train_and_certify(model, (x[:300], y[:300]), train)
print(bound)
error_rate = (bound.model(x[300:]).argmax(1) != y[300:]).float().mean()  # bound.model is the one to deploy
print(f"Its error rate on {len(x) - 300} examples that it never saw: {error_rate:.3f}")
