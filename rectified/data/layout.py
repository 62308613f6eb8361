"""How a text table is laid out: its separator, its titles and its header."""

import csv
import re
from collections.abc import Collection
from functools import cache
from itertools import zip_longest
from warnings import warn

import numpy as np

NUMBER = re.compile(r" *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)? *", re.ASCII)
MISSING = ["", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"]
TRUTH = {"true": 1, "false": 0}
DECIMAL_COMMAS = "if the file has decimal commas, save it with decimal points and no grouping"


def _separator(lines: list[str]) -> str:
    """The one that sets the most numbers apart, or else the most cells."""
    sample = [re.sub('"[^"]*"', "0", line.strip())[:999] for line in lines[1:][-5:] or lines]

    def merit(separator: str) -> tuple[int, int]:
        cells = separator.join(sample).split(separator)
        numbers = sum(bool(NUMBER.fullmatch(cell.replace(",", ".", 1))) for cell in cells)
        return (numbers - len(sample), 0) if separator == " " else (numbers, len(cells))

    return max("\t;|, ", key=merit)  # a space must do better, since it also stands in "type 1"


def _value(cell: str) -> float:
    return float(cell) if NUMBER.fullmatch(cell) else TRUTH.get(cell.lower(), np.nan)


class Top:
    """The `cells` of a table's first rows that are not blank, and each row's place in the file."""

    def __init__(self, lines: list[str]) -> None:
        if "\0" in "".join(lines):
            raise ValueError("it has null bytes, so it is damaged or is not UTF-8 text")
        self.separator = _separator([line for line in lines if line.strip(" \t\n,;|")])
        uncommented = (line.removeprefix("# ") for line in lines)  # NumPy's savetxt adds that
        reader = csv.reader(uncommented, delimiter=self.separator, skipinitialspace=True)
        rows = [([*map(str.strip, row)], k, reader.line_num) for k, row in enumerate(reader)]
        if not (rows := [row for row in rows if any(row[0])]):
            raise ValueError("it is empty")
        texts, self.places, ends = zip(*rows, strict=True)
        self.cells = np.array([*zip_longest(*texts, fillvalue="")], object).T
        self.values = np.vectorize(cache(_value), [float])(self.cells)
        self.comment = np.array([lines[end - 1].startswith("# ") for end in ends])
        self.filled = self.cells != ""
        last = slice(max(len(rows) // 2, len(rows) - 5), None)  # rows that show what data is like
        self.usual = self.filled[last].mean(axis=0) >= 0.5
        self.numeric = np.isfinite(self.values[last]).mean(axis=0) >= 0.5
        self.fractional = np.modf(self.values[last])[0] ** 2 > 0
        # Decimal commas make each number look like two whole ones.
        whole = self.numeric.sum() > 1 and not self.fractional.any()
        self.maybe_decimals = whole and self.separator == "," and lines[ends[-1] - 1][0] != '"'
        self.words = np.isnan(self.values) & ~np.isin(self.cells, MISSING)
        self.has_numbers = np.isfinite(self.values[:, self.numeric]).any(axis=1) & ~self.comment
        self.has_words = self.words[:, self.numeric].any(axis=1)

    def header(self, expected: Collection[str]) -> tuple[list[str], int]:
        """The columns' names, or without a header their positions, and the first row of data."""
        is_data = self.has_numbers & ~self.has_words & self.filled[:, self.usual].all(axis=1)
        upper = range(is_data.argmax() + 1 if is_data.any() else len(is_data))
        found = [k for k in upper if self._is_complete(k) and self._holds_names(k, expected)]
        found = [k for k in found if not self.comment[k]] or found[-1:]
        if len(found) > 1 and self.usual.sum() == self.numeric.sum() == 1:
            del found[:-1]  # above a single column, a title is as wide as the header
            warn(f"{self.cells[found[0], 0]!r} is read as a header under a title", stacklevel=2)
        if not found:
            return self._without_names()
        k = found[0] + 1
        counts = k < len(self.cells) and (self.values[k] == range(len(self.usual))).all()
        is_odd = counts and [*self.cells[k]] == ["0"] and np.modf(self.values[k + 1 :])[0].all()
        if is_odd or (counts and self.places[k] > self.places[k - 1] + 1):  # as below a title
            warn(f"{','.join(self.cells[k])} is read as data, not as a header", stacklevel=2)
        return [*self.cells[k - 1]], k

    def is_row(self, line: str) -> bool:
        """Whether `line` has numbers wherever the table has them."""
        numbers = {j for j, cell in enumerate(line.split(self.separator)) if NUMBER.fullmatch(cell)}
        return self.numeric.any() and numbers >= {*np.flatnonzero(self.numeric)}

    def _is_complete(self, k: int) -> bool:
        """Only leading columns, which are a row index, may go without a name."""
        present = self.filled[k, self.usual].tolist()
        fits = not self.comment[k] or (self.filled[k] == self.usual).all()
        return fits and any(present) and present == sorted(present)

    def _holds_names(self, k: int, expected: Collection[str]) -> bool:
        if not np.isfinite(self.values[k, self.numeric]).any():
            return self.has_words[k] or not self.numeric.any()
        positions = {*map(str, range(len(row := self.cells[k])))}  # which name unnamed columns
        asked = np.array([cell in expected and cell not in positions for cell in row])
        asked &= (self.cells == row).sum(axis=0) == 1
        return self.words[k, asked].any() or asked.sum() > max(1, self.numeric.sum() / 2)

    def _without_names(self) -> tuple[list[str], int]:
        """`header`, where it is short, all numbers or absent. Doubt is an error."""
        starts_with_a_gap = np.isin(self.cells[:, 0], MISSING) & ~self.has_words
        k = int((self.has_numbers | starts_with_a_gap).argmax())
        if k and not self.comment[k - 1] and self.filled[k, 0] and self._lacks_its_corner(k - 1):
            return ["", *self.cells[k - 1, :-1]], k
        if self._numbers_its_columns(k):
            return [*self.cells[k]], k + 1
        row, used = ",".join(self.cells[k]), self.filled[k:].any(axis=0)
        if row == "0" or (self.maybe_decimals and re.fullmatch(r"-?\d+,\d+", row)):
            advice = "if it is a header, name the column" if row == "0" else DECIMAL_COMMAS
            warn(f"the first row, {row}, is read as whole numbers: {advice}", stacklevel=2)
        return np.where(used, (used.cumsum() - 1).astype(str), "").tolist(), k

    def _lacks_its_corner(self, k: int) -> bool:
        """Whether row `k` is a header with no cell above the row names, as R's write.table has."""
        count, width, index = self.filled[k].sum(), self.usual.sum(), self.values[k + 1 :, 0]
        is_index = len({*index}) == len(index) and not self.fractional[:, 0].any()
        is_index &= not self.maybe_decimals or (len(index) > 3 and (np.diff(index) == 1).all())
        adjoins = self.places[k + 1] == self.places[k] + 1
        if count == width - 1 and adjoins and (is_index or not self.numeric[0]):
            return True
        if count > width / 2 or (self.maybe_decimals and count == width / 2):
            raise ValueError(f"its header has fewer names than a row has cells: {DECIMAL_COMMAS}")
        return False

    def _numbers_its_columns(self, k: int) -> bool:
        """Whether row `k` is a header of numbers, as the 0, 1, 2 of pandas is."""
        numbers = [*self.cells[k, self.usual & np.isfinite(self.values[k])]]
        counts = bool(numbers) and numbers == [*map(str, range(len(numbers)))]
        measured = len(self.cells) > k + 1 and self.fractional[:, self.numeric].all()
        has_corner = self.usual[0] and not self.filled[k, 0] and not self.fractional[:, 0].any()
        if counts and (len(numbers) > 2 or measured or has_corner or self.has_words[k]):
            return True
        whole = len(numbers) > 1 and all(map(str.isdecimal, numbers)) and (counts or measured)
        if whole or has_corner or self.has_words[k] or _is_scale(self.values[k:, self.numeric]):
            raise ValueError(
                f"it starts with {', '.join(self.cells[k, :5])}, which may be a header or data: "
                f"give each column a name that is not a number; {DECIMAL_COMMAS}"
            )
        return False


def _is_scale(values: np.ndarray) -> bool:
    """Whether the first row rises or falls, as wavelengths or years do, and is unlike the rest."""
    ordered = abs(np.sign(np.diff(values)).sum(axis=1)) == values.shape[1] - 1
    if len(values) < 4 or values.shape[1] < 2 or not ordered[0]:
        return False
    far = abs(values[0] - values[1:].mean(axis=0)) > 3 * np.ptp(values[1:], axis=0)
    return far.all() or (values.shape[1] >= 8 and not ordered[1:].any())
