"""Which rows of a sample are fresh examples."""

from collections.abc import Sequence

import numpy as np

from rademacher_torch.data.batches import RowsOf
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.fingerprints import Fingerprints, fingerprints, likely_inputs
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.data.record import Flags


def row_fingerprints(
    examples: Examples, inputs: Sequence[str] = (), padding: Sequence[int] = ()
) -> Fingerprints | None:
    """None if some rows cannot be fingerprinted."""
    parts = []
    for batch, count in examples.counted_batches():
        rows = np.arange(count)
        if isinstance(batch, RowsOf):
            rows = batch.rows.numpy()
            batch = batch.batch
            count = BatchLayout.of(batch).count(batch)
        found = fingerprints(batch, count, inputs or likely_inputs(batch), padding)
        if found is None:
            return None
        parts.append(found[rows])
    return np.concatenate(parts)


def first_occurrences(values: Fingerprints) -> Flags:
    is_first = np.zeros(len(values), bool)
    is_first[np.unique(values, return_index=True)[1]] = True
    return is_first
