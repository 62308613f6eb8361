"""Plots of points and their paths.

Points beyond two dimensions are projected, by default on their principal axes. Points on a line
are drawn against time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap

from rectified.devices import Array, Scalar
from rectified.errors import InputError
from rectified.flows.velocity import Velocity, conditions_for, evaluate
from rectified.geometry.interpolation import Cloud
from rectified.viz.projection import Projection, plane_of
from rectified.viz.style import MODEL, PATH, SOURCE, TARGET, axes_or_new

_OVER_TIME = LinearSegmentedColormap.from_list("time", [SOURCE, "#8d5fb3", MODEL])


def _placement(ax: Axes, project: Projection | None, *clouds: Array) -> Callable[..., np.ndarray]:
    """`(points, t) ->` where they go on `ax`."""
    plane = project or plane_of(*clouds)
    if np.size(clouds[0][0]) > 1:
        ax.set_aspect("equal", adjustable="box")
        return lambda points, t: plane(points)
    ax.set_xlabel("$t$")
    return lambda points, t: np.c_[np.full(len(points), t), np.ravel(points)]


def _scatter(ax: Axes, points: np.ndarray, colour: Any, label: str | None, mass: Scalar = 1) -> Any:
    size = np.clip(6000 / len(points), 2.5, 28) * mass
    return ax.scatter(points[:, 0], points[:, 1], s=size, color=colour, linewidths=0, label=label)


def plot_trajectories(
    trajectory: Array,
    *,
    times: Array | None = None,
    target: Array | None = None,
    paths: int = 160,
    project: Projection | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The two ends of a trajectory `(times, n, ...)`, and the first `paths` paths between them.

    True `target` points are drawn in grey.
    """
    ax, trajectory = axes_or_new(ax), np.asarray(trajectory)
    place = _placement(ax, project, trajectory[0], trajectory[-1] if target is None else target)
    times = np.linspace(0, 1, len(trajectory)) if times is None else times
    points = np.stack([place(x, t) for x, t in zip(trajectory, times, strict=True)])
    if target is not None:
        _scatter(ax, place(target, 1.03), TARGET, "target")
    lines = list(points[:, :paths].swapaxes(0, 1))
    ax.add_collection(LineCollection(lines, colors=PATH, linewidths=0.5, alpha=0.55, zorder=3))
    _scatter(ax, points[0], SOURCE, "source")
    _scatter(ax, points[-1], MODEL, "transported")
    return ax


def plot_coupling(
    x0: Array,
    x1: Array,
    *,
    mass: Array | None = None,
    project: Projection | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A line from each `x0[i]` to `x1[i]`, as wide as its `mass`."""
    ax = axes_or_new(ax)
    place = _placement(ax, project, x0, x1)
    starts, ends = place(x0, 0), place(x1, 1)
    widths = 0.6 if mass is None else 3 * np.asarray(mass) / np.max(mass)
    lines = list(np.stack([starts, ends], axis=1))
    ax.add_collection(LineCollection(lines, colors=PATH, linewidths=widths, alpha=0.45, zorder=0))
    _scatter(ax, starts, SOURCE, "source")
    _scatter(ax, ends, MODEL, "target")
    return ax


def plot_field(
    velocity: Velocity,
    t: float,
    x: Array,
    *,
    cond: Any = None,
    project: Projection | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Arrows for the velocity at time `t`: how far each point of `x` would go in 0.1 of time."""
    ax, x = axes_or_new(ax), np.asarray(x, np.float32)
    if x[0].size == 1:
        raise InputError("a field on a line is best drawn as trajectories")
    place = _placement(ax, project, x)
    tails, cond = place(x, t), conditions_for(velocity, cond, len(x))
    arrows = place(x + 0.1 * np.asarray(evaluate(velocity, t, x, cond)), t) - tails
    ax.update_datalim(tails + arrows)
    ax.quiver(*tails.T, *arrows.T, color=PATH, angles="xy", scale_units="xy", scale=1, width=0.004)
    return ax


def plot_interpolation(
    interpolation: Callable[[float], Cloud],
    times: Sequence[float] = (0, 0.25, 0.5, 0.75, 1),
    *,
    project: Projection | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The clouds at `times`, from blue at 0 to orange at 1, with areas that show the weights."""
    ax, ends = axes_or_new(ax), [interpolation(0), interpolation(1)]
    place = _placement(ax, project, *(end.points for end in ends))
    for t in times:
        points, weights = interpolation(t)
        mass = weights / max(end.weights.max() for end in ends)
        _scatter(ax, place(points, t), _OVER_TIME(float(t)), f"$t$ = {t:g}", mass)
    return ax


def animate(
    trajectory: Array, *, project: Projection | None = None, ax: Axes | None = None
) -> FuncAnimation:
    """The points moving along a trajectory. Use its `save("flow.gif")` or `to_jshtml()`."""
    ax, trajectory = axes_or_new(ax), np.asarray(trajectory)
    place = _placement(ax, project, trajectory[0], trajectory[-1])
    times = np.linspace(0, 1, len(trajectory))
    for end in (0, -1):
        _scatter(ax, place(trajectory[end], times[end]), TARGET, None)
    moving = _scatter(ax, place(trajectory[0], 0), SOURCE, None)

    def show(k: int) -> list[Any]:
        moving.set(offsets=place(trajectory[k], times[k]), color=_OVER_TIME(times[k]))
        return [moving]

    return FuncAnimation(ax.figure, show, len(times), interval=3000 / len(times))  # type: ignore[arg-type]
