"""What a class of functions must provide."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from rademacher_torch.data.batches import describe
from rademacher_torch.data.examples import Examples
from rademacher_torch.losses import Loss
from rademacher_torch.results import Method, Subject
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.validators import check_finite


@dataclass(frozen=True)
class Sample:
    """The examples on which a class is measured.

    Attributes:
        examples: In batches. ``x`` and ``y`` give them all at once.
        supervised: Whether the loss class is wanted, and not the class itself.
        loss: The user's loss; None asks for the class's default.
        predict: The user's adapter, if there is one.
        seed: For any search that the class runs.
    """

    examples: Examples
    supervised: bool = False
    loss: Loss | None = None
    predict: Predict | None = None
    seed: int = 0

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def _columns(self) -> tuple[Any, Any]:
        batch, *rest = self.examples.batches(len(self))
        if isinstance(batch, (tuple, list)) and len(batch) == 1 and isinstance(batch[0], Tensor):
            batch = batch[0]
        is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2 and not isinstance(batch[0], str)
        if rest or (self.supervised and not is_pair):
            raise ValueError(
                f"This class needs inputs x of one shape, and targets y for a loss. Got {describe(batch)}."
            )
        x, y = batch if is_pair else (batch, None)
        check_finite(x)
        return x, y

    @property
    def x(self) -> Any:
        return self._columns[0]

    @property
    def y(self) -> Any:
        return self._columns[1]


@dataclass(frozen=True)
class Restriction:
    """A class on one sample of m examples.

    Attributes:
        suprema: From signs (draws, m) to ``sup_f (1/m) sum_i s_i f(x_i)`` for each draw. A loss class uses
            ``loss - 1/2`` for ``f``.
        method: ``exact`` if the suprema are, else how they were found.
        subject: What the values of ``f`` are.
        upper: A proven limit on the complexity.
        ceiling: The largest ``|f(x)|``.
        fixed_in_advance: The class does not depend on any data. Only then can it be certified.
        symmetric: ``-f`` is in the class with ``f``, so opposite signs tell nothing new.
        draws: How many draws to take by default.
        enumerate_up_to: The largest m for which all signs are tried by default.
        labels: Above 2, ``suprema`` takes random labels below this number in place of signs.
        converged: Whether every search so far has converged.
    """

    suprema: Callable[[Tensor], Tensor]
    method: Method = "exact"
    subject: Subject = "scores"
    upper: float = math.inf
    ceiling: float = math.inf
    fixed_in_advance: bool = False
    symmetric: bool = False
    draws: int = 512
    enumerate_up_to: int = 14
    labels: int = 2
    converged: Callable[[], bool] = lambda: True


@runtime_checkable
class FunctionClass(Protocol):
    def restrict(self, sample: Sample) -> Restriction: ...
