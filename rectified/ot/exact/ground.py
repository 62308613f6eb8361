"""The cost of one pair in float64, which is what the solver is exact for."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import uintp

from rectified.ot.exact.compiling import compiled, inlined

DEAREST = 1e200  # stands for a cost that is forbidden or overflows; its sums are still finite


class Ground(NamedTuple):
    """The cost `|x'[i] - y'[j]|^p`, for `x' = x - centres[0]` and `y' = scale * (y - centres[1])`.

    If there is a matrix, it is `scale * matrix[i, j] - centres[0, i] - centres[1, j]` instead, and
    zero in a further row. Either way it is not negative, and the input needs no copy in float64.
    """

    x: np.ndarray
    y: np.ndarray
    centres: np.ndarray
    scale: float
    p: float
    matrix: np.ndarray

    @classmethod
    def between(cls, x: np.ndarray, y: np.ndarray, p: float) -> "Ground":
        """The cost between points that stay where they are."""
        x, y = read_only(x), read_only(y)
        return cls(x, y, np.zeros((2, x.shape[1])), 1.0, float(p), read_only(x[:0]))

    @classmethod
    def of_matrix(cls, matrix: np.ndarray, scale: float, least: np.ndarray) -> "Ground":
        """Given costs, less the `least` of their rows and then of their columns."""
        nothing = read_only(np.empty((0, 0), matrix.dtype))
        return cls(nothing, nothing, least, scale, 1.0, matrix)

    def moved(self) -> tuple[np.ndarray, np.ndarray]:
        """`x'` and `y'`."""
        return self.x - self.centres[0], self.scale * (self.y - self.centres[1])

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The costs of these pairs."""
        return costs_at((*self,), rows, columns)


def read_only(x: np.ndarray, dtype: Any = None) -> np.ndarray:
    """One memory layout, so that numba compiles once for NumPy's arrays and for JAX's."""
    view = np.ascontiguousarray(x, dtype).view()
    view.flags.writeable = False
    return view


@inlined
def power(square: Any, p: float) -> Any:
    """The cost of a pair at this squared distance, or of one in each lane."""
    return square if p == 2 else math.sqrt(square) if p == 1 else min(square ** (p / 2), DEAREST)


@inlined(fastmath={"reassoc"})
def _add(total: float, term: float) -> float:
    return total + term  # the one step that may be reordered, so that the sum is vectorised


@inlined
def cost(ground: tuple[Any, ...], i: int, j: int) -> float:
    """`ground` holds the fields of a `Ground`: numba takes a plain tuple several times as fast."""
    x, y, centres, scale, p, matrix = ground
    if len(matrix):
        if i == len(matrix):
            return 0.0
        return min(matrix[uintp(i), uintp(j)] * scale - centres[0, i] - centres[1, j], DEAREST)
    square = 0.0
    for k in range(x.shape[1]):
        gap = (x[uintp(i), k] - centres[0, k]) - scale * (y[uintp(j), k] - centres[1, k])
        square = _add(square, gap * gap)
    return power(square, p)


@compiled
def costs_at(ground: tuple[Any, ...], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    costs = np.empty(len(rows))
    for k in range(len(rows)):
        costs[k] = cost(ground, rows[k], columns[k])
    return costs
