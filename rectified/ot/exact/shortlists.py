"""Each row's best columns at given prices. Its offer for a column is the cost plus the price."""

from typing import Any, NamedTuple

import numpy as np
from numba import uintp

from rectified.ot.exact import heap
from rectified.ot.exact.compiling import compiled, inlined

LENGTH = 24  # for a row whose mass goes to a column or two
_LONGEST = 96  # once other lists have been joined to it


class Shortlists(NamedTuple):
    """Row `i` lists `columns[starts[i]:stops[i]]`, at the `costs` in the same places.

    Attributes:
        best: Its least offer among all columns, exactly. That column is listed.
        bounds: No column that is not listed has a lower offer.
    """

    starts: np.ndarray
    stops: np.ndarray
    columns: np.ndarray
    costs: np.ndarray
    best: np.ndarray
    bounds: np.ndarray

    @classmethod
    def empty(cls, rows: np.ndarray) -> "Shortlists":
        """With room for more where a row appears more often in the `rows` of a plan."""
        return cls(*_empty(rows))

    def repriced(self, before: np.ndarray, prices: np.ndarray) -> tuple["Shortlists", bool]:
        """The lists under other prices, and whether each still surely holds its row's best."""
        best, bounds, is_sure = _reprice((*self,), before, prices)
        return Shortlists(*self[:4], best, bounds), is_sure

    def ranges(self, prices: np.ndarray) -> np.ndarray:
        """How far the worst listed offer of each row lies above its best."""
        return _ranges((*self,), prices)

    def joined(self, earlier: "Shortlists", columns: int) -> "Shortlists":
        """These lists, and then what `earlier` ones add to them, as far as there is room."""
        return Shortlists._make([*_join((*self,), (*earlier,), columns), self.best, self.bounds])


@compiled
def _empty(rows: np.ndarray) -> tuple[np.ndarray, ...]:
    n = rows[-1] + 1
    starts = np.zeros(n + 1, np.int64)
    for i in rows:
        starts[i + 1] += 1
    for i in range(n):
        starts[i + 1] = starts[i] + max(3 * starts[i + 1] + 6, LENGTH)
    columns, costs = np.empty(starts[n], np.int32), np.empty(starts[n])
    return starts, np.empty(n, np.int64), columns, costs, np.empty(n), np.empty(n)


@compiled
def _reprice(
    fields: tuple[Any, ...], before: np.ndarray, prices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    lists, rise, is_sure = Shortlists(*fields), np.inf, True
    best, bounds = np.empty(len(lists.best)), np.empty(len(lists.best))
    for j in range(len(prices)):
        rise = min(rise, prices[j] - before[j] - 1e-15 * (abs(prices[j]) + abs(before[j])))
    for i in range(len(best)):
        least = np.inf
        for slot in range(uintp(lists.starts[i]), uintp(lists.stops[i])):
            least = min(least, lists.costs[slot] + prices[uintp(lists.columns[slot])])
        best[i], bounds[i] = least, lists.bounds[i] + rise
        is_sure &= least + 1e-15 * abs(lists.bounds[i]) <= bounds[i]
    return best, bounds, is_sure


@compiled
def _join(new: tuple[Any, ...], old: tuple[Any, ...], m: int) -> tuple[np.ndarray, ...]:
    both, listed_by = (Shortlists(*new), Shortlists(*old)), np.full(m, -1)
    n, most = len(both[0].best), len(both[0].costs) + len(both[1].costs) + 1
    starts, columns, costs = np.zeros(n + 1, np.int64), np.empty(most, np.int32), np.empty(most)
    for i in range(n):
        count = starts[i]
        for lists in both:
            for slot in range(uintp(lists.starts[i]), uintp(lists.stops[i])):
                j = uintp(lists.columns[slot])
                columns[uintp(count)], costs[uintp(count)] = j, lists.costs[slot]
                count += listed_by[j] != i
                listed_by[j] = i
        starts[i + 1] = min(
            count, starts[i] + max(_LONGEST, 2 * (both[0].stops[i] - both[0].starts[i]))
        )
    return starts, starts[1:], columns[: starts[n]], costs[: starts[n]]


@compiled
def _ranges(fields: tuple[Any, ...], prices: np.ndarray) -> np.ndarray:
    lists = Shortlists(*fields)
    ranges = np.zeros(len(lists.best))
    for i in range(len(ranges)):
        for slot in range(uintp(lists.starts[i]), uintp(lists.stops[i])):
            offer = lists.costs[slot] + prices[uintp(lists.columns[slot])]
            ranges[i] = max(ranges[i], offer - lists.best[i])
    return ranges


@inlined
def longest(lists: Shortlists, start: int, stop: int) -> int:
    """The most room that any of these rows has."""
    most = 0
    for i in range(start, stop):
        most = max(most, lists.starts[i + 1] - lists.starts[i])
    return most


@inlined
def consider(
    lists: Shortlists, i: int, ranking: np.ndarray, j: int, cost: float, offer: float, reach: float
) -> float:
    """List column `j`, in place of the worst if need be. Returns the offer that others must beat.

    `ranking` holds the negated offers and their places, as a heap once the list is full.
    """
    row = uintp(i)
    start, stop, end = lists.starts[row], lists.stops[row], lists.starts[row + uintp(1)]
    slot = uintp(stop if stop < end else np.int64(ranking[0, 1]))
    lists.columns[slot], lists.costs[slot] = j, cost
    lists.best[row], lists.stops[row] = min(lists.best[row], offer), min(stop + 1, end)
    if stop == end:
        heap.sink(ranking, end - start, -offer, ranking[0, 1])
    else:
        ranking[uintp(stop - start), 0], ranking[uintp(stop - start), 1] = -offer, stop
        if stop + 1 < end:
            return lists.best[row] + reach
        for k in range(1, end - start):
            heap.rise(ranking, k, ranking[k, 0], ranking[k, 1])
    return min(lists.best[row] + reach, -ranking[0, 0])
