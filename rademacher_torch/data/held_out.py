"""One pass over a validation or test loader: every row is scored as it passes, and a sample of them is kept."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rademacher_torch.data.examples import Examples
from rademacher_torch.data.fingerprints import Fingerprints
from rademacher_torch.data.intake import Intake, RowKeys
from rademacher_torch.data.kept import ROW, Block, KeptExamples, Rows
from rademacher_torch.data.layout import BatchLayout
from rademacher_torch.data.loaders import LoaderInfo, distinct_rows
from rademacher_torch.data.reading import examples_of
from rademacher_torch.data.record import Flags, RowRecord
from rademacher_torch.data.training import BLIND
from rademacher_torch.runtime.distributed import DistributedContext
from rademacher_torch.runtime.risk import SCORE, Scores

Scorer = Callable[[Examples], Scores]

_MULTIPLIED = "The batches hold more rows than the loader has examples, so the rows are not independent."
_VIEWS = "The loader gives some examples several times, in different forms, so the rows are not independent."
_NOT_KEPT = "The examples exceed `memory` and cannot be sampled by row, so they cannot be measured again."


@dataclass(frozen=True)
class HeldOutRows:
    """The rows of all ranks, in the order of their keys, which has nothing to do with their losses.

    Attributes:
        is_seen: The row is in a record of rows that influenced the weights.
        is_first: No earlier row is the same.
        unlocated: How many more rows are known to be in such a record, without knowing which.
        missing: How many of the loader's examples never came, as under ``drop_last``.
        violations: Why the rows are no plain sample of the distribution.
        blind_spots: What could not be checked, worded as assumptions.
    """

    scores: Scores
    fingerprints: Fingerprints
    is_seen: Flags
    is_first: Flags
    unlocated: int
    missing: int
    violations: tuple[str, ...]
    blind_spots: tuple[str, ...]
    checksum: str

    def scores_of(self, fingerprints: Fingerprints) -> Scores:
        """Of the last row with each, which is the one that a sample keeps."""
        order = np.argsort(self.fingerprints, kind="stable")
        return self.scores[order[np.searchsorted(self.fingerprints[order], fingerprints, side="right") - 1]]


@dataclass(frozen=True)
class _Shard:
    rows: Rows
    scores: Scores
    is_seen: Flags
    unlocated: int
    missing: int
    violations: tuple[str, ...]
    is_blind: bool


class HeldOutData:
    def __init__(self, info: LoaderInfo, keys: RowKeys, ranks: DistributedContext, memory: int) -> None:
        self.info = info
        self.intake = Intake(keys, ranks, memory)
        self.kept = KeptExamples(memory, keeps_repeats=True)
        self.batch_size = 0
        self._keys = keys
        self._sum = 0
        self._ranks = ranks
        self._rows = [np.empty(0, ROW)]
        self._scores = [np.empty(0, SCORE)]

    def flush(self, layout: BatchLayout, score: Scorer) -> None:
        self.batch_size = max(self.batch_size, layout.count(self.intake.waiting[0]))
        for block in self.intake.blocks(layout):
            self._score(block, layout, score)
            self.kept.add(block)
            self._sum += int(block.rows["content"].sum())

    def score_again(self, layout: BatchLayout, score: Scorer) -> None:
        """Scores the kept rows, for other weights. They are a random sample of all."""
        self._rows = self._rows[:1]
        self._scores = self._scores[:1]
        for block in self.kept.blocks:
            self._score(block, layout, score)
        if self.kept.rate < 1 and not all(block.is_mixable for block in self.kept.blocks):
            self.refuse(_NOT_KEPT)

    def refuse(self, violation: str) -> None:
        if violation not in self.info.violations:
            self.info = replace(self.info, violations=(*self.info.violations, violation))

    def fingerprints(self) -> Fingerprints:
        """Of this rank's rows."""
        return np.concatenate(self._rows)["content"].copy()

    def enter_into(self, record: RowRecord) -> None:
        if not self.intake.is_blind:
            record.add(self.fingerprints())
        if self.info.rows is not None:
            record.add_indices(self.info.dataset, self.info.rows)

    def checksum(self) -> str:
        """Of the rows that passed on all ranks, whatever their order. It stays when they are scored again."""
        return f"{sum(self._ranks.gather(self._sum)) % 2**64:016x}"

    def gather(self, records: list[RowRecord]) -> HeldOutRows:
        """Call it on all ranks. ``records`` hold the rows that must not count as unseen."""
        shards = _without_twins(self._ranks.gather(self._shard(records)))
        rows = np.concatenate([shard.rows for shard in shards])
        order = np.argsort(rows["key"], kind="stable")
        rows = rows[order]
        is_first = np.ones(len(rows), bool)
        is_first[1:] = rows["key"][1:] != rows["key"][:-1]
        violations = [violation for shard in shards for violation in shard.violations]
        violations += [violation for record in records for violation in record.violations]
        if self.info.rows is not None and self._has_views(int(is_first.sum())):
            violations.append(_VIEWS)
        blind_spots = [spot for record in records for spot in record.blind_spots]
        if any(shard.is_blind for shard in shards):
            blind_spots.append(BLIND)
        return HeldOutRows(
            scores=np.concatenate([shard.scores for shard in shards])[order],
            fingerprints=rows["content"].copy(),
            is_seen=np.concatenate([shard.is_seen for shard in shards])[order],
            is_first=is_first,
            unlocated=sum(shard.unlocated for shard in shards),
            missing=sum(shard.missing for shard in shards),
            violations=tuple(dict.fromkeys(violations)),
            blind_spots=tuple(dict.fromkeys(blind_spots)),
            checksum=self.checksum(),
        )

    def _has_views(self, distinct: int) -> bool:
        """Whether more rows differ than the indices allow."""
        assert self.info.rows is not None
        examples = len(distinct_rows(self.info.dataset, self.info.rows))
        return examples < len(self.info.rows) and distinct > examples

    def _score(self, block: Block, layout: BatchLayout, score: Scorer) -> None:
        self._scores.append(score(replace(examples_of(block.batch, layout), batch_size=self.batch_size)))
        self._rows.append(block.rows)

    def _shard(self, records: list[RowRecord]) -> _Shard:
        info = self.info
        rows = np.concatenate(self._rows)
        scores = np.concatenate(self._scores)
        expected = self.intake.clock if info.own_count is None else info.own_count
        violations = info.violations
        if self.intake.batches == info.most_batches:
            violations += (info.truncation,)
        if self.intake.clock > expected + (info.shards > 1):
            violations += (_MULTIPLIED,)
        else:  # a distributed sampler pads a shard with one more row
            scores = scores[rows["clock"] < expected]
            rows = rows[rows["clock"] < expected]
        is_seen = np.zeros(len(rows), bool)
        unlocated = 0
        for record in records:
            if not self._keys.rows_recur and not self.intake.is_blind:
                is_seen |= record.holds(rows["content"])
            if info.rows is None:
                continue
            if info.order is not None and self._is_aligned():
                is_seen |= record.holds_indices(info.dataset, info.order[rows["clock"]], info.rows)
            elif info.shards == 1 or self._ranks.rank == 0:
                unlocated += int(record.holds_indices(info.dataset, info.rows, info.rows).sum())
        missing = max(expected - self.intake.clock, 0)
        return _Shard(rows, scores, is_seen, unlocated, missing, violations, self.intake.is_blind)

    def _is_aligned(self) -> bool:
        """Whether the rows came in the sampler's order. A collate function of the user's may sort or drop them."""
        return self.info.keeps_order and self.intake.clock <= (self.info.own_count or 0) + (self.info.shards > 1)


def _without_twins(shards: list[_Shard]) -> list[_Shard]:
    """Ranks that were given the same rows count once."""
    by_content = {np.sort(shard.rows["content"]).tobytes(): shard for shard in reversed(shards)}
    return list(reversed(by_content.values()))
