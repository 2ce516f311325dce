"""The weights that the user's own training could have reached, had it been given other examples too."""

import math
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rademacher_torch.arguments import check_count
from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.classes.protocol import Restriction, Sample
from rademacher_torch.data.fingerprints import likely_inputs, padding_ids
from rademacher_torch.data.intake import Intake, RowKeys
from rademacher_torch.data.kept import KeptExamples, KeptSample
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.data.loaders import LoaderInfo
from rademacher_torch.fitting.criterion import Criterion
from rademacher_torch.fitting.optimizer_fit import OptimizerFit, Signs, advantage
from rademacher_torch.runtime.copying import unwrap
from rademacher_torch.runtime.cost import Cost, measure_cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.training_log import Progress, TrainingLog
from rademacher_torch.runtime.validators import check_task

_MEMORY = 2**29
_PLUS_SHARE = 0.5


class OptimizerClass:
    """The optimizer fit, for ``RademacherComplexity``: ``metric(x, y)`` then follows a model in training.

    Make it before the first step, and give it the same validation examples in each round. It keeps up to 512 MiB of
    them, gives each a fixed random sign, and trains a replica on the + examples as often as the model was trained on
    its own. The value is an estimate of the complexity on the training set, and never certifies anything.

    Args:
        model: The one that is being trained.
        optimizer: The one that trains the model, or a list of them. A LightningModule's is found without it.
        steps_per_epoch: Of the optimizer. By default a LightningModule's Trainer tells, or else a round is an epoch.
        batch_size: The examples in one step. By default the Trainer tells, or else it is the validation batch size.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        *,
        steps_per_epoch: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.model = unwrap(model)
        self._steps_per_epoch = None if steps_per_epoch is None else check_count("steps_per_epoch", steps_per_epoch)
        self._batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self._log = TrainingLog(self.model, Progress())
        self._followed = Progress()
        self._epochs = 0.0
        self._offset: dict[str, Tensor] = {}
        self._kept = KeptExamples(_MEMORY, keeps_repeats=False)
        self._known: set[int] = set()
        self._checked: tuple[Criterion, Cost] | None = None
        # A monitor makes each of its classes from the model and the start, and follows the optimizer itself.
        if optimizer is not None and not isinstance(optimizer, Mapping):
            self._log.follow(list(optimizer) if isinstance(optimizer, Iterable) else [optimizer])

    def restrict(self, sample: Sample) -> Restriction:
        if not sample.supervised:
            raise ValueError("OptimizerClass trains on the examples, so it needs their targets. Pass y.")
        self._find_optimizers()
        if not self._log.optimizers:  # a Trainer that only validates
            nothing = partial(_constant, 0.0)
            return Restriction(nothing, "optimizer", "loss", LOSS_CEILING, LOSS_CEILING, converged=lambda: False)
        replica = ModelReplica(self.model, sample.predict, shares_frozen=True).in_full_precision()
        if self._checked is None:
            task = check_task(replica, sample.examples, sample.loss, self.model)
            self._checked = (Criterion(task), measure_cost(replica, sample.examples))
        fit = OptimizerFit(replica, self._checked[0], self._log, self._offset, self._checked[1], SINGLE_PROCESS)
        self._catch_up(fit, len(sample))
        batch = self._take_in(sample)
        self._train_on_new_rows(fit, batch)

        signs = self._signs(batch)
        before, _ = fit.losses(batch, signs.seeds)
        with fit.with_offset():
            fit.renew_statistics(batch, self._all_plus(batch))
            after, _ = fit.losses(batch, signs.seeds)
        gap, stderr = 0.0, 0.0
        if signs.is_plus.any() and not signs.is_plus.all():
            gap, stderr = advantage(after - before, signs.is_plus, ~signs.is_plus)
        return Restriction(
            partial(_constant, gap / 2),
            method="optimizer",
            subject="loss",
            upper=LOSS_CEILING,
            ceiling=stderr / 2 * math.sqrt(len(sample)),  # with one draw, the standard error is taken from this
            symmetric=True,
            draws=1,
            enumerate_up_to=0,
        )

    @property
    def _trainer(self) -> Any:
        return vars(self.model).get("_trainer")

    def _find_optimizers(self) -> None:
        log = self._log
        if not log.optimizers and self._trainer is not None:
            log.follow(self._trainer.optimizers)
        if not log.optimizers and self._trainer is None:
            raise ValueError(
                "OptimizerClass needs the optimizer that trains the model: OptimizerClass(model, optimizer)."
            )
        if log.optimizers and not log.progress.steps:
            log.assume_steps(log.steps_in_state() if self._trainer is None else self._trainer.global_step)

    def _signs(self, sample: KeptSample) -> Signs:
        return Signs.of(sample.fingerprints, 0, _PLUS_SHARE, random_share=0.0)

    def _all_plus(self, sample: KeptSample) -> Signs:
        return Signs.of(sample.fingerprints, 0, 1.0, random_share=0.0)

    def _catch_up(self, fit: OptimizerFit, size: int) -> None:
        """The first batch of a round trains on all the examples of earlier ones."""
        done = self._log.progress.since(self._followed)
        if not done.steps:
            return
        epochs = done.steps / (self._epoch_length() or done.steps)
        kept = self._kept.sample(sys.maxsize, size, SINGLE_PROCESS)
        self._known = set() if kept is None else set(kept.fingerprints.tolist())
        if kept is not None:
            with fit.with_offset(done):
                fit.train(kept, self._signs(kept), done, epochs, self._step_size(size), self._log.progress.steps)
        self._offset = fit.offset
        self._followed = self._log.progress.copy()
        self._epochs += epochs

    def _take_in(self, sample: Sample) -> KeptSample:
        intake = Intake(RowKeys(0, False, padding=padding_ids(self.model)), SINGLE_PROCESS, _MEMORY)
        own = KeptExamples(sys.maxsize, keeps_repeats=True)
        for batch, count in sample.examples.counted_batches():
            intake.add(batch)
            layout = BatchLayout.of(batch, count)
            for block in intake.blocks(
                BatchLayout(layout.counted_by, layout.dim, layout.is_mixable, likely_inputs(batch))
            ):
                own.add(block)
                self._kept.add(block)
        batch_sample = own.sample(sys.maxsize, len(sample), SINGLE_PROCESS, repeats=True)
        assert batch_sample is not None
        return batch_sample

    def _train_on_new_rows(self, fit: OptimizerFit, batch: KeptSample) -> None:
        """They make up for all the training so far."""
        new = batch.select(np.flatnonzero([each not in self._known for each in batch.fingerprints.tolist()]))
        self._known.update(new.fingerprints.tolist())
        if len(new) and self._epochs:
            with fit.with_offset():
                fit.train(
                    new, self._signs(new), self._followed, self._epochs, self._step_size(len(batch)), len(self._known)
                )
            self._offset = fit.offset

    def _epoch_length(self) -> float | None:
        trainer = self._trainer
        if self._steps_per_epoch is not None or trainer is None or trainer.num_training_batches == math.inf:
            return self._steps_per_epoch
        return math.ceil(float(trainer.num_training_batches / trainer.accumulate_grad_batches))

    def _step_size(self, default: int) -> int:
        trainer = self._trainer
        if self._batch_size is not None or trainer is None:
            return self._batch_size or default
        size = LoaderInfo.of(trainer.train_dataloader).batch_size or default
        return int(size * trainer.accumulate_grad_batches * trainer.world_size)


def _constant(value: float, signs: Tensor) -> Tensor:
    return torch.full((len(signs),), value, dtype=torch.float64)
