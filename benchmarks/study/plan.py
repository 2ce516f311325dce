"""What is trained: every family under every recipe, with a checkpoint at each of ``EPOCHS``."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from benchmarks.study import data, models
from benchmarks.workloads import Recurrent, Transformer, mlp
from rademacher_torch.losses import ClippedSquaredError, Loss, SoftError

EPOCHS = (3, 10, 30)
BATCH_SIZE = 64


@dataclass(frozen=True)
class Family:
    """``build`` takes a multiple of the width. A ``held_out`` family played no part in choosing the method."""

    name: str
    pool: Callable[[], data.Pair]
    build: Callable[[int], nn.Module]
    adam_rate: float = 3e-3
    sgd_rate: float = 0.03
    loss: Loss = field(default_factory=SoftError)
    held_out: bool = False
    objective: Loss | None = None  # for training; by default cross-entropy or squared error
    sgd_decay: float = 0.0


@dataclass(frozen=True)
class Recipe:
    n: int
    noise: float
    optimizer: str
    width: int
    seed: int


_SQUARED = ClippedSquaredError(2.0)  # the targets have unit variance

FAMILIES = [
    Family("Fashion-MNIST, linear", data.images, lambda _: mlp(784, 10), 1e-3, 0.003),
    Family("Fashion-MNIST, MLP", data.images, lambda k: mlp(784, 32 * k, 10), 1e-3, 0.01),
    Family("MNIST-1D, MLP", data.signals, lambda k: mlp(40, 48 * k, 48 * k, 10)),
    Family("MNIST-1D, ResNet", data.signals, lambda k: models.resnet1d(8 * k)),
    Family("MNIST-1D, GRU", data.signals, lambda k: Recurrent(5, 16 * k), 1e-2, 0.1),
    Family("synthetic table, MLP", data.table, lambda k: mlp(30, 32 * k, 32 * k, 3)),
    Family("synthetic text, bag of words", data.documents, lambda k: models.bag_of_words(4 * k)),
    Family("synthetic regression, MLP", data.friedman, lambda k: mlp(10, 32 * k, 32 * k, 1), loss=_SQUARED),
    Family("Fashion-MNIST, ResNet", data.small_images, lambda k: models.resnet2d(8 * k), held_out=True),
    Family("Fashion-MNIST, fine-tuned", data.images, lambda k: models.fine_tuned(32 * k), 5e-4, 0.005, held_out=True),
    Family("MNIST-1D, transformer", data.signals, lambda k: Transformer(5, 8, 16 * k), held_out=True),
    Family("synthetic text, LSTM", data.documents, lambda k: models.TextLSTM(8 * k), 1e-2, 0.3, held_out=True),
    Family(
        "Fashion-MNIST regression, MLP",
        data.image_halves,
        lambda k: mlp(392, 32 * k, 4, activation=nn.GELU),
        1e-3,
        0.01,
        _SQUARED,
        held_out=True,
    ),
]

RECIPES = [
    Recipe(500, 0.0, "adam", 2, seed=0),
    Recipe(2_000, 0.0, "sgd", 1, seed=1),
    Recipe(8_000, 0.0, "adamw", 2, seed=2),
    Recipe(1_000, 0.2, "sgd", 2, seed=3),
    Recipe(4_000, 0.2, "adam", 1, seed=4),
    Recipe(2_000, 0.5, "adamw", 2, seed=5),
]
