"""Exact optimal transport between equally many points, with a certificate."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from rectified.conditions import rows_by_class
from rectified.devices import Array, Scalar, call_on_host, is_traced
from rectified.errors import InputError
from rectified.ot import auction
from rectified.ot.centring import centre_pair
from rectified.ot.costs import Problem, pose
from rectified.ot.simd import WIDTH

MAX_POINTS = 1 << 18
TOLERANCE = 1e-6

_DENSE_POINTS = 8192  # a 256 MB matrix; beyond it, costs are recomputed when needed
_DENSE_POINTS_WIDE = 16_384  # for points so wide that recomputing is slow
_NO_MATRIX = np.empty((0, 0), np.float32)
_NO_POINTS = (np.empty((0, 0)), np.empty((0, 0)), np.empty((0, 0, 0), np.float32))


class Assignment(NamedTuple):
    """An optimal permutation, and the potentials that prove it.

    `f[i] + g[j] <= c(x0[i], x1[j])` for all pairs, up to float32's rounding of the centred costs,
    so no permutation has a mean cost below `cost - gap = mean(f) + mean(g)`.

    Attributes:
        permutation: `x0[i]` goes with `x1[permutation[i]]`.
        cost: The mean cost of those pairs.
        f: The potential of each point of `x0`.
        g: The potential of each point of `x1`.
        gap: The duality gap.
        saving: The mean cost of independent pairs, minus `cost`.
        ok: False if the input was not finite, which is an error outside `jit`.
    """

    permutation: Array
    cost: Scalar
    f: Array
    g: Array
    gap: Scalar
    saving: Scalar
    ok: Scalar


def assign(
    x0: Any = None, x1: Any = None, *, cost: Any = None, tolerance: float = TOLERANCE
) -> Assignment:
    """Find the permutation of `x1` that is closest to `x0` in mean squared distance.

    Args:
        x0: Points of shape `(n, ...)`.
        x1: Points of the same shape.
        cost: Another cost: an ott `CostFn`, a `Cost`, or an `(n, n)` matrix that needs no points.
        tolerance: The duality gap to reach, as a share of the saving over independent pairs.
            Below 1e-6, squared distances are computed in float64.

    It runs on the host, and under `jit` through a callback. Outside `jit` it returns NumPy arrays.
    """
    return solve(pose(x0, x1, cost), tolerance)


def require_solvable(n: int) -> None:
    """Refuse a block that would take too long."""
    if not 1 <= n <= MAX_POINTS:
        raise InputError(f"a block is limited to between 1 and {MAX_POINTS} points, not {n}")


def solve(problem: Problem, tolerance: float = TOLERANCE) -> Assignment:
    """`assign` for a posed problem, class by class if it has labels."""
    n = problem.n
    require_solvable(n)
    if is_traced(problem):
        scalar, vector = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(), (n,)])
        permutation, ok = vector.update(dtype=np.int32), scalar.update(dtype=bool)
        results = Assignment._make([permutation, scalar, vector, vector, scalar, scalar, ok])
        return call_on_host(partial(_solve_classes, tolerance=tolerance), results, problem)
    result = _solve_classes(problem, tolerance)
    if not result.ok:
        raise InputError("cannot pair points or costs that contain NaN or infinity")
    return result


def _failure(n: int) -> Assignment:
    unknown = np.full(n, np.nan)
    return Assignment(np.arange(n), np.nan, unknown, unknown, np.nan, np.nan, False)


def _solve_classes(problem: Problem, tolerance: float) -> Assignment:
    on_host: tuple[Any, ...] = problem  # NumPy arrays, and `None` for what is absent
    (x, y, matrix, x_labels, y_labels), n = on_host, problem.n
    if x_labels is None:
        return (
            _solve_points(x, y, tolerance) if matrix is None else _solve_matrix(matrix, tolerance)
        )
    permutation, f, g, totals = np.empty(n, np.int64), np.empty(n), np.empty(n), np.zeros(3)
    targets = rows_by_class(y_labels)
    for label, rows in rows_by_class(x_labels).items():
        columns = targets.get(label, rows[:0])
        if len(columns) != len(rows):
            return _failure(n)
        if matrix is None:
            part = _solve_points(x[rows], y[columns], tolerance)
        else:
            part = _solve_matrix(matrix[np.ix_(rows, columns)], tolerance)
        if not part.ok:
            return _failure(n)
        permutation[rows], f[rows], g[columns] = columns[part.permutation], part.f, part.g
        totals += len(rows) / n * np.array([part.cost, part.gap, part.saving])
    return Assignment(permutation, totals[0], f, g, totals[1], totals[2], True)


def _solve_points(x: np.ndarray, y: np.ndarray, tolerance: float) -> Assignment:
    n, d = x.shape
    limit = 2048 if d <= 4 else _DENSE_POINTS if d <= 64 else _DENSE_POINTS_WIDE
    dense = d > 1 and n <= limit and tolerance >= TOLERANCE
    dtype = np.float32 if dense else np.float64
    u, v = np.empty((n, d), dtype), np.empty((auction.padded(n), d), dtype)
    given = np.promote_types(x.dtype, y.dtype)
    row, column, unit, largest, mean, independent = centre_pair(
        _read_only(x, given), _read_only(y, given), u, v
    )
    if not independent < np.inf:
        return _failure(n)
    if d == 1:
        permutation, f, g = _sort(u[:, 0], v[:n, 0])
        return _certified(permutation, row + unit * f, column + unit * g, 0.0, independent)
    if dense:
        costs = (u @ v.T, *_NO_POINTS)
        prices = auction.opening_prices(costs[0], n)
    else:
        panels = np.ascontiguousarray(v.reshape(-1, WIDTH, d).transpose(0, 2, 1), np.float32)
        costs = (_NO_MATRIX, u, v, panels)
        rows, columns = u.astype(np.float32), np.ascontiguousarray(v.T, np.float32)
        tiles = (rows[start : start + 64] @ columns for start in range(0, n, 64))
        prices = reduce(np.maximum, (auction.opening_prices(tile, n) for tile in tiles))
    # The opening prices are closer to the final ones in high dimensions.
    epsilon = max(0.16 / d, 0.004)
    permutation, f, g, gap = auction.solve(*costs, prices, largest, mean, epsilon, tolerance)
    return _certified(permutation, row + unit * f, column + unit * g, unit * gap, independent)


def _sort(u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The permutation and potentials for the cost `u[i] * v[j]`, where an auction is slowest."""
    rows, columns = np.argsort(-u, kind="stable"), np.argsort(v, kind="stable")
    permutation, g = np.empty(len(u), np.int64), np.empty(len(u))
    permutation[rows] = columns
    g[columns] = np.r_[0, np.cumsum((u[rows[:-1]] + u[rows[1:]]) / 2 * np.diff(v[columns]))]
    return permutation, u * v[permutation] - g[permutation], g


