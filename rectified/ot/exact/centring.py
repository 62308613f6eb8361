"""Shift and scale a cloud as a whole, which leaves its optimal pairing unchanged."""

from typing import NamedTuple

import numpy as np

from rectified.ot.exact.compiling import summing
from rectified.ot.exact.ground import Ground, read_only
from rectified.ot.exact.simd import padded
from rectified.ot.exact.solution import ROUNDING, Solution, at_most

_OUTLYING = 25.0  # times the mean squared radius
_SWAMPED = 0.02  # outliers are set aside when the rest hold less of the spread than this
_APART = 4.0  # the least possible cost, over the product of the radii
_SINGLE = 2.0**-24  # float32's rounding


class Centred(NamedTuple):
    """Two clouds, as the float32 factors of their squared distances.

    The cost of `ground` is `unit * (u[i] @ v[j]) + terms[0][i] + terms[1][j]`. With `floors` in
    place of the `terms`, that sum stays below the cost even if the product is taken in float32.

    Attributes:
        v: It has spare rows that repeat its first, as the scans need.
        ground: The clouds themselves, or, if they are far apart or of unlike size, moved onto
            each other. Then `|x_i - y_j|^2 = cost / ground.scale + rests[0][i] + rests[1][j]`.
        largest: A bound on `|u[i] @ v[j]|`.
        independent: The mean squared distance of all pairs. It is finite only if the input is.
    """

    u: np.ndarray
    v: np.ndarray
    ground: Ground
    unit: float
    terms: tuple[np.ndarray, np.ndarray]
    floors: tuple[np.ndarray, np.ndarray]
    rests: tuple[np.ndarray, np.ndarray]
    largest: float
    mean: float
    independent: float
    is_moved: bool

    def unmoved(self, found: Solution) -> Solution:
        """A solution under `ground` as one for the clouds as they were given."""
        found = found.lowered(self.u.shape[1], 2)
        if not self.is_moved:
            return found
        plan, (x_rests, y_rests) = found.plan, self.rests
        costs, f, g = (values / self.ground.scale for values in found[1:])
        costs += x_rests[plan.rows] + y_rests[plan.columns]
        return Solution(plan, costs, at_most(f, x_rests), at_most(g, y_rests))


def centre(x: np.ndarray, y: np.ndarray, *, may_move: bool = True) -> Centred:
    """The bulk of each cloud gets mean zero and unit radius in `u` and `v`.

    Far outliers do not count, as they would push the bulk to where float32 cannot resolve it.
    """
    given = np.promote_types(x.dtype, y.dtype)
    x, y = read_only(x, given), read_only(y, given)
    u, v, centres, scale, *rest = _centre(x, y, padded(len(y)), may_move)
    return Centred(u, v, Ground(x, y, centres, scale, 2.0, x[:0]), *rest)


@summing
def _bulk(x: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, float]:
    """Fill in the bulk's centre. Returns each point's squared distance, and the bulk's radius."""
    n, d = x.shape
    squares, limit = np.zeros(n), np.inf
    while True:
        count = 0
        for k in range(d):
            centre[k] = 0.0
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
            spread += square if squares[i] <= limit else 0.0
            squares[i] = square
        limit, rest = _OUTLYING * spread / count, 0.0
        for square in squares:
            rest += square if square <= limit else 0.0
        if not 0 < rest < _SWAMPED * spread:
            return squares, np.sqrt(spread / count)


@summing
def _factor(
    x: np.ndarray, centre: np.ndarray, scale: float, shift: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scaled points; and of the centred ones, the mean and twice each one's part of `shift`."""
    n, d = x.shape
    scaled, mean, along = np.empty((length, d), np.float32), np.zeros(d), np.empty(n)
    for i in range(n):
        product = 0.0
        for k in range(d):
            offset = x[i, k] - centre[k]
            scaled[i, k] = offset * scale
            mean[k] += offset * (1 / n)
            product += offset * shift[k]
        along[i] = 2 * product
    for i in range(n, length):
        for k in range(d):
            scaled[i, k] = scaled[0, k]
    return scaled, mean, along


@summing
def _centre(x: np.ndarray, y: np.ndarray, width: int, may_move: bool) -> tuple:
    (n, d), m = x.shape, len(y)
    centres, shift = np.empty((2, d)), np.empty(d)
    x_squares, x_radius = _bulk(x, centres[0])
    y_squares, y_radius = _bulk(y, centres[1])
    x_radius, y_radius = x_radius or y_radius or 1.0, y_radius or x_radius or 1.0
    for k in range(d):
        shift[k] = centres[0, k] - centres[1, k]
    u, x_mean, x_terms = _factor(x, centres[0], -1 / x_radius, shift, n)
    v, y_mean, y_terms = _factor(y, centres[1], 1 / y_radius, shift, width)
    x_variance, y_variance = x_squares.sum() / n, y_squares.sum() / m
    shifted = distance = mean = 0.0
    for k in range(d):
        x_variance -= x_mean[k] ** 2
        y_variance -= y_mean[k] ** 2
        shifted += shift[k] ** 2
        distance += (shift[k] + x_mean[k] - y_mean[k]) ** 2
        mean -= x_mean[k] * y_mean[k] / (x_radius * y_radius)
    independent = distance + x_variance + y_variance
    moves = may_move and independent > (2 + _APART) * np.sqrt(abs(x_variance * y_variance))
    scale = x_radius / y_radius if moves else 1.0
    unit = 2 * scale * x_radius * y_radius
    x_floors, y_floors, x_rests, y_rests = np.empty(n), np.empty(m), np.empty(n), np.empty(m)
    error, x_reach, y_reach = unit * (d + 8) * _SINGLE / 2, 0.0, 0.0
    for i in range(n):
        whole = x_squares[i] + x_terms[i] + shifted
        x_terms[i] = x_squares[i] if moves else whole
        x_rests[i] = whole - x_terms[i] / scale - ROUNDING * (x_squares[i] / scale + shifted)
        x_floors[i] = x_terms[i] - error * x_squares[i] / x_radius**2 - 1e-14 * abs(x_terms[i])
        x_reach = max(x_reach, x_squares[i] / x_radius**2)
    for j in range(m):
        whole = y_squares[j] - y_terms[j]
        y_terms[j] = scale**2 * y_squares[j] if moves else whole
        y_rests[j] = whole - y_terms[j] / scale - ROUNDING * (y_squares[j] + shifted)
        y_floors[j] = y_terms[j] - error * y_squares[j] / y_radius**2 - 1e-14 * abs(y_terms[j])
        y_reach = max(y_reach, y_squares[j] / y_radius**2)
    terms, floors, rests = (x_terms, y_terms), (x_floors, y_floors), (x_rests, y_rests)
    largest, centres = np.sqrt(x_reach) * np.sqrt(y_reach), centres if moves else np.zeros((2, d))
    return u, v, centres, scale, unit, terms, floors, rests, largest, mean, independent, moves
