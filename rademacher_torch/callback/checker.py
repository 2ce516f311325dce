"""What the callback computes from a Trainer: the first-batch checks, and each round's report."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rademacher_torch.callback.observation import Observation
from rademacher_torch.callback.sources import Sources
from rademacher_torch.certificates import certify
from rademacher_torch.data.examples import Examples
from rademacher_torch.functional.assessment import Assessor, Work
from rademacher_torch.reporting.report import Report
from rademacher_torch.results import Bound
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.cost import measure_cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.random_state import derive_seed, isolated
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.risk import measure_risk
from rademacher_torch.runtime.weights import match_start, snapshot


def ranks_of(trainer: Any) -> DistributedContext:
    # With this flag a rank may skip validation altogether, and the others would wait for it.
    owners = (trainer.lightning_module, trainer.datamodule)
    may_skip = any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)
    if trainer.world_size == 1 or may_skip:
        return SINGLE_PROCESS
    return DistributedContext(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


@dataclass
class Checker:
    """Call its methods under ``isolated``."""

    assessor: Assessor
    sources: Sources
    predict: Predict | None
    budget: float
    certifies: bool
    start: dict[str, Tensor] | None
    start_independent: bool

    @contextmanager
    def isolated(self, trainer: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(isolated(derive_seed(self.assessor.seed)))
            if trainer.precision == "64-true":  # tensors that the model creates must be float64 in the fits too
                stack.enter_context(trainer.precision_plugin.forward_context())
            try:
                yield
            except StopIteration as error:  # Lightning would take it for the end of the data
                raise RuntimeError("A dataset or adapter raised StopIteration.") from error

    def copy(self, trainer: Any) -> ModelReplica:
        is_full = trainer.precision in ("32-true", "64-true")
        precision = ModelReplica.FULL_PRECISION if is_full else trainer.precision_plugin.forward_context
        return ModelReplica(trainer.lightning_module, self.predict, precision)

    def check_training_data(self, trainer: Any) -> str:
        """Returns what was inferred, in one line."""
        module, replica, train = trainer.lightning_module, self.copy(trainer), self.sources.peek_train(trainer)
        self.start = self.start or snapshot(module)
        match_start(module, self.start)
        try:
            task = self.assessor.check_first_batch(replica, train, self.start, module)
        except ValueError as error:
            if self.assessor.task is None:
                raise
            hint = "If training batches differ from validation batches, pass plain examples as train_data."
            raise ValueError(f"In the training data: {error}\n{hint}") from error
        if self.certifies and not train.violations:
            self._norm_certificate(replica, train[:32])
        parts = [("training", train), *(("validation", val) for val in self.sources.peek_validation(trainer))]
        sizes = [f"{len(part):,} {kind} examples" for kind, part in parts if not part.is_partial]
        return f"{task}; {', '.join(sizes) or 'the examples are counted as they pass'}."

    def check_validation_data(self, trainer: Any, replica: ModelReplica, observation: Observation | None) -> None:
        if observation is not None:
            observation.check(replica, self.assessor.loss)
        module = trainer.lightning_module
        start = self.start or (snapshot(module) if trainer.sanity_checking else None)
        for val in self.sources.peek_validation(trainer):
            self.assessor.check_first_batch(replica, val, start, module)

    def assess(
        self, trainer: Any, replica: ModelReplica, steps: int | None, log_candidates: float
    ) -> tuple[Report, dict[str, float]]:
        """The first loader's report, and all scalars. Outside a fit, one epoch stands in for the ``steps``."""
        ranks = ranks_of(trainer)
        with ranks.propagate_errors():
            train, (val, *others) = self.sources.train(trainer, ranks), self.sources.validation(trainer, ranks)
            if val is None:
                raise ValueError("The first validation loader gave no batch.")
            task = self.assessor.task = next(task for task in ranks.gather(self.assessor.task) if task is not None)
            for buffer in replica.model.buffers() if ranks.size > 1 else ():  # each rank has its own running statistics
                if buffer.is_floating_point():
                    buffer.copy_(ranks.sum(buffer if ranks.rank == 0 else torch.zeros_like(buffer)))
            batch_size = (train or val).batch_size
            trained = len(train or val) / batch_size if steps is None else sum(ranks.gather(steps))
        work = Work(math.inf if self.budget == math.inf else self.budget * trained, batch_size)
        report = self.assessor.assess(replica, self.start, train, val, work, ranks)
        with ranks.propagate_errors():
            self.assessor.add_holdout(report, self.sources.violations(0, train, val), log_candidates)
            if self.certifies and train is not None:
                try:
                    report.bounds["certified/norm_error"] = self._norm_certificate(replica, train)
                except ValueError as error:
                    report.withheld["certified/norm_error"] = str(error)
            scalars = report.scalars()
            for number, other in enumerate(others, 1):
                if other is not None:
                    extra = Report(report.task, measure_risk(replica, task, other, measure_cost(replica, other), ranks))
                    self.assessor.add_holdout(extra, self.sources.violations(number, train, other), log_candidates)
                    scalars |= {f"{tag}_dataloader_idx_{number}": value for tag, value in extra.scalars().items()}
        return report, scalars

    def expected_tags(self) -> list[str]:
        """What a first check would have logged, so that monitors find their tags even if it fails."""
        tags = ["risk/train", "risk/val", "bound/certified/holdout_loss"]
        tags += ["bound/certified/holdout_error"] * bool(self.assessor.task and self.assessor.task.classes)
        tags += ["bound/certified/norm_error"] * self.certifies
        return tags + [f"{kind}/{name}" for name in self.assessor.classes for kind in ("bound/estimated", "rademacher")]

    def _norm_certificate(self, replica: ModelReplica, train: Examples) -> Bound:
        return certify(
            replica.model,
            train,
            start=self.start if self.start_independent else None,
            start_independent=self.start_independent,
            delta=self.assessor.delta,
            predict=self.predict,
        )
