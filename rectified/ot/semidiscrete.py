"""Potentials on a data set, and the cells into which they divide the source.

The potentials are the mean of those of several exact solves against fresh source points. That has
no step size to tune, and works in two dimensions and on heavy tails, where ott's stochastic
gradient ascent stalls.
"""

import numpy as np

from rectified.ot.assignment import assign

_TILE_ENTRIES = 1 << 20
_TILE_ROWS = 64


def sampled_potential(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The potential on `y` against the sample `x`, which may be several times as long."""
    repeats = len(x) // len(y)
    return np.asarray(assign(x, np.tile(y, (repeats, 1))).g).reshape(repeats, -1).mean(axis=0)


def mean_chi_square(chosen: np.ndarray, n: int) -> float:
    """An unbiased estimate, from draws, of the chi-square between their law and the uniform one."""
    counts, total = np.bincount(chosen, minlength=n).astype(float), len(chosen)
    return max(n * counts @ (counts - 1) / (total * (total - 1)) - 1, 0.0)


class Cells:
    """Finds the point `y_j` that minimises `|x - y_j|^2 - g_j`. Duplicates share their cell."""

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        distinct, self._cell, self._sizes = np.unique(
            points, axis=0, return_inverse=True, return_counts=True
        )
        self._members = np.argsort(self._cell, kind="stable")
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._centre = distinct.mean(axis=0, dtype=np.float64)
        self._centred = distinct - self._centre
        self._columns = np.ascontiguousarray(-2 * self._centred.T, np.float32)

    def locate(self, generator: np.random.Generator, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        """The index of each point's partner."""
        origin = x.mean(axis=0, dtype=np.float64)
        prices = np.einsum("jk,jk->j", self._centred, self._centred)
        prices -= (
            2 * self._centred @ (origin - self._centre) + np.bincount(self._cell, g) / self._sizes
        )
        prices, x = (prices - prices.min()).astype(np.float32), (x - origin).astype(np.float32)
        stride, cells = max(_TILE_ROWS, _TILE_ENTRIES // len(prices)), np.empty(len(x), np.int64)
        for start in range(0, len(x), stride):
            offers = x[start : start + stride] @ self._columns
            offers += prices
            cells[start : start + stride] = offers.argmin(axis=1)
        return self._members[self._starts[cells] + generator.integers(self._sizes[cells])]
