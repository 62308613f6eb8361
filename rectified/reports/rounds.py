"""A run's figure of trajectories by round."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rectified.data.images import is_image
from rectified.pairs import take
from rectified.training.run import Run
from rectified.viz import plane_of, plot_images, plot_trajectories

_MAX_ROUNDS = 3


def _name(number: int) -> str:
    return f"reflow round {number}" if number else "first fit"


def _images_figure(run: Run, rounds: list[int], model: Any) -> Figure:
    """A row for each of a few paths, and beside them where one Euler step lands."""
    (x0, _), (x1, cond), _ = take(run.held_out, np.arange(min(8, len(run.held_out.source.x))))
    figure = Figure(figsize=(4 * len(rounds), 5.6), layout="compressed")
    for number, ax in zip(rounds, figure.subplots(1, len(rounds), squeeze=False)[0], strict=True):
        flow = run.flow(number, model)
        steps, flow = flow.steps if flow.distilled else 32, replace(flow, distilled=False)
        _, path, times, _ = flow.solve(x0, cond=cond, steps=steps, trajectory=True)
        # On the target's scale, or noise would look black beside pixels.
        stages = [
            flow.frame.target.outward(flow.frame.at(times[k]).inward(path[k]))
            for k in np.linspace(0, steps, 5).round().astype(int)
        ]
        rows = np.stack([*stages, flow.solve(x0, cond=cond, steps=1).x1], axis=1)
        plot_images(rows.reshape(-1, *flow.shape), columns=6, limits=(x1.min(), x1.max()), ax=ax)
        ax.set_title(f"{_name(number)}\nalong the path, then one Euler step")
    return figure


def rounds_figure(run: Run, model: Any = None) -> Figure:
    """The held-out paths of the first rounds and the last, then one Euler step of the last."""
    (x0, _), (x1, cond), _ = run.held_out
    rounds = sorted({*run.rounds[: _MAX_ROUNDS - 1], run.rounds[-1]})
    if x0.ndim > 2 and is_image(x0.shape[1:]):
        return _images_figure(run, rounds, model)
    figure = Figure(figsize=(3.3 * (len(rounds) + 1), 4), layout="compressed")
    *panels, last = figure.subplots(1, len(rounds) + 1, sharex=True, sharey=True)
    style: Any = {"target": x1, "project": plane_of(x0, x1)}
    for number, ax in zip(rounds, panels, strict=True):
        flow = run.flow(number, model)
        solver: Any = {} if flow.distilled else {"steps": 24, "solver": "midpoint"}
        path, measured = flow.solve(x0, cond=cond, trajectory=True, **solver), flow.metrics[-1]
        plot_trajectories(path.trajectory, times=path.times, ax=ax, **style)
        ax.set_title(f"{_name(number)}\nstraightness {measured['straightness']:.2g}")
    steps = flow.steps if flow.distilled else 1
    plot_trajectories([x0, flow.transport(x0, steps=steps, cond=cond)], paths=0, ax=last, **style)
    name = "one Euler step" if steps == 1 else f"{steps} Euler steps"
    w2, floor = measured["w2_one_step" if steps == 1 else "w2_many_steps"], measured["w2_floor"]
    last.set_title(f"{name}\n$W_2$ {w2:.3g} (true samples {floor:.3g})")
    for ax in figure.axes:
        ax.set_axis_off()
    entries = last.get_legend_handles_labels()
    legend = figure.legend(*entries, loc="outside lower center", ncols=3, frameon=False)
    for handle in legend.legend_handles:
        handle.set_sizes([30])  # type: ignore[union-attr]
    return figure
