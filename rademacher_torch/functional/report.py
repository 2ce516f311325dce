"""One check of a model that is already trained."""

from collections.abc import Mapping

from torch import nn

from rademacher_torch.arguments import check_positive
from rademacher_torch.certificates.accountant import SingleCheck
from rademacher_torch.classes.model import ModelClass
from rademacher_torch.data.reading import Data, read_once
from rademacher_torch.linearized import LinearizedClass
from rademacher_torch.losses import Loss
from rademacher_torch.reporting.report import Report
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.budget import Budget
from rademacher_torch.runtime.copying import unwrap
from rademacher_torch.runtime.weights import Weights, match_start
from rademacher_torch.settings import DEFAULT_MEMORY, ClassMaker

_CLASSES: Mapping[str, ClassMaker] = {"fitted": ModelClass.around, "linearized": LinearizedClass}
_FLOOR = 4e11  # a few seconds


def generalization_report(
    model: nn.Module,
    train_data: Data,
    val_data: Data,
    *,
    start: Weights,
    loss: Loss | None = None,
    delta: float = 0.05,
    predict: Predict | None = None,
    classes: Mapping[str, ClassMaker] | None = None,
    budget: float | None = 4.0,
    candidates: int = 1,
    seed: int = 0,
    rows_recur: bool = False,
    memory: int = DEFAULT_MEMORY,
) -> Report:
    """Losses, estimated bounds and held-out certificates for the model's current weights.

    Args:
        model: It is copied, and never changed.
        train_data: A DataLoader, a Dataset or a pair ``(x, y)``. So is ``val_data``.
        start: The state dict from before training.
        loss: A loss in [0, 1]. The default is ``SoftError()``.
        delta: The probability with which each bound may fail.
        predict: ``predict(model, batch) -> (outputs, targets)``, for batches other than ``(x, y)``.
        classes: Callables of ``(model, start)`` by name. The defaults are ``fitted`` and ``linearized``.
        budget: The work to spend, in training epochs, and at least a few seconds' worth. None sets no limit.
        candidates: Among how many models or checkpoints this one was chosen with ``val_data``.
        seed: Of the random signs and samples.
        rows_recur: Your statement that equal rows are separate draws, as in data with few distinct values.
        memory: The most bytes of examples that are kept for the estimates.
    """
    from rademacher_torch.monitor import Monitor  # it is built on the other functions

    match_start(model, start)
    monitor = Monitor(
        unwrap(model),
        classes=_CLASSES if classes is None else classes,
        start=start,
        train_data=train_data,
        predict=predict,
        loss=loss,
        delta=delta,
        budget=None if budget is None else check_positive("budget", budget),
        seed=seed,
        candidates=candidates,
        rows_recur=rows_recur,
        memory=memory,
        verbose=False,
    )
    monitor.state.accountant = SingleCheck()
    monitor.state.budget = Budget(floor_for_checks=_FLOOR)
    report = monitor.conclude(monitor.evaluate("validation", read_once(val_data)), is_scheduled=True, is_final=True)
    monitor.publisher.warn_of_failures(report)
    return report
