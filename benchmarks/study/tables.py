"""The study's figures, as Markdown tables."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import median

from scipy.stats import kendalltau

from benchmarks.study.forecast import Outcome
from benchmarks.study.measuring import Row


def markdown_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(markdown_row, (header, ["---"] * len(header), *lines)))


def _ratio(row: Row) -> float:
    """A gap of zero or less counts as infinitely overstated, so that no checkpoint is left out."""
    return row.estimate / row.gap if row.gap > 0 else math.inf


def _tau(rows: list[Row], score: Callable[[Row], float]) -> float:
    return float(kendalltau([score(row) for row in rows], [row.gap for row in rows]).statistic)


def _families(rows: list[Row]) -> dict[str, list[Row]]:
    families: dict[str, list[Row]] = {}
    for row in rows:
        families.setdefault(row.family + " (held out)" * row.held_out, []).append(row)
    return families


def _misses(rows: list[Row]) -> int:
    return sum(row.bound < row.test_loss for row in rows)


def by_family(rows: list[Row]) -> str:
    def line(name: str, group: list[Row]) -> list[object]:
        ratios = [_ratio(row) for row in group]
        return [
            *(name, len(group), f"{median(row.gap for row in group):.3f}", _misses(group)),
            f"{sum(row.bound < 1 for row in group) / len(group):.0%}",
            *(f"{median(ratios):.2f}", f"{min(ratios):.2f}", f"{_tau(group, lambda row: row.estimate):.2f}"),
        ]

    groups = {
        "**all**": rows,
        "**used in tuning**": [row for row in rows if not row.held_out],
        "**held out**": [row for row in rows if row.held_out],
    }
    header = ["family", "checkpoints", "median gap", "misses", "below 1", "median ratio", "least ratio", "tau"]
    return table(header, (line(name, group) for name, group in (groups | _families(rows)).items() if group))


def by_gap(rows: list[Row]) -> str:
    lines = []
    for name, low, high in (("below 0.01", -1, 0.01), ("0.01 to 0.1", 0.01, 0.1), ("0.1 or more", 0.1, 1)):
        ratios = [_ratio(row) for row in rows if low <= row.gap < high]
        lines.append([name, len(ratios), f"{median(ratios):.2f}"])
    return table(["true gap", "checkpoints", "median ratio"], lines)


def rankings(rows: list[Row]) -> str:
    def line(name: str, score: Callable[[Row], float]) -> list[object]:
        defined = [row for row in rows if not math.isnan(score(row))]
        within = median(_tau(group, score) for group in _families(defined).values())
        return [name, len(defined), f"{_tau(defined, score):.2f}", f"{within:.2f}"]

    def with_scaled(name: str) -> list[object]:
        scaled = line(name, lambda row: row.usual[name] / math.sqrt(row.n))
        return [*line(name, lambda row: row.usual[name]), *scaled[2:]]

    header = ["measure", "checkpoints", "tau", "median tau in a family", "tau, over root n", "in a family, over root n"]
    lines = [
        [*line("linearized estimate", lambda row: row.estimate), "", ""],
        *map(with_scaled, rows[0].usual),
        [*line("validation loss minus training loss", lambda row: row.val_loss - row.train_loss), "", ""],
    ]
    return table(header, lines)


def stress(rows: list[Row]) -> str:
    lines = []
    for name, group in _families(rows).items():
        ratios = ", ".join("ceiling" if row.failure else f"{_ratio(row):.2f}" for row in group)
        lines.append([name, ", ".join(f"{row.gap:.3f}" for row in group), ratios, _misses(group)])
    return table(["run", "gaps", "ratios", "misses"], [*lines, [f"**all {len(rows)}**", "", "", _misses(rows)]])


def forecasts(outcomes: list[Outcome]) -> str:
    def spread(values: list[float]) -> str:
        return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    lines = []
    for divisor, schedule in dict.fromkeys((each.divisor, each.schedule) for each in outcomes):
        group = [each for each in outcomes if (each.divisor, each.schedule) == (divisor, schedule)]
        estimates = [math.inf if each.estimated_gap is None else each.estimated_gap / each.target for each in group]
        lines.append(
            [
                *(f"1/{divisor}", f"{median(each.n for each in group):,.0f}", schedule, spread(estimates)),
                spread([each.gap / each.gap_before for each in group]),
                f"{sum(each.gap <= each.target for each in group)} of {len(group)}",
            ]
        )
    header = ["target", "forecast", "training", "new estimate / target", "new gap / old gap", "gap within target"]
    return table(header, lines)
