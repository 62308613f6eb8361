"""Shift and scale a cloud as a whole, which leaves its optimal pairing unchanged."""

import numpy as np
from numba import njit

_OUTLYING = 25.0  # times the mean squared radius
_SWAMPED = 0.02  # outliers are set aside when the rest hold less of the spread than this

_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@_kernel
def _bulk(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The centre of the bulk, each point's squared distance from it, and the bulk's mean one."""
    n, d = x.shape
    centre, squares, limit = np.empty(d), np.zeros(n), np.inf
    while True:
        centre[:], count = 0.0, 0
        for i in range(n):
            if squares[i] <= limit:
                count += 1
                for k in range(d):
                    centre[k] += x[i, k]
        for k in range(d):
            centre[k] /= count
        spread = 0.0
        for i in range(n):
            square = 0.0
            for k in range(d):
                square += (x[i, k] - centre[k]) ** 2
            spread += square / count if squares[i] <= limit else 0.0
            squares[i] = square
        limit, rest = _OUTLYING * spread, 0.0
        for square in squares:
            rest += square / count if square <= limit else 0.0
        if not 0 < rest < _SWAMPED * spread:
            return centre, squares, spread


@_kernel
def centre_pair(
    x: np.ndarray, y: np.ndarray, u: np.ndarray, v: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float, float, float, float]:
    """Fill `u` and `v` so that `|x_i - y_j|^2 = row_i + column_j + unit * (u_i . v_j)`.

    The bulk of each gets mean zero and unit radius. Far outliers do not count, as they would push
    the bulk to where float32 cannot resolve it. Spare rows of `v` repeat its first.

    Returns:
        `row`, `column` and `unit`; a bound on `|u_i . v_j|` and its mean over all pairs; and the
        mean squared distance over all pairs, which is finite only if the input is.
    """
    n, d = x.shape
    x_centre, row, x_spread = _bulk(x)
    y_centre, column, y_spread = _bulk(y)
    x_scale = -1.0 if x_spread == 0 else -1 / np.sqrt(x_spread)
    y_scale = 1.0 if y_spread == 0 else 1 / np.sqrt(y_spread)
    x_sum, y_sum, x_radius, y_radius, total = np.zeros(d), np.zeros(d), 0.0, 0.0, 0.0
    for i in range(n):
        x_radius, y_radius = max(x_radius, row[i]), max(y_radius, column[i])
        along_x = along_y = 0.0
        for k in range(d):
            a, b, shift = x[i, k] - x_centre[k], y[i, k] - y_centre[k], x_centre[k] - y_centre[k]
            u[i, k], v[i, k] = a * x_scale, b * y_scale
            x_sum[k] += a
            y_sum[k] += b
            along_x += (2 * a + shift) * shift
            along_y += 2 * b * shift
        row[i] += along_x
        column[i] -= along_y
        total += row[i] + column[i]
    mean, unit = 0.0, -2 / (x_scale * y_scale)
    for k in range(d):
        mean += x_sum[k] * y_sum[k] * x_scale * y_scale / n**2
        for i in range(n, len(v)):
            v[i, k] = v[0, k]
    largest = np.sqrt(x_radius) * np.sqrt(y_radius) * 2 / unit
    return row, column, unit, largest, mean, total / n + unit * mean
