"""Small problems whose true error rate is known in closed form."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def two_gaussians(n, d, separation, seed=0):
    """Fair labels; x is standard normal, moved by +-separation along the first axis. 0 makes the labels pure noise."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (n,), generator=generator)
    x = torch.randn(n, d, generator=generator)
    x[:, 0] += separation * (2 * y - 1)
    return x, y


def true_error(linear, separation):
    weight, bias = linear.weight.detach().double()[0], linear.bias.item()
    if not weight.any():
        return 0.5 if bias else 1.0
    lead, spread = separation * float(weight[0]), math.sqrt(2) * float(weight.norm())
    return sum(math.erfc((lead + sign * bias) / spread) for sign in (1, -1)) / 4


def fit_least_squares(linear, x, y):
    """Fits every label when there are more weights than examples."""
    solution = torch.linalg.pinv(F.pad(x, (0, 1), value=1.0)) @ (2.0 * y - 1)
    linear.load_state_dict({"weight": solution[None, :-1], "bias": solution[-1:]})
    return linear


def best_of_100_checkpoints(linear, x, y):
    """The perceptron's checkpoint with the fewest training errors, among those after each of 100 minibatches."""
    signed = (F.pad(x, (0, 1), value=1.0) * (2 * y[:, None] - 1)).numpy()
    batches = signed.reshape(4, -1, signed.shape[1])
    checkpoints = [signed[0]]
    for step in range(100):
        batch = batches[step % 4]
        checkpoints.append(checkpoints[-1] + (batch @ checkpoints[-1] <= 0) @ batch)
    best = torch.tensor(checkpoints[1 + (np.array(checkpoints[1:]) @ signed.T <= 0).sum(1).argmin()])
    linear.load_state_dict({"weight": best[None, :-1], "bias": best[-1:]})
    return linear


def blobs(n, d=6, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (n,), generator=generator)
    return torch.randn(n, d, generator=generator) + 6 * F.one_hot(y, d), y


def seeded_model(build, seed=0):
    torch.default_generator.manual_seed(seed)
    model = build()
    return model, copy.deepcopy(model.state_dict())


def train(model, x, y, steps=60, lr=0.05):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def probe_on_batch_norm():
    trunk = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh()).requires_grad_(False)
    return nn.Sequential(trunk, nn.Linear(16, 3))


class Custom(nn.Module):
    """A model with the given layers and ``forward(self, x)``."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)
