import torch

from rademacher_torch import Sample
from rademacher_torch.data.reading import from_batch
from rademacher_torch.fitting.problem import Problem
from rademacher_torch.runtime.distributed import SINGLE_PROCESS
from rademacher_torch.runtime.replica import ModelReplica


def random_signs(draws, m):
    return torch.randint(2, (draws, m)) * 2.0 - 1


def problem_of(cls, x, ranks=SINGLE_PROCESS):
    """The problem of fitting random labels on ``x``."""
    replica, examples = ModelReplica(cls.model), from_batch(x)
    ball = cls.ball(replica)
    return Problem(replica, cls.plan(replica, ball, Sample(examples)), ball, examples, ranks)
