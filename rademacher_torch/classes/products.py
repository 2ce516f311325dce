"""The one matrix product behind the exact classes."""

from collections.abc import Callable

import torch
from torch import Tensor

_PRODUCT_ENTRIES = 2**24
_SMALL = 2**14


def working_dtype(values: Tensor) -> torch.dtype:
    """float64 where it costs nothing, so that small cases match their closed forms."""
    return torch.float64 if values.numel() <= _SMALL else torch.promote_types(values.dtype, torch.float32)


def reduce_products(signs: Tensor, matrix: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """``reduce(signs @ matrix)``, a bounded number of rows at a time."""
    blocks = signs.to(matrix).split(max(1, _PRODUCT_ENTRIES // matrix.shape[1]))
    return torch.cat([reduce(block @ matrix) for block in blocks]).double()
