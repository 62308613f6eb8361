"""Which rows of a grid of text are titles, which is the header, and which are data."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rectified.errors import InputError

MISSING = frozenset({"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"})
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
DECIMAL_COMMAS = "if the file has decimal commas, save it with decimal points and no grouping"


class Layout(NamedTuple):
    """The `rows` of data, and the name of each column. Without a header, names are positions."""

    rows: np.ndarray
    columns: dict[int, str]
    named: bool


class Grid:
    """`top` is the text of the first rows, and `numbers` is NaN where a cell holds no number."""

    def __init__(
        self, top: list[list[str]], numbers: np.ndarray, filled: np.ndarray, path: Path
    ) -> None:
        self._top, self._numbers, self._filled, self._path = top, numbers, filled, path
        self._rows = np.flatnonzero(filled.any(axis=1))
        if not len(self._rows) or self._rows[0] >= len(top):
            raise InputError(f"{path} is empty")
        lower = self._rows[len(self._rows) // 2 :]  # below any titles
        self._usual = np.flatnonzero(filled[lower].mean(axis=0) >= 0.5)
        if not len(self._usual):
            raise InputError(f"most values in {path} are missing")
        self._numeric = np.flatnonzero(np.isfinite(numbers[lower]).mean(axis=0) >= 0.5)
        self._fractional = _is_fractional(numbers[np.ix_(lower, self._numeric)])
        self._indexed = not _is_fractional(numbers[lower, self._usual[0]]).any()
        # A single column with decimal commas looks like two columns of whole numbers.
        self._maybe_decimals = len(self._usual) == len(self._numeric) == 2
        self._maybe_decimals &= not self._fractional.any()

    def layout(self, expected: Collection[str]) -> Layout:
        """Every row below the header is data. A row that holds `expected` names is the header."""
        upper: list[int] = self._rows[self._rows < len(self._top)].tolist()
        above = upper[: next((k for k, row in enumerate(upper) if self._is_data(row)), None)]
        found = [(row, self._cells(row)) for row in upper[: len(above) + 1]]
        # R's write.table leaves out the corner, above the row names.
        shifted = [(row, ["", *cells[:-1]]) for row, cells in found if not cells[-1]]
        candidates = found + shifted * (self._indexed and not self._maybe_decimals)
        if len(self._usual) == len(self._numeric) == 1:  # where a title is as wide as the header
            candidates.reverse()
        for row, cells in candidates:
            if self._is_complete(cells) and self._names(cells, expected):
                return self._below(row, cells, named=True)
        wide = (row for row in upper if self._filled[row, self._usual].mean() > 0.5)
        first = next((row for row in upper if self._counts(self._cells(row))[0]), upper[0])
        first = min(first, next(wide, first))
        if self._numbers_its_columns(first):
            header = self._cells(first)
            return self._below(first, header, named=not "".join(header).isdecimal())
        if first != upper[0] and self._maybe_decimals:
            raise InputError(f"{self._path} has one heading over two columns: {DECIMAL_COMMAS}")
        rows = self._rows[self._rows >= first]
        used = np.flatnonzero(self._filled[rows].any(axis=0))
        return Layout(rows, {int(k): str(position) for position, k in enumerate(used)}, False)

    def _cells(self, row: int) -> list[str]:
        first, *rest = self._top[row]  # NumPy's savetxt starts its header with #
        return [*rest, ""] if first == "#" else [first.removeprefix("# "), *rest]

    def _counts(self, cells: list[str]) -> tuple[int, int]:
        """How many numbers, and how many words, stand in the columns of numbers."""
        values = [cells[k] for k in self._numeric if cells[k] not in MISSING]
        numbers = sum(bool(NUMBER.fullmatch(v)) or v.lower() in ("true", "false") for v in values)
        return numbers, len(values) - numbers

    def _is_data(self, row: int) -> bool:
        numbers, words = self._counts(self._top[row])
        return numbers > 0 and words == 0 and bool(self._filled[row, self._usual].all())

    def _is_complete(self, cells: list[str]) -> bool:
        """Only leading columns, which are a row index, may go without a name."""
        present = [bool(cells[k]) for k in self._usual]
        return present[-1] and present == sorted(present)

    def _names(self, cells: list[str], expected: Collection[str]) -> bool:
        numbers, words = self._counts(cells)
        if not numbers:
            return words > 0 or not len(self._numeric)
        asked = {name for name in expected if not (name.isdecimal() and int(name) < len(cells))}
        return any(
            cell in asked and sum(row[k] == cell for row in self._top) == 1
            for k, cell in enumerate(cells)
        )

    def _numbers_its_columns(self, row: int) -> bool:
        """Whether `row` is a header of numbers, as the 0, 1, 2 of pandas is. Doubt is an error."""
        cells, (_, words) = self._cells(row), self._counts(self._cells(row))
        numbers = [cells[k] for k in self._usual if NUMBER.fullmatch(cells[k])]
        counts = bool(numbers) and numbers == [*map(str, range(len(numbers)))]
        has_corner = self._is_complete(cells) and not cells[self._usual[0]] and self._indexed
        fractional = self._fractional.all() and len(self._rows) > 1
        if counts and (len(numbers) > 2 or fractional or words or has_corner):
            return True
        odd = len(numbers) > 1 and all(map(str.isdecimal, numbers)) and (counts or fractional)
        if words or odd or has_corner:
            raise InputError(
                f"{self._path} starts with {', '.join(cells[:5])}, which may be a header or data: "
                f"give each column a name that is not a number; {DECIMAL_COMMAS}"
            )
        return False

    def _below(self, row: int, header: list[str], named: bool) -> Layout:
        rows = self._rows[self._rows > row]
        if not len(rows):
            raise InputError(f"{self._path} has no rows of numbers")
        used = np.flatnonzero(self._filled[rows].any(axis=0))
        first_name = next(k for k, name in enumerate(header) if name)
        if nameless := [k for k in used if k > first_name and not header[k]]:
            number = self._filled[rows, nameless[0]].argmax() + 1
            raise InputError(
                f"in {self._path}, data row {number} has more cells than the header has names"
            )
        return Layout(rows, {k: name for k, name in enumerate(header) if name or k in used}, named)


def _is_fractional(numbers: np.ndarray) -> np.ndarray:
    return np.isfinite(numbers) & (numbers != numbers.round())
