"""Shortlists from a pass over all pairs.

Costs in float32, lowered by a bound on their rounding, rule out nearly all columns. Those that are
left get their cost in float64, so a rough sieve loses time and never exactness.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import uintp
from numba.cpython.unsafe.numbers import trailing_zeros

from rectified import hosts
from rectified.ot.exact.centring import Centred, centre
from rectified.ot.exact.compiling import compiled, inlined, kernel
from rectified.ot.exact.entries import Entries
from rectified.ot.exact.ground import Ground, cost
from rectified.ot.exact.shortlists import LENGTH, Shortlists, consider, longest
from rectified.ot.exact.simd import WIDTH, at_most, bit_count, load, padded, splat, store

_TILE_ENTRIES = 1 << 17  # they stay in the cache
_TILE_ROWS = 64
_KEPT_ENTRIES = 1 << 27  # 512 MB
_KEPT_DIMENSIONS = 24  # with fewer, computing a tile is as fast as reading it from memory
_THREADED_ENTRIES = 1 << 24
_HUGE = 1e30
_RANK = 13  # of the lanes' minima: nearly `LENGTH` columns lie below that one


class _Product:
    """The matrix `finish(u @ v.T)`, of which a slice of rows is computed when it is asked for."""

    def __init__(self, u: np.ndarray, v: np.ndarray, finish: Callable[[np.ndarray], Any]) -> None:
        self._u, self._columns, self._finish = u, np.ascontiguousarray(v.T), finish
        self._kept: dict[int, np.ndarray] = {}
        size = len(u) * len(v)
        is_worth_it = u.shape[1] >= _KEPT_DIMENSIONS or size <= 8 * _TILE_ENTRIES
        self._keeps = is_worth_it and size <= _KEPT_ENTRIES

    def __getitem__(self, rows: slice) -> np.ndarray:
        if (tile := self._kept.get(rows.start)) is None:
            self._finish(tile := self._u[rows] @ self._columns)
        if self._keeps:
            self._kept[rows.start] = tile
        return tile


class Sieve:
    """Finds shortlists, given a float32 matrix that bounds the costs from below.

    Args:
        ground: The exact costs.
        matrix: Its rows are padded to whole vectors. It is only read by slices of rows.
        unit: The cost of a pair is at least `unit * matrix[i, j] + floors[0][i] + floors[1][j]`.
        floors: See `unit`.
    """

    def __init__(
        self, ground: Ground, matrix: Any, unit: float, floors: tuple[np.ndarray, np.ndarray]
    ) -> None:
        self.ground, self._matrix, self._unit, self._floors = ground, matrix, unit, floors

    @classmethod
    def of_points(cls, points: Centred, p: float, typical: float = 0) -> "Sieve":
        """For the cost `|x - y|^p`. A large `p` needs the `typical` cost of a pair in use."""
        u, v, ground, unit = points[:4]
        if p == 2:
            return cls(ground, _Product(u, v, lambda _: None), unit, points.floors)
        # One product gives the squared distances, in a unit that keeps their powers in range.
        square = max(typical ** (2 / p) or unit, 1e-12 * unit, 10 ** (-500 / p))
        rounding = (u.shape[1] + 8) * 2.0**-23
        x_floors, y_floors = ((floor - rounding * abs(floor)) / square for floor in points.floors)
        u = np.column_stack([u * (unit / square), x_floors, np.ones(len(u))]).astype(np.float32)
        v = np.column_stack([v, np.ones(len(v)), np.resize(y_floors, len(v))]).astype(np.float32)
        unit = math.exp(min(p / 2 * math.log(square), 345) - p * 1e-6)
        nothing = np.zeros(len(x_floors)), np.zeros(len(y_floors))
        return cls(ground._replace(p=float(p)), _Product(u, v, partial(_raise, p)), unit, nothing)

    def __call__(self, prices: np.ndarray, plan: Entries, reach: float) -> Shortlists:
        """Each row's best columns, as far as their offers are within `reach` of the best."""
        lists, (n, m) = Shortlists.empty(plan.rows), map(len, self._floors)
        rough = _rough_prices(prices, self._floors[1], self._unit, padded(m))
        costs = (*self.ground,), self._unit, self._floors[0]
        shared = *costs, prices, rough, plan.homes, reach, (*lists,)
        if isinstance(self._matrix, np.ndarray):
            _sift(self._matrix, 0, *shared)
            return lists
        stride = max(_TILE_ROWS, _TILE_ENTRIES // m)

        def scan(start: int) -> None:
            _sift(self._matrix[start : start + stride], start, *shared)

        for _ in (hosts.on_cores if n * m > _THREADED_ENTRIES else map)(scan, range(0, n, stride)):
            pass
        return lists


def least_offers(x: np.ndarray, y: np.ndarray, prices: np.ndarray, p: float) -> np.ndarray:
    """`min_j |x_i - y_j|^p + prices_j` for each `x_i`."""
    rows = np.arange(len(x))
    scan = Sieve.of_points(centre(x, y, may_move=False), p)
    return scan(prices, Entries(rows, 0 * rows, rows), 0.0).best


def _raise(p: float, squares: np.ndarray) -> None:
    if p == 1:
        _take_roots(squares.reshape(-1))
    else:
        np.power(squares.clip(0, _HUGE ** min(2 / p, 1), out=squares), p / 2, out=squares)


@kernel
def _take_roots(squares: np.ndarray) -> None:
    for k in range(0, len(squares), WIDTH):
        store(squares, k, math.sqrt(max(load(squares, k), 0)))


@compiled
def _rough_prices(prices: np.ndarray, floors: np.ndarray, unit: float, width: int) -> np.ndarray:
    """The columns' terms of an offer, rounded down. The padding is NaN, which never passes."""
    rough = np.full(width, np.nan, np.float32)
    for j in range(len(prices)):
        price = (prices[j] + floors[j] - 1e-15 * abs(prices[j])) / unit
        price = min(price, _HUGE)
        rough[j] = price - 2.0**-22 * abs(price) - 1 / _HUGE
    return rough


@compiled
def _sift(
    tile: np.ndarray,
    start: int,
    ground: tuple[Any, ...],
    unit: float,
    floors: np.ndarray,
    prices: np.ndarray,
    rough: np.ndarray,
    homes: np.ndarray,
    reach: float,
    fields: tuple[Any, ...],
) -> None:
    """Fill in the shortlists of the rows from `start` on, whose part of the matrix is `tile`."""
    lists = Shortlists(*fields)
    scratch = (
        np.empty((longest(lists, start, start + len(tile)), 2)),
        np.empty(WIDTH, np.float32),
        np.empty(len(rough) // WIDTH + 1, np.int64),
    )
    _sift_rows(ground, tile, start, unit, floors, prices, rough, homes, reach, lists, *scratch)


@inlined
def _ranked(tile: np.ndarray, row: int, rough: np.ndarray, minima: np.ndarray) -> float:
    """A rough offer that about as many columns stay under as a shortlist holds."""
    least = other = splat(np.inf, rough)
    for j in range(0, len(rough), WIDTH):  # two in turn, so that neither waits for its last result
        offers = load(tile, row * len(rough) + j) + load(rough, j)
        least, other = other, min(offers, least)
    least = min(other, least)
    limit = np.inf
    store(minima, 0, least)
    for minimum in minima:
        rank = bit_count(at_most(least, minimum))
        limit = min(limit, minimum if rank >= _RANK else np.inf)
    return limit


@kernel
def _sift_rows(
    ground: tuple[Any, ...],
    tile: np.ndarray,
    start: int,
    unit: float,
    floors: np.ndarray,
    prices: np.ndarray,
    rough: np.ndarray,
    homes: np.ndarray,
    reach: float,
    lists: Shortlists,
    ranking: np.ndarray,
    minima: np.ndarray,
    found: np.ndarray,
) -> None:
    blur = (ground[0].shape[1] + 8) * 2.0**-22  # the usual error of a rough offer
    width, first = len(rough), start * WIDTH % len(rough)
    for row in range(len(tile)):
        # Rows start in different places, or among ties they would all list the same columns.
        i, first = start + row, first + WIDTH if first + WIDTH < width else 0
        ceiling = tile[row, homes[i]] + np.float64(rough[homes[i]]) + reach / unit + blur
        if reach == np.inf and lists.starts[i + 1] - lists.starts[i] <= 2 * LENGTH:
            ceiling = _ranked(tile, row, rough, minima)
        ceiling = max(ceiling, -_HUGE)
        ceiling += 2.0**-22 * abs(ceiling)
        while True:
            lists.stops[i], lists.best[i] = lists.starts[i], np.inf
            worst, limit, count = np.inf, ceiling, 0
            for step in range(first, first + width, WIDTH):
                at = step if step < width else step - width
                passed = at_most(load(tile, row * width + at) + load(rough, at), limit)
                found[uintp(count)], count = at << WIDTH | passed, count + (passed != 0)
            for k in range(count):
                at, passed = found[k] >> WIDTH, found[k] & (1 << WIDTH) - 1
                if limit < ceiling:
                    passed = at_most(load(tile, row * width + at) + load(rough, at), limit)
                while passed:
                    j, passed = at + trailing_zeros(passed), passed & passed - 1
                    exact = cost(ground, i, j)
                    offer = exact + prices[uintp(j)]
                    if offer < worst:
                        worst = consider(lists, i, ranking, j, exact, offer, reach)
                        if worst < np.inf:
                            limit = min(ceiling, _rough(worst, floors[i], unit))
            hidden = unit * (ceiling - 2.0**-22 * abs(ceiling)) if ceiling < np.inf else np.inf
            hidden += floors[i] - 1e-15 * (abs(hidden) + abs(floors[i])) if hidden < np.inf else 0
            lists.bounds[i] = min(worst, hidden)
            # Otherwise rounding may have hidden the best column.
            if lists.bounds[i] >= lists.best[i] or ceiling >= _rough(worst, floors[i], unit):
                break
            ceiling = _rough(worst, floors[i], unit)


@inlined
def _rough(offer: float, floor: float, unit: float) -> float:
    """A rough offer that no column exceeds whose exact one is at most `offer`."""
    limit = max((offer - floor + 1e-15 * abs(offer)) / unit, -_HUGE)
    return limit + 2.0**-22 * abs(limit)
