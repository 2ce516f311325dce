"""Models and samples on which the fitter is timed. Those marked ``held_out`` played no part in its tuning."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.datasets import fashion_mnist
from rademacher_torch.losses import MarginLoss, Ramp, SoftError, ZeroOne


@cache
def images() -> tuple[Tensor, Tensor]:
    x, y = fashion_mnist()
    return (x - x.mean()) / x.std(), y


@cache
def signals() -> tuple[Tensor, Tensor]:
    """MNIST-1D (Greydanus and Kobak, 2024): sequences of 40 numbers in 10 classes."""
    from mnist1d.data import get_dataset_args, make_dataset

    arguments = get_dataset_args()
    arguments.num_samples = 20_000
    data = make_dataset(arguments)
    return torch.tensor(data["x"]).float(), torch.tensor(data["y"])


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [layer for i, width in enumerate(widths[1:]) for layer in (nn.Linear(widths[i], width), activation())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(784, 10))


def cnn1d() -> nn.Module:
    def block(inputs: int) -> list[nn.Module]:
        return [nn.Conv1d(inputs, 32, 5, stride=2, padding=2), nn.BatchNorm1d(32), nn.ReLU()]

    return nn.Sequential(nn.Unflatten(1, (1, 40)), *block(1), *block(32), nn.Flatten(), nn.Linear(320, 10))


class Transformer(nn.Module):
    def __init__(self, patch: int, tokens: int, width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(patch, width), nn.Linear(width, 10)
        self.position = nn.Parameter(0.1 * torch.randn(tokens, width))
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x.unflatten(1, (len(self.position), -1))) + self.position
        return self.head(self.block(tokens).mean(1))


class Recurrent(nn.Module):
    def __init__(self, patch: int, width: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(patch, width, batch_first=True), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x.unflatten(1, (-1, self.gru.input_size)))[0][:, -1])


class Probe(nn.Module):
    """A linear head on the pooled output of a frozen model from the Hugging Face hub."""

    def __init__(self, name: str, features: int) -> None:
        from transformers import AutoModel

        super().__init__()
        self.trunk = AutoModel.from_pretrained(name).requires_grad_(False)
        self.head = nn.Linear(features, 2)

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.trunk(x)
        if x.is_floating_point():
            return self.head(outputs.pooler_output.flatten(1))
        return self.head(outputs.last_hidden_state.mean(1))


def random_tokens(count: int) -> Tensor:
    return torch.randint(1000, 30_000, (count, 16), generator=torch.Generator().manual_seed(0))


def colour_images(count: int) -> Tensor:
    x, _ = images()
    return F.interpolate(x[:count].view(-1, 1, 28, 28), size=64).expand(-1, 3, -1, -1).contiguous()


@dataclass(frozen=True)
class Workload:
    """``loss`` None asks for random labels. With ``ball``, the class is the one that five epochs moved through."""

    name: str
    build: Callable[[], nn.Module]
    data: Callable[[], tuple[Tensor, Tensor]]
    size: int
    loss: MarginLoss | None
    ball: bool
    trained_on: int = 10_000
    held_out: bool = False

    def prepare(self) -> tuple[nn.Module, dict[str, Tensor] | None, Tensor, Tensor]:
        """The model, the ball's centre, and the sample."""
        x, y = self.data()
        torch.manual_seed(0)
        model = self.build()
        start = copy.deepcopy(model.state_dict())
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for _ in range(5 if self.ball else 0):
            for rows in torch.randperm(self.trained_on).split(128):
                optimizer.zero_grad()
                F.cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
        return model.eval(), start if self.ball else None, x[-self.size :], y[-self.size :]


WORKLOADS = [
    Workload("linear, 10k, ball, soft error", lambda: mlp(784, 10), images, 10_000, SoftError(), True, 50_000),
    Workload("MLP 784-128, 10k, ball, ramp", lambda: mlp(784, 128, 10), images, 10_000, Ramp(1.0), True, 50_000),
    Workload(
        "MLP 784-128, 50k, ball, soft error", lambda: mlp(784, 128, 10), images, 50_000, SoftError(), True, 50_000
    ),
    Workload("MLP 784-128, 64, free, labels", lambda: mlp(784, 128, 10), images, 64, None, False),
    Workload("MLP 784-16, 20k, free, labels", lambda: mlp(784, 16, 2), images, 20_000, None, False),
    Workload("MLP 40-80-80, 3k, free, labels", lambda: mlp(40, 80, 80, 2), signals, 3_000, None, False),
    Workload("CNN, 2k, ball, zero-one", cnn, images, 2_000, ZeroOne(), True),
    Workload("transformer, 1k, free, labels", lambda: Transformer(5, 8, 32), signals, 1_000, None, False),
    Workload("GRU, 1k, ball, soft error", lambda: Recurrent(5, 32), signals, 1_000, SoftError(), True),
    Workload("linear, 1.5k, free, labels", lambda: mlp(784, 1), images, 1_500, None, False, held_out=True),
    Workload(
        "tanh MLP 40-128-64-64, 6k, ball, soft error",
        lambda: mlp(40, 128, 64, 64, 10, activation=nn.Tanh),
        signals,
        6_000,
        SoftError(),
        True,
        held_out=True,
    ),
    Workload("1-D CNN, 4k, free, labels", cnn1d, signals, 4_000, None, False, held_out=True),
    Workload(
        "transformer, 3k, ball, ramp", lambda: Transformer(112, 7, 32), images, 3_000, Ramp(1.0), True, held_out=True
    ),
    Workload("GRU, 2k, free, zero-one", lambda: Recurrent(112, 24), images, 2_000, ZeroOne(), False, held_out=True),
]
