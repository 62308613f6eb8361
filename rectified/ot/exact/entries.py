"""Sparse plans with whole masses, which add up without rounding."""

from typing import NamedTuple

import numpy as np


class Entries(NamedTuple):
    """`masses[k]` moves from `rows[k]` to `columns[k]`. The rows ascend."""

    rows: np.ndarray
    columns: np.ndarray
    masses: np.ndarray

    @property
    def homes(self) -> np.ndarray:
        """For each row, one of the columns that it sends mass to."""
        if len(self.rows) == self.rows[-1] + 1:
            return self.columns
        homes = np.empty(self.rows[-1] + 1, np.int64)
        homes[self.rows] = self.columns
        return homes

    def sorted(self) -> "Entries":
        """The same entries in the order of their rows."""
        order = np.argsort(self.rows, kind="stable")
        return Entries(self.rows[order], self.columns[order], self.masses[order])

    def renamed(self, rows: np.ndarray, columns: np.ndarray) -> "Entries":
        """The same plan, where row `i` is called `rows[i]` and column `j` `columns[j]`."""
        return Entries(rows[self.rows], columns[self.columns], self.masses).sorted()

    def transposed(self) -> "Entries":
        """The plan that moves the mass back."""
        return Entries(self.columns, self.rows, self.masses).sorted()


def in_order(a: np.ndarray, b: np.ndarray) -> Entries:
    """The plan that empties the rows and fills the columns in turn. It is optimal on a line."""
    row_ends, column_ends = a.cumsum(), b.cumsum()
    ends = np.sort(np.concatenate([[0], row_ends, column_ends]), kind="stable")
    masses = ends[1:] - ends[:-1]
    starts, masses = ends[:-1][masses > 0], masses[masses > 0]
    rows, columns = (side[:-1].searchsorted(starts, "right") for side in (row_ends, column_ends))
    return Entries(rows, columns, masses)


def shared_out(plan: Entries, a: np.ndarray, b: np.ndarray) -> Entries:
    """A plan between groups of consecutive points as a plan between the points, of these masses."""
    for masses in (a, b):
        entry, point, shares = in_order(plan.masses, masses)
        plan = Entries(point, plan.columns[entry], shares).transposed()
    return plan
