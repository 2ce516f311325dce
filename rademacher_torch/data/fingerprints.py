"""A 64-bit fingerprint of each example's inputs: the same on every device, in every batch and under any padding.

Fingerprints are stored in checkpoints, so their definition is part of the format.
"""

import hashlib
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rademacher_torch.data.batches import Batch, is_text, named_leaves

Fingerprints = npt.NDArray[np.uint64]

_IGNORED_LABEL = -100
_NUMBERS_AT_ONCE = 2**17  # so that the widened numbers stay in the cache
_NUMBERS_AT_ONCE_ON_A_DEVICE = 2**22


def scramble(numbers: npt.NDArray[Any], stream: int = 0) -> Fingerprints:
    """SplitMix64: a bijection whose results look independent from one ``stream`` to the next."""
    mixed = numbers.astype(np.uint64) + np.uint64((stream + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    scrambled: Fingerprints = mixed ^ (mixed >> np.uint64(31))
    return scrambled


def padding_ids(model: nn.Module) -> tuple[int, ...]:
    embeddings = (module for module in model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag)))
    return tuple(sorted({module.padding_idx for module in embeddings if module.padding_idx}))


def likely_inputs(batch: Batch) -> tuple[str, ...]:
    """Without a model to ask: the leaves with several numbers in a row, else the text. Ids and labels are neither."""
    leaves = named_leaves(batch)
    wide = [name for name, leaf in leaves.items() if isinstance(leaf, PackedSequence) or _is_wide(leaf)]
    text = [name for name, leaf in leaves.items() if is_text(leaf)]
    return tuple(wide or text or list(leaves)[:1])


def _is_wide(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 1 and leaf.numel() > len(leaf)


def fingerprints(batch: Batch, count: int, inputs: Sequence[str], padding: Collection[int] = ()) -> Fingerprints | None:
    """Of the leaves named in ``inputs``. None if they do not hold one row for each of the ``count`` examples."""
    leaves = named_leaves(batch)
    masks = {name: leaves[name] for name in leaves if "attention_mask" in name and _is_wide(leaves[name])}
    hashes = []
    for name in sorted(set(inputs) - set(masks)):
        mask = masks.get(name.replace("input_ids", "attention_mask"))
        hashes.append(_hash_leaf(leaves.get(name), count, mask, padding))
    found = [each for each in hashes if each is not None]
    if not found:
        return None
    combined = np.zeros(count, np.uint64)
    for each in found:
        combined = scramble(combined ^ each)
    return combined


def _hash_leaf(leaf: Any, count: int, mask: Tensor | None, padding: Collection[int]) -> Fingerprints | None:
    if isinstance(leaf, PackedSequence):
        leaf = pad_packed_sequence(leaf, batch_first=True)[0]
    if is_text(leaf) and len(leaf) == count:
        digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in leaf)
        return np.frombuffer(b"".join(digests), "<u8")
    if not isinstance(leaf, Tensor) or count not in leaf.shape[:2]:
        return None
    rows = leaf if len(leaf) == count else leaf.transpose(0, 1)
    if rows.dim() == 2 and rows.dtype in (torch.int32, torch.int64):
        rows = _without_padding(rows, mask, padding)
    numbers = _NUMBERS_AT_ONCE if rows.is_cpu else _NUMBERS_AT_ONCE_ON_A_DEVICE
    parts = rows.split(max(1, numbers * count // max(rows.numel(), 1)))
    return torch.cat([hash_rows(part) for part in parts]).cpu().numpy().view(np.uint64)


def _without_padding(tokens: Tensor, mask: Tensor | None, padding: Collection[int]) -> Tensor:
    """Zeros in place of the padding, and all of it on the right."""
    for value in (_IGNORED_LABEL, *padding):
        tokens = tokens.masked_fill(tokens == value, 0)
    if mask is None or mask.shape != tokens.shape:
        return tokens
    is_token = mask != 0
    return (tokens * is_token).gather(1, (~is_token).int().argsort(dim=1, stable=True))


def hash_rows(rows: Tensor) -> Tensor:
    """Contracts each later dimension with odd factors, modulo 2^64. Zeros at the end of any dimension add nothing."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj())
    if rows.is_floating_point():
        rows = rows.float().view(torch.int32)
    sums = rows.to(torch.int64, copy=True)
    for dim in range(rows.dim() - 1, 0, -1):
        sums = sums.mul_(_factors(dim, sums.shape[-1], sums.device)).sum(-1)
    return sums


@lru_cache(maxsize=256)
def _factors(dim: int, size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(scramble(np.arange(size), dim).view(np.int64) | 1).to(device)