def _read_only(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """One memory layout, so that numba compiles once for NumPy's arrays and for JAX's."""
    view = np.ascontiguousarray(x, dtype).view()
    view.flags.writeable = False
    return view


def _solve_matrix(matrix: np.ndarray, tolerance: float) -> Assignment:
    n, independent = len(matrix), matrix.mean(dtype=np.float64)
    if not np.isfinite(independent):
        return _failure(n)
    row = matrix.min(axis=1).astype(np.float64)
    reduced = matrix - row[:, None]
    column = reduced.min(axis=0)
    reduced -= column
    # The unit is the spread among a row's best options, so that huge penalties do not set it.
    options = np.sort(reduced[:: -(-n // 32)], axis=1)[:, : max(8, n // 16)]
    near = options[options > 0]
    unit = np.quantile(near, 0.25, method="lower") if near.size else reduced.mean() or 1.0
    costs = np.zeros((n, auction.padded(n)), np.float32)
    np.minimum(reduced, 1e9 * unit, out=reduced)
    np.divide(reduced, unit, out=costs[:, :n], casting="same_kind")
    permutation, f, g, _ = auction.solve(
        costs, *_NO_POINTS, np.zeros(n), float(costs.max()), float(costs.mean()), 0.5, tolerance
    )
    f, g = row + unit * f, column + unit * g
    gap = max(np.mean(matrix[np.arange(n), permutation] - f - g[permutation]), 0.0)
    return _certified(permutation, f, g, gap, independent)


def _certified(
    permutation: np.ndarray, f: np.ndarray, g: np.ndarray, gap: float, independent: float
) -> Assignment:
    cost = (f + g).sum() / len(f) + gap
    return Assignment(permutation, cost, f, g, gap, independent - cost, True)
