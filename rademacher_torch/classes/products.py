"""The one matrix product behind the exact classes."""

from collections.abc import Callable

import torch
from torch import Tensor

_PRODUCT_ENTRIES = 2**24
_SMALL = 2**14  # numbers


def working_dtype(values: Tensor) -> torch.dtype:
    """float64 where it costs nothing, so that small cases match their closed forms. Not every device has it."""
    if values.numel() <= _SMALL and values.device.type == "cpu":
        return torch.float64
    return torch.promote_types(values.dtype, torch.float32)


def in_working_precision(values: Tensor) -> Tensor:
    """Small cases move to the host, so that they get float64 whatever their device."""
    if values.numel() <= _SMALL:
        values = values.cpu()
    return values.to(working_dtype(values))


def reduce_products(signs: Tensor, matrix: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """``reduce(signs @ matrix)``, a bounded number of rows at a time. The result is float64, on the host."""
    rows = max(1, _PRODUCT_ENTRIES // matrix.shape[1])
    reduced = [reduce(block @ matrix) for block in signs.to(matrix).split(rows)]
    return torch.cat(reduced).cpu().double()
