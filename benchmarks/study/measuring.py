"""The true gap of a checkpoint, and the library's estimate of it."""

from dataclasses import dataclass

from benchmarks.study.plan import BATCH_SIZE
from benchmarks.study.rivals import usual_measures
from benchmarks.study.training import Checkpoint
from rademacher_torch.bounds import generalization_bound
from rademacher_torch.data.reading import read_examples
from rademacher_torch.linearized import linearized_complexity
from rademacher_torch.linearized.gradients import path_of
from rademacher_torch.runtime.cost import measure_cost
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.risk import measure_risk
from rademacher_torch.runtime.validators import check_task

EPOCH_SHARE = 0.2  # of one epoch's work, for each estimate


@dataclass(frozen=True)
class Row:
    """``estimate`` is twice the complexity plus the gap at the start. ``bound`` adds the training loss and the
    confidence term. Neither has met the guard that compares it with the validation loss.
    """

    family: str
    held_out: bool
    n: int
    noise: float
    optimizer: str
    width: int
    epoch: int
    train_loss: float
    val_loss: float
    test_loss: float
    estimate: float
    bound: float
    failure: str | None
    usual: dict[str, float]

    @property
    def gap(self) -> float:
        return self.test_loss - self.train_loss


def measure(point: Checkpoint) -> Row:
    family, recipe = point.family, point.recipe
    with isolated():
        replica = ModelReplica(point.model)
        train, val, test = map(read_examples, (point.data.train, point.data.val, point.data.test))
        task, cost = check_task(replica, val, family.loss), measure_cost(replica, val)
        train_loss, val_loss, test_loss = (measure_risk(replica, task, part, cost).loss for part in (train, val, test))
        with path_of(replica, point.start) as path:
            path.go(0)
            seen, unseen = (measure_risk(replica, task, part, cost).loss for part in (train, val))
        work = EPOCH_SHARE * recipe.n / BATCH_SIZE * cost.training_step(BATCH_SIZE)
        found = linearized_complexity(replica, task, point.start, train, val, cost, n=recipe.n, work=work)
    start_gap = max(0.0, unseen - seen)
    bound = generalization_bound(train_loss, found.value, recipe.n, empirical=False).value + start_gap
    return Row(
        *(family.name, family.held_out, recipe.n, recipe.noise, recipe.optimizer, recipe.width, point.epoch),
        *(train_loss, val_loss, test_loss, 2 * found.value + start_gap, min(bound, 1.0), found.failure),
        usual_measures(point),
    )
