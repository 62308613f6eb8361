"""Plots of figures against rounds and against work."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rectified.geometry.accuracy import ErrorCurve
from rectified.viz.style import axes_or_new, literal

_SIZE = (4.8, 3.4)
_TITLES = {
    "w2_one_step": "$W_2$ to the target, one step",
    "w2_many_steps": "$W_2$ to the target, many steps",
}


def plot_rounds(
    metrics: Sequence[Mapping[str, Any]],
    name: str = "straightness",
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One of `flow.metrics` by round. A dotted line shows the W2 between two true samples."""
    ax, rounds, values = axes_or_new(ax, _SIZE), *([m[k] for m in metrics] for k in ("round", name))
    (line,) = ax.plot(rounds, values, "o-", label=label and literal(label))
    if name.startswith("w2"):
        ax.axhline(metrics[-1]["w2_floor"], color=line.get_color(), linestyle=":")
    if name == "straightness" and min(values) > 0:
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="round", ylabel=_TITLES.get(name, name.replace("_", " ")))
    return ax


def plot_solver_errors(curves: Mapping[str, ErrorCurve], *, ax: Axes | None = None) -> Axes:
    """Error against evaluations, from `solver_errors`. The keys label the curves."""
    ax = axes_or_new(ax, _SIZE)
    for name, curve in curves.items():
        ax.plot(*curve, "o-", markersize=4, label=literal(name))
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(yscale="log", xlabel="evaluations of the velocity", ylabel="endpoint error (RMS)")
    ax.legend(frameon=False)
    return ax
