"""An optimal plan with its certificate."""

from typing import NamedTuple

import numpy as np

from rectified.ot.exact.compiling import compiled
from rectified.ot.exact.entries import Entries

ROUNDING = 2.0**-49  # of a cost, and of the few sums that lead to a potential
_SMALLEST = 1e-320  # the rounding of a number that has all but underflowed


class Solution(NamedTuple):
    """A plan, the `costs` of its entries, and potentials with `f[i] + g[j] <= cost(i, j)`."""

    plan: Entries
    costs: np.ndarray
    f: np.ndarray
    g: np.ndarray

    def cost_and_gap(self) -> tuple[float, float]:
        """The plan's mean cost, and how much lower that of another plan could be at most."""
        return _means(*self.plan, self.costs, self.f, self.g)

    def lowered(self, d: int, p: float) -> "Solution":
        """With potentials that stay feasible, whichever way a cost is rounded."""
        return Solution(self.plan, self.costs, lowered(self.f, d, p), lowered(self.g, d, p))

    def transposed(self) -> "Solution":
        """The solution with the two ends exchanged."""
        order, (rows, columns, masses) = np.argsort(self.plan.columns, kind="stable"), self.plan
        plan = Entries(columns[order], rows[order], masses[order])
        return Solution(plan, self.costs[order], self.g, self.f)


@compiled
def _means(
    rows: np.ndarray,
    columns: np.ndarray,
    masses: np.ndarray,
    costs: np.ndarray,
    f: np.ndarray,
    g: np.ndarray,
) -> tuple[float, float]:
    total, cost, lost, gap = masses.sum(), 0.0, 0.0, 0.0
    for k in range(len(rows)):
        term = (
            masses[k] / total * costs[k] - lost
        )  # Kahan's sum, as the gap is finer than a plain one
        cost, lost = cost + term, (cost + term - cost) - term
        gap += masses[k] / total * (costs[k] - f[rows[k]] - g[columns[k]])
    return cost, max(gap, 0.0)


@compiled
def _lowered(values: np.ndarray, rounding: float) -> np.ndarray:
    lowered = np.empty(len(values))
    for k, value in enumerate(values):
        lowered[k] = value - rounding * abs(value) - _SMALLEST * (value != 0)
    return lowered


def lowered(potential: np.ndarray, d: int, p: float) -> np.ndarray:
    """Less its share of the rounding of a cost `|x - y|^p` in `d` dimensions."""
    return _lowered(potential, ROUNDING * max(p / 2, 1) * (1 + d**0.5 / 4))


def at_most(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sum of two rounded terms, lowered so that it cannot exceed their true sum."""
    return _lowered(first, ROUNDING) + _lowered(second, ROUNDING)
