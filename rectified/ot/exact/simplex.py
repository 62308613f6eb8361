"""The network simplex method on shortlists, from any plan. It makes a good plan the best one.

Libraries' solvers start from nothing on a sparse graph, which takes many times as long here.

Nodes are the rows, then the columns, then a root. The pairs with mass form trees, which hang from
the root by arcs without mass, so clusters that exchange nothing keep potentials of their own size.
An arc without mass always points to the root, which rules out cycling (Cunningham 1976).
"""

from typing import Any, NamedTuple

import numpy as np
from numba import intp, uintp

from rectified.ot.exact.compiling import compiled, inlined, kernel
from rectified.ot.exact.entries import Entries
from rectified.ot.exact.shortlists import Shortlists

NOISE = 2.0**-47  # of potentials: a smaller gain is none
_PATIENCE = 20  # pivots for each node
_ENDLESS = 1 << 62
_WORK = 1 << 26  # nodes and arcs to visit before Python gets to see a signal


class _Tree(NamedTuple):
    parents: np.ndarray
    masses: np.ndarray  # between a node and its parent
    potentials: np.ndarray  # a row's offer, and a column's price
    sizes: np.ndarray
    after: np.ndarray  # in a ring that lists each subtree in one piece, its top first
    before: np.ndarray
    listed: np.ndarray  # scratch space
    places: np.ndarray


def optimise(
    lists: Shortlists,
    plan: Entries,
    costs: np.ndarray,
    prices: np.ndarray,
    reach: float,
    noise: float,
) -> tuple[Entries, np.ndarray]:
    """The best plan on the listed pairs within `reach`, with prices that prove it.

    `costs` are those of the `plan` to start from, and gains below `noise` are ignored.
    """
    fields, n = (*lists,), len(lists.best)
    tree, pivots, patience = _plant((*plan,), costs, prices, n), 0, _PATIENCE * (n + len(prices))
    potentials = _Tree(*tree).potentials
    while len((arcs := _candidates(fields, potentials, reach, noise))[0]):
        is_open = True
        while is_open:
            count, is_open = _improve(tree, arcs, n, noise, patience)
            if (
                pivots := pivots + count
            ) >= patience:  # rounding adds up, and may be all that moves
                pivots, noise = 0, 8 * noise or NOISE * arcs[2].max()
    *entries, prices = _harvest(tree, n)
    return Entries(*entries), prices


@compiled
def _candidates(
    fields: tuple[Any, ...], potentials: np.ndarray, reach: float, noise: float
) -> tuple[np.ndarray, ...]:
    """The two nodes and the cost of each listed pair within `reach`; none if no pair gains."""
    lists, count, gains = Shortlists(*fields), 0, False
    n, most = len(lists.best), len(lists.costs) + 1
    rows, columns, costs = np.empty(most, np.int32), np.empty(most, np.int32), np.empty(most)
    for i in range(n):
        for slot in range(uintp(lists.starts[i]), uintp(lists.stops[i])):
            column, cost, arc = n + lists.columns[slot], lists.costs[slot], uintp(count)
            rows[arc], columns[arc], costs[arc] = i, column, cost
            gain = potentials[i] - potentials[uintp(column)] - cost
            count += gain >= -reach
            gains |= is_gain(gain, potentials[i], potentials[uintp(column)], noise)
    return rows[: count * gains], columns[: count * gains], costs[: count * gains]


@inlined
def is_gain(gain: float, offer: float, price: float, noise: float) -> bool:
    """Whether `gain` is more than the rounding of these potentials, and of others."""
    return gain > noise and gain > NOISE * (abs(offer) + abs(price))


@compiled
def _plant(plan: tuple[Any, ...], costs: np.ndarray, prices: np.ndarray, n: int) -> tuple[Any, ...]:
    """The trees of a plan, each with potentials that are as near to `prices` as its arcs allow."""
    (rows, columns, masses), root = plan, n + len(prices)
    links = np.empty((5, root + 1), np.int32)
    fields = (
        np.full(root + 1, -1, np.int32),
        np.zeros(root + 1, np.int64),
        np.zeros(root + 1),
        links[0],
        links[1],
        links[2],
        links[3],
        links[4],
    )
    tree, is_planted = _Tree(*fields), np.zeros(len(rows), np.bool_)
    first, following = np.full(root, -1, np.int32), np.empty(2 * len(rows), np.int32)
    for k in range(len(rows)):
        following[2 * k], first[rows[k]] = first[rows[k]], 2 * k
        following[2 * k + 1], first[n + columns[k]] = first[n + columns[k]], 2 * k + 1
    order, stack, count = tree.listed, tree.places, 0
    for top in range(n):
        if tree.parents[top] >= 0:
            continue
        tree.parents[top], stack[0], height, begin = root, top, 1, count
        # From the top's own price, which keeps the sums as small as the prices are.
        tree.potentials[top] = costs[first[top] >> 1] + prices[columns[first[top] >> 1]]
        drift, seen = 0.0, 0
        while height:
            node = order[count] = stack[height - 1]
            height, count, end = height - 1, count + 1, first[node]
            if node >= n:
                drift, seen = drift + prices[node - n] - tree.potentials[node], seen + 1
            while end >= 0:
                k = end >> 1
                other = rows[k] if end & 1 else n + columns[k]
                if tree.parents[other] < 0:
                    tree.parents[other], tree.masses[other], is_planted[k] = node, masses[k], True
                    tree.potentials[other] = tree.potentials[node] + (
                        costs[k] if end & 1 else -costs[k]
                    )
                    stack[height], height = other, height + 1
                end = following[end]
        for k in range(begin, count):
            tree.potentials[order[k]] += drift / seen
    order[root] = root
    for k in range(root + 1):
        tree.after[order[k - 1]], tree.before[order[k]], tree.sizes[k] = order[k], order[k - 1], 1
    for k in range(root - 1, -1, -1):
        tree.sizes[tree.parents[order[k]]] += tree.sizes[order[k]]
    for k in range(len(rows)):
        if not is_planted[k]:
            _pivot(tree, n, rows[k], n + columns[k], costs[k], masses[k])
    return fields


