"""The empirical Rademacher complexity as a torchmetrics Metric."""

import copy
import uuid
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torchmetrics import Metric

from rademacher_torch.classes.protocol import FunctionClass
from rademacher_torch.data.reading import Data
from rademacher_torch.functional.complexity import as_class, check_draws, rademacher_complexity
from rademacher_torch.losses import Loss, check_loss
from rademacher_torch.pooling import Pool
from rademacher_torch.results import Estimate
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.random_state import derive_seed


def _pack(pool: Pool) -> Tensor:
    """The bits of float64 numbers as integers, which casting the owner to bfloat16 leaves alone."""
    return torch.tensor(astuple(pool), dtype=torch.float64).view(torch.int64)


def _unpack(bits: Tensor) -> Pool:
    return Pool(*bits.cpu().view(torch.float64).tolist())


def _merge(states: Tensor) -> Tensor:
    return _pack(sum(map(_unpack, states), Pool())).to(states.device)


class _Subject:
    """Holds the class and the loss unregistered, so that their weights stay out of the owner's state dict."""

    def __init__(self, cls: FunctionClass, **options: Any) -> None:
        self.cls, self.options = cls, options

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Subject":
        """A clone follows the same live model, unless that model is being copied along with the metric."""
        if id(getattr(self.cls, "model", None)) not in memo:
            return self
        return _Subject(copy.deepcopy(self.cls, memo), **self.options)


class RademacherComplexity(Metric):
    """The size-weighted mean of ``rademacher_complexity`` over batches, each with fresh signs.

    It takes that function's arguments, and torchmetrics' own. Give it batches in random order: a set that is sorted by
    class understates the complexity. A clone follows the same live model, and a pickle holds a copy of it.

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

    def __init__(
        self,
        cls: FunctionClass | nn.Module,
        *,
        loss: Loss | None = None,
        draws: int | None = None,
        seed: int = 0,
        predict: Predict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_loss(loss)
        check_draws(draws)
        self._subject = _Subject(as_class(cls), loss=loss, draws=draws, predict=predict)
        self._seed, self._batches = seed, 0
        # A MetricCollection merges metrics for good if their states are equal after one batch. Older versions
        # compare only the first state.
        self.add_state("identity", torch.tensor(list(uuid.uuid4().bytes)), dist_reduce_fx="max")
        self.add_state("pool", _pack(Pool()), dist_reduce_fx=_merge)

    def update(self, x: Data, y: Any = None, signs: Any = None) -> None:
        """Measures one batch. With ``y``, the complexity is that of the loss class."""
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        seed = derive_seed(self._seed, rank, self._batches) if rank or self._batches else self._seed
        estimate = rademacher_complexity(self._subject.cls, x, y, signs=signs, seed=seed, **self._subject.options)
        self.pool = _pack(_unpack(self.pool) + Pool.of(estimate)).to(self.pool.device)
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
        if not getattr(self, "_in_forward", False):
            self._batches = 0

    def compute(self) -> Tensor:
        pool = _unpack(self.pool)
        return torch.tensor(pool.estimate().value if pool.examples else float("nan"), device=self.pool.device)

    def estimate(self) -> Estimate:
        """The value with its standard error and sample sizes, over all ranks. Pass this to ``generalization_bound``."""
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            return _unpack(self.pool).estimate()

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plots one result of ``compute`` or several. Returns the Matplotlib figure and axes."""
        return self._plot(val, ax)
