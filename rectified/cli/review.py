"""`rectified evaluate` and `rectified report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

import rectified as rf
from rectified import hosts
from rectified.training.evaluation import TITLES, evaluate_flow
from rectified.training.run import Run


def print_rounds(rounds: Sequence[dict[str, Any]]) -> None:
    titles = ("\n".join(title.rsplit(" ", 1)) for title in TITLES.values())
    columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for measured in rounds:
        table.add_row(*(f"{measured[name]:.4g}" for name in TITLES))
    Console(quiet=not hosts.is_leader()).print(table)


def evaluate(path: Path) -> None:
    run = Run(path)
    flows = {number: run.flow(number) for number in run.rounds or [0]}
    print_rounds([{"round": k} | evaluate_flow(flow, run.held_out) for k, flow in flows.items()])


def report(runs: tuple[Path, ...], out: Path | None) -> None:
    print(f"Wrote {rf.report(*runs, out=out)}.")
