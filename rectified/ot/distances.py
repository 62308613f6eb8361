"""Distances between point clouds, and the plans that attain them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from rectified import keys
from rectified.errors import InputError, SolverError
from rectified.keys import Key
from rectified.ot.assignment import assign
from rectified.ot.costs import flat_points, require_matrix_fits
from rectified.ot.gaussian import Gaussian, gaussian_wasserstein

# Two close clouds have a cost thousands of times below the saving that a tolerance refers to.
_TOLERANCE = 1e-10
_TILE_ENTRIES = 1 << 20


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


def two_clouds(x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Finite float64 points of shapes `(n, d)` and `(m, d)`."""
    x, y = (np.asarray(flat_points(points), np.float64) for points in (x, y))
    if x.shape[1] != y.shape[1]:
        raise InputError(f"cannot compare points of {x.shape[1]} and {y.shape[1]} dimensions")
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise InputError("cannot compare points that contain NaN or infinity")
    return x, y


def as_weights(weights: ArrayLike | None, n: int) -> np.ndarray:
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
    x: ArrayLike,
    y: ArrayLike,
    *,
    p: float = 2,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> Plan:
    """The cheapest way to move `x` onto `y`, splitting points where sizes or weights differ.

    An assignment under `p = 2` goes to the auction, and all else to POT's network simplex.
    """
    require_order(p)
    x, y = two_clouds(x, y)
    a, b = as_weights(x_weights, len(x)), as_weights(y_weights, len(y))
    if p == 2 and len(x) == len(y) and np.ptp(a) == np.ptp(b) == 0:
        found = assign(x, y, tolerance=_TOLERANCE)
        targets, f, g = map(np.asarray, (found.permutation, found.f, found.g))
        cost = np.square(x - y[targets]).sum(axis=1).mean()
        return Plan(np.arange(len(x)), targets, a, float(cost), f, g)
    import ot  # slow to import

    require_matrix_fits(int((len(x) * len(y)) ** 0.5))
    costs = cdist(x, y, "sqeuclidean")
    costs **= p / 2
    # Without what depends on one point alone, the simplex needs fewer pivots.
    costs -= (f := costs.min(axis=1))[:, None]
    costs -= (g := costs.min(axis=0))
    costs /= (unit := costs.max() or 1.0)  # POT's tolerances are absolute
    dense, log = ot.emd(a, b, costs, numItermax=2**31 - 1, log=True)
    if log["warning"]:
        raise SolverError(f"the network simplex failed: {log['warning']}")
    sources, targets = np.nonzero(dense)
    mass = dense[sources, targets]
    cost = float(mass @ (unit * costs[sources, targets] + f[sources] + g[targets]))
    return Plan(sources, targets, mass, cost, f + unit * log["u"], g + unit * log["v"])


