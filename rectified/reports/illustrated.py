"""The public `reflow` and `distill`, which leave a figure in their run directory."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

from rectified import hosts
from rectified.data.writing import writing
from rectified.flows.flow import Flow
from rectified.training import reflow as driver
from rectified.training.run import Run

P = ParamSpec("P")


def _with_figure(train: Callable[P, Flow]) -> Callable[P, Flow]:
    @wraps(train)
    def illustrated(*arguments: P.args, **settings: P.kwargs) -> Flow:
        flow, out = train(*arguments, **settings), settings.get("out")
        if out is not None:
            hosts.once(lambda: _draw(out, flow))
        return flow

    return illustrated


def _draw(out: Any, flow: Flow) -> None:
    from rectified.reports.rounds import rounds_figure  # matplotlib is slow to import

    figure = rounds_figure(Run(Path(out)), flow.model)
    with writing(Path(out) / "trajectories.png") as file:
        figure.savefig(file, format="png", dpi=130, bbox_inches="tight")


reflow = _with_figure(driver.reflow)
distill = _with_figure(driver.distill)
