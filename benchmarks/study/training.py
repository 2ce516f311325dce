"""Trains one family under one recipe."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.study.data import Pair, Splits, splits
from benchmarks.study.plan import BATCH_SIZE, EPOCHS, Family, Recipe

State = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    family: Family
    recipe: Recipe
    epoch: int
    model: nn.Module
    start: State
    data: Splits


def checkpoints(
    family: Family, recipe: Recipe, cache: Path | None = None, epochs: tuple[int, ...] = EPOCHS
) -> Iterator[Checkpoint]:
    data = splits(family.pool, recipe.n, recipe.noise, recipe.seed)
    torch.manual_seed(recipe.seed)
    model = family.build(recipe.width)
    key = repr((family.name, family.adam_rate, family.sgd_rate, recipe, epochs, model))
    file = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt" if cache else None
    if file and file.exists():
        states = torch.load(file)
    else:
        states = _train(model, family, recipe, data.train, epochs)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(states, file)
    for epoch in epochs:
        model.load_state_dict(states[epoch])
        yield Checkpoint(family, recipe, epoch, copy.deepcopy(model).eval(), states[0], data)


def make_optimizer(model: nn.Module, family: Family, name: str) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(model.parameters(), family.sgd_rate, momentum=0.9, weight_decay=family.sgd_decay)
    decay = {"adam": 0.0, "adamw": 0.05}[name]
    return torch.optim.AdamW(model.parameters(), family.adam_rate, weight_decay=decay, fused=True)


def train_epoch(model: nn.Module, family: Family, optimizer: torch.optim.Optimizer, batches: Iterable[Pair]) -> None:
    for x, y in batches:
        objective = family.objective or (F.mse_loss if y.is_floating_point() else F.cross_entropy)
        optimizer.zero_grad()
        objective(model(x), y).mean().backward()
        optimizer.step()


def shuffled_batches(data: Pair) -> list[Pair]:
    x, y = data
    return [(x[rows], y[rows]) for rows in torch.randperm(len(x)).split(BATCH_SIZE)]


def _train(model: nn.Module, family: Family, recipe: Recipe, data: Pair, epochs: tuple[int, ...]) -> dict[int, State]:
    optimizer = make_optimizer(model, family, recipe.optimizer)
    states = {0: copy.deepcopy(model.state_dict())}
    for epoch in range(1, max(epochs) + 1):
        train_epoch(model, family, optimizer, shuffled_batches(data))
        if epoch in epochs:
            states[epoch] = copy.deepcopy(model.state_dict())
    return states
