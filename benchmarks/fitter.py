"""The fitter against tuned Adam, and its verdict of convergence against twenty times more work."""

import copy
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from benchmarks.baselines import CEILING, Noise, best_value, minibatch_adam, tuned_adam
from benchmarks.workloads import WORKLOADS, Probe, Workload, colour_images, mlp, random_tokens, signals
from rademacher_torch import Estimate, ModelClass, Sample
from rademacher_torch.data.reading import from_batch
from rademacher_torch.fitting.planning import plan_for_loss
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.fitting.search import Search
from rademacher_torch.fitting.start import SearchStart
from rademacher_torch.functional import rademacher_complexity
from rademacher_torch.losses import Ramp, SoftError, ZeroOne
from rademacher_torch.runtime.cost import measure_cost
from rademacher_torch.runtime.random_state import isolated, seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.signs import draw_signs

T = TypeVar("T")
TOLERANCE = 0.005  # a value counts as reached this far below it, for both sides


def timed(function: Callable[[], T]) -> tuple[T, float]:
    began = time.process_time()
    return function(), time.process_time() - began


def noise_of(workload: Workload, seed: int = 0) -> Noise:
    """The same draw that the library takes for this seed."""
    model, start, x, y = workload.prepare()
    classes = model(x[:2]).shape[1]
    if workload.loss is None and classes > 2:
        noise = torch.randint(classes, (1, len(x)), generator=seeded(seed, 0))
    else:
        noise = draw_signs(1, len(x), seeded(seed, 0))
    return Noise(model, start, x, y, workload.loss, noise[0])


def class_of(task: Noise, effort: float = 1.0) -> ModelClass:
    if task.start is None:
        return ModelClass(task.model, effort=effort)
    return ModelClass.around(task.model, task.start, effort=effort)


def call(task: Noise, effort: float = 1.0) -> Estimate:
    y = None if task.loss is None else task.y
    estimate = rademacher_complexity(class_of(task, effort), task.x, y, loss=task.loss, draws=1)
    return replace(estimate, value=estimate.value * (1 if task.loss is None else 2))


def time_to_reach(task: Noise, target: float) -> float | None:
    """The time of one whole call, at the lowest effort that reaches ``target``."""
    for power in range(-8, 4):
        estimate, seconds = timed(lambda: call(task, 2.0**power))
        if estimate.value >= target:
            return seconds
        if estimate.converged:
            break
    return None


def against_adam(only: str = "", seconds: float = 60.0) -> None:
    print("| workload | Adam's value | Adam, s | ours, s | sooner | default call | its s | Adam, 20x as long |")
    print("|---|---|---|---|---|---|---|---|")
    ratios: dict[bool, list[float]] = {False: [], True: []}
    for workload in (each for each in WORKLOADS if only in each.name):
        task = noise_of(workload)
        setting, points = tuned_adam(task, seconds)
        value = best_value(points)
        theirs = min(spent for spent, reached in points if reached >= value - TOLERANCE)
        ours = time_to_reach(task, value - TOLERANCE)
        default, spent = timed(lambda: call(task))
        within = [point for point in points if point[0] <= 20 * spent] or points[:1]
        if default.value < CEILING:
            within += minibatch_adam(task, setting, 20 * spent)
        if ours is not None:
            ratios[workload.held_out].append(theirs / ours)
        print(
            f"| {workload.name}{' (held out)' * workload.held_out} | {value:.3f} | {theirs:.3g} | "
            + (f"{ours:.3g} | {theirs / ours:.1f}x" if ours else "not reached | -")
            + f" | {default.value:.3f}{'' if default.converged else '*'} | {spent:.2g} | {best_value(within):.3f} |",
            flush=True,
        )
    groups = {"tuned on": ratios[False], "held out": ratios[True], "all": ratios[False] + ratios[True]}
    for label, found in groups.items():
        if found:
            print(f"Geometric mean, {label}: {statistics.geometric_mean(found):.1f}x")


def frozen_trunk(cycles: int = 4) -> None:
    """The same cycles of a search, with the trunk's outputs kept and without. The times include the planning."""
    print("| head on | value without | without, s | value with | with, s | faster | one pass, s |")
    print("|---|---|---|---|---|---|---|")
    cases = [
        ("MiniLM-L6, 512 x 16 tokens", "sentence-transformers/all-MiniLM-L6-v2", 384, random_tokens(512)),
        ("ResNet-50, 256 images of 64 pixels", "microsoft/resnet-50", 2048, colour_images(256)),
    ]
    for label, name, features, x in cases:
        torch.manual_seed(0)
        model = Probe(name, features).eval()
        # In a ball the head cannot be solved for, so every step is needed.
        cls = ModelClass(model, 1.0)
        examples = from_batch((x, torch.arange(len(x)) % 2))

        def value(reuse: bool) -> float:
            replica = ModelReplica(model)
            ball = cls.ball(replica)
            plan = plan_for_loss(replica, SoftError(), ball.radii, examples, measure_cost(replica, examples))
            problem = Problem(replica, plan if reuse else replace(plan, trunk=None), ball, examples)
            search = Search(SearchStart(problem), draw_signs(1, len(x), seeded(0)), 0)
            search.run(math.inf, until=lambda: search.progress.cycle >= cycles)
            return 2 * float(search.gains)

        with torch.no_grad():
            _, one_pass = timed(lambda: [model(part) for part in x.split(32)])
        with isolated():
            plain, slow = timed(lambda: value(reuse=False))
            reused, fast = timed(lambda: value(reuse=True))
        print(
            f"| {label} | {plain:.3f} | {slow:.3g} | {reused:.3f} | {fast:.3g} | {slow / fast:.1f}x | {one_pass:.2g} |",
            flush=True,
        )


def convergence() -> None:
    """Classes too small to reach the ceiling. Each fit that converged goes on until it has had 20 times its work."""
    x, y = signals()
    models = [lambda: mlp(40, 2), lambda: mlp(40, 3, 2), lambda: mlp(40, 8, 8, 10, activation=nn.Tanh)]
    losses = itertools.cycle([SoftError(), ZeroOne(), Ramp(1.0), SoftError()])
    gains, unconverged = [], 0
    for seed, (build, radius, size) in enumerate(itertools.product(models, (0.3, 1, 5, None), (64, 256, 1024, 4096))):
        with isolated(seed):
            replica, loss = ModelReplica(model := build()), next(losses) if seed % 5 else Ramp(0.2)
            cls = ModelClass(model, radius, radius and copy.deepcopy(model.state_dict()))
            examples, ball = from_batch((x[:size], y[:size] % model[-1].out_features)), cls.ball(replica)
            problem = Problem(replica, cls.plan(replica, ball, Sample(examples, True, loss)), ball, examples)
            search = Search(SearchStart(problem), draw_signs(1, size, seeded(seed)), seed)
            search.run(4e11)
            value, work = 2 * float(search.gains), search.work
            unconverged += not search.converged
            if search.converged and value < 0.98:
                while search.work < 20 * work and not search.exhausted:
                    search.progress.level += 0.25  # so that both more and longer cycles are tried
                    search.run_cycle(torch.tensor([0]))
                gains.append(2 * float(search.gains) - value)
    print(
        f"Of {seed + 1} fits, {unconverged} did not converge and {len(gains)} converged below 0.98. With 20 times the "
        f"work, {sum(gain <= 0.02 for gain in gains)} of those gained at most 0.02, and the most was {max(gains):.3f}."
    )
