"""Plots of points and their paths. Each draws on `ax`, or on new axes, and returns them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from rectified.devices import Array
from rectified.viz.projection import plane_of

SOURCE, TARGET, MODEL, PATH = "#2a6fbb", "#b9bec6", "#e4572e", "#30343b"

Projection = Callable[[Array], np.ndarray]


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (4.5, 4.5)) -> Axes:
    """`ax`, or axes on a new pyplot figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # it picks a backend, which drawing to a file does not need

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def scatter(ax: Axes, points: np.ndarray, colour: str, label: str | None, **style: Any) -> None:
    """A cloud of points in the plane."""
    size = np.clip(6000 / len(points), 2, 25)
    ax.scatter(*points.T, **{"s": size, "color": colour, "linewidths": 0, "label": label, **style})


def plot_trajectories(
    trajectory: Array,
    *,
    target: Array = None,
    paths: int = 160,
    project: Projection | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The two ends of a trajectory `(times, n, ...)`, and the first `paths` paths between them.

    True `target` points are drawn in grey. On a line, time runs along the horizontal axis.
    """
    ax, trajectory = axes_or_new(ax), np.asarray(trajectory)
    project = project or plane_of(trajectory[0], trajectory[-1] if target is None else target)
    points = np.stack([project(x) for x in trajectory])
    truth = None if target is None else project(target)
    if trajectory[0, 0].size == 1:
        points[..., 1], points[..., 0] = points[..., 0], np.linspace(0, 1, len(points))[:, None]
        truth = None if truth is None else np.c_[np.full(len(truth), 1.03), truth[:, 0]]
    else:
        ax.set_aspect("equal", adjustable="box")
    if truth is not None:
        scatter(ax, truth, TARGET, "target")
    lines = points[:, :paths].swapaxes(0, 1)
    ax.add_collection(LineCollection(list(lines), colors=PATH, linewidths=0.5, alpha=0.55, zorder=3))
    scatter(ax, points[0], SOURCE, "source")
    scatter(ax, points[-1], MODEL, "transported")
    return ax
