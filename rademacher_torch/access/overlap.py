"""Finds examples that occur twice."""

import zlib

import torch
from scipy import special
from torch import Tensor

from rademacher_torch import formulas
from rademacher_torch.access.batches import leaves
from rademacher_torch.access.examples import Examples

_FALSE_ALARMS = 1e-3


def row_hashes(examples: Examples) -> Tensor:
    """A hash of each example's largest part, which is its input and not its label or index."""
    hashes = [torch.empty(0, dtype=torch.long)]
    for batch, count in examples.counted_batches():
        parts = [leaf for leaf in leaves(batch) if isinstance(leaf, (Tensor, list, tuple)) and _has_rows(leaf, count)]
        if not parts:
            continue
        part = max(parts, key=lambda leaf: leaf.numel() if isinstance(leaf, Tensor) else sum(map(len, leaf)))
        if not isinstance(part, Tensor):
            hashes.append(torch.tensor([zlib.crc32(text.encode()) << 20 | len(text) for text in part]))
            continue
        rows = part.reshape(count, -1).cpu()
        bits = rows.float().contiguous().view(torch.int32) if rows.is_floating_point() else rows
        factors = torch.randint(2**62, (bits.shape[1],), generator=torch.Generator().manual_seed(0)) | 1
        hashes.append(bits.long().mul(factors).sum(1))
    return torch.cat(hashes)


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
