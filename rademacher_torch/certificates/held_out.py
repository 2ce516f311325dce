"""Certificates from examples that the weights have not seen. A row that they have seen counts as the worst loss."""

import math
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from rademacher_torch import formulas
from rademacher_torch.bounds import error_count, holdout_error_bound, holdout_loss_bound
from rademacher_torch.context import EvaluationContext
from rademacher_torch.data.held_out import HeldOutRows
from rademacher_torch.results import RECUR_BY_NATURE, WITHIN_EXAMPLES, Bound

_UNSEEN_AT_THE_START = "The weights that the run began with were neither trained on these examples nor chosen by them."
_BETTING = "Held-out, betting form: prod_i (1 + bet_i (L - loss_i)) <= candidates / delta"


@dataclass(frozen=True)
class _Counted:
    """The values that enter a certificate, in random order.

    Attributes:
        mean: The larger of their means with and without the repeats.
        n: How many distinct rows they come from.
        is_plain: Each is one independent draw.
    """

    values: npt.NDArray[np.float64]
    mean: float
    n: int
    is_plain: bool

    @classmethod
    def of(cls, rows: HeldOutRows, column: str) -> "_Counted":
        is_labelled = rows.scores["targets"] > 0
        values = np.where(rows.is_seen, 1.0, rows.scores[column])[is_labelled]
        values[np.argsort(values)[: rows.unlocated]] = 1.0
        values = np.concatenate([values, np.ones(rows.missing)])
        keys = np.cumsum(rows.is_first)[is_labelled]
        is_first = np.concatenate([np.diff(keys, prepend=0) > 0, np.ones(rows.missing, bool)])
        mean = max(values.mean(), values[is_first].mean())
        is_plain = bool(is_first.all()) and not rows.unlocated and not rows.missing
        values = np.random.default_rng(0).permutation(values)
        return cls(values, float(mean), int(is_first.sum()), is_plain)

    def bound(self, delta: float, log_candidates: float) -> Bound:
        """For any loss in [0, 1]."""
        bound = holdout_loss_bound(self.mean, self.n, delta, log_candidates)
        limit = formulas.betting_upper(self.values, log_candidates - math.log(delta))
        if not self.is_plain and bound.value >= limit:  # repeats may be chance or copies, and the larger covers both
            return bound
        terms = {"held-out loss": self.mean, "confidence": max(limit - self.mean, 0.0)}
        return replace(bound, terms=terms, theorem=_BETTING)

    def binomial_bound(self, delta: float, log_candidates: float) -> Bound:
        return holdout_error_bound(error_count(self.mean, self.n), self.n, delta, log_candidates)


class HeldOutLoss:
    name = "{held_out}_loss"

    def certify(self, context: EvaluationContext, log_candidates: float) -> Bound | str | None:
        if context.val_risk is None:
            return None
        if context.held_out.violations:
            return " ".join(context.held_out.violations)
        counted = _Counted.of(context.held_out, "loss")
        return _explained(counted.bound(context.delta, log_candidates), context)


class HeldOutError:
    name = "{held_out}_error"

    def certify(self, context: EvaluationContext, log_candidates: float) -> Bound | str | None:
        if context.val_risk is None or context.task.classes is None:
            return None
        if context.held_out.violations:
            return " ".join(context.held_out.violations)
        counted = _Counted.of(context.held_out, "error")
        if context.has_one_label_each:
            return _explained(counted.binomial_bound(context.delta, log_candidates), context)
        bound = _explained(counted.bound(context.delta, log_candidates), context)
        return replace(bound, notes=(*bound.notes, WITHIN_EXAMPLES))


def _explained(bound: Bound, context: EvaluationContext) -> Bound:
    rows = context.held_out
    counts = {
        "rows seen before": min(int(rows.is_seen.sum()) + rows.unlocated, len(rows.scores)),
        "repeated rows": int((~rows.is_first).sum()),
        "missing rows": rows.missing,
    }
    stated = (RECUR_BY_NATURE,) if context.settings.rows_recur else ()
    return replace(
        bound,
        assumptions=(*bound.assumptions, _UNSEEN_AT_THE_START, *stated, *rows.blind_spots),
        details=bound.details | {name: count for name, count in counts.items() if count},
    )


def class_limits(rows: HeldOutRows, classes: int, delta: float) -> list[dict[str, float | None]]:
    """Exact binomial limits on every class's recall and precision, which all hold together at ``1 - delta``."""
    is_labelled = rows.scores["targets"] > 0
    is_hit = is_labelled & (rows.scores["error"] == 0)
    table: list[dict[str, float | None]] = [{"class": number} for number in range(classes)]
    for measure, column, size in (("recall", "label", "examples"), ("precision", "prediction", "predicted")):
        owners = rows.scores[column].astype(np.intp)
        limits = np.ones(classes)
        for counted in (is_labelled, is_labelled & rows.is_first):
            hits = np.bincount(owners[counted & is_hit & ~rows.is_seen], minlength=classes) - rows.unlocated
            trials = np.bincount(owners[counted], minlength=classes) + rows.missing
            limits = np.minimum(limits, formulas.binomial_lower(hits.clip(min=0), trials, delta / (2 * classes)))
        hits = np.bincount(owners[is_hit], minlength=classes)
        trials = np.bincount(owners[is_labelled], minlength=classes)
        for entry, hit, trial, limit in zip(table, hits.tolist(), trials.tolist(), limits.tolist(), strict=True):
            entry[size] = trial
            entry[measure] = hit / trial if trial else None
            entry[f"{measure}_at_least"] = limit
    return table