@kernel
def _pivot(tree: _Tree, n: int, row: int, column: int, cost: float, mass: int) -> int:
    """Move mass round the cycle that an arc closes, the way that is cheaper, until one runs empty.

    The arc carries `mass` already. Returns the number of nodes visited.
    """
    parents, masses, sizes = tree.parents, tree.masses, tree.sizes
    slack = cost + tree.potentials[column] - tree.potentials[row]
    tail, head = (row, column) if slack < 0 else (column, row)
    # The mass runs down to the tail, over the arc, and up from the head. The last to empty leaves.
    down, up, down_least, up_least, down_out, up_out, visited = (
        tail,
        head,
        _ENDLESS,
        _ENDLESS,
        0,
        0,
        0,
    )
    while down != up:
        visited += 1
        if sizes[uintp(down)] < sizes[uintp(up)]:
            if (masses[uintp(down)] if down < n else _ENDLESS) < down_least:
                down_least, down_out = masses[uintp(down)], down
            down = intp(parents[uintp(down)])
        else:
            if (masses[uintp(up)] if up >= n else _ENDLESS + 1) <= up_least:
                up_least, up_out = masses[uintp(up)], up
            up = intp(parents[uintp(up)])
    own = _ENDLESS if slack < 0 else mass
    moved = min(down_least, own, up_least)
    for start, change in ((tail, -moved), (head, moved)):
        node = start
        while moved and node != up:
            masses[uintp(node)] += change if node < n else -change
            node = intp(parents[uintp(node)])
    if own == moved < up_least:
        return visited
    inner, outer, out = (head, tail, up_out) if up_least == moved else (tail, head, down_out)
    size = intp(sizes[out])
    for start, change in ((outer, size), (intp(parents[out]), -size)):
        node = start
        while node != up:
            sizes[uintp(node)] += change
            node = intp(parents[uintp(node)])
    mass += moved if slack < 0 else -moved
    _regraft(tree, out, inner, outer, mass, slack if inner == row else -slack)
    return visited + size


@inlined
def _regraft(tree: _Tree, top: int, node: int, parent: int, mass: int, shift: float) -> None:
    """Cut off the subtree under `top`, and hang it from `parent` by its `node`."""
    after, before, listed, places = tree.after, tree.before, tree.listed, tree.places
    size, member = tree.sizes[top], top
    for k in range(size):
        listed[k], places[uintp(member)] = member, k
        tree.potentials[uintp(member)] += shift
        member = intp(after[uintp(member)])
    after[before[top]], before[member] = member, before[top]
    # Up the stem, each node is followed by what was its subtree, less the part that is now above.
    rest, last, above = after[parent], parent, 0
    gap_start = gap_stop = places[node] + tree.sizes[node]
    while True:
        start, stop = places[node], places[node] + tree.sizes[node]
        after[last], before[node], last = node, last, listed[gap_start - 1]
        if gap_stop < stop:
            after[last], before[listed[gap_stop]], last = listed[gap_stop], last, listed[stop - 1]
        old_parent, old_mass = intp(tree.parents[node]), tree.masses[node]
        tree.parents[node], tree.masses[node], tree.sizes[node] = parent, mass, size - above
        if node == top:
            break
        node, parent, mass, above = old_parent, node, old_mass, stop - start
        gap_start, gap_stop = start, stop
    after[last], before[rest] = rest, last


@kernel
def _improve(
    fields: tuple[Any, ...], arcs: tuple[np.ndarray, ...], n: int, noise: float, most_pivots: int
) -> tuple[int, bool]:
    """Pivot for a while. Returns how often, and whether there is more to gain."""
    tree, (rows, columns, costs) = _Tree(*fields), arcs
    potentials, block = tree.potentials, int(np.sqrt(len(rows))) + 8
    start = barren = work = pivots = 0
    while barren < len(rows) and work < _WORK and pivots < most_pivots:
        stop, most, chosen = min(start + block, len(rows)), noise, -1
        for arc in range(uintp(start), uintp(stop)):
            offer, price = potentials[uintp(rows[arc])], potentials[uintp(columns[arc])]
            gain = offer - price - costs[arc]
            if is_gain(gain, offer, price, most):
                most, chosen = gain, intp(arc)
        barren, work = barren + stop - start, work + block
        if chosen >= 0:
            work += _pivot(tree, n, intp(rows[chosen]), intp(columns[chosen]), costs[chosen], 0)
            barren, pivots = 0, pivots + 1
        start = stop if stop < len(rows) else 0
    return pivots, barren < len(rows)


@compiled
def _harvest(fields: tuple[Any, ...], n: int) -> tuple[np.ndarray, ...]:
    """The rows, columns and masses of the plan, and the prices."""
    tree, starts = _Tree(*fields), np.zeros(n + 1, np.int64)
    for node, mass in enumerate(tree.masses):
        if mass:
            starts[min(node, tree.parents[node]) + 1] += 1
    for i in range(n):
        starts[i + 1] += starts[i]
    entries = np.empty((3, starts[n]), np.int64)
    for node, mass in enumerate(tree.masses):
        if mass:
            row, column = min(node, tree.parents[node]), max(node, tree.parents[node])
            entries[0, starts[row]], entries[1, starts[row]] = row, column - n
            entries[2, starts[row]] = mass
            starts[row] += 1
    return entries[0], entries[1], entries[2], tree.potentials[n:-1]
