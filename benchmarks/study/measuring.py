"""The true gap of a checkpoint, and the library's estimate of it."""

from dataclasses import dataclass

from benchmarks.study.plan import BATCH_SIZE
from benchmarks.study.rivals import usual_measures
from benchmarks.study.training import Checkpoint
from rademacher_torch.access.checks import check_task
from rademacher_torch.access.cost import measure_cost
from rademacher_torch.access.data import read_examples
from rademacher_torch.access.guard import isolated
from rademacher_torch.access.reader import Reader
from rademacher_torch.bounds import generalization_bound
from rademacher_torch.linearized import linearized_complexity
from rademacher_torch.linearized.gradients import path_of
from rademacher_torch.risk import measure_risk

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
        reader = Reader(point.model)
        train, val, test = map(read_examples, (point.data.train, point.data.val, point.data.test))
        task, cost = check_task(reader, val, family.loss), measure_cost(reader, val)
        train_loss, val_loss, test_loss = (measure_risk(reader, task, part, cost).loss for part in (train, val, test))
        with path_of(reader, point.start) as path:
            path.go(0)
            seen, unseen = (measure_risk(reader, task, part, cost).loss for part in (train, val))
        work = EPOCH_SHARE * recipe.n / BATCH_SIZE * cost.training_step(BATCH_SIZE)
        found = linearized_complexity(reader, task, point.start, train, val, cost, n=recipe.n, work=work)
    start_gap = max(0.0, unseen - seen)
    bound = generalization_bound(train_loss, found.value, recipe.n, empirical=False).value + start_gap
    return Row(
        *(family.name, family.held_out, recipe.n, recipe.noise, recipe.optimizer, recipe.width, point.epoch),
        *(train_loss, val_loss, test_loss, 2 * found.value + start_gap, min(bound, 1.0), found.failure),
        usual_measures(point),
    )
