"""One phase of an auction for masses, on shortlists. It brings prices near the optimal ones.

A row with mass to place bids for its best column: the highest price at which it would not prefer
another by more than one tick. A full column turns away the mass with the lowest bid, and costs as
much as the lowest bid that is left. Bids alone would raise a region's prices tick by tick, so now
and then `repricing.py` raises them all.
"""

from typing import Any

import numpy as np
from numba import intp, uintp

from rectified.ot.exact.books import HOLDING, Arcs, Books
from rectified.ot.exact.compiling import compiled, inlined, kernel
from rectified.ot.exact.entries import Entries, in_order
from rectified.ot.exact.repricing import reprice
from rectified.ot.exact.shortlists import Shortlists
from rectified.ot.exact.standing import Standing

_DEAREST = float(1 << 30)  # units. Arcs in 32 bits halve what a large market reads from memory
_LEAD = 8  # ticks. A greater lead would shut others out of a column that the row cannot fill
_BID_ARCS = 8  # a bid takes as long as reading this many more arcs
_PATIENCE = 2  # bids for each row before all prices are raised
_MOST_CYCLES = 300  # of bidding and repricing. Mass that is still unplaced then may go anywhere
_WORK = 1 << 25  # arcs to read before Python gets to see a signal
_LONG = 128  # a row with more arcs reads only as far as the first that is as good as before


def run_phase(now: Standing, ticks: np.ndarray, spare: int) -> tuple[Entries, np.ndarray]:
    """A plan and prices under which rows pay at most two ticks over their best listed offer.

    Args:
        now: The start. Its plan's pairs count as listed, so that all mass can be placed.
        ticks: For each row, the least by which it raises a price.
        spare: This much mass may go anywhere. It would search the longest.
    """
    unit = ticks.min()
    steps = np.rint(ticks / unit).astype(np.int64)
    arcs, fields = _open((*now.lists,), (*now.plan,), now.slack, now.prices, unit, steps)
    cycles = _MOST_CYCLES
    while cycles:
        cycles = _trade(arcs, fields, spare, cycles)
    books = Books(*fields)
    held = books.holdings[: books.counts[3]]
    parts = (held["row"], held["column"], held["mass"]), in_order(books.unplaced, books.room)
    rows, columns, masses = (
        np.concatenate(pair, dtype=np.int64) for pair in zip(*parts, strict=True)
    )
    kept = masses > 0
    plan = Entries(rows[kept], columns[kept], masses[kept]).sorted()
    return plan, now.prices + unit * books.prices


