"""The two ways of fitting random labels with Adam that the library is compared with."""

import copy
import itertools
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rademacher_torch.losses import MarginLoss, ZeroOne

CEILING = 0.9995
RATES, BATCHES, SURROGATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2), (256, 2048), ("convex", "sigmoid")

History = list[tuple[float, float]]  # seconds, and the value then


@dataclass(frozen=True)
class Noise:
    """Random signs for a loss on ``y``, or random labels (``loss`` None). Values have the ceiling 1."""

    model: nn.Module
    start: dict[str, Tensor] | None
    x: Tensor
    y: Tensor
    loss: MarginLoss | None
    noise: Tensor

    def surrogate(self, outputs: Tensor, rows: Tensor | slice, kind: str) -> Tensor:
        if self.loss is None:
            wrongness = -ZeroOne().margins(outputs[:, None], self.noise[rows, None].long().clamp_min(0), True)
        else:
            soft = self.loss.soft_rival or isinstance(self.loss, ZeroOne)
            margins = self.loss.margins(outputs[:, None], self.y[rows, None], soft) - self.loss.halfway
            wrongness = self.noise[rows, None] * margins * (1 if soft else 2 if kind == "convex" else 4)
        return (F.softplus(wrongness) if kind == "convex" else wrongness.sigmoid()).mean()  # convex: cross-entropy

    def value(self, outputs: Tensor) -> float:
        if self.loss is not None:
            return float(2 * (self.noise * (self.loss(outputs, self.y) - 0.5)).mean())
        classes = max(2, outputs.shape[1])
        return float((1 - ZeroOne()(outputs, self.noise).mean()) * classes - 1) / (classes - 1)

    @torch.no_grad()
    def project(self, copied: nn.Module, radii: dict[str, Tensor]) -> None:
        for name, weight in copied.named_parameters() if self.start else ():
            shift = weight - self.start[name]
            weight.copy_(self.start[name].addcmul(shift, (radii[name] / shift.norm()).clamp_max(1).nan_to_num(1.0)))

    @torch.no_grad()
    def radii(self) -> dict[str, Tensor]:
        return {name: (w - self.start[name]).norm() for name, w in self.model.named_parameters()} if self.start else {}


def full_batch_adam(task: Noise, steps: int = 300, rate: float = 1e-2) -> float:
    """Baseline (a): a deep copy and a full-batch Adam loop, which stops at the ceiling."""
    model, radii, best = copy.deepcopy(task.model), task.radii(), -1.0
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        outputs = model(task.x)
        if (best := max(best, task.value(outputs.detach()))) >= CEILING:
            break
        optimizer.zero_grad()
        task.surrogate(outputs, slice(None), "convex").backward()
        optimizer.step()
        task.project(model, radii)
    return best


def minibatch_adam(task: Noise, setting: tuple[float, int, str], seconds: float) -> History:
    """Baseline (b): projected, with a rate that decays to zero over ``seconds``. Taking the value is not timed."""
    rate, batch, kind = setting
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model, radii = copy.deepcopy(task.model), task.radii()
    task.project(model, {name: 0.01 * radius for name, radius in radii.items()})  # from the centre, like the library
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    history: History = []
    spent, next_look = 0.0, 0.0
    while spent < seconds and not (history and history[-1][1] >= CEILING):
        began = time.process_time()
        optimizer.param_groups[0]["lr"] = rate * (1 - spent / seconds)
        rows = torch.randint(len(task.x), (batch,)) if batch < len(task.x) else slice(None)
        optimizer.zero_grad()
        task.surrogate(model(task.x[rows]), rows, kind).backward()
        optimizer.step()
        task.project(model, radii)
        spent += time.process_time() - began
        if spent >= min(next_look, seconds):
            with torch.no_grad():
                history.append((spent, task.value(torch.cat([model(part) for part in task.x.split(512)]))))
            next_look = spent + max(0.05 * spent, min(seconds / 10, len(task.x) / 2e5))
    torch.set_flush_denormal(False)
    return history


def best_value(history: History) -> float:
    return max(value for _, value in history)


def tuned_adam(task: Noise, seconds: float) -> tuple[tuple[float, int, str], History]:
    """The best setting by successive halving, and every point of every run. The search is not counted."""
    settings = list(itertools.product(RATES, {min(batch, len(task.x)) for batch in BATCHES}, SURROGATES))
    points: History = []
    for horizon, kept in ((seconds / 60, 2), (seconds / 15, 0), (seconds, 0)):
        runs = {setting: minibatch_adam(task, setting, horizon) for setting in settings}
        points += [point for history in runs.values() for point in history]
        ranked = sorted(runs, key=lambda s: (-min(best_value(runs[s]), CEILING), runs[s][-1][0]))
        # Short runs favour small batches, so each batch size and surrogate first keeps its own best rates.
        settings = [s for s in ranked if [t for t in ranked if t[1:] == s[1:]].index(s) < kept] or ranked[:1]
    return settings[0], points
