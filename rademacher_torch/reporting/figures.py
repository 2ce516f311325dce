"""The figures, for ``plot()`` and for TensorBoard alike. Matplotlib is imported only when one is drawn."""

from collections.abc import Mapping, Sequence
from typing import Any

from rademacher_torch.bounds import LOSS_CEILING
from rademacher_torch.results import Bound, Estimate

_MOST_LAYERS = 15


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _as_text(label: str) -> str:
    return label.replace("$", r"\$")


def plot_curve(estimates: Sequence[Estimate], ax: Any = None) -> tuple[Any, Any]:
    ax = _axes(ax)
    sizes, values = [e.size for e in estimates], [e.value for e in estimates]
    ax.errorbar(sizes, values, [e.stderr for e in estimates], marker="o", label="measured")
    if unfinished := [(e.size, e.value) for e in estimates if not e.converged]:
        ax.plot(*zip(*unfinished, strict=True), "^", color="tab:red", zorder=3, label="still rising (not converged)")
    if estimates[0].subject == "loss":
        ax.axhline(LOSS_CEILING, color="grey", linestyle=":", label="fits any labels")
    if any(e.upper < (LOSS_CEILING if e.subject == "loss" else float("inf")) for e in estimates):
        ax.plot(sizes, [e.upper for e in estimates], "--", color="grey", label="proven limit")
    ax.set(xscale="log", xlabel="examples", ylabel=f"complexity of the {estimates[0].subject}")
    ax.set(title="How much noise can it fit?", ylim=(0, 1.1 * ax.get_ylim()[1]))
    ax.legend()
    return ax.figure, ax


def plot_terms(bounds: Mapping[str, Bound], ax: Any = None) -> tuple[Any, Any]:
    ax = _axes(ax)
    colours: dict[str, str] = {}
    for row, bound in enumerate(bounds.values()):
        left = 0.0
        for term, value in bound.terms.items():
            label, width = None if term in colours else term, min(value, 1 - left) if value == value else 1 - left
            ax.barh(row, width, left=left, color=colours.setdefault(term, f"C{len(colours)}"), label=label)
            left += width
        ax.text(left + 0.01, row, "vacuous" if bound.vacuous else f"{bound.value:.3f}", va="center")
    ax.set_yticks(range(len(bounds)), [_as_text(name) for name in bounds])
    ax.set(xlim=(0, 1.2), ylim=(len(bounds) - 0.4, -0.6), title="What is each bound made of?")
    ax.legend(loc="upper center", bbox_to_anchor=(0.4, -0.1), ncols=3, fontsize="small", frameon=False)
    return ax.figure, ax


def plot_layers(by_layer: Mapping[str, float], ax: Any = None) -> tuple[Any, Any]:
    ax = _axes(ax)
    largest = sorted(by_layer, key=by_layer.__getitem__)[-_MOST_LAYERS:]
    ax.barh(range(len(largest)), [by_layer[name] for name in largest])
    ax.set_yticks(range(len(largest)), [_as_text(name) for name in largest])
    ax.set(xlabel="linearized complexity", title="Which layers carry the complexity?")
    return ax.figure, ax