@compiled
def _open(
    fields: tuple[Any, ...],
    plan: tuple[Any, ...],
    slack: np.ndarray,
    prices: np.ndarray,
    unit: float,
    steps: np.ndarray,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    lists, (rows, columns, masses) = Shortlists(*fields), plan
    n, m, most = len(lists.best), len(prices), len(lists.columns) + len(rows) + 1
    starts, column_starts = np.zeros(n + 1, np.int64), np.zeros(m + 2, np.int64)
    by_row, by_column = np.empty((most, 2), np.int32), np.empty((most, 2), np.int32)
    listed_by, planned = np.full(m, -1, np.int64), np.empty(len(rows), np.int64)
    count = entry = 0
    for i in range(n):
        while entry < len(rows) and rows[entry] == i:
            by_row[count, 0], by_row[count, 1] = columns[entry], min(slack[entry] / unit, _DEAREST)
            listed_by[columns[entry]], planned[entry] = i, count
            count, entry = count + 1, entry + 1
        for slot in range(uintp(lists.starts[i]), uintp(lists.stops[i])):
            j = uintp(lists.columns[slot])
            units = (lists.costs[slot] + prices[j] - lists.best[i]) * (1 / unit)
            by_row[uintp(count), 0], by_row[uintp(count), 1] = j, min(units, _DEAREST)
            count += listed_by[j] != i
        starts[i + 1] = count
    for arc in range(count):
        column_starts[uintp(by_row[arc, 0] + 2)] += 1
    for k in range(2, m + 2):
        column_starts[k] += column_starts[k - 1]
    for i in range(n):
        for own in range(uintp(starts[i]), uintp(starts[i + 1])):
            place = uintp(column_starts[uintp(by_row[own, 0] + 1)])
            by_column[place, 0], by_column[place, 1] = i, by_row[own, 1]
            column_starts[uintp(by_row[own, 0] + 1)] += 1
    arc_fields = (starts, by_row[:count], column_starts, by_column, steps)
    book_fields = (
        np.zeros(m, np.int64),
        np.zeros(m, np.int64),
        np.full(m, -1, np.int64),
        np.empty(count, HOLDING),
        np.full(count, -1, np.int32),
        np.zeros(n, np.int64),
        np.zeros(n, np.int64),
        np.zeros(n, np.int64),
        np.empty(2 ** int(np.log2(n) + 1), np.int32),
        np.zeros(4, np.int64),
    )
    arcs, books = Arcs(*arc_fields), Books(*book_fields)
    books.counts[2] = -1
    for k in range(len(rows)):
        bid = steps[rows[k]] - by_row[planned[k], 1]
        if bid >= 0:
            _hold(arcs, books, rows[k], planned[k], masses[k], bid)
        else:
            _take_back(books, rows[k], masses[k])
            books.room[columns[k]] += masses[k]
    return arc_fields, book_fields


@inlined
def _meld(holdings: np.ndarray, one: int, other: int) -> int:
    """Join two skew heaps, and return the top. An empty one is -1."""
    if one < 0 or other < 0:
        return max(one, other)
    if holdings[uintp(other)].key < holdings[uintp(one)].key:
        one, other = other, one
    parent = holdings[uintp(one)]
    while parent.right >= 0:
        child = intp(parent.right)
        if holdings[uintp(other)].key < holdings[uintp(child)].key:
            child, other = other, child
        parent.right, parent.left = parent.left, child
        parent = holdings[uintp(child)]
    parent.right, parent.left = parent.left, other
    return one


@inlined
def _hold(arcs: Arcs, books: Books, i: int, arc: int, mass: int, bid: int) -> None:
    place = intp(books.held[uintp(arc)])
    if place >= 0:
        books.holdings[uintp(place)].mass += mass
        books.holdings[uintp(place)].bid = bid
        return
    place = books.counts[2]
    if place < 0:
        place, books.counts[3] = books.counts[3], books.counts[3] + 1
    else:
        books.counts[2] = books.holdings[uintp(place)].left
    new, j = books.holdings[uintp(place)], uintp(arcs.by_row[uintp(arc), 0])
    new.key, new.bid, new.mass, new.left, new.right = bid, bid, mass, -1, -1
    new.row, new.column, new.arc, new.cost = i, j, arc, arcs.by_row[uintp(arc), 1]
    books.held[uintp(arc)], books.lowest[j] = place, _meld(books.holdings, books.lowest[j], place)


@inlined
def _take_back(books: Books, i: int, mass: int) -> None:
    books.queue[uintp(books.counts[1] & len(books.queue) - 1)] = i
    books.counts[1] += books.unplaced[uintp(i)] == 0
    books.unplaced[uintp(i)] += mass


@inlined
def _turn_away(books: Books, j: int) -> None:
    while True:
        place = books.lowest[j]
        top = books.holdings[uintp(place)]
        if top.key == top.bid:
            mass = min(top.mass, -books.room[j])
            if mass:
                top.mass, books.room[j] = top.mass - mass, books.room[j] + mass
                _take_back(books, intp(top.row), mass)
            if top.mass:
                books.prices[j] = top.bid
                return
        rest = _meld(books.holdings, intp(top.left), intp(top.right))
        if top.mass:  # its bid has risen since it took its place
            top.key, top.left, top.right = top.bid, -1, -1
            books.lowest[j] = _meld(books.holdings, rest, place)
        else:
            books.lowest[j], books.held[uintp(top.arc)] = rest, -1
            top.left, books.counts[2] = books.counts[2], place


@inlined
def _choose(arcs: Arcs, books: Books, i: int) -> tuple[int, int, int]:
    """The row's best arc, what it adds to the price there, and how many arcs it read for that."""
    first, by_row, step = arcs.starts[uintp(i)], arcs.by_row, arcs.steps[uintp(i)]
    count = arcs.starts[uintp(i + 1)] - first
    for read in range(count if count > _LONG else 0):
        arc = first + books.cursors[i]
        behind = by_row[arc, 1] + books.prices[by_row[arc, 0]] - books.levels[i]
        if 2 * behind <= step:
            return arc, step - behind, read
        books.cursors[i] = books.cursors[i] + 1 if books.cursors[i] + 1 < count else 0
    best, second, chosen = 1 << 62, 1 << 62, first
    for k in range(first, first + count):
        offer = by_row[uintp(k), 1] + books.prices[uintp(by_row[uintp(k), 0])]
        chosen ^= (chosen ^ k) & offer - best >> 63  # `k` if it is better, with no branch
        best, second = min(best, offer), min(second, max(best, offer))
    books.levels[uintp(i)] = best
    return chosen, min(second - best, _LEAD * step) + step, count


@kernel
def _bid(arcs: Arcs, books: Books, work: int) -> None:
    while books.counts[0] < books.counts[1] and work > 0:
        i = intp(books.queue[uintp(books.counts[0] & len(books.queue) - 1)])
        books.counts[0] += 1
        arc, raised, read = _choose(arcs, books, i)
        work -= read + _BID_ARCS
        j = uintp(arcs.by_row[uintp(arc), 0])
        mass, books.unplaced[uintp(i)] = books.unplaced[uintp(i)], 0
        _hold(arcs, books, i, arc, mass, books.prices[j] + raised)
        books.room[j] -= mass
        if books.room[j] <= 0:
            _turn_away(books, j)


@compiled
def _trade(
    arc_fields: tuple[Any, ...], book_fields: tuple[Any, ...], spare: int, cycles: int
) -> int:
    """Bid and reprice for a while. Returns the number of cycles to go, or 0 when done."""
    arcs, books = Arcs(*arc_fields), Books(*book_fields)
    work = _PATIENCE * (len(arcs.by_row) + _BID_ARCS * len(books.unplaced))
    for _ in range(min(_WORK // work + 1, cycles)):
        _bid(arcs, books, work)
        if books.unplaced.sum() <= spare:
            return 0
        reprice(arcs, books)
        cycles -= 1
    return cycles
