"""What counts as a batch of points, and how named columns line up."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from rectified.errors import InputError
from rectified.memory import in_pieces


def checked_points(x: Any, name: str) -> np.ndarray:
    """`x` as finite real points of shape `(n, ...)`. A vector holds points of one dimension."""
    x = np.asarray(x)
    x = x.astype(np.float32) if x.dtype == jnp.bfloat16 else x
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {x.dtype}")
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{name} is empty: its shape is {x.shape}")
    x = x[:, None] if x.ndim == 1 else x
    for start, piece in in_pieces(x) if x.dtype.kind == "f" else ():
        if not (finite := np.isfinite(piece)).all():
            row, column = np.argwhere(~finite.reshape(len(finite), -1))[0]
            raise InputError(
                f"{name} has NaN or infinity at row {start + row}, column {column} (counted from 0)"
            )
    return x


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
    if lacking := sorted({*want} - {*have}):
        raise InputError(f"{name} has no column {listed(lacking)}, only {listed(have)}")
    if (extra := sorted({*have} - {*want})) or len(have) != len(want):
        raise InputError(f"{name} has extra columns, {listed(extra or have)}: leave them out")
    position = {column: k for k, column in enumerate(have)}
    return x.take([position[column] for column in want], axis=1)
