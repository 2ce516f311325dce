"""A plain PyTorch loop on scikit-learn's breast cancer data (Wolberg, Street and Mangasarian, 1995)."""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn

from rademacher_torch import ModelClass
from rademacher_torch.functional import complexity_curve, generalization_report

torch.manual_seed(0)
features, labels = load_breast_cancer(return_X_y=True)
order = torch.randperm(len(labels))
x, y = torch.tensor(features).float().log1p()[order], torch.tensor(labels)[order]  # no scaling is fitted on the data
train, val = (x[:400], y[:400]), (x[400:], y[400:])

model = nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2))
start = copy.deepcopy(model.state_dict())  # state_dict() alone would move with training
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(300):
    optimizer.zero_grad()
    F.cross_entropy(model(train[0]), train[1]).backward()
    optimizer.step()

print(generalization_report(model, train, val, start=start))
print("\nThe weights as far from the start as training went, fitted to noise:")
print(complexity_curve(ModelClass.around(model, start, effort=0.2), *train))
