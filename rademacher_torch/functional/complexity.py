"""The empirical Rademacher complexity of any class: draws the noise, and averages the suprema."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rademacher_torch.arguments import check_count
from rademacher_torch.classes.finite import FiniteClass
from rademacher_torch.classes.model import ModelClass
from rademacher_torch.classes.protocol import FunctionClass, Restriction, Sample
from rademacher_torch.data.batches import as_tensors, tensors
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.freshness import row_fingerprints
from rademacher_torch.data.reading import Data, from_batch, read_examples
from rademacher_torch.losses import Loss, SoftError, check_loss
from rademacher_torch.pooling import pooled
from rademacher_torch.results import Estimate
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.random_state import derive_seed, isolated, seeded
from rademacher_torch.signs import draw_signs, enumerate_signs

MOST_DRAWS = 10**7
_SIGNS_PER_BLOCK = 2**23
_ROWS_AT_ONCE = 4096
_MOST_ENUMERATED = 24  # examples


def rademacher_complexity(
    cls: FunctionClass | nn.Module,
    x: Data,
    y: Any = None,
    *,
    loss: Loss | None = None,
    draws: int | None = None,
    signs: Any = None,
    seed: int = 0,
    predict: Predict | None = None,
    rows_recur: bool = False,
) -> Estimate:
    """``E_s sup_f (1/m) sum_i s_i f(x_i)`` on the m examples of ``x``, with no absolute value and no factor 2.

    Args:
        cls: A class of functions. A bare module stands for ``ModelClass(module)``.
        x: The inputs. With a ``loss`` and no ``y``, a DataLoader, Dataset or batch that holds the targets too.
        y: Targets. With them the value is that of the loss class, whose ceiling is 1/2.
        loss: A loss in [0, 1]. The default is ``SoftError()``.
        draws: How many sign vectors to average over. By default the class decides, and tries all for a small m.
        signs: Your own sign vectors, of shape (draws, m).
        seed: Of the signs and of any search.
        predict: ``predict(model, batch) -> (outputs, targets)``, for batches other than ``(x, y)``.
        rows_recur: Your statement that equal rows are separate draws. Otherwise a certificate pays for repeats.
    """
    return measure(as_class(cls), x, y, loss, draws, signs, seed, predict, rows_recur, seen=set())


def measure(
    cls: FunctionClass,
    x: Data,
    y: Any,
    loss: Loss | None,
    draws: int | None,
    signs: Any,
    seed: int,
    predict: Predict | None,
    rows_recur: bool,
    seen: set[int],
) -> Estimate:
    """``seen`` holds the fingerprints of earlier batches, and gains this one's."""
    with isolated(derive_seed(seed)):
        examples = read_inputs(cls, x, y, loss is not None)
        found = estimate(cls, Sample(examples, y is not None or loss is not None, loss, predict, seed), draws, signs)
        if not found.certifiable or found.subject == "scores":
            return found
        spurious = _unlabelled(examples, loss) if found.subject == "loss" else 0
        rows = None if rows_recur or x is None else row_fingerprints(examples)
        if rows is not None:
            spurious += len(rows) + len(seen)
            seen.update(rows.tolist())
            spurious -= len(seen)
    return replace(found, spurious=min(spurious, found.examples))


def _unlabelled(examples: Examples, loss: Loss | None) -> int:
    """Such a row has the loss 0 in every member of a class."""
    ignore_index = getattr(loss or SoftError(), "ignore_index", None)
    count = 0
    for batch in examples.batches(_ROWS_AT_ONCE) if ignore_index is not None else ():
        targets = tensors(batch)[-1]
        count += int(((targets == ignore_index) | (targets != targets)).reshape(len(targets), -1).all(1).sum())
    return count


def expected_complexity(
    cls: FunctionClass | nn.Module,
    sample: Callable[[int], Data],
    m: int,
    *,
    samples: int = 32,
    seed: int = 0,
    **options: Any,
) -> Estimate:
    """``R_m``: the empirical complexity averaged over fresh samples. Its ``stderr`` covers their variation too.

    Args:
        cls: As for ``rademacher_complexity``.
        sample: Draws ``m`` examples with the global generators, which are seeded here and restored afterwards.
        samples: How many samples to average over.
        seed: Of the samples and the signs.
        options: As for ``rademacher_complexity``. With a ``loss``, ``sample`` returns a pair ``(x, y)``.
    """
    cls = as_class(cls)
    m = check_count("m", m)
    estimates = []
    for number in range(check_count("samples", samples, 2)):
        with isolated(derive_seed(seed, 1, number)):
            estimates.append(rademacher_complexity(cls, sample(m), seed=derive_seed(seed, 2, number), **options))
    values = torch.tensor([each.value for each in estimates], dtype=torch.float64)
    spurious = sum(each.spurious for each in estimates)
    return replace(pooled(estimates), spurious=spurious, stderr=standard_error(values, math.inf, m))


