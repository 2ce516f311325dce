"""Whole runs with and without the default callback: what it costs, and how its estimate compares with the true gap."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.datasets import fashion_mnist
from benchmarks.fitter import timed
from benchmarks.networks import ADAM, REAL, SMALL, ImageClassifier, Workload, fit, images
from benchmarks.study.tables import markdown_row, table
from benchmarks.workloads import mlp
from rademacher_torch import RademacherCallback, Report

ONCE = 3.0  # seconds that a run may take on top of its share
MOST_CHECKPOINTS = 4
LEAST_SECONDS = 25.0  # shorter runs are repeated, as their times are noisy
MOST_REPEATS = 3


def mean_loss(module: L.LightningModule, loader: DataLoader) -> float:
    return float(torch.cat([module.soft_errors(batch) for batch in loader]).mean())


class Truth(L.Callback):
    """The training and test loss after a few of the epochs. Its own time is kept apart."""

    def __init__(self, loaders: Iterable[DataLoader]) -> None:
        self.loaders = list(loaders)
        self.losses: dict[int, list[float]] = {}
        self.seconds = 0.0

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        epochs_left = trainer.max_epochs - 1 - trainer.current_epoch
        if (
            self.loaders
            and not trainer.sanity_checking
            and not epochs_left % -(-trainer.max_epochs // MOST_CHECKPOINTS)
        ):
            began = time.process_time()
            with torch.random.fork_rng():
                self.losses[trainer.current_epoch] = [mean_loss(module, loader) for loader in self.loaders]
            self.seconds += time.process_time() - began


class Reports(L.Callback):
    def __init__(self) -> None:
        self.callback = RademacherCallback(verbose=False)
        self.by_epoch: dict[int, Report] = {}

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.by_epoch[trainer.current_epoch] = self.callback.report


@dataclass
class Pair:
    """The callback leaves training as it is, so the truth of one run is that of the other."""

    name: str
    alone: float
    watched: float
    losses: dict[int, list[float]]
    reports: dict[int, Report]

    def times(self) -> list[str]:
        ratios = (self.watched / self.alone, (self.watched - ONCE) / self.alone)
        return [self.name, f"{self.alone:.1f}", f"{self.watched:.1f}", *(f"{ratio:.2f}x" for ratio in ratios)]


def run_pair(workload: Workload, val_share: float, with_truth: bool = False, **settings: object) -> Pair:
    train, val, *plain = workload.loaders(val_share)

    def seconds(callbacks: list[L.Callback]) -> float:
        L.seed_everything(0, verbose=False)
        module = workload.build()
        return timed(lambda: fit(module, (train, val), callbacks, max_epochs=workload.epochs, **settings))[1]

    truth = Truth(plain if with_truth else ())
    reports = Reports()
    alone = [seconds([truth]) - truth.seconds]
    watched = [seconds([reports.callback, reports])]
    while sum(alone) < LEAST_SECONDS and len(alone) < MOST_REPEATS:
        alone.append(seconds([]))
        watched.append(seconds([RademacherCallback(verbose=False)]))
    return Pair(workload.name, median(alone), median(watched), truth.losses, reports.by_epoch)


def print_times(pairs: Iterable[Pair]) -> list[Pair]:
    """Each row as soon as its runs have ended."""
    print(table(["run", "alone, s", "with the callback, s", "ratio", f"ratio less {ONCE:.0f} s"], []))
    ended = []
    for pair in pairs:
        print(markdown_row(pair.times()), flush=True)
        ended.append(pair)
    return ended


def warm_up() -> None:
    run_pair(replace(SMALL[0], n=512, epochs=1), 0.2)  # imports


def gap_row(pair: Pair) -> list[object]:
    cells: dict[str, list[float]] = {"gap": [], "estimate": [], "bound": [], "test": []}
    for epoch, (train_loss, test_loss) in pair.losses.items():
        bound = pair.reports[epoch].bounds.get("estimated/optimizer")
        if bound is not None:
            cells["gap"].append(test_loss - train_loss)
            cells["estimate"].append(bound.terms["2 x complexity"] + bound.terms.get("gap at the start", 0.0))
            cells["bound"].append(sum(value for term, value in bound.terms.items() if term != "refuted"))
            cells["test"].append(test_loss)
    ratios = [each / gap if gap > 0 else math.inf for each, gap in zip(cells["estimate"], cells["gap"], strict=True)]
    misses = sum(bound < test for bound, test in zip(cells["bound"], cells["test"], strict=True))
    last = pair.reports[max(pair.losses)]
    followed = f"{last.complexities['optimizer'].examples:,} of {last.val.examples:,}"
    finals = (f"{values[-1]:.3f}" for values in cells.values())
    return [pair.name, len(ratios), misses, f"{median(ratios):.2f}", *finals, followed]


def real_networks() -> None:
    warm_up()
    pairs = print_times(run_pair(workload, 0.2, with_truth=True) for workload in (*SMALL, *REAL))
    header = ["run", "checkpoints", "misses", "median ratio", "last gap", "its estimate", "its bound", "its test loss"]
    print("\n" + table([*header, "validation examples followed"], [gap_row(pair) for pair in pairs]))


def a_tenth() -> None:
    warm_up()
    print_times(run_pair(workload, 0.1) for workload in (*SMALL, *REAL))


def frequent_checks() -> None:
    warm_up()
    often = replace(SMALL[0], name="MLP, validation every 5 steps", n=10_000, epochs=5)
    short = replace(SMALL[0], name="MLP, 200 epochs of 8 steps", n=1024, epochs=200)
    print_times([run_pair(often, 0.1, val_check_interval=5), run_pair(short, 0.2)])


def memorization() -> None:
    lines = []
    wide = [((784, 32, 10), 1500), ((784, 128, 10), 4000), ((784, 256, 128, 10), 6000), ((784, 32, 10), 6000)]
    for widths, n in (*wide, ((784, 8, 10), 6000), ((784, 10), 6000)):
        workload = Workload("", lambda: ImageClassifier(mlp(*widths), ADAM), images, n, 10, 64, 1)
        pair = run_pair(workload, 0.2)
        found = pair.reports[workload.epochs - 1].memorization
        weights = sum(weight.numel() for weight in mlp(*widths).parameters())
        share = "" if found.share is None else f"{found.share:.1%} of {found.size:,}"
        cells = (f"{weights:,}", f"{n:,}", "yes" if found.is_settled else "no", f"{found.memorized:,}", share)
        lines.append(["-".join(map(str, widths)), *cells, *pair.times()[1:3]])
    header = ["MLP", "weights", "examples", "settled", "memorized", "else fitted", "alone, s", "with the callback, s"]
    print(table(header, lines))


def informative() -> None:
    """A linear classifier on the images pooled to 7 x 7."""
    (x, y), test = (
        (F.avg_pool2d(pixels.view(-1, 1, 28, 28), 4).flatten(1) * 4 - 1, labels)
        for pixels, labels in map(fashion_mnist, ("train", "t10k"))
    )
    L.seed_everything(0, verbose=False)
    module = ImageClassifier(mlp(49, 10), ADAM)
    callback = RademacherCallback(verbose=False)
    loader = partial(DataLoader, batch_size=128)
    loaders = loader(TensorDataset(x[:50_000], y[:50_000]), shuffle=True), loader(TensorDataset(x[50_000:], y[50_000:]))
    fit(module, loaders, [callback], max_epochs=20)
    names = ("estimated/optimizer", "estimated/fitted", "certified/holdout_loss")
    values = [callback.report.train.loss, module.soft_errors(test).mean().item()]
    values += [callback.report.bounds[name].value for name in names]
    print(table(["training loss", "test loss", *(f"`{name}`" for name in names)], [[f"{each:.3f}" for each in values]]))
