"""A finite list of functions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rademacher_torch import formulas
from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.classes.products import in_working_precision, reduce_products
from rademacher_torch.classes.protocol import Restriction, Sample
from rademacher_torch.data.batches import describe
from rademacher_torch.losses import MarginLoss, SoftError, ZeroOne, per_example
from rademacher_torch.results import Subject
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_task, probe
from rademacher_torch.targets import are_distributions

_VALUES_AT_ONCE = 2**17


class FiniteClass:
    """A list of callables or modules, each mapping a batch of inputs to one row of outputs for each example.

    The supremum is exact: the largest entry of ``signs @ values.T / m``. The limit is Massart's. With targets, the
    default loss is ``ZeroOne`` for functions that return hard labels (0/1 or -1/+1), else ``SoftError``.

    Args:
        functions: The members of the class.
        independent: Your statement that the functions were chosen without the examples. Functions with parameters
            may have been trained on them, and certify nothing without it.

    >>> from rademacher_torch.functional import rademacher_complexity
    >>> pair = FiniteClass([lambda x: torch.where(x >= 1, 1, -1), lambda x: torch.where(x >= 0, 1, -1)])
    >>> rademacher_complexity(pair, torch.tensor([0.0, 1.0])).value
    0.5
    """

    def __init__(self, functions: Iterable[Callable[..., Any]], *, independent: bool = False) -> None:
        self._independent = independent
        self.functions = list(functions) if isinstance(functions, Iterable) else []
        if not self.functions or not all(map(callable, self.functions)):
            raise ValueError(
                "FiniteClass takes a non-empty list of callables. For a matrix use FiniteClass.from_values."
            )
        self.values: Tensor | None = None

    @classmethod
    def from_values(cls, values: Any) -> "FiniteClass":
        """The class whose function ``f`` gives the entry ``[f, i]`` of ``values`` on example ``i`` of one sample."""
        matrix = torch.as_tensor(values).detach().clone()
        if matrix.dim() < 2 or not matrix.numel():
            raise ValueError(f"values must have shape (functions, examples), got {tuple(matrix.shape)}.")
        instance = cls.__new__(cls)
        instance.functions = []
        instance.values = matrix
        instance._independent = False
        return instance

    @torch.no_grad()
    def restrict(self, sample: Sample) -> Restriction:
        m = len(sample)
        watch = _ParameterWatch()
        outputs, targets = self._evaluate(sample, watch)
        has_weights = watch.has_seen_one or any(
            isinstance(each, nn.Module) and each.state_dict() for each in self.functions
        )
        outputs = outputs if outputs.is_floating_point() else outputs.float()
        if not (outputs.sum().isfinite() or outputs.isfinite().all()):
            raise ValueError("A function of the class gave NaN or infinity. Remove it, or the inputs that cause it.")
        subject: Subject = "loss"
        if sample.supervised:
            values = _losses(sample, outputs, targets) - LOSS_CEILING
        elif outputs[0].numel() != m:
            raise ValueError(
                f"Each function must give one number for each example, got {tuple(outputs.shape[1:])}. "
                "For a classifier's logits, pass the labels y."
            )
        else:
            values = outputs.reshape(-1, m)
            subject = "labels" if (values[0].abs() == 1).all() and (values.abs() == 1).all() else "scores"
        values = in_working_precision(values)
        # A shift changes nothing, so the limits may be taken around any centre.
        low = values.amin(0)
        high = values.amax(0)
        middle = (low + high) / 2
        blocks = values.split(max(1, _VALUES_AT_ONCE // m))
        norms = [[torch.linalg.vector_norm(v, dim=1).max() for v in (block, block - middle)] for block in blocks]
        largest = float(torch.tensor(norms).amax(0).min())
        return Restriction(
            lambda signs: reduce_products(signs, values.T, lambda products: products.amax(1)) / m,
            subject=subject,
            upper=min(formulas.massart_bound(largest, len(values), m), float((high - low).mean()) / 2),
            ceiling=float(torch.maximum(-low, high).max()),
            fixed_in_advance=self._independent or not has_weights,
        )

    def _evaluate(self, sample: Sample, watch: "_ParameterWatch") -> tuple[Tensor, Any]:
        if self.values is not None:
            if self.values.shape[1] != len(sample):
                raise ValueError(
                    f"The values describe {self.values.shape[1]} examples and the sample has {len(sample)}. "
                    "Pass that same sample, or build the class from callables."
                )
            return self.values, sample.y if sample.supervised else None
        results = [_run(function, sample, watch) for function in self.functions]
        if any(outputs.shape != results[0][0].shape or outputs.shape[:1] != (len(sample),) for outputs, _ in results):
            found = sorted({describe(outputs) for outputs, _ in results})
            raise ValueError(f"Every function must give one row for each of the {len(sample)} examples, got {found}.")
        return torch.stack([outputs for outputs, _ in results]), results[0][1]


class _ParameterWatch(TorchFunctionMode):
    """Notices a model behind a plain function."""

    has_seen_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_one |= any(isinstance(argument, nn.Parameter) for argument in args)
        return func(*args, **(kwargs or {}))


def _run(function: Callable[..., Any], sample: Sample, watch: _ParameterWatch) -> tuple[Tensor, Any]:
    if isinstance(function, nn.Module):
        replica = ModelReplica(function, sample.predict)
        if sample.supervised:
            check_task(replica, sample.examples, sample.loss, function)
        else:
            probe(replica, sample.examples, function)
        results = [replica(batch) for batch in sample.examples.batches()]
    elif sample.predict is not None:
        with watch:
            results = [sample.predict(function, batch) for batch in sample.examples.batches()]
    else:
        x = sample.x
        with watch:
            results = [(function(x), sample.y)]
    outputs = torch.cat([torch.atleast_1d(torch.as_tensor(outputs)) for outputs, _ in results])
    return outputs, torch.cat([targets for _, targets in results]) if sample.supervised else None


def _losses(sample: Sample, outputs: Tensor, targets: Tensor) -> Tensor:
    """The loss of every function on every example, in one call."""
    count, m = outputs.shape[:2]
    outputs = outputs.flatten(0, 1).to(torch.promote_types(outputs.dtype, torch.float32))
    hard = outputs.numel() == count * m and bool(((outputs == 0) | (outputs == 1)).all() | (outputs.abs() == 1).all())
    if sample.loss is None and not hard and ((outputs >= 0) & (outputs <= 1)).all():
        raise ValueError(
            "All outputs lie in [0, 1], so they may be probabilities. Say which: "
            "loss=SoftError(from_logits=False) for probabilities, or loss=SoftError() for logits."
        )
    loss = sample.loss or (ZeroOne() if hard else SoftError())
    if isinstance(loss, MarginLoss) and loss.from_logits:
        outputs = outputs.masked_fill(outputs == 0, -1) if hard else outputs
        if len(outputs) > 1 and outputs.dim() == 2 and outputs.shape[1] > 1 and are_distributions(outputs).all():
            raise ValueError("The outputs are probabilities, where logits are expected. Pass from_logits=False.")
    repeated = targets.to(outputs.device).expand(count, *targets.shape).flatten(0, 1)
    return per_example(loss, outputs, repeated).view(count, m)
