"""Exact optimal transport between clouds of any sizes and weights, for the cost `|x - y|^p`.

Repeated points are merged. `levels` then solves pools of neighbouring points first, and ever finer
ones from their prices. On each level `rounds` takes turns at looking through all pairs for each
row's best few (`sieve`, or `descent` in a few dimensions) and at auctioning those (`market`). The
`simplex` method finishes in float64, and a last look at all pairs proves that it has.

Only that last step and that last look decide the answer. All else makes them quick.
"""

import math

import numpy as np

from rectified.errors import InputError
from rectified.ot.exact import levels, line, progress
from rectified.ot.exact.centring import centre
from rectified.ot.exact.ground import Ground
from rectified.ot.exact.repeats import Repeats, unmerged
from rectified.ot.exact.solution import Solution

MAX_POINTS = 1 << 18
MAX_TREE_POINTS = 1 << 21

_UNDERFLOW = 1e-250
_FARTHEST = 1e150  # units, whose square is still finite


def between_clouds(
    x: np.ndarray, y: np.ndarray, a: np.ndarray, b: np.ndarray, p: float
) -> tuple[Solution, float]:
    """The solution in a unit of length in which float64 can hold the costs, and that unit.

    `x` and `y` are finite. The masses `a` and `b` are positive integers with the same sum.
    """
    x_repeats, y_repeats = Repeats.among(x), Repeats.among(y)
    x, y = x[x_repeats.firsts].astype(float), y[y_repeats.firsts].astype(float)
    _require_solvable(len(x), len(y), x.shape[1])
    masses = x_repeats.totals(a), y_repeats.totals(b)
    farthest = float(max(abs(x).max(), abs(y).max()))
    length = float(max(abs(x - x[0]).max(), abs(y - x[0]).max())) or farthest or 1.0
    length = min(length * 2 * math.sqrt(x.shape[1]), 1e308)
    with progress.shown(len(x) + len(y)):
        while True:
            # A power of two rounds nothing, but may leave the longest move at a half.
            unit = 2.0 ** min(math.frexp(length)[1], 1023) if p <= 800 else length
            if not farthest / _FARTHEST < unit < np.inf:
                raise InputError("float64 cannot hold these points together with their distances")
            found = _between_distinct(x / unit, y / unit, *masses, p)
            if found.costs.max() > _UNDERFLOW:
                break
            moves = x[found.plan.rows] - y[found.plan.columns]
            if not (length := np.hypot.reduce(moves, axis=1, initial=0).max()):
                found = found._replace(f=np.zeros(len(x)), g=np.zeros(len(y)))
                break
    plan = unmerged(found.plan, x_repeats, y_repeats, a, b)
    x_kinds, y_kinds = x_repeats.kinds, y_repeats.kinds
    costs = Ground.between(x / unit, y / unit, p).at(x_kinds[plan.rows], y_kinds[plan.columns])
    return Solution(plan, costs, found.f[x_kinds], found.g[y_kinds]), unit


def _require_solvable(n: int, m: int, d: int) -> None:
    few = levels.TREE_DIMENSIONS
    if d > 1 and (max(n, m) > MAX_TREE_POINTS or (d > few and n * m > MAX_POINTS**2)):
        raise InputError(
            f"exact transport is limited to {MAX_TREE_POINTS:,} distinct points at each end, and "
            f"in more than {few} dimensions to {MAX_POINTS:,} by {MAX_POINTS:,} pairs, but these "
            f"are {n:,} and {m:,} in {d}: take a sample, or use rf.sliced_wasserstein"
        )


def _between_distinct(
    x: np.ndarray, y: np.ndarray, a: np.ndarray, b: np.ndarray, p: float
) -> Solution:
    if len(x) < len(y):
        return _between_distinct(y, x, b, a, p).transposed()
    if p == 2 and (points := centre(x, y)).is_moved:
        return points.unmoved(_between_moved(*points.ground.moved(), a, b, p))
    return _between_moved(x, y, a, b, p).lowered(x.shape[1], p)


def _between_moved(
    x: np.ndarray, y: np.ndarray, a: np.ndarray, b: np.ndarray, p: float
) -> Solution:
    ground = Ground.between(x, y, p)
    if x.shape[1] == 1:
        return line.solve(ground, a, b)
    rows, columns = levels.Cloud.of(x, a), levels.Cloud.of(y, b)
    found, f, g = levels.solve(rows, columns, p), np.empty(len(x)), np.empty(len(y))
    f[rows.boxes.order], g[columns.boxes.order] = found.lists.best, -found.prices
    plan = found.plan.renamed(rows.boxes.order, columns.boxes.order)
    return Solution(plan, ground.at(plan.rows, plan.columns), f, g)
