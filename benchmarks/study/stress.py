"""Runs meant to make the estimate fall short: long memorisation, odd starts, odd objectives and rare features."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.study import data, models
from benchmarks.study.plan import FAMILIES, Family, Recipe
from benchmarks.workloads import Recurrent, Transformer, mlp
from rademacher_torch.losses import ClippedCrossEntropy, ClippedSquaredError, Ramp, SoftError


def _logistic(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(outputs[:, 0], labels.float())


def _from_zero(_: int) -> nn.Module:
    return models.scaled(mlp(1000, 1), 0.0)


_MLP = Family("MLP", data.signals, lambda k: mlp(40, 64 * k, 64 * k, 10))
_RESNET = Family("ResNet", data.signals, lambda k: models.resnet1d(12 * k), sgd_rate=0.1)
_REGRESSION = next(family for family in FAMILIES if family.pool is data.friedman)
_TEXT = next(family for family in FAMILIES if family.pool is data.documents)
_CLEAN, _RANDOM = Recipe(500, 0.0, "adam", 2, seed=10), Recipe(500, 1.0, "adam", 2, seed=11)
_SGD = Recipe(500, 0.5, "sgd", 2, seed=12)
_LONG = (50, 200)


def _start_scaled(factor: float) -> Family:
    return replace(_MLP, name=f"MLP, start x {factor:g}", build=lambda k: models.scaled(_MLP.build(k), factor))


STRESS: list[tuple[Family, Recipe, tuple[int, ...]]] = [
    (_MLP, _CLEAN, _LONG),
    (replace(_MLP, name="MLP, random labels"), _RANDOM, _LONG),
    (replace(_MLP, name="MLP, 64 examples"), replace(_CLEAN, n=64), _LONG),
    (replace(_MLP, name="MLP, large steps", adam_rate=0.05), _CLEAN, _LONG),
    (replace(_MLP, name="MLP, ramp loss", loss=Ramp(1.0)), _CLEAN, _LONG),
    (replace(_MLP, name="MLP, clipped cross-entropy", loss=ClippedCrossEntropy(5.0)), _RANDOM, _LONG),
    (replace(_MLP, name="MLP, 8 layers", build=lambda k: mlp(40, *[32 * k] * 7, 10)), _CLEAN, _LONG),
    *[(_start_scaled(factor), _CLEAN, _LONG) for factor in (0.1, 3, 10, 30, 100)],
    (_RESNET, _CLEAN, _LONG),
    (replace(_RESNET, name="ResNet, random labels"), _RANDOM, _LONG),
    (replace(_RESNET, name="ResNet, strong decay", sgd_decay=5e-3), _SGD, _LONG),
    (Family("GRU, random labels", data.signals, lambda k: Recurrent(5, 24 * k), 1e-2), _RANDOM, _LONG),
    (replace(_REGRESSION, name="regression, random targets", adam_rate=1e-2), _RANDOM, (200, 600)),
    (Family("linear, random labels", data.signals, lambda _: mlp(40, 10), 1e-2), _RANDOM, _LONG),
    (
        Family("rare tokens", data.tagged, lambda _: models.token_scores(50_002), 0.05, objective=_logistic),
        Recipe(2_000, 0.6, "adam", 1, seed=13),
        (10, 40),
    ),
    (
        Family(
            "trained on soft error", data.categories, lambda _: models.token_scores(100), 0.2, objective=SoftError()
        ),
        Recipe(10_000, 0.0, "adam", 1, seed=14),
        (5, 20),
    ),
    (
        Family("regression, offset inputs", data.offset_noise, lambda _: mlp(400, 1), loss=_REGRESSION.loss),
        Recipe(1_000, 0.0, "adam", 1, seed=15),
        (10, 100),
    ),
    (
        Family("imbalanced, offset inputs", data.imbalanced, lambda _: mlp(400, 2)),
        Recipe(2_000, 0, "adam", 1, 16),
        (10, 100),
    ),
    (
        Family("regression, one factor", data.one_factor, _from_zero, sgd_rate=2e-4, loss=ClippedSquaredError(1.0)),
        Recipe(8_000, 0.0, "sgd", 1, seed=17),
        (10, 40),
    ),
    (replace(_MLP, name="MLP, 16,000 random labels"), replace(_RANDOM, n=16_000), (5, 30)),
    (replace(_TEXT, name="bag of words, 16,000 random labels"), replace(_RANDOM, n=16_000), (3, 10)),
    (
        Family("transformer, random labels", data.signals, lambda k: Transformer(5, 8, 16 * k), held_out=True),
        _RANDOM,
        _LONG,
    ),
    (
        Family("image ResNet", data.small_images, lambda k: models.resnet2d(8 * k), held_out=True, sgd_decay=5e-4),
        _SGD,
        _LONG,
    ),
    (
        Family("LSTM, random labels", data.documents, lambda k: models.TextLSTM(8 * k), 1e-2, held_out=True),
        _RANDOM,
        _LONG,
    ),
]
