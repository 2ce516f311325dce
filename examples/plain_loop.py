"""A plain PyTorch loop on scikit-learn's breast cancer data (Wolberg, Street and Mangasarian, 1995)."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torch.utils.tensorboard import SummaryWriter

from rademacher_torch import Monitor

EPOCHS = 20

torch.manual_seed(0)
features, labels = load_breast_cancer(return_X_y=True)
x = torch.tensor(features).float().log1p()  # no scaling is fitted on the data
train, val, test = random_split(TensorDataset(x, torch.tensor(labels)), [300, 120, 149])
train_loader = DataLoader(train, batch_size=16, shuffle=True)

model = nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
with SummaryWriter("runs/plain_loop") as writer:
    monitor = Monitor(model, optimizer, writer=writer, checks=EPOCHS)
    for _ in range(EPOCHS):
        for inputs, targets in monitor.watch(train_loader):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        monitor.check(DataLoader(val, batch_size=40))
    print(monitor.finish())
    print(monitor.test(DataLoader(test, batch_size=40)))
