"""Distances between point clouds, and the plans that attain them."""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from rectified.devices import Array
from rectified.errors import InputError, SolverError
from rectified.ot.assignment import assign
from rectified.ot.costs import flat_points, require_matrix_fits

# Two close clouds have a cost thousands of times below the saving that a tolerance refers to.
_TOLERANCE = 1e-10


class Plan(NamedTuple):
    """An optimal Kantorovich plan for the cost `|x - y|^p`, by its entries that are not zero.

    Attributes:
        sources: `mass[k]` moves from `x[sources[k]]` to `y[targets[k]]`.
        targets: See `sources`.
        mass: It sums to one.
        cost: The mean cost, which is `W_p^p`.
        f: The potential on `x`, with `f[i] + g[j] <= |x[i] - y[j]|^p`.
        g: The potential on `y`. The weighted means of the two add up to `cost`.
    """

    sources: np.ndarray
    targets: np.ndarray
    mass: np.ndarray
    cost: float
    f: np.ndarray
    g: np.ndarray

    @property
    def matrix(self) -> np.ndarray:
        """The plan as a dense `(n, m)` array."""
        dense = np.zeros((len(self.f), len(self.g)))
        dense[self.sources, self.targets] = self.mass
        return dense


def two_clouds(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Finite float64 points of shapes `(n, d)` and `(m, d)`."""
    x, y = (np.asarray(flat_points(points), np.float64) for points in (x, y))
    if x.shape[1] != y.shape[1]:
        raise InputError(f"cannot compare points of {x.shape[1]} and {y.shape[1]} dimensions")
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise InputError("cannot compare points that contain NaN or infinity")
    return x, y


def as_weights(weights: Array, n: int) -> np.ndarray:
    """Weights that sum to one; equal ones for `None`."""
    weights = np.ones(n) if weights is None else np.asarray(weights, np.float64)
    if weights.shape != (n,) or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise InputError(f"weights must be {n} numbers, none negative and not all zero")
    return weights / weights.sum()


def require_order(p: float) -> None:
    """Refuse a `p` for which `W_p` is not a metric."""
    if not 1 <= p < np.inf:
        raise InputError(f"p must be finite and at least 1, not {p}")


def optimal_plan(
    x: Array, y: Array, *, p: float = 2, x_weights: Array = None, y_weights: Array = None
) -> Plan:
    """The cheapest way to move `x` onto `y`, splitting points where sizes or weights differ.

    An assignment under `p = 2` goes to the auction, and all else to POT's network simplex.
    """
    require_order(p)
    x, y = two_clouds(x, y)
    a, b = as_weights(x_weights, len(x)), as_weights(y_weights, len(y))
    if p == 2 and len(x) == len(y) and np.ptp(a) == np.ptp(b) == 0:
        found = assign(x, y, tolerance=_TOLERANCE)
        cost = np.square(x - y[found.permutation]).sum(axis=1).mean()
        return Plan(np.arange(len(x)), found.permutation, a, float(cost), found.f, found.g)
    import ot  # slow to import

    require_matrix_fits(int((len(x) * len(y)) ** 0.5))
    costs = cdist(x, y) ** p
    unit = costs.max() or 1.0  # POT's tolerances are absolute
    dense, log = ot.emd(a, b, costs / unit, numItermax=2**31 - 1, log=True)
    if log["warning"]:
        raise SolverError(f"the network simplex failed: {log['warning']}")
    sources, targets = np.nonzero(dense)
    mass = dense[sources, targets]
    cost = float(mass @ costs[sources, targets])
    return Plan(sources, targets, mass, cost, unit * log["u"], unit * log["v"])


def line_cost(x: np.ndarray, y: np.ndarray, a: np.ndarray, b: np.ndarray, p: float) -> float:
    """`W_p^p` between weighted points on a line, where the optimal plan matches quantiles."""
    x_order, y_order = np.argsort(x), np.argsort(y)
    x_levels, y_levels = np.cumsum(a[x_order]), np.cumsum(b[y_order])
    edges = np.sort(np.r_[0, x_levels, y_levels])
    middles = (edges[:-1] + edges[1:]) / 2
    sources = x_order.take(np.searchsorted(x_levels, middles), mode="clip")
    targets = y_order.take(np.searchsorted(y_levels, middles), mode="clip")
    return float(np.diff(edges) @ np.abs(x[sources] - y[targets]) ** p)


def wasserstein(
    x: Array, y: Array, p: float = 2, *, x_weights: Array = None, y_weights: Array = None
) -> float:
    """The exact distance `W_p` between two clouds, not its p-th power. It runs outside `jit`.

    Two samples of one distribution are a positive distance apart, and far apart in high
    dimensions: compare a model's figure with theirs.
    """
    require_order(p)
    x, y = two_clouds(x, y)
    if x.shape[1] == 1:
        a, b = as_weights(x_weights, len(x)), as_weights(y_weights, len(y))
        return line_cost(x[:, 0], y[:, 0], a, b, p) ** (1 / p)
    return optimal_plan(x, y, p=p, x_weights=x_weights, y_weights=y_weights).cost ** (1 / p)
