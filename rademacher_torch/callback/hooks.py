"""Translates Lightning's hooks into the calls of a ``Monitor``."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from rademacher_torch.callback import lightning_host, metrics
from rademacher_torch.callback.namespaces import Callback
from rademacher_torch.evaluation import Evaluation
from rademacher_torch.losses import ClippedSquaredError, MarginLoss
from rademacher_torch.monitor import Monitor
from rademacher_torch.reporting.report import Position, Report
from rademacher_torch.reporting.text import escaped
from rademacher_torch.runtime.host import Stage
from rademacher_torch.settings import DEFAULT_BUDGET, DEFAULT_MEMORY, Settings
from rademacher_torch.state import migrated

_SHARDING = ("FSDP", "DeepSpeed", "ModelParallel")
_UNREADABLE_HISTORY = 10**6  # steps and epochs, which makes any certificate vacuous


class RademacherCallback(Callback):
    """Logs complexities, estimated bounds and certificates at every validation. Training is left bit for bit as it was.

    Args:
        classes: Callables of ``(model, start)`` by name. The defaults are ``optimizer`` and ``fitted``.
        start: The state dict from before training. The default is the weights at the start of the first fit.
        train_data: A DataLoader, a Dataset or a pair ``(x, y)``. The default is the batches that training sees.
        predict: ``predict(model, batch) -> (outputs, targets)``, called with a private copy of the module. The
            default is what the step hands to its loss.
        loss: A loss in [0, 1]. The default suits the loss that the step calls.
        delta: The probability with which each bound may fail.
        budget: The work of the checks, as a share of the run's own. None fits everything to convergence.
        seed: Of the random signs and samples.
        certify: Also log ``bound/certified/norm_error``, for the models that ``certify`` covers.
        start_independent: Your statement that the start was chosen without the training examples.
        candidates: The number of runs among which the validation set will choose.
        prefix: Put before every tag. Two callbacks need different ones.
        dashboard: Write the chart layout, text panel and figures to TensorBoard.
        verbose: Print the inferred task at the start, and the reports at the end.
        rows_recur: Your statement that equal rows are separate draws, as in data with few distinct values.
        memory: The most bytes of examples that are kept, on the host.

    Attributes:
        report: The latest ``Report`` on validation data. None if that check failed.
        test_report: That of the latest ``trainer.test``.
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
        budget: float | None = DEFAULT_BUDGET,
        seed: int = 0,
        certify: bool = False,
        start_independent: bool = False,
        candidates: int = 1,
        prefix: str = "",
        dashboard: bool = True,
        verbose: bool = True,
        rows_recur: bool = False,
        memory: int = DEFAULT_MEMORY,
    ) -> None:
        self._settings = Settings(
            classes=classes,
            start=start,
            train_data=train_data,
            predict=predict,
            loss=loss,
            delta=delta,
            budget=budget,
            seed=seed,
            certify=certify,
            start_independent=start_independent,
            candidates=candidates,
            prefix=prefix,
            dashboard=dashboard,
            verbose=verbose,
            rows_recur=rows_recur,
            memory=memory,
        )
        self.report: Report | None = None
        self.test_report: Report | None = None
        self._monitor: Monitor | None = None
        self._stored: dict[str, Any] | None = None  # state that came before there was a model
        self._run = _Run()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_monitor": None, "_stored": self.state_dict() or None, "_run": _Run()}

    @property
    def state_key(self) -> str:
        return f"RademacherCallback({self._settings.prefix})"

    def state_dict(self) -> dict[str, Any]:
        if self._monitor is None:
            return self._stored or {}
        is_current = self.report is not None and self._monitor.is_current()
        return self._monitor.state_dict() | {"scalars": self.report.scalars() if self.report and is_current else {}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = migrated(state_dict)
        if self._monitor is None:
            self._stored = state
            return
        self._monitor.load_state_dict(state)
        self._run.has_state = True
        self._run.resumed_scalars = state.get("scalars", {})

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = type(trainer.strategy).__name__
        if any(name in strategy for name in _SHARDING):
            raise ValueError(
                f"{strategy} shards the model, and the estimates need a whole copy of the weights. Train with DDP, "
                "or load a consolidated checkpoint and call generalization_report on it."
            )
        if self._monitor is None:
            self._monitor = Monitor(pl_module, **vars(self._settings))
            self._monitor.publisher.name = "RademacherCallback"
            if self._stored is not None:
                self._monitor.load_state_dict(self._stored)
                self._stored = None
        self._monitor.begin_run(lightning_host.host_of(trainer), is_training=stage == "fit", model=pl_module)
        self._run = _Run()
        if stage == "fit":
            self._run.guard = metrics.BeforeCheckpoints(self._before_checkpoints)
            self._run.guard.join(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run.guard is not None:
            self._run.guard.leave(trainer)
        if self._monitor is not None and self._run.guard is not None:
            self._monitor.end_training()
        self._run = _Run()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._run.is_chosen = lightning_host.was_chosen_by_validation(checkpoint, trainer.ckpt_path)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            self.monitor.begin_anew_if_other_model()
        self._connect(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitor = self.monitor
        self._run.is_watching = trainer.enable_validation or self._settings.certify
        if not self._run.is_watching:
            text = "there is no validation, so nothing will be logged. Define validation_step and pass a loader."
            monitor.publisher.warn(text)
        if trainer.global_step > 0 and not self._run.has_state and not monitor.state.progress.batches:
            monitor.pay_for_unknown_history(trainer.global_step, 0)
        if self._run.is_chosen:
            monitor.state.accountant.stop_early()
        monitor.watcher.only_records = not self._run.is_watching
        monitor.replicator.host.schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        monitor.watcher.log.follow(trainer.optimizers)
        monitor.watcher.log.clip = lightning_host.gradient_clipping(trainer)
        if pl_module.automatic_optimization:
            monitor.watcher.log.step = lightning_host.LightningStep.of(pl_module, "training_step")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        run = self._run
        monitor = self.monitor
        if not run.has_trained:
            monitor.state.accountant.plan(lightning_host.planned_checks(trainer, batch_idx))
        if run.epoch != trainer.current_epoch:
            run.epoch = trainer.current_epoch
            has_train_data = self._settings.train_data is not None
            monitor.watcher.begin_pass(lightning_host.training_loader(trainer, has_train_data or not run.is_watching))
        monitor.watcher.add(batch)
        if not run.has_trained and monitor.watcher.reading is not None:
            self._say(trainer, f"RademacherCallback: {monitor.watcher.reading.task}.")
        run.has_trained = True
        run.step = lightning_host.logged_step(trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.monitor.watcher.take_start()  # lazy layers have weights by now

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "validation")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run.evaluation is not None:
            self._run.evaluation.add(batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._run.evaluation is not None:
            self._run.evaluation.advance(dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        evaluation, run.evaluation = run.evaluation, None
        if evaluation is None:
            metrics.update_monitored(trainer, self._settings.prefix, run.resumed_scalars, run.tags)
        elif trainer.sanity_checking:
            self.monitor.rehearse(evaluation)
        elif trainer.state.fn == "fit":
            is_final = lightning_host.is_last_step(trainer)
            self._check(trainer, lambda: self.monitor.conclude(evaluation, is_scheduled=True, is_final=is_final))
        else:  # no training is lost if this raises
            self.report = self.monitor.conclude(evaluation, is_scheduled=False, is_final=True)
            self._log_outside_fit(trainer, self.report)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "test")

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        evaluation, self._run.evaluation = self._run.evaluation, None
        self.test_report = None
        if evaluation is None:
            return
        try:
            self.test_report = self.monitor.conclude_test(evaluation)
        except Exception as error:  # the user's own test results must not be lost
            self.monitor.publisher.warn(f"the test set gets no certificate. {type(error).__name__}: {error}")
        else:
            self._log_outside_fit(trainer, self.test_report)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.test_report is not None:
            self._say(trainer, str(self.test_report))

    @property
    def monitor(self) -> Monitor:
        assert self._monitor is not None, "Lightning calls setup first"
        return self._monitor

    def _connect(self, trainer: Trainer) -> None:
        metrics.connect(self.monitor.publisher, trainer)
        everyone = (
            each._settings for each in getattr(trainer, "callbacks", ()) if isinstance(each, RademacherCallback)
        )
        self.monitor.publisher.lay_out([settings.prefix for settings in everyone if settings.dashboard])

    def _begin(self, trainer: Trainer, stage: Stage) -> None:
        run = self._run
        monitor = self.monitor
        if trainer.state.fn != "fit":
            self._connect(trainer)
            self._account_for_the_checkpoint(trainer)
        elif not trainer.sanity_checking:
            if run.resumed_scalars and not run.has_trained:  # Lightning repeats the round that it saved after
                return
            monitor.state.position = Position(trainer.global_step, trainer.current_epoch)
        monitor.watcher.note_weights()
        infos = lightning_host.held_out_infos(trainer, stage)
        run.evaluation = monitor.begin_evaluation(stage, infos, is_rehearsal=trainer.sanity_checking)

    def _account_for_the_checkpoint(self, trainer: Trainer) -> None:
        """It may hold the weights alone, or lack this callback. Lightning 2.4 restores callbacks only for a fit."""
        if trainer.ckpt_path is None or self._run.has_state:
            return
        checkpoint: dict[str, Any] = {}
        with suppress(Exception):
            checkpoint = trainer.strategy.load_checkpoint(trainer.ckpt_path)
        if state := checkpoint.get("callbacks", {}).get(self.state_key):
            self.load_state_dict(state)
        elif not self.monitor.knows_weights():
            steps = checkpoint.get("global_step", _UNREADABLE_HISTORY)
            epochs = checkpoint.get("epoch", _UNREADABLE_HISTORY)
            if "global_step" in checkpoint:
                self.monitor.state.position = Position(steps, epochs)
            self.monitor.pay_for_unknown_history(steps, epochs)

    def _check(self, trainer: Trainer, check: Callable[[], Report | None]) -> None:
        """During a fit, an error in a check costs that check alone."""
        monitor = self.monitor
        run = self._run
        try:
            self.report = check()
        except Exception as error:
            self.report = None
            text = f"this check failed, so it has no bounds. Training goes on. {type(error).__name__}: {error}"
            monitor.publisher.warn(text)
            monitor.publisher.write_text("explanation", escaped(f"RademacherCallback: {text}"), run.step)
            run.tags |= {"bound/certified/holdout_loss"}
        scalars = {} if self.report is None else self.report.scalars()
        metrics.update_monitored(trainer, self._settings.prefix, scalars, run.tags)
        run.is_stale = False
        if self.report is not None:
            monitor.publisher.publish(self.report, run.step, monitor.state.batch_steps)

    def _before_checkpoints(self, trainer: Trainer, moment: str) -> None:
        """Keeps the certificates that a checkpoint could be named by, and the closing report, true to the weights."""
        run = self._run
        monitor = self.monitor
        if trainer.sanity_checking or not run.has_trained:
            return
        if moment == "batch":
            monitor.state.position = Position(trainer.global_step, trainer.current_epoch)
            self._withdraw_certificates(trainer)
        elif moment == "epoch":
            monitor.watcher.end_pass()
            monitor.state.trained.synchronize(monitor.replicator.host.ranks)
            if run.is_watching and not trainer.enable_validation:
                self._check(trainer, monitor.check_training_alone)
        if moment == "fit":
            self._close(trainer)
        elif (
            moment != "batch" and not monitor.state.has_trained_since_check and self._certified_for_checkpoints(trainer)
        ):
            self._check(trainer, lambda: monitor.recheck(is_final=False))

    def _certified_for_checkpoints(self, trainer: Trainer) -> set[str]:
        certified = f"{self._settings.prefix}bound/"
        return {tag for tag in metrics.monitored_tags(trainer, by_checkpoints=True) if tag.startswith(certified)}

    def _withdraw_certificates(self, trainer: Trainer) -> None:
        if not self._run.is_stale:
            self._run.is_stale = True
            stale = self._certified_for_checkpoints(trainer) & trainer.callback_metrics.keys()
            trainer.callback_metrics.update({tag: trainer.callback_metrics[tag].new_ones(()) for tag in stale})

    def _close(self, trainer: Trainer) -> None:
        monitor = self.monitor
        if trainer.should_stop:
            monitor.state.accountant.stop_early()
        monitor.watcher.note_weights()
        if self.report is not None:
            self._check(trainer, lambda: monitor.recheck(is_final=True))
        if self.report is not None:
            monitor.publisher.draw(self.report, self._run.step)
            self._say(trainer, str(self.report))

    def _log_outside_fit(self, trainer: Trainer, report: Report) -> None:
        monitor = self.monitor
        step = lightning_host.logged_step(trainer)
        monitor.publisher.publish(report, step, monitor.state.batch_steps, has_scalars=False)
        metrics.log_through_module(trainer.lightning_module, self._settings.prefix, report.scalars())

    def _say(self, trainer: Trainer, text: str) -> None:
        if self._settings.verbose and trainer.is_global_zero:
            trainer.print(text)


@dataclass
class _Run:
    """What lasts for one call of ``fit``, ``validate`` or ``test``.

    Attributes:
        is_watching: There will be checks. Otherwise the training rows are only recorded, for a later test.
        has_state: The checkpoint held this callback's state, with ``resumed_scalars`` if they were of its weights.
        is_chosen: The validation set chose that checkpoint.
        step: Where Lightning logs the latest training batch.
        tags: Those in ``callback_metrics``.
        is_stale: Training has gone on since they were set.
    """

    evaluation: Evaluation | None = None
    guard: metrics.BeforeCheckpoints | None = None
    is_watching: bool = True
    has_state: bool = False
    is_chosen: bool = False
    resumed_scalars: dict[str, float] = field(default_factory=dict)
    has_trained: bool = False
    epoch: int | None = None
    step: int = 0
    tags: set[str] = field(default_factory=set)
    is_stale: bool = False
