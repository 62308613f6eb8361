"""Figures and pages drawn from run directories: where training meets `viz`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

import numpy as np

from rectified.flows.flow import Flow
from rectified.training import reflow as driver
from rectified.training.run import Run

P = ParamSpec("P")

_PANELS = 4


def draw_rounds(run: Run, model: Any = None) -> Path:
    """Write trajectories.png: the held-out paths of each round, then one step of the last."""
    from matplotlib.figure import Figure  # slow to import

    from rectified.viz.points import plot_trajectories
    from rectified.viz.projection import plane_of

    (x0, _), (x1, cond), _ = run.held_out
    rounds = run.rounds if len(run.rounds) < _PANELS else [*run.rounds[:2], run.rounds[-1]]
    figure = Figure(figsize=(3.4 * (len(rounds) + 1), 4), layout="constrained")
    *panels, last = figure.subplots(1, len(rounds) + 1, sharex=True, sharey=True)
    style: Any = {"target": x1, "project": plane_of(x0, x1)}
    for number, ax in zip(rounds, panels, strict=True):
        flow = run.flow(number, model)
        solver: Any = {} if flow.distilled else {"steps": 24, "solver": "midpoint"}
        plot_trajectories(flow.solve(x0, cond=cond, trajectory=True, **solver).trajectory, ax=ax, **style)
        name, measured = f"reflow round {number}" if number else "first fit", flow.metrics[-1]
        ax.set_title(f"{name}\nstraightness {measured['straightness']:.2g}", fontsize=11)
    steps = flow.steps if flow.distilled else 1
    ends = np.stack([x0, flow.transport(x0, steps=steps, cond=cond)])
    plot_trajectories(ends, paths=0, ax=last, **style)
    title = "one Euler step" if steps == 1 else f"{steps} Euler steps"
    w2 = measured["w2_one_step" if steps == 1 else "w2_many_steps"]
    last.set_title(f"{title}\n$W_2$ {w2:.3g} (true samples: {measured['w2_floor']:.3g})", fontsize=11)
    for ax in figure.axes:
        ax.set_axis_off()
    legend = figure.legend(*last.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    for handle in legend.legend_handles:
        handle.set_sizes([30])  # type: ignore[union-attr]
    figure.savefig(run.path / "trajectories.png", dpi=130)
    return run.path / "trajectories.png"


def _with_figure(train: Callable[P, Flow]) -> Callable[P, Flow]:
    @wraps(train)
    def illustrated(*arguments: P.args, **settings: P.kwargs) -> Flow:
        flow, out = train(*arguments, **settings), settings.get("out")
        if out is not None:
            draw_rounds(Run(Path(out)), flow.model)  # type: ignore[arg-type]
        return flow

    return illustrated


reflow = _with_figure(driver.reflow)
distill = _with_figure(driver.distill)
