import copy

import pytest
import torch
from torch import nn

from rademacher_torch import ModelClass
from rademacher_torch.data.reading import from_batch
from rademacher_torch.fitting.planning import plan_for_loss
from rademacher_torch.functional.ladder import Climb, Ladder
from rademacher_torch.losses import SoftError
from rademacher_torch.runtime.cost import measure_cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS
from rademacher_torch.runtime.replica import ModelReplica


@pytest.fixture
def climb():
    examples = from_batch((torch.randn(512, 100), torch.randint(2, (512,))))
    replica = ModelReplica(nn.Linear(100, 1))

    def climb(ladder, radius, grant):
        ball = ModelClass(replica.model, radius).ball(replica)
        plan = plan_for_loss(replica, SoftError(), ball.radii, examples, measure_cost(replica, examples))
        return Climb(ladder, replica, plan, ball, 0, SINGLE_PROCESS).climb(examples, 8, grant)

    return climb


def test_an_unfinished_fit_carries_over_and_the_budget_is_kept(climb):
    at_once, in_parts = Ladder(), Ladder()
    climb(at_once, 6.0, 2e11)
    for _ in range(999):
        curve = climb(in_parts := Ladder.from_state(in_parts.state_dict()), 6.0, 4e9)
        assert in_parts.savings >= 0
        if curve and curve[-1].size == 512 and curve[-1].converged:
            break
    assert in_parts.memorized == at_once.memorized == 32
    assert in_parts.rungs[512].enlarged
    assert at_once.rungs[512].value < curve[-1].value < 1.4 * at_once.rungs[512].value


def test_the_ceiling_is_kept_while_the_class_grows_and_lower_values_are_not(climb):
    ladder = Ladder()
    before = climb(ladder, 6.0, 2e11)
    at_ceiling = copy.deepcopy(ladder.rungs[32])
    ladder.savings = 0
    assert [each.size for each in climb(ladder, 6.06, 0)] == [32]
    assert climb(ladder, 6.06, 2e11)[-1].size == before[-1].size == 512
    assert ladder.rungs[32] == at_ceiling
    assert ladder.rungs[512].radii["weight"] == 6.06
