"""From the named arrays in a file to points and labels, with nothing left to a guess."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rectified.data.layout import DECIMAL_COMMAS, NUMBER
from rectified.data.points import listed
from rectified.errors import InputError

_NAMELESS = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.\d+")  # a row index, from pandas or R
_INDEX_NAME = re.compile(
    r"(?i:(.*[ _.])?(id|idx|index|row|rowid|rownames?|level_0))|.*[a-z]I[Dd]|Unnamed: \d+"
)


@dataclass(frozen=True)
class Contents:
    """The columns of a table, or the arrays of an archive. Unless `named`, names are positions."""

    path: Path
    arrays: dict[str, Any]
    named: bool = True

    @classmethod
    def of_table(cls, path: Path, columns: list[tuple[str, np.ndarray]], named: bool) -> "Contents":
        """A table without its saved row index, which is a leading column that has no name."""
        while len(columns) > 1 and _NAMELESS.fullmatch(columns[0][0]):
            if columns[0][1].dtype.kind == "f":
                raise InputError(f"the first column of {path} has no name: name it, or remove it")
            columns = columns[1:]
        if not columns:
            raise InputError(f"{path} has no columns")
        name, count = Counter(name for name, _ in columns).most_common(1)[0]
        if count > 1:
            raise InputError(f"{path} has {count} columns named {name!r}: rename them")
        return cls(path, dict(columns), named)

    @property
    def has_column_names(self) -> bool:
        """Whether this is a table with a header, as opposed to whole arrays."""
        return self.named and all(getattr(array, "ndim", 2) == 1 for array in self.arrays.values())

    def require(self, names: Sequence[str]) -> None:
        """Refuse names that the file does not have."""
        if lacking := [name for name in names if name not in self.arrays]:
            raise InputError(
                f"{self.path} has no column {listed(lacking)}, only {listed([*self.arrays])}"
            )

    def labels(self, name: str) -> np.ndarray:
        """A column of labels or conditions, none of them missing."""
        self.require([name])
        values = self.arrays[name]
        if values.ndim == 1:
            self._refuse_cells(name, values == "" if values.dtype.kind == "U" else values != values)
        return values

    def points(self, columns: Sequence[str], ignore: Sequence[str]) -> tuple[Any, tuple[str, ...]]:
        """The points in these `columns`, or else in all but the ignored ones, and their names."""
        self.require(columns)
        names = [name for name in columns or self.arrays if name not in ignore]
        blocks = [name for name in names if getattr(self.arrays[name], "ndim", 2) != 1]
        if len(blocks) == 1 and (not columns or names == blocks):
            return self.arrays[blocks[0]], ()
        if blocks or len({len(self.arrays[name]) for name in names}) != 1:
            raise InputError(
                f"{self.path} holds {listed([*self.arrays])}: choose the points with --columns"
            )
        for name in names:
            self._require_numbers(name)
        for name in [] if columns or len(names) == 1 else names:
            if self._is_index(name, names):
                raise InputError(
                    f"column {name!r} of {self.path} looks like a row index: leave it out with "
                    "--ignore, or keep it by listing the features with --columns"
                )
        x = np.column_stack([self.arrays[name] for name in names])
        if (
            len(x) > 8
            and len(names) > 1
            and x[-1].all()
            and np.allclose(x[-1], x[:-1].sum(0), 1e-3, 0)
        ):
            raise InputError(f"the last row of {self.path} is the total of the others: remove it")
        return x, tuple(names) * self.named

    def _is_index(self, name: str, names: list[str]) -> bool:
        values = self.arrays[name]
        if not _is_whole(values) or _INDEX_NAME.fullmatch(name):
            return _is_whole(values)
        if len(np.unique(values)) < max(len(values), 3):
            return False
        measured = not all(_is_whole(self.arrays[other]) for other in names)
        leads = name == names[0] and (measured or (values[1:] > values[:-1]).all())
        return leads or np.ptp(values) == len(values) - 1

    def _require_numbers(self, name: str) -> None:
        values = self.arrays[name]
        if values.dtype.kind in "biuf":
            return self._refuse_cells(name, ~np.isfinite(values))
        values = values.astype(str)
        words = np.array([bool(value) and not NUMBER.fullmatch(value) for value in values])
        if words.any() and re.search(r"\d[,;\t]-?\d", word := str(values[words][0])):
            raise InputError(f"column {name!r} of {self.path} holds {word!r}: {DECIMAL_COMMAS}")
        if words.mean() < 0.5:
            self._refuse_cells(name, words | (values == ""))
        raise InputError(
            f"column {name!r} of {self.path} holds text, such as {str(values[words.argmax()])!r}: "
            "use it with --labels, or leave it out with --ignore"
            + ("" if self.named else f"; if the first row is a header, call it {str(values[0])!r}")
        )

    def _refuse_cells(self, name: str, bad: np.ndarray) -> None:
        if bad.any():
            value = str(self.arrays[name][bad.argmax()])
            what = "a missing value" if value in ("", "nan") else f"{value!r}, not a finite number,"
            raise InputError(
                f"{self.path} has {what} in data row {bad.argmax() + 1}, column {name!r} "
                f"({bad.sum()} of that column's {len(bad)} rows): fill or drop such rows"
            )


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" or (values.dtype.kind == "f" and not (values % 1).any())
