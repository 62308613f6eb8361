"""Whether a source has points near the conditions that they are wanted for."""

from typing import Any

import jax
import numpy as np

from rectified.conditions import (
    Names,
    class_name,
    continuous_columns,
    is_continuous,
    label_columns,
    level_columns,
    rows_by_class,
)
from rectified.errors import InputError

_FEW = 20  # rows
_STRAYS, _STRAY_SHARE, _STRAY_MARGINS = 2, 0.02, 10


def _margins(values: np.ndarray) -> np.ndarray:
    """How far below and above `values` another sample of their kind could reach, for each column.

    That is farther where they thin out. Levels reach half of the way to where a next one would be.
    """
    ordered, inner = np.sort(values, axis=0), min(4, len(values) - 1)
    tails = np.array([ordered[inner] - ordered[0], ordered[-1] - ordered[-1 - inner]])
    margins = np.tile((ordered[-1] - ordered[0]) / 5, (2, 1))
    for k in np.flatnonzero(level_columns(values)):
        margins[:, k] = np.diff(np.unique(values[:, k]))[[0, -1]] / 2
    return margins + 1.5 * tails


def require_covered(have: Any, wanted: Any, names: Names = ()) -> None:
    """Refuse continuous conditions that lie far outside those that the source has in their class.

    A few strays pass, as any two samples have them. So does anything in a column that is constant
    throughout the source, where it says nothing of the points.
    """
    if (columns := continuous_columns(have)) is None:
        return
    own, asked = np.asarray(columns, float), np.asarray(continuous_columns(wanted), float)
    sources, targets = (
        {(): np.arange(len(values))} if labels is None else rows_by_class(labels)
        for values, labels in [(own, label_columns(have)), (asked, label_columns(wanted))]
    )
    usual = np.where(np.ptp(own, axis=0) > 0, _margins(own), np.inf)
    whole = np.array([own.min(axis=0), own.max(axis=0)])
    excess, bounds, owners = np.zeros(asked.shape), {}, np.zeros(len(asked), int)
    is_refused: Any = (_excess(asked, whole, usual) > _STRAY_MARGINS).any(axis=1)
    for number, (label, rows) in enumerate(targets.items()):
        values, owners[rows] = own[sources.get(label, slice(None))], number
        low, high = bounds[label] = np.array([values.min(axis=0), values.max(axis=0)])
        margins = _margins(values)
        margins = np.where((low == high) | (len(values) < _FEW), margins.clip(min=usual), margins)
        excess[rows] = _excess(asked[rows], bounds[label], margins)
        is_stray = (excess[rows] > 1).any(axis=1)
        is_refused[rows] |= is_stray & (is_stray.sum() > max(len(rows) / 2, _STRAYS))
    is_stray = (excess > 1).any(axis=1)
    is_refused |= is_stray & (
        is_stray.sum() > max(_STRAY_SHARE * len(asked), min(_STRAYS, len(asked) // 4))
    )
    if is_refused.any():
        row, k = np.unravel_index((excess * is_refused[:, None]).argmax(), excess.shape)
        label, (low, high) = [*bounds.items()][owners[row]]
        raise InputError(
            f"the source has no point near {_column_names(have, names)[k]} = {asked[row, k]:.10g}"
            + (f" in class {class_name(label)}" if label else "")
            + f": its own values run from {low[k]:.10g} to {high[k]:.10g}. If its points do not "
            "depend on that condition, give it none, or leave that out with Cost(match_on=...)"
        )


def _excess(values: np.ndarray, bounds: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """By how many margins each value lies beyond the bounds."""
    return np.maximum((bounds[0] - values) / margins[0], (values - bounds[1]) / margins[1])


def _column_names(cond: Any, names: Names) -> list[str]:
    """What an error calls each of the `continuous_columns`."""
    found: list[str] = []
    for k, (path, leaf) in enumerate(jax.tree.leaves_with_path(cond)):
        if is_continuous(leaf):
            whole = "cond" + jax.tree_util.keystr(path)
            numbered = [f"{whole}[{j}]" for j in range(leaf[0].size)] if leaf.ndim > 1 else [whole]
            found += (names[k] if names else ()) or numbered
    return found
