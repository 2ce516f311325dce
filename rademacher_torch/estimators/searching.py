"""Searches within a budget, for the estimators that fit random labels."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from rademacher_torch.data.examples import Examples
from rademacher_torch.fitting.frozen import MEMORY_BYTES
from rademacher_torch.fitting.problem import Plan, Problem
from rademacher_torch.fitting.search import MEMORIZED, Search
from rademacher_torch.fitting.sizing import size_steps
from rademacher_torch.fitting.start import SearchStart
from rademacher_torch.fitting.steps import Ball
from rademacher_torch.runtime.cost import Cost, within_memory
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import trainable

STEPS_TO_THE_CEILING = 50  # as a rule at least, so that a search with less is not begun
STEPS_TO_CONVERGE = 1000  # below the ceiling


def search_work(replica: ModelReplica, plan: Plan, size: int, steps: int) -> float:
    """Roughly what ``steps`` cost on ``size`` examples, to decide whether a search is worth beginning."""
    cost = plan.cost if plan.trunk is None else plan.trunk.cost(plan.cost, size, MEMORY_BYTES)
    step = size_steps(cost, trainable(replica.model), size, cost.fast_batch)
    return steps * step.work(1) + plan.cost.evaluation(size)


def run_search(
    replica: ModelReplica,
    plan: Plan,
    ball: Ball,
    examples: Examples,
    noise_for: Callable[[Problem], Tensor],
    seed: int,
    work: float,
    ranks: DistributedContext,
    show_progress: Callable[[float], bool],
) -> Search:
    def attempt(cost: Cost) -> Search:
        problem = Problem(replica, replace(plan, cost=cost), ball, examples, ranks)
        search = Search(SearchStart(problem), noise_for(problem), seed, MEMORIZED)
        search.run(work, lambda: show_progress(search.work))
        return search

    return within_memory(plan.cost, attempt, ranks)
