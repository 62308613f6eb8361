"""Raising all prices at once, until every row with unplaced mass has a way to a column with room.

This is the global price update of cost scaling: Dijkstra's search, back from the columns with room.
"""

from typing import NamedTuple

import numpy as np
from numba import uintp

from rectified.ot.exact import heap
from rectified.ot.exact.books import Arcs, Books
from rectified.ot.exact.compiling import compiled, inlined, kernel

_NEVER = 1 << 62
_NEAR = 1024


class _Frontier(NamedTuple):
    """Nodes by distance: the near ones in a ring of linked lists, and the far ones in a heap."""

    distances: np.ndarray  # of the columns, and then of the rows
    heads: np.ndarray
    links: np.ndarray
    far: np.ndarray


@compiled
def reprice(arcs: Arcs, books: Books) -> None:
    """Bids rise with the prices, so that all mass stays where it is."""
    n, m = len(books.unplaced), len(books.prices)
    most = len(arcs.by_row) + books.counts[3] + m
    frontier = _Frontier(
        np.full(m + n, _NEVER, np.int64),
        np.full(_NEAR, -1, np.int64),
        np.empty((most, 2), np.int32),
        np.empty((most, 2), np.int64),
    )
    holdings, firsts = books.holdings[: books.counts[3]], np.full(n, -1, np.int32)
    for place in range(len(holdings)):
        own = holdings[place]
        if own.mass:
            i, offer = uintp(own.row), own.cost + books.prices[uintp(own.column)]
            own.sibling, firsts[i] = firsts[i], place
            books.levels[i] = max(books.levels[i], offer - arcs.steps[i])
    farthest = _search(arcs, books, firsts, frontier)
    for j in range(m):
        books.prices[j] += min(frontier.distances[j], farthest)
    for row in range(n):
        books.levels[row] += min(frontier.distances[m + row], farthest)
    for place in range(len(holdings)):
        own = holdings[place]
        own.bid = max(own.bid, books.levels[uintp(own.row)] + arcs.steps[uintp(own.row)] - own.cost)


@inlined
def _reach(
    frontier: _Frontier, node: int, distance: int, now: int, linked: int, far: int
) -> tuple[int, int]:
    """Note a way to a node. Returns the new numbers of links and of far nodes."""
    if distance >= frontier.distances[uintp(node)]:
        return linked, far
    frontier.distances[uintp(node)] = distance
    if distance >= now + _NEAR:
        heap.rise(frontier.far, far, distance, node)
        return linked, far + 1
    ring, link = uintp(distance & _NEAR - 1), uintp(linked)
    frontier.links[link, 0], frontier.links[link, 1] = node, frontier.heads[ring]
    frontier.heads[ring] = linked
    return linked + 1, far


@kernel
def _search(arcs: Arcs, books: Books, firsts: np.ndarray, frontier: _Frontier) -> int:
    """Returns the distance of the farthest row with unplaced mass."""
    m, prices, levels = len(books.prices), books.prices, books.levels
    now = linked = unlinked = far = 0
    for j in range(m):
        if books.room[j] > 0:
            linked, far = _reach(frontier, j, 0, now, linked, far)
    waiting = books.counts[1] - books.counts[0]
    while waiting:
        link = frontier.heads[uintp(now & _NEAR - 1)]
        if link >= 0:
            node, unlinked = np.int64(frontier.links[uintp(link), 0]), unlinked + 1
            frontier.heads[uintp(now & _NEAR - 1)] = frontier.links[uintp(link), 1]
        elif far and (unlinked == linked or frontier.far[0, 0] == now):
            now, node = frontier.far[0, 0], frontier.far[0, 1]
            heap.pop(frontier.far, far)
            far -= 1
        else:
            now += 1
            continue
        if frontier.distances[uintp(node)] < now:
            continue
        if node < m:
            price, first = prices[uintp(node)] + now, arcs.column_starts[uintp(node)]
            for arc in range(uintp(first), uintp(arcs.column_starts[uintp(node + 1)])):
                i = np.int64(arcs.by_column[arc, 0])
                distance = arcs.by_column[arc, 1] + price - levels[uintp(i)]
                linked, far = _reach(frontier, m + i, distance, now, linked, far)
            continue
        row = uintp(node - m)
        waiting, place = waiting - (books.unplaced[row] > 0), firsts[row]
        while place >= 0:
            own = books.holdings[uintp(place)]
            rise = levels[row] + now + arcs.steps[row] - own.cost - prices[uintp(own.column)]
            linked, far = _reach(frontier, np.int64(own.column), rise, now, linked, far)
            place = own.sibling
    return now
