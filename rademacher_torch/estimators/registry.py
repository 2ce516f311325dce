"""Which estimators measure which class, and the order in which they spend the budget."""

from collections.abc import Mapping

from rademacher_torch.classes.model import ModelClass
from rademacher_torch.classes.optimizer import OptimizerClass
from rademacher_torch.data.examples import Examples
from rademacher_torch.estimators.fitted import FittedEstimator
from rademacher_torch.estimators.linearized import LinearizedEstimator
from rademacher_torch.estimators.memorization import MemorizationEstimator
from rademacher_torch.estimators.optimizer import OptimizerEstimator
from rademacher_torch.estimators.per_batch import PerBatchEstimator
from rademacher_torch.estimators.protocol import Estimator
from rademacher_torch.functional.complexity import as_class
from rademacher_torch.linearized import LinearizedClass
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.start import unfreeze
from rademacher_torch.runtime.task import Task
from rademacher_torch.runtime.validators import first_batch
from rademacher_torch.runtime.weights import Weights, has_diverged
from rademacher_torch.settings import ClassMaker

_DEFAULT_CLASSES: Mapping[str, ClassMaker] = {"optimizer": OptimizerClass, "fitted": ModelClass.around}

# The kind of class, its estimator, and the estimator's own name if it runs once however many such classes there are.
ESTIMATORS: tuple[tuple[type, type[Estimator], str | None], ...] = (
    (OptimizerClass, OptimizerEstimator, None),
    (LinearizedClass, LinearizedEstimator, None),
    (ModelClass, MemorizationEstimator, "memorization"),
    (ModelClass, FittedEstimator, None),
)


def estimators_for(classes: Mapping[str, object]) -> dict[str, tuple[type[Estimator], str]]:
    """By name, in order: each estimator, and the name of the class that it is given."""
    chosen: dict[str, tuple[type[Estimator], str]] = {}
    for kind, estimator, own_name in ESTIMATORS:
        for name, function_class in classes.items():
            if isinstance(function_class, kind):
                chosen.setdefault(own_name or name, (estimator, name))
    return chosen | {name: (PerBatchEstimator, name) for name in classes if name not in chosen}


def class_makers(classes: Mapping[str, ClassMaker] | None) -> Mapping[str, ClassMaker]:
    return _DEFAULT_CLASSES if classes is None else classes


def validate_classes(
    classes: Mapping[str, ClassMaker] | None,
    replica: ModelReplica,
    start: Weights | None,
    task: Task,
    examples: Examples,
) -> None:
    """Refuses, before the first step, a model or a loss that would fail later."""
    if start is None or has_diverged(replica.model):
        return
    if not replica(first_batch(examples)[0])[0].requires_grad:  # averaged weights count as trainable once they move
        unfreeze(replica.model, {name for name, _ in replica.model.named_parameters()} & start.keys())
    made = {name: as_class(make(replica.model, start)) for name, make in class_makers(classes).items()}
    for estimator, name in estimators_for(made).values():
        estimator(0).validate(made[name], replica, task, examples)
