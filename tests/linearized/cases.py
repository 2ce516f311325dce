"""Small trained models, and computations from per-example gradients that share no code with the library's."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from rademacher_torch.data.reading import read_examples
from rademacher_torch.linearized import linearized_complexity
from rademacher_torch.runtime.cost import measure_cost
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_task


def mlp(inputs, width, outputs):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def token_model(tokens):
    return nn.EmbeddingBag.from_pretrained(torch.zeros(tokens, 1), freeze=False, mode="sum")


def noisy_clusters(count, dimensions=20, classes=3, noise=0.3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (count,), generator=generator)
    x = torch.randn(count, dimensions, generator=generator) + 2 * torch.eye(dimensions)[y]
    random = torch.randint(classes, (count,), generator=generator)
    return x, y.where(torch.rand(count, generator=generator) > noise, random)


def logistic(outputs, labels):
    return F.binary_cross_entropy_with_logits(outputs[:, 0], labels.float())


def train(model, data, steps, rate=1e-2, objective=F.cross_entropy):
    """Trains in place, and returns the start."""
    start = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(steps):
        optimizer.zero_grad()
        objective(model(data[0]), data[1]).backward()
        for p in model.parameters():
            if p.grad is not None and p.grad.is_sparse:
                p.grad = p.grad.to_dense()
        optimizer.step()
    model.eval()
    return start


def arguments(model, start, train_data, val_data, loss=None):
    replica, val = ModelReplica(model), read_examples(val_data)
    train_examples = None if train_data is None else read_examples(train_data)
    return replica, check_task(replica, val, loss), start, train_examples, val, measure_cost(replica, val)


def estimate(model, start, train_data, val_data, loss=None, **options):
    options.setdefault("n", len(train_data[0]) if train_data else 1000)
    return linearized_complexity(*arguments(model, start, train_data, val_data, loss), **options)


def soft_error(outputs, labels):
    if outputs.shape[1] == 1:
        outputs = F.pad(outputs, (1, 0))
    return 1 - outputs.softmax(1).gather(1, labels[:, None])[:, 0]


@torch.no_grad()
def true_loss(model, data, loss=soft_error):
    return float(loss(model(data[0]), data[1]).mean())


def per_example_gradients(model, x, y):
    """For each trainable weight, a tensor with one gradient of the soft error for each example."""
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = [
        torch.autograd.grad(
            soft_error(model(x[i : i + 1]), y[i : i + 1])[0], list(weights.values()), materialize_grads=True
        )
        for i in range(len(x))
    ]
    return {name: torch.stack([row[j].to_dense() for row in rows]) for j, name in enumerate(weights)}


class TiedText(nn.Module):
    """A sparse embedding, a recurrent layer, a tied pair, a scalar, and frozen and unused weights."""

    def __init__(self):
        super().__init__()
        self.words, self.gru = nn.Embedding(30, 6, sparse=True), nn.GRU(6, 6, batch_first=True)
        self.first, self.second, self.head, self.unused = (nn.Linear(6, size) for size in (6, 6, 3, 2))
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        state = self.gru(self.words(x))[0][:, -1]
        return self.temperature * self.head(self.second(self.first(state).tanh()))


class FunctionalSparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(30, 3))

    def forward(self, x):
        return F.embedding(x, self.table, sparse=True).sum(1)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(20, 3, dtype=torch.cfloat))

    def forward(self, x):
        return (x.cfloat() @ self.weight).abs()


def normalised_cnn():
    layers = [nn.Unflatten(1, (2, 2, 5)), nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 3)).to(memory_format=torch.channels_last)


def texts(count, seed=0):
    x = torch.randint(30, (count, 4), generator=torch.Generator().manual_seed(seed))
    return x, (x[:, -1] + (x[:, 0] < 8)) % 3


MODELS = {
    "mlp": (lambda: mlp(20, 32, 3), noisy_clusters),
    "double": (lambda: mlp(20, 8, 3).double(), lambda count, seed: _double(noisy_clusters(count, seed=seed))),
    "normalised cnn": (normalised_cnn, noisy_clusters),
    "tied text": (TiedText, texts),
    "functional sparse": (FunctionalSparse, texts),
    "complex": (Complex, noisy_clusters),
}


def _double(data):
    return data[0].double(), data[1]


def trained(name, n=200, steps=60):
    """The model, its start, and training and validation data."""
    build, draw = MODELS[name]
    torch.manual_seed(0)
    model, data = build(), draw(n, seed=0)
    return model, train(model, data, steps), data, draw(400, seed=1)
