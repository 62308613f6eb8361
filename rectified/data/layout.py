"""Which rows of a grid of text are titles, which is the header, and which are data."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rectified.errors import InputError

MISSING = frozenset({"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"})
DECIMAL_COMMAS = "if the file has decimal commas, save it with decimal points and no grouping"


class Layout(NamedTuple):
    """The `rows` of data, and the name of each column. Without a header, names are positions."""

    rows: np.ndarray
    columns: dict[int, str]
    named: bool


def find_layout(
    top: list[list[str]], numbers: np.ndarray, filled: np.ndarray, path: Path
) -> Layout:
    """`top` is the text of the first rows; `numbers` is NaN where a cell holds no number."""
    rows = np.flatnonzero(filled.any(axis=1))
    if not len(rows):
        raise InputError(f"{path} is empty")
    lower = rows[len(rows) // 2 :]  # below any titles
    numeric = np.flatnonzero(np.isfinite(numbers[lower]).mean(axis=0) >= 0.5)
    usual = np.flatnonzero(filled[lower].mean(axis=0) >= 0.5)
    if not len(usual):
        raise InputError(f"most values in {path} are missing")

    def is_data(row: int) -> bool:
        values = numbers[row, numeric]
        words = [k for k in numeric[np.isnan(values)] if top[row][k] not in MISSING]
        # A row of measurements with a slip in it is data too, so that the slip is reported.
        measured = (values % 1 > 0).any() and filled[row, usual].all()
        return np.isfinite(values).any() and (measured or not words)

    start = next((k for k, row in enumerate(rows[rows < len(top)]) if is_data(row)), None)
    if start is None:  # text alone, such as labels, or only a header
        start = next(
            k for k, row in enumerate([*rows, lower[0]]) if filled[row].sum() >= len(usual)
        )
        start += 1 if start < len(rows) else -start
    above, rows = [top[row] for row in rows[:start] if row < len(top)], rows[start:]
    if not len(rows):
        raise InputError(f"{path} has no rows of numbers")
    used, body = np.flatnonzero(filled[rows].any(axis=0)), numbers[np.ix_(rows, numeric)]

    first = numbers[rows, used[0]]
    indexed = np.isnan(first).all() or ((first % 1 == 0).all() and len({*first}) == len(first))
    maybe_decimals = len(used) == len(numeric) == 2 and (body % 1 == 0).all()
    header = _header(above, usual, indexed and not maybe_decimals)
    named = header is not None
    if not named and rows[0] < len(top) and _numbers_its_columns(top[rows[0]], used, body, path):
        header, rows = top[rows[0]], rows[1:]
    elif not named and above and maybe_decimals:
        raise InputError(
            f"{path} has one heading over two columns: name both, or, {DECIMAL_COMMAS}"
        )
    if header is None:
        return Layout(rows, {int(k): str(position) for position, k in enumerate(used)}, False)
    if nameless := [k for k in used[1:] if not header[k]]:
        row = filled[rows, nameless[0]].argmax() + 1
        raise InputError(f"in {path}, data row {row} has more cells than the header has names")
    columns = {k: name for k, name in enumerate(header) if name or k in used}
    return Layout(rows, columns, named)


def _header(above: list[list[str]], used: np.ndarray, indexed: bool) -> list[str] | None:
    """The last row above the data that names its columns. A row index may go without a name."""
    for row in reversed(above):
        row = [*row[1:], ""] if row[0] == "#" else [re.sub(r"^# ", "", row[0]), *row[1:]]
        if all(row[k] for k in used[1:] if len(used) > 1) and any(row[k] for k in used):
            return row
        if indexed and all(row[k] for k in used[:-1]):  # R leaves out the corner
            return ["", *row[:-1]]
    return None


def _numbers_its_columns(row: list[str], used: np.ndarray, body: np.ndarray, path: Path) -> bool:
    """Whether `row` is the header 0, 1, 2, ... that pandas gives to columns without names."""
    cells = [row[k] for k in used if re.fullmatch(r"[-+.\deE]*\d", row[k])]
    if not cells or not all(cell.isdecimal() for cell in cells):
        return False
    counts, all_fractional = cells == [*map(str, range(len(cells)))], (body[1:] % 1 != 0).all()
    if counts and (len(cells) > 2 or all_fractional or not row[used[0]]):
        return True
    if len(cells) > 1 and len(body) > 1 and (counts or all_fractional):
        raise InputError(
            f"{path} starts with {', '.join(cells[:4])}, which may be a header or data: "
            "give the file a header of names"
        )
    return False
