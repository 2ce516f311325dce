"""The complexity on growing random samples."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from rademacher_torch.arguments import check_count
from rademacher_torch.classes.finite import FiniteClass
from rademacher_torch.classes.protocol import FunctionClass, Sample
from rademacher_torch.data.reading import Data
from rademacher_torch.functional.complexity import as_class, estimate, read_inputs
from rademacher_torch.losses import Loss
from rademacher_torch.results import Curve
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.random_state import derive_seed, isolated, seeded

_GROWTH = 4
_LEAST_LAST_GROWTH = 1.5


def sample_sizes(smallest: int, n: int) -> list[int]:
    """From ``smallest`` up to ``n``. Each sample is the first rows of one random order.

    >>> sample_sizes(128, 50_000)
    [128, 512, 2048, 8192, 32768, 50000]
    """
    sizes = []
    size = smallest
    while _LEAST_LAST_GROWTH * size <= n:
        sizes.append(size)
        size *= _GROWTH
    return [*sizes, n]


def complexity_curve(
    cls: FunctionClass | nn.Module,
    x: Data,
    y: Any = None,
    *,
    sizes: Iterable[int] | None = None,
    loss: Loss | None = None,
    draws: int | None = None,
    seed: int = 0,
    predict: Predict | None = None,
    progress: bool = True,
) -> Curve:
    """``rademacher_complexity`` on random samples of growing size: by default from a batch up to all of ``x``.

    Args:
        cls, y, loss, draws, seed, predict: As for ``rademacher_complexity``.
        sizes: The numbers of examples.
        progress: Show a progress bar.
    """
    cls = as_class(cls)
    curve = Curve()
    if isinstance(cls, FiniteClass) and cls.values is not None:
        raise ValueError("FiniteClass.from_values describes one sample. For a curve, build the class from callables.")
    with isolated(derive_seed(seed)):
        examples = read_inputs(cls, x, y, loss is not None, shuffle=seeded(seed, 1))
        n = len(examples)
        if sizes is None:
            sizes = sample_sizes(min(examples.batch_size, max(2, n // 16)), n)
        sizes = sorted({check_count("each of sizes", size) for size in sizes})
        if not sizes or sizes[-1] > n:
            raise ValueError(f"sizes must hold numbers from 1 to the {n} examples given, got {sizes}.")
        for size in tqdm(sizes, "Complexity curve", unit="sample", disable=not progress):
            sample = Sample(examples[:size], y is not None or loss is not None, loss, predict, derive_seed(seed, size))
            curve.append(estimate(cls, sample, draws))
    return curve
