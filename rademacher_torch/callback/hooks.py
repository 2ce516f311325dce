"""The callback's hooks: when each thing happens, and what a checkpoint stores."""

import copy
import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import pytorch_lightning
import torch
from lightning import pytorch as lightning_pytorch
from torch import Tensor

from rademacher_torch.arguments import check_count, check_positive
from rademacher_torch.callback.checker import Checker, ranks_of
from rademacher_torch.callback.observation import Observation
from rademacher_torch.callback.publishing import Publisher
from rademacher_torch.callback.selection import Selection
from rademacher_torch.callback.sources import Sources
from rademacher_torch.functional.assessment import DEFAULT_CLASSES, Assessor
from rademacher_torch.functional.ladder import Ladder
from rademacher_torch.losses import ClippedSquaredError, MarginLoss
from rademacher_torch.reporting.report import Report
from rademacher_torch.runtime.copying import check_not_sharded, is_lazy
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import copy_start, snapshot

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
        classes: dict[str, Callable[..., Any] | type] | None = None,
        *,
        start: Any = None,
        train_data: Any = None,
        predict: Callable[..., Any] | None = None,
        loss: MarginLoss | ClippedSquaredError | Callable[..., Any] | None = None,
        delta: float = 0.05,
        budget: float | None = 0.35,
        seed: int = 0,
        certify: bool = False,
        start_independent: bool = False,
        candidates: int = 1,
        prefix: str = "",
        dashboard: bool = True,
        verbose: bool = True,
    ) -> None:
        self.report: Report | None = None
        self._checker = Checker(
            Assessor(DEFAULT_CLASSES if classes is None else classes, loss, delta, seed),
            Sources(train_data, seed),
            predict,
            math.inf if budget is None else check_positive("budget", budget, or_zero=True),
            certify,
            None if start is None else copy_start(start),
            start_independent,
        )
        self._publisher = Publisher(prefix and f"{prefix.rstrip('/')}/", dashboard, verbose)
        self._start_was_given, self._candidates = start is not None, check_count("candidates", candidates)
        self._selection = Selection()
        self._steps = 0  # of training, since the last check
        self._train_is_checked = self._val_is_checked = self._has_just_resumed = False
        self._fitted: weakref.ref[Any] | None = None  # another module has another start
        self._replica: ModelReplica | None = None
        self._observation: Observation | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fitted": None, "_replica": None, "_observation": None}

    @property
    def state_key(self) -> str:
        return f"RademacherCallback({self._publisher.prefix})"

    def state_dict(self) -> dict[str, Any]:
        checker = self._checker
        return {
            "version": STATE_VERSION,
            "start": checker.start,
            "start_independent": checker.start_independent,
            "start_gap": checker.assessor.start_gap,
            "ladders": {name: ladder.state_dict() for name, ladder in checker.assessor.ladders.items()},
            "signatures": checker.assessor.signatures,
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
        checker = self._checker
        if not self._start_was_given or _equal(checker.start, state_dict["start"]):
            checker.start, checker.assessor.start_gap = state_dict["start"], state_dict["start_gap"]
            checker.assessor.ladders = {name: Ladder.from_state(part) for name, part in state_dict["ladders"].items()}
            checker.assessor.signatures = state_dict["signatures"]
            checker.start_independent &= self._start_was_given or state_dict["start_independent"]
        if state_dict["selection"]["checks"] >= self._selection.checks:  # shares of delta are never spent twice
            self._selection = Selection(**copy.deepcopy(state_dict["selection"]))
        self._steps = state_dict["steps"]
        self._publisher.scalars = dict(state_dict["scalars"])
        self._publisher.batch_steps = dict(state_dict["batch_steps"])
        self._has_just_resumed = True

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
        checker, is_fit = self._checker, stage == "fit"
        checker.sources.begin_run(is_fit)
        checker.assessor.task, self._publisher.scalars = None, {}
        self._train_is_checked = self._val_is_checked = False
        if is_fit:
            if self._fitted is not None and self._fitted() is not pl_module and not self._start_was_given:
                checker.start, checker.assessor.start_gap, checker.assessor.ladders = None, None, {}
            self._fitted = weakref.ref(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.enable_validation:
            text = "there is no validation, so nothing will be logged. Define validation_step and pass a loader."
            self._publisher.warn_once(trainer, "no validation", text)
        if self._checker.start is None and trainer.global_step > 0:  # resumed from a run without this callback
            self._checker.start_independent = False
            self._selection.checks = max(self._selection.checks, trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not trainer.enable_validation:
            return
        self._steps, self._has_just_resumed = self._steps + 1, False
        self._selection.watch([config.scheduler for config in trainer.lr_scheduler_configs])
        self._checker.sources.note_train_batch(trainer, batch)
        if not self._train_is_checked and not is_lazy(pl_module):
            with self._checker.isolated(trainer):
                self._publisher.say(trainer, f"RademacherCallback: {self._checker.check_training_data(trainer)}")
            self._train_is_checked = True

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._checker.start is None and trainer.enable_validation:  # lazy layers have weights by now
            self._checker.start = snapshot(pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._checker.sources.end_train_epoch()

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._checker.sources.begin_validation()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._checker.sources.note_val_batch(trainer, batch, dataloader_idx)
        if not self._val_is_checked and self._observation is None and self._checker.predict is None:
            self._observation = Observation(pl_module, batch)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == dataloader_idx == 0:  # averaged weights may be swapped out before the epoch's end
            with self._checker.isolated(trainer), suppress(Exception):  # it would fail again there, and be reported
                self._replica = self._checker.copy(trainer)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        is_fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_fitting and self._has_just_resumed and self._steps == 0 and self._publisher.scalars:
            self._publisher.log(pl_module, self._publisher.scalars)  # Lightning repeats the round that it saved after
            self._replica = self._observation = None
            return
        try:
            with self._checker.isolated(trainer):
                replica = self._checked_copy(trainer)
                if trainer.sanity_checking:
                    return
                self._selection.checks += 1
                log_candidates = self._selection.log_candidates() + math.log(self._candidates)
                steps = self._steps if is_fitting else None
                self.report, scalars = self._checker.assess(trainer, replica, steps, log_candidates)
        except Exception as error:
            if not is_fitting:  # no training is lost by stopping here
                raise
            self.report = None
            self._publisher.log_failure(trainer, pl_module, self._checker.expected_tags(), error)
        else:
            self._publisher.log(pl_module, scalars)
            self._publisher.publish(trainer, self.report)
        self._steps = 0

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.report is not None:
            self._publisher.draw(trainer, self.report)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self.report is not None:
            self._publisher.say(trainer, str(self.report))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._replica = self._observation = None

    def _checked_copy(self, trainer: Any) -> ModelReplica:
        """This round's weights. Up to the first real round, it checks how they are read and lays out the page."""
        replica, observation, self._replica, self._observation = self._replica, self._observation, None, None
        with ranks_of(trainer).propagate_errors():
            replica = replica or self._checker.copy(trainer)
            if not self._val_is_checked:
                self._checker.check_validation_data(trainer, replica, observation)
        if not self._val_is_checked:
            everyone = [each._publisher for each in trainer.callbacks if isinstance(each, RademacherCallback)]
            self._publisher.lay_out(trainer, everyone)
            self._val_is_checked = not trainer.sanity_checking  # averaged weights differ only after training
        return replica


def _equal(first: dict[str, Tensor] | None, second: dict[str, Tensor] | None) -> bool:
    if first is None or second is None or first.keys() != second.keys():
        return False
    return all(torch.equal(tensor, second[name].cpu()) for name, tensor in first.items())
