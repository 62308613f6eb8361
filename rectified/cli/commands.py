"""What each command does."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich import box
from rich.console import Console
from rich.progress import Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

import rectified as rf
from rectified.cli.config import Train, reflow_arguments
from rectified.data.files import read_array, require_npy, write_array
from rectified.errors import InputError
from rectified.training.evaluation import TITLES, evaluate_flow
from rectified.training.run import Run


def _print_rounds(rounds: Iterable[dict[str, Any]]) -> None:
    titles = ("\n".join(title.rsplit(" ", 1)) for title in TITLES.values())
    columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for measured in rounds:
        table.add_row(*(f"{measured[name]:.4g}" for name in TITLES))
    Console().print(table)


def _distribution(name: str) -> Any:
    if name == "normal":
        return None
    if name not in rf.TOYS and not Path(name).suffix:
        raise InputError(f"{name!r} is neither a .npy file nor one of normal, {', '.join(rf.TOYS)}")
    return rf.TOYS[name] if name in rf.TOYS else read_array(Path(name))


def train(config: Train) -> None:
    if config.target is None or config.out is None:
        raise InputError("train needs --target and --out")
    source, target = _distribution(config.source), _distribution(config.target)
    if target is None:
        if source is None:
            raise InputError("the source and the target are both the standard normal")
        target = rf.Normal(rf.as_distribution(source).sample(jax.random.key(0), 1).x.shape[1:])
    cond, source_cond = (
        path and read_array(path) for path in (config.labels, config.source_labels)
    )
    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    bars = Progress(*columns, TextColumn("{task.fields[note]}"), console=Console(stderr=True))
    tasks: dict[int, TaskID] = {}

    def show(record: dict[str, Any]) -> None:
        if record["kind"] == "step":
            bars.start()
            if (number := record["round"]) not in tasks:
                tasks[number] = bars.add_task(f"round {number}", total=record["steps"], note="")
            bars.update(tasks[number], completed=record["step"], note=f"loss {record['loss']:.3g}")

    try:
        flow = rf.reflow(
            source,
            target,
            cond=cond,
            source_cond=source_cond,
            seed=config.seed,
            out=config.out,
            callback=show,
            **reflow_arguments(config),
        )
    finally:
        if tasks:
            bars.stop()
    _print_rounds(flow.metrics)
    print(f"The run is in {config.out}; {config.out / 'trajectories.png'} shows its paths.")


def _condition(flow: rf.Flow, label: str | None) -> Any:
    if label is None or label in flow.class_names:
        return label
    if label.lower().endswith(".npy"):
        return read_array(Path(label))
    for kind in () if flow.class_names else (int, float):
        with suppress(ValueError):
            return kind(label)
    return label


def sample(
    run: Path,
    out: Path,
    n: int | None,
    input: Path | None,
    label: str | None,
    inverse: bool,
    round: int | None,
    seed: int,
    **solving: Any,
) -> None:
    if (n is None) == (input is None):
        raise InputError("sample needs either --n or --input")
    if inverse and input is None:
        raise InputError("--inverse has no effect without --input")
    require_npy(out)
    if input is not None and out.exists() and out.samefile(input):
        raise InputError(f"--out would overwrite the input {input}")
    flow = rf.load(run, round)
    cond = _condition(flow, label)
    if input is not None:
        points = flow.transport(read_array(input), cond=cond, inverse=inverse, **solving)
    elif n is not None:
        points = flow.sample(jax.random.key(seed), n, cond=cond, **solving)
    write_array(out, np.asarray(points))
    print(f"Wrote {len(points)} points to {out}.")


def evaluate(path: Path) -> None:
    run = Run(path)
    flows = {number: run.flow(number) for number in run.rounds or [0]}
    _print_rounds({"round": k} | evaluate_flow(flow, run.held_out) for k, flow in flows.items())


def report(runs: tuple[Path, ...], out: Path | None) -> None:
    print(f"Wrote {rf.report(*runs, out=out)}.")
