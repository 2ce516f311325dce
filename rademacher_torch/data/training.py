"""The training examples, as far as training has reached them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from rademacher_torch.data.batches import Batch, named_leaves
from rademacher_torch.data.fingerprints import fingerprints, likely_inputs
from rademacher_torch.data.intake import Intake, RowKeys
from rademacher_torch.data.kept import KeptExamples, KeptSample
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.data.loaders import LoaderInfo
from rademacher_torch.data.record import RowRecord
from rademacher_torch.runtime.distributed import DistributedContext

BLIND = "Some rows could not be fingerprinted. None of them occurs twice, or in both training and held-out data."
AUGMENTED = (
    "The training rows change from pass to pass, so they could be compared only by their indices in a shared dataset. "
    "No held-out example is a training example in another form."
)
_CHANGING = (
    "The training rows change from pass to pass, as under augmentation, so they are no plain sample of the "
    "distribution. Pass the plain examples as train_data."
)
_UNFINISHED = "Training has not been through all of its examples yet."


@dataclass(frozen=True)
class TrainingSet:
    """The training data at one check. All ranks must call its methods together.

    Attributes:
        n: The number of distinct rows that training has reached.
        expected_n: The number that it will reach, as far as the loader tells.
        violations: Why its rows are no plain sample of the distribution.
    """

    n: int
    expected_n: int
    batch_size: int
    violations: tuple[str, ...]
    kept: KeptExamples
    ranks: DistributedContext

    def sample(self, count: int, repeats: bool = False) -> KeptSample:
        """``count`` random examples, or as many as were kept. A smaller sample lies within a larger one."""
        sample = self.kept.sample(count, self.batch_size, self.ranks, repeats)
        if sample is None:
            raise ValueError("No training example could be kept. Raise `memory`.")
        return replace(sample, examples=replace(sample.examples, violations=self.violations))


class TrainingData:
    """Enters every passing row in the record, and keeps a sample of them.

    Attributes:
        layout: Batches wait until it is set.
        longest_pass: The most rows that this rank has seen in one pass.
    """

    def __init__(
        self, record: RowRecord, keys: RowKeys, ranks: DistributedContext, memory: int, keeps_repeats: bool
    ) -> None:
        self.layout: BatchLayout | None = None
        self.info = LoaderInfo()
        self.intake = Intake(keys, ranks, memory)
        self.longest_pass = 0
        self._record = record
        self._keys = keys
        self._ranks = ranks
        self._kept = KeptExamples(memory, keeps_repeats)
        self._known_before = len(record)
        self._batch_size = 0
        self._has_finished_a_pass = False

    def begin_pass(self, info: LoaderInfo) -> None:
        self.end_pass()
        self.info = info
        self.intake.begin_pass()
        if info.rows is not None:
            self._record.add_indices(info.dataset, info.rows)
        elif isinstance(info.dataset, Subset):  # a sampler of the user's may yield any of its rows
            self._record.add_indices(info.dataset, np.arange(len(info.dataset)))

    def add(self, batch: Batch) -> None:
        self.intake.add(batch)
        if self.intake.is_full:
            self.flush()

    def flush(self) -> None:
        if self.layout is None or not self.intake.waiting:
            return
        self._batch_size = max(self._batch_size, self.layout.count(self.intake.waiting[0]))
        for block in self.intake.blocks(self.layout):
            if not self.intake.is_blind:
                self._record.add(block.rows["content"].copy())
            self._kept.add(block)
        if self.intake.is_blind:
            self._record.assume(BLIND)
        self.longest_pass = max(self.longest_pass, self.intake.in_pass)
        self._expire()

    def end_pass(self) -> None:
        self.flush()
        if self.intake.in_pass:
            self._has_finished_a_pass = True
            self._kept.make_room()
            self.intake.in_pass = 0

    def at_check(self) -> TrainingSet | None:
        """Call it on all ranks, after the record was synchronized."""
        self._expire()
        passes, limits, batch_sizes, blind = zip(*self._ranks.gather(self._summary()), strict=True)
        if not any(batch_sizes):
            return None
        most = max(limits) if self.info.shards > 1 else sum(limits)
        distinct = sum(passes) if self._keys.rows_recur or any(blind) else len(self._record)
        violations = self.info.violations
        if self._rows_change():
            violations += (_CHANGING,)
            self._record.assume(AUGMENTED)
        is_in_first_pass = not self._has_finished_a_pass
        if is_in_first_pass and self.intake.in_pass < (self.info.own_count or 0) - self._batch_size:
            violations += (_UNFINISHED,)
        violations = tuple(dict.fromkeys(each for own in self._ranks.gather(violations) for each in own))
        n = min(distinct, most)
        expected_n = n
        if is_in_first_pass:
            expected_n = max(n, self._ranks.gather((self.info.own_count or 0) * self._ranks.size)[0])
        return TrainingSet(n, expected_n, max(batch_sizes), violations, self._kept, self._ranks)

    def _summary(self) -> tuple[int, int, int, bool]:
        return self.longest_pass, self._most_rows(), self._batch_size, self.intake.is_blind

    def _most_rows(self) -> int:
        """How many examples the loader can have given. Augmented copies have new fingerprints, and must not count."""
        info = self.info
        one_pass = self.longest_pass * info.shards
        if info.rows is not None:
            return len(info.rows) if info.order is None else min(len(info.rows), one_pass)
        has_recurred = self.intake.clock > len(self._record)
        if info.dataset is not None and has_recurred:
            return len(info.dataset)
        return one_pass

    def _rows_change(self) -> bool:
        ranks_apart = self._ranks.size // self.info.shards
        return len(self._record) - self._known_before > self._most_rows() * ranks_apart

    def _expire(self) -> None:
        """Where a new copy of a row does not replace the old one, only the latest pass is kept."""
        is_whole = self.layout is not None and not self.layout.is_mixable
        if is_whole or self._ranks.size > 1 or self._rows_change():
            self._kept.oldest = self.intake.clock - self.longest_pass


class RecordedData(TrainingData):
    """Training batches that ``train_data`` stands in for. They may have any structure, so each part is recorded."""

    def flush(self) -> None:
        if self.layout is None:
            return
        for batch in self.intake.take():
            leaves = named_leaves(batch)
            groups: list[Any] = [(name,) for name in likely_inputs(batch)]
            if len(self._keys.inputs) > 1 and leaves.keys() >= set(self._keys.inputs):
                groups.append(self._keys.inputs)
            for number, names in enumerate(groups):
                count = BatchLayout().count(leaves[names[0]])
                if number == 0:
                    self.intake.clock += count
                found = fingerprints(batch, count, names, self._keys.padding)
                if found is not None:
                    self._record.add(found)
