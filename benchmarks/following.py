"""The optimizer fit against the true gap, on the study's runs: ``python -m benchmarks.following [PART ...]``."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median

import torch
from torch import nn

from benchmarks.study import tables
from benchmarks.study.data import Pair, Splits, splits
from benchmarks.study.measuring import Row
from benchmarks.study.plan import BATCH_SIZE, EPOCHS, FAMILIES, RECIPES, Family, Recipe
from benchmarks.study.stress import STRESS
from benchmarks.study.training import make_optimizer, shuffled_batches, train_epoch
from rademacher_torch import Monitor, OptimizerClass, Report

RANDOM_LABELS = 128
NOTABLE_SHIFT = 0.15
NOTABLE_NOISE_FIT = 0.02


def followed(
    family: Family, recipe: Recipe, data: Splits, epochs: tuple[int, ...]
) -> Iterator[tuple[int, nn.Module, Report]]:
    """A check after every epoch, on all validation examples."""
    torch.manual_seed(recipe.seed)
    model = family.build(recipe.width)
    optimizer = make_optimizer(model, family, recipe.optimizer)
    monitor = Monitor(model, optimizer, classes={"optimizer": OptimizerClass}, loss=family.loss, budget=None)
    val = list(zip(*(column.split(BATCH_SIZE) for column in data.val), strict=True))
    for epoch in range(1, max(epochs) + 1):
        train_epoch(model.train(), family, optimizer, monitor.watch(shuffled_batches(data.train)))
        report = monitor.check(val)
        if epoch in epochs:
            yield epoch, model.eval(), report


@torch.no_grad()
def loss_of(model: nn.Module, family: Family, data: Pair) -> float:
    return float(family.loss(model(data[0]), data[1]).mean())


def measure(family: Family, recipe: Recipe, epochs: tuple[int, ...] = EPOCHS) -> Iterator[tuple[Row, bool]]:
    """Each checkpoint, and whether ``shift`` was found. The bound has not met the guard that the validation set is."""
    data = splits(family.pool, recipe.n, recipe.noise, recipe.seed)
    for epoch, model, report in followed(family, recipe, data, epochs):
        terms = {name: value for name, value in report.bounds["estimated/optimizer"].terms.items() if name != "refuted"}
        row = Row(
            *(family.name, family.held_out, recipe.n, recipe.noise, recipe.optimizer, recipe.width, epoch),
            *(loss_of(model, family, part) for part in (data.train, data.val, data.test)),
            estimate=terms["2 x complexity"] + terms.get("gap at the start", 0.0),
            bound=min(sum(terms.values()), 1.0),
            failure=None,
            usual={},
        )
        yield row, "shift" in report.findings


def _report_false_alarms(found: tuple[bool, ...]) -> None:
    print(f"\n`shift` was found in {sum(found)} of these {len(found)} checkpoints, none of which is shifted.")


def study() -> None:
    rows, found = zip(
        *(each for family in FAMILIES for recipe in RECIPES for each in measure(family, recipe)), strict=True
    )
    print(f"{tables.by_family(list(rows))}\n\n{tables.by_gap(list(rows))}")
    _report_false_alarms(found)
    _report_misses(rows)


def stress() -> None:
    rows, found = zip(*(each for run in STRESS for each in measure(*run)), strict=True)
    print(tables.stress(list(rows)))
    _report_false_alarms(found)
    _report_misses(rows)


def _report_misses(rows: tuple[Row, ...]) -> None:
    for row in rows:
        if row.bound < row.test_loss:
            print(f"Miss: {row.family}, n = {row.n}, epoch {row.epoch}: {row.bound:.3f} for {row.test_loss:.3f}.")


def _other_inputs(data: Pair) -> Pair:
    x, y = data
    if x.is_floating_point():
        return 0.7 * x + 0.7 * x.std() * torch.randn_like(x), y
    return x.where(torch.rand(x.shape) < 0.4, torch.randint_like(x, int(x.max()))), y


def _other_labels(data: Pair) -> Pair:
    x, y = data
    return x, torch.cat([y[: len(y) * 2 // 5].roll(1, 0), y[len(y) * 2 // 5 :]])


def shift() -> None:
    kinds: dict[str, Callable[[Pair], Pair]] = {"noisier inputs": _other_inputs, "other labels": _other_labels}
    lines = []
    for name, change in kinds.items():
        for is_held_out in (False, True):
            found = []
            for family in (family for family in FAMILIES if family.held_out == is_held_out):
                for recipe in RECIPES[:4]:
                    data = splits(family.pool, recipe.n, recipe.noise, recipe.seed)
                    torch.manual_seed(0)
                    shifted = replace(data, val=change(data.val))
                    [(_, model, report)] = followed(family, recipe, shifted, EPOCHS[-1:])
                    if loss_of(model, family, shifted.val) - loss_of(model, family, data.val) >= NOTABLE_SHIFT:
                        found.append("shift" in report.findings)
            lines.append([name, "held out" if is_held_out else "used in tuning", len(found), sum(found)])
    print(tables.table(["validation set", "families", "runs where it adds 0.15", "found in the closing report"], lines))


def noise() -> None:
    """Random labels are mixed into training, and their advantage over unseen ones is the truth."""
    lines = []
    for is_held_out in (False, True):
        ratios = []
        for family in (family for family in FAMILIES if family.held_out == is_held_out):
            for recipe in (RECIPES[1], RECIPES[2], RECIPES[4]):
                data = splits(family.pool, recipe.n, recipe.noise, recipe.seed)
                if data.train[1].is_floating_point():
                    continue
                torch.manual_seed(0)
                x = data.test[0]
                y = torch.randint(int(data.train[1].max()) + 1, (len(x),))
                seen = (x[:RANDOM_LABELS], y[:RANDOM_LABELS])
                mixed = replace(data, train=tuple(map(torch.cat, zip(data.train, seen, strict=True))))
                for _, model, report in followed(family, recipe, mixed, EPOCHS):
                    real = loss_of(model, family, (x[RANDOM_LABELS:], y[RANDOM_LABELS:])) - loss_of(model, family, seen)
                    if real >= NOTABLE_NOISE_FIT:
                        ratios.append(report.scalars()["rademacher/noise_fit"] / real)
        within = sum(0.5 <= ratio <= 2 for ratio in ratios) / len(ratios)
        factor = median(max(ratio, 1 / ratio) if ratio else math.inf for ratio in ratios)
        name = "held out" if is_held_out else "used in tuning"
        lines.append([name, len(ratios), f"{median(ratios):.2f}", f"{factor:.2f}", f"{within:.0%}"])
    header = ["families", "checkpoints with a real fit of 0.02", "median ratio", "median factor off", "within 2x"]
    print(tables.table(header, lines))


PARTS = {"study": study, "stress": stress, "shift": shift, "noise": noise}

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # long memorisation runs would crawl
    for part in sys.argv[1:] or PARTS:
        print(f"\n## {part}\n", flush=True)
        PARTS[part]()
