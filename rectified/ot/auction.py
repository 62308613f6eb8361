"""Bertsekas's auction with epsilon-scaling, on shortlists that never cost exactness.

Rows bid for columns. A row's offer for a column is its cost plus the column's price, and each row
remembers only its few best columns, with a `bound` that every other offer exceeded when it last
looked. Prices only rise, so the bound stays true, and a row rescans only once its whole shortlist
has become dearer than that. The same bounds give feasible dual potentials without another pass.

Scans run in float32. Bids run in integers, so ties cannot stall them: a shortlist entry holds the
cost in its high bits and the column in its low bits, and one `min` finds both.

numba keys its cache on this file alone: touch it after editing `simd.py`.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, uintp
from numba.cpython.unsafe.numbers import trailing_zeros

from rectified.ot.simd import (
    WIDTH,
    add,
    add_product,
    at_most,
    if_less,
    load,
    smallest,
    splat,
    store,
)

_TILE_ROWS = 16  # rows whose costs are computed together when there is no matrix
_SEGMENT = 2048  # longer rows are scanned in segments, which lengthens their shortlists
_MAX_SEGMENTS = 8
_NEVER = 1 << 62
_HOPE = 20
_MAX_SETBACKS = 3

# Reference counting would cost more than a bid does.
_kernel = njit(cache=True, error_model="numpy", _nrt=False)
_inlined = njit(inline="always", error_model="numpy", _nrt=False)


class Costs(NamedTuple):
    """An `n` by `n` problem, scaled so that typical costs are of order one.

    Give either `matrix`, or the other three for the cost `x[i] . y[j]`; the rest stay empty.
    """

    matrix: np.ndarray  # float32 (n, padded(n))
    x: np.ndarray  # float64 (n, d)
    y: np.ndarray  # float64 (padded(n), d)
    panels: np.ndarray  # float32 (padded(n) / WIDTH, d, WIDTH): y, laid out for the scan


class _Market(NamedTuple):
    prices: np.ndarray
    scan_prices: np.ndarray  # the prices in float32; infinite for the padding
    owners: np.ndarray
    shortlists: np.ndarray
    lengths: np.ndarray
    bounds: np.ndarray
    column_mask: int
    ticks: float  # integer steps per unit of cost
    # Scratch space
    queue: np.ndarray
    stale: np.ndarray
    tile: np.ndarray
    tile_points: np.ndarray
    offers: np.ndarray
    positions: np.ndarray


def padded(n: int) -> int:
    """The row length that the scan needs for `n` columns."""
    return -(-n // WIDTH) * WIDTH


@_inlined
def _cost(costs: Costs, i: int, j: int) -> float:
    cost = np.float64(costs.matrix[uintp(i), uintp(j)]) if len(costs.matrix) else 0.0
    for k in range(costs.x.shape[1]):
        cost += costs.x[uintp(i), k] * costs.y[uintp(j), k]
    return cost


@_inlined
def _fill_tile(costs: Costs, market: _Market, count: int) -> None:
    """Compute the costs of the first `count` stale rows, four rows at a time."""
    tile, points, panels = market.tile, market.tile_points, costs.panels
    d, stride = points.shape[1], tile.shape[1]
    for row in range(count):
        for k in range(d):
            points[row, k] = costs.x[market.stale[row], k]
    for panel in range(len(panels)):
        for row in range(0, count, 4):
            a = b = c = e = splat(0)
            for k in range(d):
                y, r, u = load(panels, (panel * d + k) * WIDTH), uintp(row), uintp(k)
                a = add_product(a, y, splat(points[r, u]))
                b = add_product(b, y, splat(points[r + uintp(1), u]))
                c = add_product(c, y, splat(points[r + uintp(2), u]))
                e = add_product(e, y, splat(points[r + uintp(3), u]))
            start = row * stride + panel * WIDTH
            store(tile, start, a)
            store(tile, start + stride, b)
            store(tile, start + 2 * stride, c)
            store(tile, start + 3 * stride, e)


@_inlined
def _scan(rows: np.ndarray, row: int, market: _Market, segment: int, length: int) -> float:
    """Note the two best offers in each lane of a segment, and return the best of the rest."""
    start = segment * length
    first = second = third = splat(np.inf)
    position = first_at = second_at = splat(start)
    for j in range(start, min(start + length, len(market.scan_prices)), WIDTH):
        offer = add(load(rows, row * rows.shape[1] + j), load(market.scan_prices, j))
        second_at = if_less(offer, first, first_at, if_less(offer, second, position, second_at))
        first_at = if_less(offer, first, position, first_at)
        loser = if_less(first, offer, offer, first)
        first = if_less(offer, first, offer, first)
        last = if_less(second, loser, loser, second)
        second = if_less(loser, second, loser, second)
        third = if_less(last, third, last, third)
        position = add(position, splat(WIDTH))
    slot = 2 * WIDTH * segment
    store(market.offers, slot, first)
    store(market.offers, slot + WIDTH, second)
    store(market.positions, slot, first_at)
    store(market.positions, slot + WIDTH, second_at)
    return smallest(third)


@_inlined
def _rescan(costs: Costs, market: _Market, i: int, rows: np.ndarray, row: int) -> None:
    """Rebuild the shortlist of row `i`, whose costs are `rows[row]`."""
    segments = len(market.offers) // (2 * WIDTH)
    length = -(-len(market.scan_prices) // (segments * WIDTH)) * WIDTH
    bound = np.float32(0.5 * _NEVER / market.ticks)  # finite, which keeps the padding out
    for segment in range(segments):
        bound = min(bound, _scan(rows, row, market, segment, length))
    count, best = 0, _NEVER
    for slot in range(0, len(market.offers), 2 * WIDTH):
        chosen = at_most(load(market.offers, slot), splat(bound))
        chosen |= at_most(load(market.offers, slot + WIDTH), splat(bound)) << WIDTH
        while chosen:
            lane = trailing_zeros(chosen)
            chosen &= chosen - 1
            j = np.int64(market.positions[uintp(slot + lane)]) + lane % WIDTH
            entry = np.int64(_cost(costs, i, j) * market.ticks) & ~market.column_mask | j
            market.shortlists[uintp(i), uintp(count)] = entry
            best = min(best, entry + market.prices[uintp(j)])
            count += 1
    market.lengths[i] = count
    # Rounding must not leave a fresh shortlist stale.
    market.bounds[i] = max(np.int64(bound * market.ticks), best)


@_inlined
def _two_best(market: _Market, i: int) -> tuple[int, int]:
    best = second = _NEVER
    for slot in range(market.lengths[uintp(i)]):
        entry = market.shortlists[uintp(i), uintp(slot)]
        offer = entry + market.prices[uintp(entry & market.column_mask)]
        second = min(second, max(best, offer))
        best = min(best, offer)
    return best, second


@_kernel
def _run_phase(costs: Costs, market: _Market, epsilon: float, patience: int, spare: int) -> float:
    """Assign every row to within `epsilon` of its best offer, and return that epsilon.

    It grows after every `patience` bids, which ends price wars in bounded time. The last `spare`
    rows stay unassigned: they search the longest, and barely move the prices.
    """
    n, mask, queue = len(market.owners), market.column_mask, market.queue
    dense = len(costs.matrix) > 0
    for i in range(n):
        market.owners[i], queue[i] = -1, i
    # The queue is a ring, so that rows bid in turn; a stack would let a few fight on alone.
    head, tail, wrap, stale, bids = 0, n, len(queue) - 1, 0, 0
    step = np.int64(epsilon * market.ticks) & ~mask
    while tail - head + stale > spare:
        if stale == _TILE_ROWS or head == tail:
            _fill_tile(costs, market, stale)
            for row in range(stale):
                _rescan(costs, market, market.stale[row], market.tile, row)
                head -= 1
                queue[head & wrap] = market.stale[row]
            stale = 0
        i = queue[uintp(head & wrap)]
        head += 1
        best, second = _two_best(market, i)
        if best - step // 2 > market.bounds[uintp(i)]:
            if dense:
                _rescan(costs, market, i, costs.matrix, i)
                head -= 1
            else:
                market.stale[stale] = i
                stale += 1
            continue
        j = uintp(best & mask)
        # Half the margin: at the full one the row would leave again when epsilon shrinks.
        market.prices[j] += ((min(second, market.bounds[uintp(i)]) - best) // 2 & ~mask) + step
        market.scan_prices[j] = market.prices[j] * (1 / market.ticks)
        outbid, market.owners[j] = market.owners[j], i
        queue[uintp(tail & wrap)] = outbid
        tail += outbid >= 0
        bids += 1
        if bids == patience and step < _NEVER >> 7:
            bids, step, epsilon = 0, 4 * step, 4 * epsilon
    return epsilon


@_kernel
def _lower_prices(market: _Market) -> None:
    """Bring the least price back to zero, where float32 is finest."""
    level = _NEVER
    for price in market.prices:
        level = min(level, price)
    for j in range(len(market.prices)):
        market.prices[j] -= level
        market.scan_prices[j] = market.prices[j] * (1 / market.ticks)
        market.bounds[j] -= level


@_kernel
def _settle(
    costs: Costs, market: _Market, permutation: np.ndarray, f: np.ndarray, g: np.ndarray
) -> tuple[float, float]:
    """Fill in the answer, and return its mean duality gap and mean cost."""
    gap = paid = 0.0
    for j, i in enumerate(market.owners):
        offer = min(_two_best(market, i)[0], market.bounds[i]) & ~market.column_mask
        permutation[i], f[i], g[j] = j, offer / market.ticks, -market.prices[j] / market.ticks
        cost = _cost(costs, i, j)
        gap += cost - f[i] - g[j]
        paid += cost
    return max(gap / len(f), 0.0), paid / len(f)


@njit(cache=True, error_model="numpy")
def _open_market(n: int, d: int, prices: np.ndarray, largest: float) -> _Market:
    width = -(-n // WIDTH) * WIDTH
    columns = 2 ** int(np.log2(n) + 1)
    slots = 2 * WIDTH * min(max(n // _SEGMENT, 1), _MAX_SEGMENTS)
    ticks = 2.0 ** (56 - np.ceil(np.log2(largest)))  # leaves room for prices to rise
    whole_prices = np.empty(n, np.int64)
    for j in range(n):
        whole_prices[j] = np.int64(prices[j] * ticks) & -columns
    return _Market(
        whole_prices,
        np.full(width, np.inf, np.float32),
        np.empty(n, np.int64),
        np.empty((n, slots), np.int64),
        np.zeros(n, np.int64),
        np.full(n, -_NEVER, np.int64),
        columns - 1,
        ticks,
        np.empty(columns, np.int64),
        np.empty(_TILE_ROWS, np.int64),
        np.empty((_TILE_ROWS if d else 0, width + WIDTH), np.float32),  # off cache-set strides
        np.zeros((_TILE_ROWS, d), np.float32),
        np.empty(slots, np.float32),
        np.empty(slots, np.float32),
    )


@njit(cache=True, nogil=True, error_model="numpy")
def solve(
    matrix: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    panels: np.ndarray,
    prices: np.ndarray,
    largest: float,
    mean: float,
    epsilon: float,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Return the permutation, feasible potentials `f` and `g`, and the mean duality gap.

    Args:
        matrix, x, y, panels: The fields of `Costs`, apart because numba dispatches them faster.
        prices: A guess at `-g`, float64.
        largest: A bound on the size of any cost.
        mean: The mean of all costs, which is what pairing at random would cost.
        epsilon: The accuracy to start at. Too small a guess is corrected on the way.
        tolerance: The duality gap to reach, as a share of the saving over `mean`.
    """
    n, costs = len(prices), Costs(matrix, x, y, panels)
    market = _open_market(n, x.shape[1], prices, max(largest, 1.0))
    finest = 4 * (market.column_mask + 1) / market.ticks
    permutation, f, g = np.empty(n, np.int64), np.empty(n), np.empty(n)
    patience, previous, setbacks, goal = 8 * n, np.inf, 0, tolerance
    while True:
        # The gap is usually a small share of epsilon, so it is worth checking early.
        may_end = epsilon <= max(_HOPE * goal, finest) or setbacks > 0
        spare = 0 if may_end else int(n * min(0.4 * epsilon, 0.03))
        _lower_prices(market)
        epsilon = _run_phase(costs, market, max(epsilon, finest), patience, spare)
        setbacks += epsilon >= previous
        if may_end:
            gap, paid = _settle(costs, market, permutation, f, g)
            goal = tolerance * min(max(mean - paid, 1e-3), 1.0)
            # An epsilon that keeps growing back is lost in float32's rounding.
            if gap <= goal / 2 or epsilon <= finest or setbacks > _MAX_SETBACKS:
                return permutation, f, g, gap
        patience, previous = 100 * n << 2 * setbacks, epsilon
        # Below the spacing of the offers, phases are short whatever their stride.
        epsilon /= 5 if epsilon * n > 0.1 or setbacks else 20


@njit(cache=True, nogil=True, error_model="numpy")
def opening_prices(rows: np.ndarray, n: int) -> np.ndarray:
    """The prices that make each of the `n` columns as good as the best one, for some row.

    `rows` holds float32 costs, padded with copies of real columns.
    """
    width = rows.shape[1]
    lowest = np.full(width, np.inf, np.float32)
    for i in range(len(rows)):
        least = splat(np.inf)
        for j in range(0, width, WIDTH):
            cost = load(rows, i * width + j)
            least = if_less(cost, least, cost, least)
        shift = splat(-smallest(least))
        for j in range(0, width, WIDTH):
            cost, so_far = add(load(rows, i * width + j), shift), load(lowest, j)
            store(lowest, j, if_less(cost, so_far, cost, so_far))
    prices = np.empty(n)
    for j in range(n):
        prices[j] = -lowest[j]
    return prices
