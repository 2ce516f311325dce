"""Finds examples that occur twice."""

import zlib

import torch
from scipy import special
from torch import Tensor

from rademacher_torch import formulas
from rademacher_torch.data.batches import leaves
from rademacher_torch.data.examples import Examples

_FALSE_ALARMS = 1e-3


def row_hashes(examples: Examples) -> Tensor:
    """A hash of each example's largest parts, which are its inputs and not its label or index."""
    hashes = [torch.empty(0, dtype=torch.long)]
    for batch, count in examples.counted_batches():
        parts = [leaf for leaf in leaves(batch) if isinstance(leaf, (Tensor, list, tuple)) and _has_rows(leaf, count)]
        sizes = [part.numel() if isinstance(part, Tensor) else sum(map(len, part)) for part in parts]
        largest = [_hash(part, seed) for seed, part in enumerate(parts) if sizes[seed] == max(sizes)]
        hashes += [torch.stack(largest).sum(0)] if largest else []
    return torch.cat(hashes)


def signature(examples: Examples | None) -> list[int]:
    """Tells one sample from another, from its size and first examples."""
    return [] if examples is None else [len(examples), *row_hashes(examples[:8]).tolist()]


def _hash(part: Tensor | list[str] | tuple[str, ...], seed: int) -> Tensor:
    if not isinstance(part, Tensor):
        return torch.tensor([zlib.crc32(text.encode()) << 20 | len(text) for text in part])
    rows = part.reshape(len(part), -1).cpu()
    bits = rows.float().contiguous().view(torch.int32) if rows.is_floating_point() else rows
    factors = torch.randint(2**62, (bits.shape[1],), generator=torch.Generator().manual_seed(seed)) | 1
    return bits.long().mul(factors).sum(1)


def _has_rows(leaf: Tensor | list[str] | tuple[str, ...], count: int) -> bool:
    return leaf.shape[:1] == (count,) if isinstance(leaf, Tensor) else len(leaf) == count


def find_overlap(train: Examples, val: Examples, searched: int) -> str | None:
    """How the validation set overlaps the training set, if it does. Contents are compared on ``searched`` rows.

    Discrete data repeats by chance, so equal rows count only beyond the rate at which the training set repeats itself.
    """
    shared = 0
    if train.identities is not None and val.identities is not None:
        shared = int(torch.isin(val.identities[val.start : val.stop], train.identities[train.start : train.stop]).sum())
    if not shared:
        known, held_out = row_hashes(train[:searched]), row_hashes(val)
        shared, counts = int(torch.isin(held_out, known).sum()), known.unique(return_counts=True)[1]
        if repeated := int(counts[counts > 1].sum()):
            rate = formulas.binomial_upper(repeated, len(known), _FALSE_ALARMS)
            shared *= int(special.bdtrc(shared - 1, len(held_out), rate) < _FALSE_ALARMS)
    return f"At least {shared:,} of the validation examples are training examples too." if shared else None
