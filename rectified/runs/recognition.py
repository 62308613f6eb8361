"""Whether a file holds a run's data, for a run that was given arrays and knows no file."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rectified.data.files import open_file
from rectified.errors import InputError
from rectified.memory import in_pieces
from rectified.runs.storage import load_data

_PROBED_ROWS = 1024


def _rows(x: Any) -> np.ndarray:
    """In float32, since a user may well have trained on that from a file in float64."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(x, np.float32).reshape(len(x), -1)


def _contains(table: np.ndarray, rows: np.ndarray) -> bool:
    """Whether each of `rows` is in `table`, at least as often."""
    missing = Counter(map(bytes, rows))
    for _, piece in in_pieces(table):
        piece = _rows(piece)
        missing -= Counter(map(bytes, piece[np.isin(piece[:, 0], rows[:, 0])]))
    return not missing


def _is_telling(table: np.ndarray, rows: np.ndarray, sizes: set[int]) -> bool:
    """Where rows repeat, as counts and labels do, an earlier sample holds a few of them too."""
    some = _rows(table[:_PROBED_ROWS])
    are_distinct = len({*map(bytes, some)}) > 0.9 * len(some) and len({*map(bytes, rows)}) > 3
    return are_distinct or (len(table) in sizes and len(rows) > 0.8 * len(table))


def _tables(path: Path, columns: list[str], classes: Any) -> Iterator[np.ndarray]:
    """The ways in which the file could have been read as points or as labels."""
    with suppress(InputError):
        arrays = open_file(path, columns).arrays
        dense = {name: a for name, a in arrays.items() if isinstance(a, np.ndarray)}
        numeric = {name: a for name, a in dense.items() if a.dtype.kind in "biuf"}
        yield from numeric.values()
        flat = [name for name, a in numeric.items() if a.ndim == 1]
        for names in (flat, columns):
            if {*names} <= {*flat} and len({len(numeric[name]) for name in names}) == 1:
                yield np.column_stack([numeric[name] for name in names])
        if len(dense) == 1 and isinstance(classes, list) and classes:
            numbers = {name: number for number, name in enumerate(classes)}
            yield np.array([numbers.get(str(label), -1) for label in next(iter(dense.values()))])


def holds_data_of(run: Path, path: Path) -> bool:
    """Whether the points or the labels that `run` keeps of its data are rows of this file."""
    manifest, data = json.loads((run / "run.json").read_bytes()), load_data(run / "data.npz")
    settings = manifest["settings"] or {}
    ends = [settings.get("source"), settings.get("target"), *settings.get("validation", ())]
    sizes = {end["shape"][0] for end in ends if end and "checksum" in end and "shape" in end}
    draws = [draw[0] for draw in (data["source"], *(data["held_out"] or ())) if draw]
    points = [_rows(x) for x in draws]
    labels = [
        _rows(leaf) for leaf in jax.tree.leaves(data["conditions"]) if leaf.dtype.kind in "biuf"
    ]
    tables = list(_tables(path, manifest["columns"], manifest["class_names"]))
    # An earlier sample has labels too, but beside its points.
    has_points = any(math.prod(t.shape[1:]) == math.prod(manifest["shape"]) for t in tables)
    return any(
        _is_telling(table, rows, sizes) and _contains(table, rows)
        for table in tables
        for rows in points + ([] if has_points else labels)
        if len(table) >= len(rows) and math.prod(table.shape[1:]) == rows.shape[1]
    )
