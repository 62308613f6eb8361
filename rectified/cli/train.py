"""`rectified train`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, TaskID, TextColumn, TimeElapsedColumn

import rectified as rf
from rectified import hosts
from rectified.cli.arguments import reflow_arguments, refuse_idle_options
from rectified.cli.config import Train
from rectified.cli.review import print_rounds
from rectified.conditions import is_continuous
from rectified.data.contents import Contents
from rectified.data.distributions import point_shape
from rectified.data.files import open_file, select
from rectified.errors import InputError


def _open(name: str, config: Train) -> Contents | None:
    """The contents of a file; `None` for a built-in distribution."""
    if name == "normal" or name in rf.TOYS:
        return None
    if not Path(name).suffix and not Path(name).exists():
        raise InputError(f"{name!r} is neither a file nor one of normal, {', '.join(rf.TOYS)}")
    return open_file(
        Path(name), [config.labels, config.source_labels, *config.columns, *config.ignore]
    )


def _with_comparable_labels(source: Any, target: Any) -> tuple[Any, Any]:
    """Classes 1 and 2 are read as numbers, but as text in a file that also has a class X."""
    conds = source.cond, target.cond
    if any(cond is None for cond in conds) or all(cond.dtype.kind != "U" for cond in conds):
        return source, target
    source, target = (replace(end, cond=end.cond.astype(str)) for end in (source, target))
    return source, target


def _ends(config: Train, target_name: str) -> tuple[Any, Any]:
    starts, ends = _open(config.source, config), _open(target_name, config)
    source_labels = config.source_labels
    if starts and config.labels in starts.arrays:
        source_labels = source_labels or config.labels
    if (config.labels and not ends) or (source_labels and not starts):
        raise InputError("labels have no effect on a built-in distribution")
    known = {name for contents in (starts, ends) if contents for name in contents.arrays}
    if unknown := sorted({*config.columns, *config.ignore} - known):
        raise InputError(f"neither the source nor the target has a column {unknown[0]!r}")
    source, target = rf.TOYS.get(config.source), rf.TOYS.get(target_name)
    if starts:
        source = select(starts, source_labels, config.columns, config.ignore)
    if ends:
        target = select(ends, config.labels, config.columns, config.ignore)
    if starts and ends:
        return _with_comparable_labels(source, target)
    if target is not None:
        return source, target
    if source is None:
        raise InputError("the source and the target are both the standard normal")
    return source, rf.Normal(point_shape(source))


def train(config: Train, given: set[str]) -> None:
    """`given` are the settings that the user chose."""
    refuse_idle_options(config, given)
    if config.target is None or config.out is None:
        raise InputError("train needs --target and --out")
    board = rf.TensorBoard(config.out / "tensorboard") if config.tensorboard else None
    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    bars = Progress(*columns, TextColumn("{task.fields[note]}"), console=Console(stderr=True))
    tasks: dict[int, TaskID] = {}

    def show(record: dict[str, Any]) -> None:
        if board:
            board(record)
        if record["kind"] == "step":
            bars.start()
            if (number := record["round"]) not in tasks:
                tasks[number] = bars.add_task(f"round {number}", total=record["steps"], note="")
            bars.update(tasks[number], completed=record["step"], note=f"loss {record['loss']:.3g}")

    settings: Any = reflow_arguments(config) | {"seed": config.seed, "callback": show}
    source, target = _ends(config, config.target)
    if config.teacher and source is None and not isinstance(settings["teacher"].source, rf.Normal):
        raise InputError(f"{config.teacher} does not start from the standard normal: give --source")
    if "cond_weight" in given and not is_continuous(target.cond):
        raise InputError("--cond-weight has no effect with class labels")
    try:
        flow = rf.reflow(source, target, out=config.out, **settings)
    finally:
        if tasks:
            bars.stop()
    print_rounds(flow.metrics)
    if hosts.is_leader():
        print(f"The run is in {config.out}; {config.out / 'trajectories.png'} shows its paths.")
