"""How far a plan is from the optimum under given prices."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import uintp

from rectified.ot.exact.compiling import compiled
from rectified.ot.exact.entries import Entries
from rectified.ot.exact.ground import Ground, cost
from rectified.ot.exact.line import summed_from
from rectified.ot.exact.shortlists import Shortlists
from rectified.ot.exact.simplex import NOISE, is_gain

_SWOLLEN = 1000  # prices of this many mean costs round away digits that count
_MARGIN = 4  # over what the simplex method takes for rounding


class Scan(Protocol):
    """Finds each row's best columns under given prices. The plan tells it where to look."""

    ground: Ground

    def __call__(self, prices: np.ndarray, plan: Entries, reach: float) -> Shortlists: ...


class Standing(NamedTuple):
    """A plan, prices, and the shortlists under those prices.

    Attributes:
        costs: Those of the plan's entries.
        slack: How far each entry's offer lies above its row's best. Its mean is the duality gap.
        noise: The rounding of a typical price.
        is_optimal: Whether no slack is more than the rounding of the numbers that it comes from.
        is_swollen: Whether the prices are far larger than the costs.
    """

    plan: Entries
    prices: np.ndarray
    lists: Shortlists
    costs: np.ndarray
    slack: np.ndarray
    noise: float
    is_optimal: bool
    is_swollen: bool

    @classmethod
    def of(cls, ground: Ground, plan: Entries, prices: np.ndarray, lists: Shortlists) -> "Standing":
        """`lists` must be those under `prices`."""
        return cls(plan, prices, lists, *_judge((*ground,), *plan[:2], prices, (*lists,)))


def survey(scan: Scan, plan: Entries, prices: np.ndarray, reach: float = np.inf) -> Standing:
    """Look at all pairs."""
    now = Standing.of(scan.ground, plan, prices, scan(prices, plan, reach))
    if now.is_swollen:
        closed = _closed_up(prices, now.costs.max())
        if abs(closed).sum() < abs(prices).sum() / 8:
            return Standing.of(scan.ground, plan, closed, scan(closed, plan, reach))
    return now


def _closed_up(prices: np.ndarray, dearest: float) -> np.ndarray:
    """Prices around zero, with no step between them above the `dearest` pair in use.

    No cost is negative, so no row would pay such a step. Far clusters that exchange no mass thus
    get prices that are small enough for float64 to resolve the costs within them.
    """
    order, closed = np.argsort(prices), np.empty(len(prices))
    closed[order] = summed_from(len(prices) // 2, np.minimum(np.diff(prices[order]), dearest))
    return closed


@compiled
def _typical(values: np.ndarray) -> float:
    """The upper quartile of the sizes that are not zero, to a factor of two."""
    counts = np.zeros(2048, np.int32)
    for bits in values.view(np.int64):
        counts[bits >> 52 & 2047] += 1
    exponent, above = 2047, (len(values) - counts[0]) // 4
    while exponent and counts[exponent] <= above:
        exponent, above = exponent - 1, above - counts[exponent]
    return math.ldexp(1.0, exponent - 1022) if exponent else 0.0


@compiled
def _judge(
    ground: tuple[Any, ...],
    rows: np.ndarray,
    columns: np.ndarray,
    prices: np.ndarray,
    fields: tuple[Any, ...],
) -> tuple[np.ndarray, np.ndarray, float, bool, bool]:
    lists, costs, slack = Shortlists(*fields), np.empty(len(rows)), np.empty(len(rows))
    noise, is_optimal, excess = NOISE * _typical(prices), True, 0.0
    for k in range(len(rows)):
        i, j = rows[k], columns[k]
        slots, own = range(uintp(lists.starts[i]), uintp(lists.stops[i])), -1.0
        for slot in slots if len(slots) < ground[0].shape[1] else range(uintp(0)):
            own = lists.costs[slot] if lists.columns[slot] == j else own
        costs[k] = own = own if own >= 0 else cost(ground, i, j)
        offer, excess = own + prices[j], excess + abs(prices[j]) - _SWOLLEN * own
        slack[k], rounding = max(offer - lists.best[i], 0.0), noise + NOISE * own
        if is_optimal and slack[k] > _MARGIN * rounding:
            for slot in slots:
                price = prices[lists.columns[slot]]
                gain = (offer - price - lists.costs[slot]) / _MARGIN
                is_optimal &= not is_gain(gain, offer, price, rounding)
    return costs, slack, noise, is_optimal, excess > 0
