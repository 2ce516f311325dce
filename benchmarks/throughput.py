"""The metric against a loop of Adam fits, and the exact classes against their matrix product."""

from dataclasses import replace

import torch

from benchmarks.baselines import Noise, full_batch_adam
from benchmarks.fitter import timed
from benchmarks.workloads import WORKLOADS, cnn, mlp
from rademacher_torch import (
    FiniteClass,
    LinearClass,
    ModelClass,
    RademacherComplexity,
)
from rademacher_torch.functional import rademacher_complexity
from rademacher_torch.losses import SoftError

DRAWS = 4


def batches() -> None:
    """80 batches of 128 with four draws each, for trained models. Values have the ceiling 1."""
    print("| class | Adam's value | Adam, s | metric's value | metric, s | faster |\n|---|---|---|---|---|---|")
    cases = [
        ("MLP 784-128, free, labels", lambda: mlp(784, 128, 10), None, 80),
        ("MLP 784-256, free, labels", lambda: mlp(784, 256, 10), None, 80),
        ("CNN, free, labels (8 batches)", cnn, None, 8),
        ("MLP 784-128, ball, soft error (8 batches)", lambda: mlp(784, 128, 10), SoftError(), 8),
    ]
    for name, build, loss, count in cases:
        model, start, x, y = replace(WORKLOADS[1], build=build, size=128 * count).prepare()
        parts = list(zip(x.split(128), y.split(128), strict=True))
        noises = (
            torch.randint(10, (count, DRAWS, 128)) if loss is None else torch.randint(2, (count, DRAWS, 128)) * 2.0 - 1
        )
        tasks = [
            Noise(model, loss and start, *part, loss, noise)
            for part, draws in zip(parts, noises, strict=True)
            for noise in draws
        ]
        values, theirs = timed(lambda: [full_batch_adam(task) for task in tasks])
        metric = RademacherComplexity(ModelClass.around(model, start) if loss else model, draws=DRAWS)
        _, ours = timed(lambda: [metric.update(*part[: 1 + bool(loss)]) for part in parts])
        value = float(metric.compute()) * (1 + bool(loss))
        adam = f"{sum(values) / len(values):.3f} | {theirs:.1f}"
        print(
            f"| {name} | {adam} | {value:.3f} | {ours:.2f} | {theirs / ours:.1f}x |",
            flush=True,
        )


def exact() -> None:
    print("| class, 512 draws | product, s | call, s | ratio |\n|---|---|---|---|")
    for m, width in ((128, 784), (10_000, 784), (50_000, 784), (10_000, 5_000)):
        values, signs = torch.randn(width, m) if width > 784 else torch.randn(m, width), torch.randn(512, m)
        cls, x, matrix = (
            (FiniteClass.from_values(values), None, values.T) if width > 784 else (LinearClass(1), values, values)
        )
        product, call = (
            min(timed(run)[1] for _ in range(5))
            for run in (lambda: signs @ matrix, lambda: rademacher_complexity(cls, x))
        )
        print(
            f"| {type(cls).__name__}, {m:,} x {width:,} | {product:.3g} | {call:.3g} | {call / product:.2f}x |",
            flush=True,
        )
