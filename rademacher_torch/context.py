"""What the certificates and estimators of one check are given."""

import sys
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from rademacher_torch.data.held_out import HeldOutData, HeldOutRows
from rademacher_torch.data.kept import KeptSample
from rademacher_torch.data.training import TrainingSet
from rademacher_torch.runtime.cost import Cost, measure_cost
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.risk import Risk
from rademacher_torch.runtime.task import Task
from rademacher_torch.runtime.training_log import TrainingLog
from rademacher_torch.runtime.weights import Weights, has_diverged
from rademacher_torch.settings import Settings


@dataclass(frozen=True)
class EvaluationContext:
    """One check. Every rank holds the same, and must make the same calls on it.

    Attributes:
        replica: The checked weights, in the user's precision. Whoever changes them puts them back.
        checksum: Of those weights.
        held_out: Every validation or test row, scored. ``held_out_data`` kept a sample of them. Without a
            loader there are none, ``val_risk`` is None, and no estimator is asked.
        start: The weights from before training, under the replica's names, if they are known.
        start_gap: How much better the start did on the training set than on the validation set.
        training: What the optimizers have done.
        is_final: No later check is planned, so nothing needs to be saved for one.
    """

    settings: Settings
    replica: ModelReplica
    checksum: str
    task: Task
    cost: Cost
    ranks: DistributedContext
    held_out: HeldOutRows
    held_out_data: HeldOutData
    val_risk: Risk | None
    train: TrainingSet | None = None
    train_risk: Risk | None = None
    start: Weights | None = None
    start_independent: bool = False
    start_gap: float = 0.0
    training: TrainingLog | None = None
    epochs_since_check: float = 0.0
    is_final: bool = False

    @property
    def delta(self) -> float:
        return self.settings.delta

    @property
    def seed(self) -> int:
        return self.settings.seed

    @property
    def has_one_label_each(self) -> bool:
        return self.task.classes is not None and self.task.positions == 1 == self.held_out.scores["targets"].max()

    @cached_property
    def has_diverged(self) -> bool:
        return has_diverged(self.replica.model)

    @cached_property
    def full_precision(self) -> ModelReplica:
        """The replica in float32 or wider, for gradients."""
        return self.replica.in_full_precision()

    @cached_property
    def val(self) -> KeptSample:
        """The distinct validation examples that were kept, in random order."""
        batch_size = max(self.ranks.gather(self.held_out_data.batch_size))
        sample = self.held_out_data.kept.sample(sys.maxsize, batch_size, self.ranks)
        if sample is None:
            raise ValueError("No validation example could be kept. Raise `memory`.")
        return sample

    @cached_property
    def val_batches(self) -> list[KeptSample]:
        """A batch larger than the training set would understate its complexity."""
        size = self.val.examples.batch_size
        return self.val.split(size if self.train is None else min(size, self.train.n))

    def replica_of(self, model: nn.Module) -> tuple[ModelReplica, Cost]:
        """For a class's model, which is as a rule that of ``full_precision``."""
        if model is self.full_precision.model:
            return self.full_precision, self.cost
        replica = ModelReplica(model, self.settings.predict).in_full_precision()
        return replica, measure_cost(replica, self.val.examples)