def _quantile_plan(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The optimal plan's sources, targets and mass between sorted points with these weights."""
    levels = np.cumsum(a), np.cumsum(b)
    edges = np.unique(np.r_[0, *levels])
    sources, targets = (np.searchsorted(level[:-1], edges[:-1], side="right") for level in levels)
    return sources, targets, np.diff(edges)


def wasserstein(
    x: ArrayLike,
    y: ArrayLike,
    p: float = 2,
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> float:
    """The exact distance `W_p` between two clouds, not its p-th power. It runs outside `jit`.

    Two samples of one distribution are a positive distance apart, and far apart in high
    dimensions: compare a model's figure with theirs.
    """
    require_order(p)
    x, y = two_clouds(x, y)
    if x.shape[1] == 1:
        a, b = as_weights(x_weights, len(x)), as_weights(y_weights, len(y))
        rows, columns = np.argsort(x[:, 0]), np.argsort(y[:, 0])
        sources, targets, mass = _quantile_plan(a[rows], b[columns])
        return float(mass @ np.abs(x[rows[sources], 0] - y[columns[targets], 0]) ** p) ** (1 / p)
    return optimal_plan(x, y, p=p, x_weights=x_weights, y_weights=y_weights).cost ** (1 / p)


def c_transform(potential: ArrayLike, x: ArrayLike, y: ArrayLike, p: float = 2) -> np.ndarray:
    """`min_i |x_i - y_j|^p - potential_i` for each `y_j`: the best reply to a potential on `x`."""
    (x, y), potential = two_clouds(x, y), np.asarray(potential)
    if potential.shape != (len(x),):
        raise InputError(f"the potential needs one value for each of {len(x)} points")
    x, y = x - x.mean(axis=0), y - x.mean(axis=0)
    tiles = np.array_split(y, min(len(y), 1 + len(x) * len(y) // _TILE_ENTRIES))
    if p != 2:
        return np.concatenate([(cdist(tile, x) ** p - potential).min(axis=1) for tile in tiles])
    prices = np.square(x).sum(axis=1) - potential
    best = np.concatenate([(prices - 2 * tile @ x.T).min(axis=1) for tile in tiles])
    return best + np.square(y).sum(axis=1)


def sliced_wasserstein(key: Key, x: ArrayLike, y: ArrayLike, *, directions: int = 256) -> float:
    """The root mean square of W2 between projections on random directions, for large samples.

    A shift of length `s` in `d` dimensions gives `s / sqrt(d)`.
    """
    x, y = two_clouds(x, y)
    axes = keys.generator(key).normal(size=(directions, x.shape[1]))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    sources, targets, mass = _quantile_plan(as_weights(None, len(x)), as_weights(None, len(y)))
    groups = np.array_split(axes, -(-directions // 16))
    gaps = (np.sort(a @ x.T)[:, sources] - np.sort(a @ y.T)[:, targets] for a in groups)
    return float((sum((np.square(gap) @ mass).sum() for gap in gaps) / directions) ** 0.5)


def frechet_distance(x: ArrayLike, y: ArrayLike) -> float:
    """W2 between the Gaussians with the samples' means and covariances. FID is its square."""
    return gaussian_wasserstein(*map(Gaussian.of, two_clouds(x, y)))


def sinkhorn_divergence(x: ArrayLike, y: ArrayLike, epsilon: float) -> float:
    """`OT_e(x, y) - (OT_e(x, x) + OT_e(y, y)) / 2`, which tends to the squared W2 as `e` falls.

    `epsilon` is absolute, in squared units of the data, so values compare between samples.
    """
    from rectified.ot.sinkhorn import entropic_cost  # ott is slow to import

    x, y = two_clouds(x, y)
    if not epsilon > 0:
        raise InputError(f"epsilon must be positive, not {epsilon}")
    require_matrix_fits(max(len(x), len(y)))
    # The shift between the means adds its square exactly, and would cancel in float32.
    a, b = ((points - points.mean(axis=0)) / epsilon**0.5 for points in (x, y))
    values, converged = jax.device_get(
        [*zip(*map(entropic_cost, (a, a, b), (b, a, b)), strict=True)]
    )
    if not all(converged):
        raise SolverError("Sinkhorn did not converge: raise epsilon, or use rf.wasserstein")
    value = float(values[0] - (values[1] + values[2]) / 2)
    return value * epsilon + float(np.square(x.mean(axis=0) - y.mean(axis=0)).sum())


def quantile_map(x: ArrayLike, y: ArrayLike) -> Callable[[ArrayLike], np.ndarray]:
    """The Monge map on a line, from samples: the monotone map that matches quantiles."""
    x, y = two_clouds(x, y)
    if x.shape[1] != 1:
        raise InputError(f"a quantile map needs points on a line, not in {x.shape[1]} dimensions")
    knots = [
        (np.sort(points[:, 0]), (np.arange(len(points)) + 0.5) / len(points)) for points in (x, y)
    ]
    return lambda points: np.interp(np.interp(np.asarray(points), *knots[0]), *knots[1][::-1])
