"""Points that occur several times count once, with their masses added up."""

from typing import NamedTuple

import numpy as np

from rectified.ot.exact.compiling import compiled
from rectified.ot.exact.entries import Entries, shared_out
from rectified.ot.exact.ground import read_only

_MIX = np.uint64(0x9E3779B97F4A7C15)


class Repeats(NamedTuple):
    """Point `i` equals point `firsts[kinds[i]]`."""

    kinds: np.ndarray
    firsts: np.ndarray

    @classmethod
    def among(cls, x: np.ndarray) -> "Repeats":
        """The rows with the same bits. A hash table is many times as fast as `np.unique`."""
        return cls(*_kinds(read_only(x).view(np.uint32)))

    def totals(self, masses: np.ndarray) -> np.ndarray:
        """The mass of each kind."""
        totals = np.zeros(len(self.firsts), np.int64)
        np.add.at(totals, self.kinds, masses)
        return totals


def unmerged(plan: Entries, x: Repeats, y: Repeats, a: np.ndarray, b: np.ndarray) -> Entries:
    """A plan between kinds as one between the points themselves, whose masses are `a` and `b`."""
    x_order, y_order = (np.argsort(side.kinds, kind="stable") for side in (x, y))
    return shared_out(plan, a[x_order], b[y_order]).renamed(x_order, y_order)


@compiled
def _kinds(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (n, d), bits = words.shape, int(np.log2(len(words))) + 2
    table, weights, keys = (
        np.full(1 << bits, -1, np.int64),
        np.empty(d, np.uint64),
        np.empty(n, np.uint64),
    )
    kinds, firsts, count, weight = np.empty(n, np.int64), np.empty(n, np.int64), 0, _MIX
    for k in range(d):
        weights[k] = weight = (weight ^ weight >> np.uint64(29)) * _MIX | np.uint64(1)
    for i in range(n):
        key = np.uint64(0)
        for k in range(d):
            key += words[i, k] * weights[k]
        keys[i], slot = key, np.int64(key >> np.uint64(64 - bits))
        while table[slot] >= 0:
            first = firsts[table[slot]]
            is_same = keys[first] == key
            for k in range(d if is_same else 0):
                is_same &= words[first, k] == words[i, k]
            if is_same:
                break
            slot = slot + 1 & len(table) - 1
        if table[slot] < 0:
            table[slot], firsts[count], count = count, i, count + 1
        kinds[i] = table[slot]
    return kinds, firsts[:count]
