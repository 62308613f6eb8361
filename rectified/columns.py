"""How named columns line up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rectified.errors import InputError
from rectified.spelling import respelled


def column_names(data: Any) -> tuple[str, ...]:
    """Those of a data frame or a table; none if its columns are only numbered."""
    names = tuple(getattr(data, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else ()


def listed(names: Sequence[Any], most: int = 12) -> str:
    """Names as an error message shows them."""
    return ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")


def aligned(x: np.ndarray, have: Sequence[str], want: Sequence[str], name: str) -> np.ndarray:
    """`x` with its columns in the order of `want`. Without names on both sides, by position."""
    if not have or not want or have == want:
        return x
    want = respelled(want, have)
    if lacking := sorted({*want} - {*have}):
        raise InputError(f"{name} has no column {listed(lacking)}, only {listed(have)}")
    if (extra := sorted({*have} - {*want})) or len(have) != len(want):
        raise InputError(f"{name} has extra columns, {listed(extra or have)}: leave them out")
    position = {column: k for k, column in enumerate(have)}
    return x.take([position[column] for column in want], axis=1)
