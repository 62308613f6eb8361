"""`rectified sample`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

import rectified as rf
from rectified import hosts, keys
from rectified.cli.config import Sample
from rectified.cli.labels import given_conditions, label_names, possible_names, written_conditions
from rectified.columns import aligned
from rectified.data import files, images
from rectified.errors import InputError
from rectified.memory import require_room
from rectified.runs.overwriting import require_expendable


def _given_points(flow: rf.Flow, config: Sample, path: Path) -> tuple[Any, Any, tuple[str, ...]]:
    """The input in the flow's column order, its conditions, and its columns' names."""
    expected = [*possible_names(config.label), *config.columns, *config.ignore, *flow.columns]
    contents = files.open_file(path, expected)
    contents.require(config.ignore)
    columns = config.columns or (flow.columns if contents.has_column_names else ())
    labels = [name for name in label_names(config.label, contents) if name in contents.arrays]
    data = files.select(contents, labels, columns, config.ignore)
    require_room(16 * math.prod(data.x.shape), f"the points in {path}", "carry them in parts")
    renamed = config.columns and not {*config.columns} & {*flow.columns}  # so taken in order
    x = aligned(
        np.asarray(data[data.rows].x), () if renamed else data.columns, flow.columns, str(path)
    )
    cond = given_conditions(flow, config.label, len(x), {k: contents.labels(k) for k in labels})
    return x, cond, flow.columns or data.columns


def sample(config: Sample) -> None:
    out, path = config.out, config.input
    if (config.n is None) == (path is None):
        raise InputError("sample needs either --n or --input")
    if path is None and (config.inverse or config.columns or config.ignore):
        raise InputError("--inverse, --columns and --ignore have no effect without --input")
    if path is not None and config.seed:
        raise InputError("--seed has no effect with --input")
    if config.solver == "adaptive" and config.steps is not None:
        raise InputError("--steps has no effect with --solver adaptive")
    if not 0 <= config.seed < 2**32:
        raise InputError(f"--seed must lie between 0 and {2**32 - 1}")
    hosts.once(lambda: require_expendable(out, config.run, [path, config.label]))
    flow = rf.load(config.run, config.round).guided(config.guidance)
    if out.suffix:
        files.require_writable(out, flow.shape)
    elif not (flow.uint8[not config.inverse] and images.is_image(flow.shape)):
        raise InputError(f"PNG files need a run on uint8 images: give {out} a suffix such as .npy")
    else:
        hosts.once(lambda: images.require_no_images(out))

    solving: Any = {"steps": config.steps, "solver": config.solver}
    if path is not None:
        x, cond, names = _given_points(flow, config, path)
        points = flow.transport(x, cond=cond, inverse=config.inverse, **solving)
    elif config.n is not None:
        key, names = keys.as_key(config.seed), flow.columns
        cond = given_conditions(flow, config.label, config.n, {})
        points = flow.sample(key, config.n, cond=cond, **solving)
        cond = flow.draw_conditions(key, config.n) if cond is None else cond

    def write() -> None:
        if out.suffix:
            files.write_points(out, points, names, written_conditions(flow, cond, names))
        else:
            images.write_images(out, points)
        print(f"Wrote {len(points)} points to {out}.")

    hosts.once(write)
