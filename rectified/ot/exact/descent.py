"""Shortlists from a k-d tree, which in a few dimensions passes over nearly all columns.

Prices slope as steeply as costs do, so a box's least price and least cost bound its offers poorly.
Each box therefore has an anchor: the mean of the rows that its mass comes from. The anchor's
offers are nearly level across the box, and another row's differ from them by a known tilt.

Neighbouring rows need nearly the same boxes, so sixteen go down together, one in each lane.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import uintp
from numba.cpython.unsafe.numbers import trailing_zeros

from rectified import hosts
from rectified.ot.exact.boxes import Boxes
from rectified.ot.exact.compiling import compiled, inlined, kernel
from rectified.ot.exact.entries import Entries
from rectified.ot.exact.ground import DEAREST, Ground, power
from rectified.ot.exact.shortlists import LENGTH, Shortlists, consider, longest
from rectified.ot.exact.simd import WIDTH, at_most, if_less, load, splat, store

_SMALL = 16  # a box with no more points than this is read whole
_ROWS_TOGETHER = 2048
_ROUNDING = 1e-14
_STACK = 256  # deeper than any box
_FEW = LENGTH // 3  # a list that is shorter is made again


class Descent:
    """Finds shortlists for float64 points that stay where they are, each in its boxes' order."""

    def __init__(self, ground: Ground, boxes: Boxes) -> None:
        self.ground, self._boxes = ground, boxes[1:]

    def __call__(self, prices: np.ndarray, plan: Entries, reach: float) -> Shortlists:
        """Each row's best columns. None within `reach` is left out to save time."""
        x, y, p, lists = self.ground.x, self.ground.y, self.ground.p, Shortlists.empty(plan.rows)
        sources, homes = np.empty(len(y), np.int64), plan.homes
        sources[plan.columns] = plan.rows
        bounds = _bounds(x[sources], y, p, self._boxes, prices)
        offers = self.ground.at(np.arange(len(x)), homes) + prices[homes]
        tree = (y, prices, p, bounds, *self._boxes)
        search = partial(_search, tree, x, homes, offers, reach, (*lists,))
        for _ in hosts.on_cores(search, range(0, len(x), _ROWS_TOGETHER)):
            pass
        return lists


@inlined
def _slope(square: Any, value: Any, p: float) -> Any:
    """The gradient of a cost of this `value`, as a multiple of the difference of the points."""
    return square * 0 + 2 if p == 2 else value * p / max(square, 1e-300)


@compiled
def _bounds(
    sources: np.ndarray, y: np.ndarray, p: float, boxes: tuple[np.ndarray, ...], prices: np.ndarray
) -> np.ndarray:
    """For each box, a row of its middle, half widths and tilt, and then two least values.

    One is that of the prices. The other is that of `price + tilt @ (y - middle)`, with the cost's
    own curvature `|y - middle|^2` added where `p` is 2.
    """
    (starts, stops, _), d = boxes, y.shape[1]
    bounds = np.empty((len(starts), 3 * d + 2))
    for box in range(len(starts)):
        start, stop, own = starts[box], stops[box], bounds[box]
        square = 0.0
        for k in range(d):
            low, high, anchor = np.inf, -np.inf, 0.0
            for j in range(start, stop):
                low, high, anchor = min(low, y[j, k]), max(high, y[j, k]), anchor + sources[j, k]
            own[k] = middle = (low + high) / 2
            own[d + k] = max(high - middle, middle - low) * (1 + _ROUNDING)
            own[2 * d + k] = middle - anchor / (stop - start)
            square += own[2 * d + k] ** 2
        slope, cheapest, level = _slope(square, power(square, p), p), np.inf, np.inf
        for k in range(d):
            own[2 * d + k] *= slope
        for j in range(start, stop):
            tilted = 0.0
            for k in range(d):
                offset = y[j, k] - own[k]
                tilted += offset * (own[2 * d + k] + (offset if p == 2 else 0.0))
            cheapest = min(cheapest, prices[j])
            level = min(level, prices[j] + tilted - _ROUNDING * (abs(prices[j]) + abs(tilted)))
        own[3 * d], own[3 * d + 1] = cheapest, level
    return bounds


