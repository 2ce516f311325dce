"""The study's distributions. Each gives one pool of independent examples, which ``splits`` divides."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.datasets import fashion_mnist

Pair = tuple[Tensor, Tensor]

POOL = 30_000
TEST = 10_000
VALIDATION = 2_000
VOCABULARY = 5_000


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _standardized(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std()


@cache
def _all_images() -> Pair:
    x, y = fashion_mnist()
    return _standardized(x), y


def images() -> Pair:
    x, y = _all_images()
    return x[:POOL], y[:POOL]


def pretraining_images() -> Pair:
    """Five of the ten classes, from images outside the pool."""
    x, y = (column[POOL:] for column in _all_images())
    return x[y < 5], y[y < 5]


@cache
def small_images() -> Pair:
    x, y = images()
    return F.avg_pool2d(x.view(-1, 1, 28, 28), 2), y


@cache
def image_halves() -> Pair:
    """Regression: from the top half of an image to the brightness of four blocks of its bottom half."""
    top, bottom = images()[0].view(-1, 2, 14, 28).unbind(1)
    return top.flatten(1), _standardized(F.avg_pool2d(bottom, (7, 14)).flatten(1))


@cache
def signals() -> Pair:
    """MNIST-1D (Greydanus and Kobak, 2024), from its authors' generator."""
    from mnist1d.data import get_dataset_args, make_dataset

    arguments = get_dataset_args()
    arguments.num_samples, arguments.train_split = POOL, 1.0
    data = make_dataset(arguments)
    return torch.tensor(data["x"]).float(), torch.tensor(data["y"])


@cache
def table() -> Pair:
    """Synthetic: 20 correlated and 10 binary columns, and three classes drawn from a random network of 12 of them."""
    generator = _generator()
    hidden = torch.randn(POOL, 20, generator=generator)
    columns = hidden @ (torch.eye(20) + 0.2 * torch.randn(20, 20, generator=generator))
    flags = torch.rand(POOL, 10, generator=generator) < torch.linspace(0.02, 0.5, 10)
    x = torch.cat([columns, flags], 1)
    features = (0.4 * x[:, 12:24] @ torch.randn(12, 16, generator=generator)).tanh()
    logits = 2 * (features - features.mean(0)) @ torch.randn(16, 3, generator=generator)
    return x, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


@cache
def documents() -> Pair:
    """Synthetic: 16 words from a Zipf law, which each of four topics tilts in its own way."""
    generator = _generator()
    frequencies = torch.randn(4, VOCABULARY, generator=generator).exp() / torch.arange(5, VOCABULARY + 5)
    words = torch.multinomial(frequencies, 16 * POOL, replacement=True, generator=generator).view(4, POOL, 16)
    y = torch.randint(4, (POOL,), generator=generator)
    return words[y, torch.arange(POOL)], y


@cache
def friedman() -> Pair:
    """Synthetic regression: the first function of Friedman (1991), with five idle inputs."""
    generator = _generator()
    x = torch.rand(POOL, 10, generator=generator)
    y = 10 * (torch.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return _standardized(x), _standardized(y + torch.randn(POOL, generator=generator))[:, None]


@cache
def tagged() -> Pair:
    """Synthetic: one token that tells the class, and one of 50,000 that tells nothing."""
    generator = _generator()
    y = torch.randint(2, (POOL,), generator=generator)
    return torch.stack([y, torch.randint(2, 50_002, (POOL,), generator=generator)], 1), y


@cache
def categories() -> Pair:
    """Synthetic: one of 100 categories, and a coin for a label."""
    generator = _generator()
    return torch.randint(100, (POOL, 1), generator=generator), torch.randint(2, (POOL,), generator=generator)


@cache
def offset_noise() -> Pair:
    """Synthetic regression: 400 inputs and a target that are independent, and all have mean one."""
    generator = _generator()
    return 1 + torch.randn(POOL, 400, generator=generator), 1 + 0.7 * torch.randn(POOL, 1, generator=generator)


@cache
def imbalanced() -> Pair:
    """Synthetic: the same inputs, and labels of which a random 15% are positive."""
    x, y = offset_noise()
    return x, (y[:, 0] > y.quantile(0.85)).long()


@cache
def one_factor() -> Pair:
    """Synthetic regression: the target is one hidden factor, of which each of 1,000 inputs holds a little."""
    generator = _generator()
    factor, noise = torch.randn(2, POOL, 1, generator=generator)
    return torch.randn(POOL, 1000, generator=generator) + 0.2 * factor, factor + 0.3 * noise


@dataclass(frozen=True)
class Splits:
    train: Pair
    val: Pair
    test: Pair


def splits(pool: Callable[[], Pair], n: int, noise: float, seed: int) -> Splits:
    """A share ``noise`` of all targets, test ones included, is replaced by those of random other examples."""
    x, y = pool()
    if n > POOL - TEST - VALIDATION:
        raise ValueError(f"The pool has {POOL - TEST - VALIDATION} training examples, not {n}.")
    generator = torch.Generator().manual_seed(seed)
    order, others = torch.randperm(POOL, generator=generator), torch.randperm(POOL, generator=generator)
    y = y[others.where(torch.rand(POOL, generator=generator) < noise, torch.arange(POOL))]
    test, val, train = order[: TEST + VALIDATION + n].split([TEST, VALIDATION, n])
    return Splits(*((x[rows], y[rows]) for rows in (train, val, test)))
