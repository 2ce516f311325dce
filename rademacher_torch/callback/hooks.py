"""The callback's hooks: when each thing happens."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from typing import Any

import pytorch_lightning
import torch
from lightning import pytorch as lightning_pytorch
from torch import Tensor

from rademacher_torch.access.copying import check_not_sharded, is_lazy
from rademacher_torch.access.cost import measure_cost
from rademacher_torch.access.examples import Examples
from rademacher_torch.access.guard import derive_seed, isolated
from rademacher_torch.access.reader import Reader
from rademacher_torch.access.team import SOLO, Team
from rademacher_torch.access.weights import copy_start, match_start, snapshot
from rademacher_torch.arguments import check_count, check_positive
from rademacher_torch.callback import dashboard as tensorboard_page
from rademacher_torch.callback.observation import Observation
from rademacher_torch.callback.publishing import Publisher
from rademacher_torch.callback.selection import Selection
from rademacher_torch.callback.sources import Sources, flatten
from rademacher_torch.certificates import certify as certify_by_norms
from rademacher_torch.functional.assessment import DEFAULT_CLASSES, Assessor, Work
from rademacher_torch.functional.ladder import Ladder
from rademacher_torch.functional.report import Report
from rademacher_torch.results import Bound
from rademacher_torch.risk import measure_risk

STATE_VERSION = 1


class RademacherCallback(lightning_pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Logs complexities, estimated bounds and certificates at every validation. Training is left bit for bit as it was.

    Args:
        classes: Callables of ``(model, start)`` by name. The defaults are ``fitted`` and ``linearized``.
        start: The state dict from before training. The default is the weights at the start of the first fit.
        train_data: A DataLoader, a Dataset or a pair ``(x, y)``. The default is the Trainer's training loader.
        predict: ``predict(model, batch) -> (outputs, targets)``, called with a private copy of the module.
        loss: A loss in [0, 1]. The default is ``SoftError()``.
        delta: The probability with which each bound may fail.
        budget: The work of a check, as a share of the training since the last. None fits everything to convergence.
        certify: Also log ``bound/certified/norm_error``, for the models that ``certify`` covers.
        start_independent: Your statement that the start was chosen without the training examples.
        candidates: The number of runs among which the validation set will choose.
        prefix: Put before every tag. Two callbacks need different ones.
        dashboard: Write the chart layout, text panel and figures to TensorBoard.
        verbose: Print the inferred task at the start, and the report at the end.

    Attributes:
        report: The latest ``Report``, for the first validation loader. None if that check failed.
    """

    def __init__(
        self,
        classes: dict[str, Callable[..., Any]] | None = None,
        *,
        start: Any = None,
        train_data: Any = None,
        predict: Callable[..., Any] | None = None,
        loss: Callable[..., Tensor] | None = None,
        delta: float = 0.05,
        budget: float | None = 0.3,
        seed: int = 0,
        certify: bool = False,
        start_independent: bool = False,
        candidates: int = 1,
        prefix: str = "",
        dashboard: bool = True,
        verbose: bool = True,
    ) -> None:
        self.report: Report | None = None
        self._assessor = Assessor(DEFAULT_CLASSES if classes is None else classes, loss, delta, seed)
        self._start = None if start is None else copy_start(start)
        self._start_was_given = start is not None
        self._predict, self._certify, self._start_independent = predict, certify, start_independent
        self._budget = math.inf if budget is None else check_positive("budget", budget, or_zero=True)
        self._candidates = check_count("candidates", candidates)
        self._sources, self._selection = Sources(train_data, seed), Selection()
        self._publisher = Publisher(prefix and f"{prefix.rstrip('/')}/", dashboard, verbose)
        self._steps = 0  # of training, since the last check
        self._train_is_checked = self._val_is_checked = self._resumed = False
        self._reader: Reader | None = None
        self._observation: Observation | None = None

    @property
    def state_key(self) -> str:
        return f"RademacherCallback({self._publisher.prefix})"

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "start": self._start,
            "start_independent": self._start_independent,
            "start_gap": self._assessor.start_gap,
            "ladders": {name: ladder.state_dict() for name, ladder in self._assessor.ladders.items()},
            "selection": asdict(self._selection),
            "steps": self._steps,
            "scalars": dict(self._publisher.scalars),
            "batch_steps": dict(self._publisher.batch_steps),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != STATE_VERSION:
            raise ValueError(
                f"The checkpoint holds RademacherCallback state of version {state_dict.get('version')}, and this "
                f"release reads version {STATE_VERSION}. Upgrade rademacher-torch, or load it without the callback."
            )
        if not self._start_was_given or _equal(self._start, state_dict["start"]):
            self._start, self._assessor.start_gap = state_dict["start"], state_dict["start_gap"]
            self._assessor.ladders = {name: Ladder.from_state(part) for name, part in state_dict["ladders"].items()}
            self._start_independent &= self._start_was_given or state_dict["start_independent"]
        self._selection, self._steps = Selection(**state_dict["selection"]), state_dict["steps"]
        self._publisher.scalars, self._publisher.batch_steps = (
            dict(state_dict["scalars"]),
            dict(state_dict["batch_steps"]),
        )
        self._resumed = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self.state_key not in checkpoint.get("callbacks", {}):  # any earlier step may have been a candidate
            self._selection.checks = max(self._selection.checks, checkpoint.get("global_step", 0))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if any(name in type(trainer.strategy).__name__ for name in ("FSDP", "DeepSpeed", "ModelParallel")):
            raise ValueError(
                f"{type(trainer.strategy).__name__} shards the model, and the estimates need a whole copy of the "
                "weights. Train with DDP, or load a consolidated checkpoint and call generalization_report on it."
            )
        check_not_sharded(pl_module)
        self._train_is_checked = self._val_is_checked = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.enable_validation:
            text = "there is no validation, so nothing will be logged. Define validation_step and pass a loader."
            self._publisher.warn_once(trainer, "no validation", text)
        if self._start is None and trainer.global_step > 0:  # resumed from a run without this callback
            self._start_independent = False
            self._selection.checks = max(self._selection.checks, trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not trainer.enable_validation:
            return
        self._steps, self._resumed = self._steps + 1, False
        self._selection.watch([config.scheduler for config in trainer.lr_scheduler_configs])
        self._sources.note_train_batch(trainer, batch)
        if not self._train_is_checked and not is_lazy(pl_module):
            self._start = self._start or snapshot(pl_module)
            with self._isolated(trainer):
                self._check_training_data(trainer, pl_module)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._start is None and trainer.enable_validation:  # lazy layers have weights by now
            self._start = snapshot(pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._sources.end_train_epoch()

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._sources.begin_validation()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._sources.note_val_batch(trainer, batch, dataloader_idx)
        if not self._val_is_checked and self._observation is None and self._predict is None:
            self._observation = Observation(pl_module, batch)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == dataloader_idx == 0:  # averaged weights may be swapped out before the epoch's end
            with self._isolated(trainer), suppress(Exception):  # if it fails, it fails again there and is reported
                self._reader = self._copy(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        reader, observation, self._reader, self._observation = self._reader, self._observation, None, None
        team = _team(trainer)
        is_fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_fitting and self._resumed and self._steps == 0 and self._publisher.scalars:
            self._publisher.log(pl_module, self._publisher.scalars)  # Lightning repeats the round that it saved after
            return
        try:
            with self._isolated(trainer):
                with team.together():
                    reader = reader or self._copy(trainer, pl_module)
                    if not self._val_is_checked:
                        self._check_validation_data(trainer, pl_module, reader, observation)
                if trainer.sanity_checking:
                    return
                self._selection.checks += 1
                self.report, scalars = self._check(trainer, reader, team, is_fitting)
        except Exception as error:
            if not (is_fitting and self._train_is_checked):  # no training is lost by stopping here
                raise
            self.report = None
            self._publisher.log_failure(trainer, pl_module, self._expected_tags(), error)
        else:
            self._publisher.log(pl_module, scalars)
            self._publisher.publish(trainer, self.report)
        self._steps = 0

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.report is not None:
            with isolated():
                self._publisher.draw(trainer, self.report)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self.report is not None:
            self._publisher.say(trainer, str(self.report))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._reader = self._observation = None

    @contextmanager
    def _isolated(self, trainer: Any) -> Iterator[None]:
        is_double = trainer.precision == "64-true"
        try:
            with (
                isolated(derive_seed(self._assessor.seed)),
                trainer.precision_plugin.forward_context() if is_double else nullcontext(),
            ):
                yield
        except StopIteration as error:  # Lightning would take it for the end of the data
            raise RuntimeError("A dataset or adapter raised StopIteration.") from error

    def _copy(self, trainer: Any, module: Any) -> Reader:
        is_full = trainer.precision in ("32-true", "64-true")
        return Reader(
            module, self._predict, Reader.FULL_PRECISION if is_full else trainer.precision_plugin.forward_context
        )

    def _check_training_data(self, trainer: Any, module: Any) -> None:
        assert self._start is not None
        match_start(module, self._start)
        if (train := self._sources.peek(trainer)) is not None:
            reader = self._copy(trainer, module)
            try:
                task = self._assessor.check_first_batch(reader, train, self._start, module)
            except ValueError as error:
                if not self._val_is_checked:
                    raise
                hint = "If training batches differ from validation batches, pass plain examples as train_data."
                raise ValueError(f"In the training data: {error}\n{hint}") from error
            if self._certify and not train.flaws:
                self._norm_certificate(reader, train[:32])
            sizes = (
                f"{len(train):,} training examples"
                if train.identities is not None
                else "training examples to be counted"
            )
            sizes += "".join(
                f", {len(val):,} validation examples"
                for val in self._peek_validation(trainer)
                if val.identities is not None
            )
            self._publisher.say(trainer, f"RademacherCallback: {task}; {sizes}.")
        self._train_is_checked = True

    def _peek_validation(self, trainer: Any) -> list[Examples]:
        loaders = range(len(flatten(trainer.val_dataloaders)))
        return [val for number in loaders if (val := self._sources.peek(trainer, number)) is not None]

    def _check_validation_data(
        self, trainer: Any, module: Any, reader: Reader, observation: Observation | None
    ) -> None:
        if observation is not None:
            observation.check(reader)
        for val in self._peek_validation(trainer):
            self._assessor.check_first_batch(
                reader, val, self._start or (snapshot(module) if trainer.sanity_checking else None), module
            )
        self._val_is_checked = True
        shown = [
            c._publisher for c in trainer.callbacks if isinstance(c, RademacherCallback) and c._publisher.with_dashboard
        ]
        for writer in self._publisher.writers(trainer):
            writer.add_custom_scalars(tensorboard_page.layout(publisher.prefix for publisher in shown))

    def _check(self, trainer: Any, reader: Reader, team: Team, is_fitting: bool) -> tuple[Report, dict[str, float]]:
        assessor = self._assessor
        with team.together():
            train, (val, *others) = self._sources.train(trainer, team), self._sources.validation(trainer, team)
            if val is None:
                raise ValueError("The first validation loader gave no batch.")
            if assessor.task is None or team.size > 1:
                assessor.task = next(task for task in team.gather(assessor.task) if task is not None)
            for buffer in reader.model.buffers() if team.size > 1 else ():  # each rank has its own running statistics
                if buffer.is_floating_point():
                    buffer.copy_(team.sum(buffer if team.rank == 0 else torch.zeros_like(buffer)))
        batch_size = (train or val).batch_size
        steps = max(team.gather(self._steps)) * trainer.world_size if is_fitting else len(train or val) / batch_size
        work = Work(math.inf if self._budget == math.inf else self._budget * steps, batch_size)
        report = assessor.assess(reader, self._start, train, val, work, team)
        log_candidates = self._selection.log_candidates() + math.log(self._candidates)
        with team.together():
            assessor.add_holdout(report, self._sources.flaws(0, train, val), log_candidates)
            if self._certify and train is not None:
                try:
                    report.bounds["certified/norm_error"] = self._norm_certificate(reader, train)
                except ValueError as error:
                    report.withheld["certified/norm_error"] = str(error)
            scalars = report.scalars()
            for number, other in enumerate(others, 1):
                if other is not None:
                    cost = measure_cost(reader, other)
                    extra = Report(report.task, measure_risk(reader, assessor.task, other, cost, team))
                    assessor.add_holdout(extra, self._sources.flaws(number, train, other), log_candidates)
                    scalars |= {f"{tag}/dataloader_idx_{number}": value for tag, value in extra.scalars().items()}
        return report, scalars

    def _norm_certificate(self, reader: Reader, train: Examples) -> Bound:
        independent = self._start_independent
        return certify_by_norms(
            reader.model,
            train,
            start=self._start if independent else None,
            start_independent=independent,
            delta=self._assessor.delta,
            predict=self._predict,
        )

    def _expected_tags(self) -> list[str]:
        """What a first check would have logged, so that monitors find their tags even if it fails."""
        tags = ["risk/train", "risk/val", "bound/certified/holdout_loss"]
        tags += ["bound/certified/holdout_error"] * bool(self._assessor.task and self._assessor.task.classes)
        tags += ["bound/certified/norm_error"] * self._certify
        return tags + [
            f"{kind}/{name}" for name in self._assessor.classes for kind in ("bound/estimated", "rademacher")
        ]


def _team(trainer: Any) -> Team:
    # With this flag a rank may skip validation altogether, and the others would wait for it.
    owners = (trainer.lightning_module, trainer.datamodule)
    may_skip = any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)
    if trainer.world_size == 1 or may_skip:
        return SOLO
    return Team(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


def _equal(first: dict[str, Tensor] | None, second: dict[str, Tensor] | None) -> bool:
    if first is None or second is None or first.keys() != second.keys():
        return False
    return all(torch.equal(tensor, second[name].cpu()) for name, tensor in first.items())