@inlined
def _least_offers(packet: np.ndarray, p: float, bounds: np.ndarray, box: int) -> Any:
    """For each row of a packet, a bound on its offers for the points in a box."""
    own, d = bounds[box], len(packet)
    square = outside = tilt = splat(0, packet)
    for k in range(d):
        offset = load(packet, k * WIDTH) - own[k]
        beyond = max(abs(offset) - own[uintp(d + k)], 0)
        square, outside = square + offset * offset, outside + beyond * beyond
    central = power(square, p)
    slope = _slope(square, central, p)
    for k in range(d):
        descent = (load(packet, k * WIDTH) - own[k]) * slope
        tilt = tilt + abs(descent + own[uintp(2 * d + k)]) * own[uintp(d + k)]
    plain = power(outside, p) * (1 - p * _ROUNDING) + own[uintp(3 * d)]
    tangent = central * (1 - p * _ROUNDING) - tilt * (1 + p * _ROUNDING) + own[uintp(3 * d + 1)]
    return if_less(central, splat(DEAREST, packet), max(tangent, plain), plain)


@compiled
def _search(
    tree: tuple[Any, ...],
    x: np.ndarray,
    homes: np.ndarray,
    offers: np.ndarray,
    reach: float,
    fields: tuple[Any, ...],
    start: int,
) -> None:
    """Fill in the lists of some rows, which now send mass to `homes` and pay `offers` there."""
    lists, stop = Shortlists(*fields), min(start + _ROWS_TOGETHER, len(x))
    packet, worst = np.zeros((x.shape[1], WIDTH)), np.empty(WIDTH)
    scratch = (
        np.empty((WIDTH, longest(lists, start, stop), 2)),
        np.empty(_STACK, np.int64),
        np.empty(WIDTH),
    )
    guess = reach  # of the range of a full list, which spares filling it with poor columns first
    for first in range(start, stop, WIDTH):
        rows = range(first, min(first + WIDTH, stop))
        for lane in range(WIDTH):
            worst[lane] = -np.inf
        for lane, i in enumerate(rows):
            for k in range(len(packet)):
                packet[k, lane] = x[i, k]
            lists.stops[i], lists.best[i], worst[lane] = lists.starts[i], np.inf, offers[i] + guess
        _descend(tree, packet, first, homes[first], guess, worst, lists, *scratch)
        logarithm, is_short, few = 0.0, False, _FEW if guess < reach else 1
        for lane, i in enumerate(rows):
            count, last = lists.stops[i] - lists.starts[i], worst[lane]
            if count:
                logarithm += np.log(min(last - lists.best[i], DEAREST) + 1 / DEAREST)
            lists.bounds[i], worst[lane] = last, -np.inf
            if count < few:
                lists.stops[i], lists.best[i], lists.bounds[i] = lists.starts[i], np.inf, -np.inf
                worst[lane], is_short = np.inf, True
        if is_short:
            _descend(tree, packet, first, homes[first], reach, worst, lists, *scratch)
            for lane, i in enumerate(rows):
                lists.bounds[i] = max(lists.bounds[i], worst[lane])
        guess = min((2.0 if is_short else 1.25) * np.exp(logarithm / len(rows)), reach)


@kernel
def _descend(
    tree: tuple[Any, ...],
    packet: np.ndarray,
    first: int,
    home: int,
    reach: float,
    worst: np.ndarray,
    lists: Shortlists,
    rankings: np.ndarray,
    stack: np.ndarray,
    costs: np.ndarray,
) -> None:
    """List, for row `first + lane`, the columns whose offers beat `worst[lane]`."""
    y, prices, p, bounds, starts, stops, halves = tree
    stack[0], height = 0, 1
    while height:
        height -= 1
        box = uintp(stack[uintp(height)])
        if at_most(load(worst, 0), _least_offers(packet, p, bounds, box)) == (1 << WIDTH) - 1:
            continue
        if stops[box] - starts[box] > _SMALL:
            left = halves[box]
            is_right = home >= stops[uintp(left)]  # good offers come first if the home's half does
            stack[uintp(height)], stack[uintp(height + 1)] = left + 1 - is_right, left + is_right
            height += 2
            continue
        for j in range(uintp(starts[box]), uintp(stops[box])):
            square = splat(0, packet)
            for k in range(len(packet)):
                offset = load(packet, k * WIDTH) - y[j, k]
                square = square + offset * offset
            cost = power(square, p)
            better = at_most(load(worst, 0), cost + prices[j]) ^ (1 << WIDTH) - 1
            store(costs, 0, cost)
            while better:
                lane, better = uintp(trailing_zeros(better)), better & better - 1
                i, own = first + np.int64(lane), costs[lane]
                beat = consider(lists, i, rankings[lane], np.int64(j), own, own + prices[j], reach)
                worst[lane] = min(worst[lane], beat)
