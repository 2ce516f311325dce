"""The study's architectures, beyond those of ``benchmarks.workloads``."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.study.data import VOCABULARY, pretraining_images
from benchmarks.workloads import mlp


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


def resnet1d(width: int) -> nn.Module:
    def layer(inputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv1d(inputs, width, 5, stride, 2, bias=False), nn.BatchNorm1d(width)]

    block = Residual(*layer(width), nn.ReLU(), *layer(width))
    head = [nn.AvgPool1d(5), nn.Flatten(), nn.Linear(4 * width, 10)]
    return nn.Sequential(nn.Unflatten(1, (1, 40)), *layer(1, 2), nn.ReLU(), block, *head)


def resnet2d(width: int) -> nn.Module:
    def layer(inputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)]

    block = Residual(*layer(width), nn.ReLU(), *layer(width))
    stem = [*layer(1, 2), nn.ReLU(), *layer(width, 2), nn.ReLU()]
    return nn.Sequential(*stem, block, nn.Flatten(), nn.Linear(16 * width, 10))


def bag_of_words(width: int) -> nn.Module:
    words = nn.EmbeddingBag(VOCABULARY, width, mode="sum")
    nn.init.normal_(words.weight, std=0.05)
    return nn.Sequential(words, nn.Linear(width, 4))


def token_scores(tokens: int) -> nn.Module:
    """Logistic regression on token counts."""
    return nn.EmbeddingBag.from_pretrained(torch.zeros(tokens, 1), freeze=False, mode="sum")


@torch.no_grad()
def scaled(model: nn.Module, factor: float) -> nn.Module:
    for weight in model.parameters():
        weight *= factor
    return model


class TextLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, 4)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.words(x))[0].mean(1))


@cache
def _pretrained(width: int) -> nn.Module:
    x, y = pretraining_images()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = mlp(784, width, width, 5)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for rows in torch.cat([torch.randperm(len(x)) for _ in range(3)]).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model


def fine_tuned(width: int) -> nn.Module:
    """A network trained on five classes of other images, with a new head for ten."""
    return nn.Sequential(*list(copy.deepcopy(_pretrained(width)).children())[:-1], nn.Linear(width, 10))
