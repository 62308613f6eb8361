"""Values that many rows share: counts, ratings, flags and zeros.

A flow has a density, so it learns each such level as an interval, and its samples are rounded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rectified.devices import Array, namespace

_MAX_LEVELS = 512
_SPARE_LEVELS = 8  # beyond the outermost ones that were seen
# A column is discrete if a new row is less likely than this to bring a new value.
_UNSEEN, _UNSEEN_ON_LATTICE = 0.005, 0.1


def by_column(function: Callable[..., Any], x: Any, *tables: Any) -> Any:
    """`function(xp, column, *rows)` for each column of `x`, with its row of every table."""
    if namespace(x, tables) is np:
        return np.stack([function(np, *parts) for parts in zip(x.T, *tables, strict=True)], axis=1)
    return jax.vmap(lambda *parts: function(jnp, *parts), out_axes=1)(x.T, *tables)


def is_common(counts: np.ndarray) -> np.ndarray:
    """Which of a column's distinct values recur too often for chance."""
    return counts >= max(10, counts.sum() / 100)


def _levels(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values that a column can take, and which of them are levels."""
    common, unseen = is_common(counts) | (len(values) == 1), (counts == 1).sum() / counts.sum()
    if len(values) > _MAX_LEVELS or len(values) == 1:
        return values, common
    places = np.round((values - values[0]) / np.diff(values).min())
    step = (values[-1] - values[0]) / places[-1]
    is_even = places[-1] < _MAX_LEVELS and np.allclose(
        places * step, values - values[0], 0, step / 100
    )
    if not (is_even and unseen <= _UNSEEN_ON_LATTICE):
        return values, common | (unseen <= _UNSEEN)
    # Counts and rounded measurements may take any value on their lattice, seen or not.
    below = 0 if common[0] else _SPARE_LEVELS
    below = min(below, round(values[0] / step)) if values[0] >= 0 else below
    lattice = values[0] + step * np.arange(-below, places[-1] + 1 + _SPARE_LEVELS * ~common[-1])
    lattice[places.astype(int) + below] = values
    return lattice, np.ones(len(lattice), bool)


def _cells(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The levels with their intervals, and the outermost ones if nothing lies beyond them."""
    values, is_level = _levels(*np.unique(column, return_counts=True))
    gaps = np.diff(values) if len(values) > 1 else np.abs(values) * 1e-3 + (values == 0)
    low, high = values - np.r_[gaps[0], gaps][: len(values)] / 2, values + gaps[-1] / 2
    high[:-1] = low[1:]
    limits = np.where(is_level[[0, -1]], values[[0, -1]], [-np.inf, np.inf])
    return np.stack([low, high, values])[:, is_level], limits


class Ties(NamedTuple):
    """Level `k` of column `j` stands for the interval from `low[j, k]` to `high[j, k]`."""

    low: np.ndarray
    high: np.ndarray
    levels: np.ndarray
    least: np.ndarray  # of each column, if that is a level
    most: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "Ties | None":
        """Those of a table; `None` if it has none."""
        cells, limits = zip(*map(_cells, x.T), strict=True)
        if not (count := max(cell.shape[1] for cell in cells)):
            return None
        padding = ([(0, 0), (0, count + 1 - cell.shape[1])] for cell in cells)
        padded = [np.pad(c, p, constant_values=np.inf) for c, p in zip(cells, padding, strict=True)]
        low, high, levels = np.stack(padded, axis=1)
        least, most = np.transpose(limits)
        return cls(low, high, levels, least, most)

    def rounded(self, x: Any) -> Any:
        """Each value in a level's interval, or beyond an outermost level, becomes that level."""

        def column(xp: Any, x: Any, low: Any, high: Any, levels: Any, least: Any, most: Any) -> Any:
            x = xp.clip(x, least, most)
            k = xp.searchsorted(high, x)
            return xp.where(x >= low[k], levels[k], x)

        return by_column(column, x, *self).astype(x.dtype)

    def spread(self, generator: np.random.Generator, x: Array) -> np.ndarray:
        """Each level becomes a uniform draw from its interval."""

        def column(_: Any, x: Any, low: Any, high: Any) -> Any:
            k, x = np.searchsorted(high, x), x.astype(float)
            tied = x >= low[k]
            x[tied] = generator.uniform(low[k[tied]], high[k[tied]])
            return x

        return by_column(column, x, self.low, self.high)