def as_class(cls: FunctionClass | nn.Module) -> FunctionClass:
    if isinstance(cls, FunctionClass) and not isinstance(cls, type):
        return cls
    if isinstance(cls, nn.Module):
        return ModelClass(cls)
    raise TypeError(
        "Expected a module, FiniteClass, LinearClass, ModelClass, OptimizerClass, LinearizedClass or an object with "
        f"restrict(sample), got {cls!r}."
    )


def read_inputs(
    cls: FunctionClass, x: Data, y: Any, has_targets: bool, shuffle: torch.Generator | None = None
) -> Examples:
    if x is None and isinstance(cls, FiniteClass) and cls.values is not None:
        x = torch.arange(cls.values.shape[1])
    if hasattr(x, "columns") and not has_targets:
        x = as_tensors(x)
    if isinstance(x, list) and x and all(isinstance(row, Tensor) and row.shape == x[0].shape for row in x):
        is_pair = y is None and has_targets
        x = x if is_pair else torch.stack(x)
    return read_examples(x, shuffle=shuffle) if y is None else from_batch((x, y), shuffle)


def estimate(cls: FunctionClass, sample: Sample, draws: int | None = None, signs: Any = None) -> Estimate:
    """Call it under ``isolated``."""
    check_loss(sample.loss)
    draws = check_draws(draws)
    m = len(sample)
    given = None if signs is None else _checked_signs(signs, m, draws)
    restriction = cls.restrict(sample)
    if given is not None and restriction.labels > 2:
        raise ValueError(
            f"A model with {restriction.labels} classes is measured on random labels, which signs cannot stand for. "
            "Drop signs, or pass the targets y."
        )
    is_small = m <= restriction.enumerate_up_to if draws is None else m < _MOST_ENUMERATED and 2**m <= draws
    enumerated = given is None and restriction.labels == 2 and is_small
    draws = draws or restriction.draws
    # Opposite signs cancel the noise of the class's mean, and fitted suprema have little else.
    paired = given is None and draws % 2 == 0 and not restriction.symmetric and restriction.labels == 2
    if given is not None or enumerated:
        blocks: Iterator[Tensor] = iter((enumerate_signs(m) if given is None else given).split(_block_size(m)))
    else:
        blocks = _noise(restriction, draws, m, paired, seeded(sample.seed, 0))
    suprema = torch.cat([torch.as_tensor(restriction.suprema(block)).detach().double().cpu() for block in blocks])
    if not suprema.isfinite().all():
        raise ValueError("The suprema are not finite. Check the data and the weights for NaN, infinity and overflow.")
    value = float(suprema.mean())
    if given is None and restriction.method == "fitted":
        value = max(value, 0.0)  # below zero it is only noise
    units = suprema.view(-1, 2).mean(1) if paired and not enumerated else suprema
    return Estimate(
        value=value,
        stderr=0.0 if enumerated else standard_error(units, restriction.ceiling, m),
        upper=max(restriction.upper, value),
        size=m,
        examples=m,
        method="enumerated" if enumerated and restriction.method == "exact" else restriction.method,
        converged=restriction.converged(),
        subject=restriction.subject,
        certifiable=restriction.fixed_in_advance and given is None and not sample.examples.violations,
    )


def standard_error(suprema: Tensor, ceiling: float, m: int) -> float:
    """With one draw, or one pair, there is no spread to measure, and the Efron-Stein limit stands in."""
    if len(suprema) > 1:
        return float(suprema.std()) / math.sqrt(len(suprema))
    return ceiling / math.sqrt(m) if ceiling < math.inf else float(suprema.abs().sum())


def check_draws(draws: int | None) -> int | None:
    if draws is not None and check_count("draws", draws) > MOST_DRAWS:
        raise ValueError(f"draws is limited to {MOST_DRAWS:,}, got {draws:,}. A few hundred are usually enough.")
    return None if draws is None else int(draws)


def _block_size(m: int) -> int:
    return max(2, _SIGNS_PER_BLOCK // m // 2 * 2)


def _noise(restriction: Restriction, draws: int, m: int, paired: bool, generator: torch.Generator) -> Iterator[Tensor]:
    for done in range(0, draws, _block_size(m)):
        count = min(_block_size(m), draws - done)
        if restriction.labels > 2:
            yield torch.randint(restriction.labels, (count, m), generator=generator)
        elif paired:
            signs = draw_signs(count // 2, m, generator)
            yield torch.stack([signs, -signs], 1).flatten(0, 1)
        else:
            yield draw_signs(count, m, generator)


def _checked_signs(signs: Any, m: int, draws: int | None) -> Tensor:
    given: Tensor = torch.atleast_2d(torch.as_tensor(as_tensors(signs))).cpu()
    if given.dim() != 2 or given.shape[1] != m or not len(given) or draws not in (None, len(given)):
        raise ValueError(f"signs must have shape (draws, m) = ({draws or 'draws'}, {m}), got {tuple(given.shape)}.")
    if not (given.float().abs() == 1).all():
        raise ValueError("signs must hold only -1 and +1. From 0/1 values, take 2 * signs - 1.")
    return given.float()
