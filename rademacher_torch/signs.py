"""Random and enumerated signs, as float32 tensors of shape (draws, m) on the CPU."""

import torch
from torch import Tensor


def enumerate_signs(m: int) -> Tensor:
    return 1.0 - 2.0 * (torch.arange(2**m)[:, None] >> torch.arange(m) & 1)


_BYTE_SIGNS = enumerate_signs(8).float()


def draw_signs(draws: int, m: int, generator: torch.Generator) -> Tensor:
    """Eight signs from each random byte: drawing them one by one would cost more than the product they enter."""
    words = torch.randint(-(2**63), 2**63 - 1, (draws, -(-m // 64)), generator=generator)
    codes = words.view(torch.uint8).flatten().int()
    return _BYTE_SIGNS.index_select(0, codes).view(draws, -1)[:, :m]
