"""Points in files, whatever the format."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from rectified.data import images, tables
from rectified.data.contents import Contents
from rectified.data.distributions import Empirical, as_distribution, as_empirical
from rectified.data.writing import writing
from rectified.errors import InputError
from rectified.memory import require_room

_TEXT = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
_WRITTEN = (".npy", ".npz", ".csv", ".tsv", ".parquet")
_PARSED_BYTES_PER_BYTE = 4


def is_data_file(name: str) -> bool:
    """Whether `name` ends as a file that can be read does."""
    return name.lower().endswith(_TEXT + _WRITTEN)


def open_file(path: Path, expected: Sequence[str | None] = ()) -> Contents:
    """What a file or folder holds. A `.npy` file is mapped, and nothing is unpickled.

    The `expected` column names tell a header that is partly numbers from a row of data.
    """
    if path.is_dir():
        x, labels = images.read_folder(path)
        return Contents(path, {"image": x} | ({} if labels is None else {"label": labels}))
    size, suffix = path.stat().st_size, path.suffix.lower()
    if not is_data_file(path.name):
        raise InputError(f"{path} is not a folder of images or one of {', '.join(_WRITTEN)}")
    if suffix != ".npy":
        require_room(_PARSED_BYTES_PER_BYTE * size, f"reading {path}", "save it as .npy")
    if suffix not in (".npy", ".npz"):
        reader = tables.read_parquet if suffix == ".parquet" else tables.read_text
        return Contents.of_table(path, *reader(path, {name for name in expected if name}))
    try:
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                arrays = {name: array for name, array in archive.items() if np.ndim(array)}
            return Contents(path, arrays, named=len(arrays) > 1 and "arr_0" not in arrays)
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, BadZipFile) as error:
        raise InputError(
            f"{path} is not a whole {suffix} file of numbers or text: {error}"
        ) from None
    if array.dtype.names:
        return Contents(path, {name: array[name] for name in array.dtype.names})
    return Contents(path, {"0": array}, named=False)


def read_labels(path: Path, n: int) -> np.ndarray:
    """The labels or conditions of `n` points, from a file that holds nothing else."""
    contents = open_file(path)
    if len(contents.arrays) != 1:
        return contents.points((), ())[0].astype(float)
    (name,) = contents.arrays
    labels = contents.labels(name)
    # In a list of words, only the count tells whether the first one is a header.
    headless = labels.dtype.kind == "U" and contents.named and len(labels) == n - 1
    if headless and name not in labels:
        raise InputError(f"{path} has {n - 1} labels under the header {name!r}, for {n} points")
    return np.concatenate([[name], labels]) if headless else labels


def select(
    contents: Contents, labels: str | None, columns: Sequence[str], ignore: Sequence[str]
) -> Empirical:
    """`read`, for a file that is already open."""
    in_file = labels is not None and (labels in contents.arrays or not is_data_file(labels))
    cond: Any = contents.labels(labels) if labels and in_file else None
    x, names = contents.points(columns, [*ignore, labels] if labels else ignore)
    if labels and not in_file:
        cond = read_labels(Path(labels), len(x))
    return replace(as_empirical(as_distribution(x, cond, str(contents.path))), columns=names)


def read(
    path: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str] | None = None,
    columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Empirical:
    """A distribution from .npy, .npz, CSV, TSV, Parquet or a folder of images.

    Its `x`, `cond` and `columns` hold the points, their labels and the names of their columns.

    Args:
        path: The file or folder.
        labels: One of its columns, or a file with a label for each point. A folder's is `"label"`.
        columns: The features. By default all other columns, none of which may be text or an index.
        ignore: Columns to leave out.
    """
    columns, ignore = (np.atleast_1d(names).astype(str).tolist() for names in (columns, ignore))
    labels = None if labels is None else str(labels)
    contents = open_file(Path(path), [labels, *columns, *ignore])
    contents.require(ignore)
    return select(contents, labels, columns, ignore)


def require_writable(path: Path, shape: tuple[int, ...]) -> None:
    """Refuse a format that cannot hold points of this shape."""
    if path.suffix.lower() not in _WRITTEN:
        raise InputError(
            f"{path} must end in one of {', '.join(_WRITTEN)}, or be a folder for PNGs"
        )
    if len(shape) > 1 and path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f"a table cannot hold points of shape {shape}: write .npy or .npz")


def write_points(path: Path, x: np.ndarray, names: Sequence[str], labels: tables.Columns) -> None:
    """Write the format that the suffix names. Only `.npy` has no place for names and labels."""
    suffix, is_table = path.suffix.lower(), x.ndim <= 2
    names = names or ([] if suffix == ".npz" else [str(k) for k in range(x[0].size)])
    taken = [name.lower() for name in names] + ["file", "allow_pickle"] * (suffix == ".npz")
    if suffix != ".npy" and len({*taken}) < len(taken):  # DuckDB or NumPy would rename or refuse
        raise InputError(f"{suffix} cannot keep these columns' names apart: write .npy")
    columns = [*zip(names, x.reshape(len(x), -1).T, strict=True)] if names and is_table else []
    if suffix not in (".npy", ".npz"):
        tables.write_table(path, columns + labels)
        return
    with writing(path) as file:
        if suffix == ".npy":
            np.save(file, x)
        else:
            arrays: Any = dict((columns or [("x", x)]) + labels)
            np.savez(file, **arrays)
