"""The empirical Rademacher complexity as a torchmetrics Metric."""

import copy
import math
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torchmetrics import Metric

from rademacher_torch.classes.protocol import FunctionClass
from rademacher_torch.data.reading import Data
from rademacher_torch.functional.complexity import as_class, check_draws, measure
from rademacher_torch.losses import Loss, check_loss
from rademacher_torch.pooling import BatchOrder, Pool
from rademacher_torch.results import Estimate
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.advice import UnreadableError
from rademacher_torch.runtime.copying import IN_REPLICA
from rademacher_torch.runtime.random_state import derive_seed

_WANTS_INPUTS = (
    "Unlike most metrics, RademacherComplexity takes the model's inputs and not its predictions: "
    "call metric(x, y), not metric(preds, y)."
)


def _pack(numbers: Pool | BatchOrder) -> Tensor:
    """The bits of float64 numbers as integers, which casting the owner to bfloat16 leaves alone."""
    return torch.tensor(astuple(numbers), dtype=torch.float64).view(torch.int64)


def _numbers(bits: Tensor) -> list[float]:
    return bits.cpu().view(torch.float64).tolist()


def _merge_pools(states: Tensor) -> Tensor:
    return _pack(sum((Pool(*_numbers(state)) for state in states), Pool())).to(states.device)


def _merge_orders(states: Tensor) -> Tensor:
    return _pack(sum((BatchOrder(*_numbers(state)) for state in states), BatchOrder())).to(states.device)


class _Subject:
    """Holds the class and the loss unregistered, so that their weights stay out of the owner's state dict."""

    def __init__(self, cls: FunctionClass | None, **options: Any) -> None:
        self.cls = cls
        self.options = options

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Subject":
        """A clone follows the same live model, unless that model is being copied along with the metric."""
        if IN_REPLICA in memo:  # a step that runs on a replica measures nothing
            return _Subject(None)
        if id(getattr(self.cls, "model", None)) not in memo:
            return self
        return _Subject(copy.deepcopy(self.cls, memo), **self.options)


class RademacherComplexity(Metric):
    """The size-weighted mean of ``rademacher_complexity`` over batches, each with fresh signs.

    Give it the model's inputs, in random order: a set that is sorted by class understates the complexity. A clone
    follows the same live model, and a pickle holds a copy of it.

    Args:
        cls, loss, draws, seed, predict, rows_recur: As for ``rademacher_complexity``.
        kwargs: Those of any torchmetrics Metric.

    >>> from rademacher_torch import LinearClass
    >>> metric = RademacherComplexity(LinearClass(radius=1.0))
    >>> metric.update(torch.eye(4))
    >>> metric.compute()
    tensor(0.5000)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    pool: Tensor
    order: Tensor
    spurious: Tensor

    def __init__(
        self,
        cls: FunctionClass | nn.Module,
        *,
        loss: Loss | None = None,
        draws: int | None = None,
        seed: int = 0,
        predict: Predict | None = None,
        rows_recur: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_loss(loss)
        check_draws(draws)
        self._subject = _Subject(as_class(cls), loss=loss, draws=draws, predict=predict, rows_recur=rows_recur)
        self._seed = seed
        self._batches = 0
        self._seen: set[int] = set()
        self._in_forward = False
        # A MetricCollection merges metrics for good if their states are equal after one batch. Older versions
        # compare only the first state.
        self.add_state("identity", torch.tensor(list(uuid.uuid4().bytes)), dist_reduce_fx="max")
        self.add_state("pool", _pack(Pool()), dist_reduce_fx=_merge_pools)
        self.add_state("order", _pack(BatchOrder()), dist_reduce_fx=_merge_orders)
        self.add_state("spurious", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, x: Data, y: Any = None, signs: Any = None) -> None:
        """Measures one batch of inputs. With ``y``, the complexity is that of the loss class.

        Args:
            x: The inputs, or with a loss a batch that holds the targets too.
            signs: Your own sign vectors, of shape (draws, examples).
        """
        if self._subject.cls is None:
            return
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        seed = derive_seed(self._seed, rank, self._batches) if rank or self._batches else self._seed
        try:
            estimate = measure(
                self._subject.cls, x, y, signs=signs, seed=seed, seen=self._seen, **self._subject.options
            )
        except ValueError as error:
            if isinstance(error.__cause__, UnreadableError):
                raise ValueError(f"{_WANTS_INPUTS} If these are inputs: {error}") from error
            raise
        self.pool = _pack(Pool(*_numbers(self.pool)) + Pool.of(estimate)).to(self.pool.device)
        self.spurious = self.spurious + estimate.spurious
        if estimate.certifiable:
            self.order = _pack(BatchOrder(*_numbers(self.order)) + BatchOrder.of(x, y)).to(self.order.device)
        self._batches += 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """``update``, returning this batch's value."""
        self._in_forward = True  # torchmetrics resets in here, and the same signs must not come again
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._in_forward = False

    def reset(self) -> None:
        super().reset()
        if not self._in_forward:
            self._batches = 0
            self._seen = set()

    def compute(self) -> Tensor:
        """NaN if there was no batch, or if a fit did not converge, since its value could be far too low."""
        pool = Pool(*_numbers(self.pool))
        value = pool.estimate().value if pool.examples else math.nan
        if pool.unconverged:
            value = math.nan
            warnings.warn(
                "RademacherComplexity gives NaN, because a fit had not converged or OptimizerClass had no training to "
                "follow. Raise ModelClass's effort, or call estimate() for the lower limit that it reached.",
                stacklevel=2,
            )
        return torch.tensor(value, device=self.pool.device)

    def estimate(self) -> Estimate:
        """The value with its standard error and sample sizes, over all ranks. Pass this to ``generalization_bound``."""
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            estimate = Pool(*_numbers(self.pool)).estimate()
            return replace(estimate, spurious=int(self.spurious), is_sorted=BatchOrder(*_numbers(self.order)).is_sorted)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plots one result of ``compute`` or several. Returns the Matplotlib figure and axes."""
        return self._plot(val, ax)
