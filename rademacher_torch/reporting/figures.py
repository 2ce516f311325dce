"""The figures, for ``plot()`` and for TensorBoard alike. Matplotlib is imported only when one is drawn.

Each title states the figure's conclusion. The sizes are for TensorBoard's default card, about 330 pixels wide.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.results import Bound, Estimate, rounded_up

_INCHES = (4.4, 3.6)
_DOTS_PER_INCH = 150
_FONT = 11
_TITLE_WIDTH = 44
_LABEL_WIDTH = 22
_MOST_LAYERS = 8
_NEAR_THE_CEILING = 0.98
_BLUE, _ORANGE, _GREEN, _GREY = "#0072b2", "#e69f00", "#009e73", "#777777"
_TERM_COLOURS = {"measured": _BLUE, "complexity": _ORANGE, "start": _GREEN, "confidence": "#bbbbbb"}


def new_axes() -> Any:
    """On a figure that pyplot does not know, so that no window opens and nothing is left behind."""
    from matplotlib.figure import Figure

    return Figure(_INCHES, _DOTS_PER_INCH, layout="constrained").subplots()


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=_INCHES, dpi=_DOTS_PER_INCH, layout="constrained")[1]


def _finished(ax: Any, title: str) -> tuple[Any, Any]:
    title = textwrap.fill(_as_text(title), _TITLE_WIDTH)
    if len(ax.figure.axes) == 1:  # the labels leave the axes themselves too little width
        ax.figure.suptitle(title, fontsize=_FONT + 1)
    else:
        ax.set_title(title, fontsize=_FONT + 1)
    ax.tick_params(labelsize=_FONT)
    ax.xaxis.label.set_size(_FONT)
    ax.yaxis.label.set_size(_FONT)
    ax.spines[["top", "right"]].set_visible(False)
    return ax.figure, ax


def _as_text(label: str) -> str:
    return label.replace("$", r"\$")


def _short(label: str) -> str:
    return _as_text(label if len(label) <= _LABEL_WIDTH else f"...{label[3 - _LABEL_WIDTH :]}")


def plot_curve(estimates: Sequence[Estimate], ax: Any = None, n: int | None = None) -> tuple[Any, Any]:
    """``n`` marks the size of the training set."""
    ax = _axes(ax)
    settled = [each for each in estimates if each.converged]
    rising = [each for each in estimates if not each.converged]
    is_loss = estimates[0].subject == "loss"
    ax.errorbar(*_columns(settled, "size", "value", "stderr"), marker="o", color=_BLUE, label="measured")
    if rising:
        ax.plot(*_columns(rising, "size", "value"), "^", color=_ORANGE, label="at least (unfinished)")
    if is_loss:
        ax.axhline(LOSS_CEILING, color=_GREY, linestyle=":", label="fits any labels")
    if any(each.upper < (LOSS_CEILING if is_loss else float("inf")) for each in estimates):
        ax.plot(*_columns(estimates, "size", "upper"), "--", color=_GREY, label="proven limit")
    if n is not None:
        ax.axvline(n, color=_GREEN, label="your training set")
    ax.set(xscale="log", xlabel="examples", ylabel=f"complexity of the {estimates[0].subject}")
    ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
    sizes = [each.size for each in estimates]
    ticks = [size for size, later in zip(sizes, [*sizes[1:], float("inf")], strict=True) if later > 2 * size]
    ax.set_xticks(ticks, [f"{size:,}" for size in ticks])
    ax.set_xticks([], minor=True)
    ax.legend(fontsize=_FONT, frameon=False)
    return _finished(ax, _curve_title(settled[-1] if settled else estimates[-1]))


def _columns(estimates: Sequence[Estimate], *names: str) -> list[list[float]]:
    return [[getattr(each, name) for each in estimates] for name in names]


def _curve_title(largest: Estimate) -> str:
    at_least = "" if largest.converged else "at least "
    if largest.subject == "scores":
        return f"The complexity is {at_least}{largest.value:.3g} on {largest.size:,} examples"
    share = largest.value / (LOSS_CEILING if largest.subject == "loss" else 1.0)
    if share >= _NEAR_THE_CEILING:
        return f"This class fits any labels on {largest.size:,} examples"
    return f"This class fits {at_least}{share:.0%} of the noise on {largest.size:,} examples"


def plot_terms(bounds: Mapping[str, Bound], ax: Any = None) -> tuple[Any, Any]:
    ax = _axes(ax)
    labelled = set()
    for row, bound in enumerate(bounds.values()):
        left = 0.0
        for number, (term, value) in enumerate(bound.terms.items()):
            kind = _kind_of_term(term, number)
            width = value if value < 1 - left else 1 - left  # NaN fills the bar
            ax.barh(row, width, 0.6, left, color=_TERM_COLOURS[kind], label=None if kind in labelled else kind)
            labelled.add(kind)
            left += width
        ax.annotate(f" {'vacuous' if bound.vacuous else rounded_up(bound.value)}", (left, row), va="center", size=_FONT)
    ax.set_yticks(range(len(bounds)), ["\n".join(map(_short, name.split("/", 1))) for name in bounds])
    ax.set(xlim=(0, 1.45 * max(bound.value for bound in bounds.values())), ylim=(len(bounds) - 0.5, -0.5), xticks=[])
    ax.spines["bottom"].set_visible(False)
    ax.legend(loc="upper center", bbox_to_anchor=(0.35, 0), ncols=2, fontsize=_FONT, frameon=False)
    name = min(bounds, key=lambda name: (not bounds[name].certified, bounds[name].value))
    measured = next(iter(bounds[name].terms.values()))
    if bounds[name].vacuous:
        return _finished(ax, "No certificate is below 1")
    conclusion = "more held-out data would lower it" if 2 * measured < bounds[name].value else "it is mostly real error"
    if name.endswith("norm_error"):
        conclusion = "it needs no held-out data"
    return _finished(ax, f"These weights promise {rounded_up(bounds[name].value)}: {conclusion}")


def _kind_of_term(term: str, number: int) -> str:
    if number == 0:
        return "measured"
    return next((kind for kind in ("complexity", "start") if kind in term), "confidence")


def plot_layers(by_layer: Mapping[str, float], ax: Any = None) -> tuple[Any, Any]:
    ax = _axes(ax)
    total = sum(by_layer.values()) or 1.0
    largest = sorted(by_layer, key=by_layer.__getitem__, reverse=True)[:_MOST_LAYERS]
    labels = [_short(name) for name in largest]
    shares = [100 * by_layer[name] / total for name in largest]
    if len(by_layer) > len(largest):
        labels.append(f"the other {len(by_layer) - len(largest)}")
        shares.append(100 - sum(shares))
    ax.barh(range(len(shares)), shares, color=[_ORANGE] * len(largest) + [_GREY])
    ax.set_yticks(range(len(labels)), labels)
    ax.invert_yaxis()
    ax.locator_params(axis="x", nbins=4)
    ax.set_xlabel("% of the complexity")
    return _finished(ax, f"{largest[0]} carries the most complexity: {shares[0]:.0f}%" if largest else "No layer moved")
