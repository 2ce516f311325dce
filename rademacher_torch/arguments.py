"""Checks on scalar arguments, so that every function words its refusals alike."""

import math
from typing import Any


def _number(name: str, value: Any) -> float:
    try:
        if isinstance(value, (str, bool)):
            raise TypeError
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a single number, got {value!r}.") from None


def check_delta(delta: float) -> float:
    delta = _number("delta", delta)
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1, got {delta}. Use 0.05 for 95% confidence.")
    return delta


def check_count(name: str, value: int, minimum: int = 1) -> int:
    number = value if type(value) is int else _number(name, value)
    if not (number >= minimum and number != math.inf and number == int(number)):
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value}.")
    return int(number)


def check_positive(name: str, value: float, *, or_zero: bool = False) -> float:
    value = _number(name, value)
    if not math.isfinite(value) or value < 0 or (value == 0 and not or_zero):
        raise ValueError(f"{name} must be finite and {'at least' if or_zero else 'above'} 0, got {value}.")
    return value


def check_mean_loss(name: str, value: float) -> float:
    value = _number(name, value)
    if not 0 <= value <= 1:
        raise ValueError(
            f"{name} must lie in [0, 1], got {value}. Raw cross-entropy and squared error are unbounded: "
            "measure a loss from rademacher_torch.losses on the frozen weights."
        )
    return value
