"""Where the examples are in a loader's batches."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rademacher_torch.data.batches import Batch, describe, is_text, named_leaves, row_count


@dataclass(frozen=True)
class BatchLayout:
    """What the first batch showed.

    Attributes:
        counted_by: The leaf whose size along ``dim`` is the number of examples. None if every leaf has a row for each.
        dim: 1 where time comes before the examples, else 0.
        is_mixable: Rows may be taken out and joined with others of the same shape.
        inputs: The leaves that the outputs depend on.
    """

    counted_by: str | None = None
    dim: int = 0
    is_mixable: bool = False
    inputs: tuple[str, ...] = ()

    @classmethod
    def of(cls, batch: Batch, expected: int | None = None) -> "BatchLayout":
        """``expected`` is the number of examples, where the loader tells. Otherwise the labels do, which come last."""
        rows = row_count(batch)
        if rows is not None and rows == expected:
            return cls(is_mixable=True)
        sizes = {name: _sizes(leaf) for name, leaf in reversed(named_leaves(batch).items()) if _sizes(leaf)}
        if not sizes:
            raise ValueError(f"Found no examples in a batch of {describe(batch)}. It needs tensors or strings.")
        is_short = rows is not None and expected is not None and rows < expected
        for dim in (0, 1):
            fitting = [name for name, shape in sizes.items() if shape[dim : dim + 1] == (expected,)]
            if fitting and (not is_short or len(fitting) == len(sizes)):
                return cls(fitting[0], dim)
        if rows is not None:
            return cls(is_mixable=True)
        return cls(next(iter(sizes)))

    def count(self, batch: Batch) -> int:
        leaves = named_leaves(batch)
        if self.counted_by is None:
            return next((sizes[0] for sizes in map(_sizes, leaves.values()) if sizes), 1)
        if self.counted_by not in leaves:
            raise ValueError(f"The batches change their structure: {describe(batch)} has no {self.counted_by}.")
        shape = _sizes(leaves[self.counted_by])
        return shape[self.dim] if shape else 1  # squeezed


def _sizes(leaf: object) -> tuple[int, ...]:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape)
    if isinstance(leaf, PackedSequence):
        return (int(leaf.batch_sizes[0]),)
    if isinstance(leaf, (list, tuple)) and is_text(leaf):
        return (len(leaf),)
    return ()
