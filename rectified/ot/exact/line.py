"""Points on a line, where moving the mass in order is optimal for every convex cost."""

import numpy as np

from rectified.ot.exact.entries import Entries, in_order
from rectified.ot.exact.ground import Ground
from rectified.ot.exact.solution import Solution


def solve(ground: Ground, a: np.ndarray, b: np.ndarray) -> Solution:
    """The optimum for points with the masses `a` and `b`."""
    x_order, y_order = np.argsort(ground.x[:, 0]), np.argsort(ground.y[:, 0])
    rows, columns, masses = in_order(a[x_order], b[y_order])
    rows, columns = x_order[rows], y_order[columns]
    costs = ground.at(rows, columns)
    # Neither of two neighbouring entries may prefer the other's column. Within those limits the
    # least step is taken, which keeps prices small across a gap that no mass crosses.
    least = costs[:-1] - ground.at(rows[:-1], columns[1:])
    most = ground.at(rows[1:], columns[:-1]) - costs[1:]
    steps, middle = np.minimum(np.maximum(least, 0), most), len(costs) // 2
    best, prices = np.full(len(a), np.inf), np.empty(len(b))
    prices[columns] = summed_from(middle, steps)
    np.minimum.at(best, rows, costs + prices[columns])
    best -= (
        2.0**-52 * ground.p * (costs.sum() + abs(steps).sum())
    )  # what the steps' rounding adds up to
    plan = Entries(rows, columns, masses).sorted()
    return Solution(plan, ground.at(plan.rows, plan.columns), best, -prices)


def summed_from(origin: int, steps: np.ndarray) -> np.ndarray:
    """Values that differ by `steps`, and are zero at `origin`, where they thus round the least."""
    before = -steps[:origin][::-1].cumsum(dtype=np.longdouble)[::-1]
    return np.concatenate([before, [0], steps[origin:].cumsum(dtype=np.longdouble)]).astype(float)
