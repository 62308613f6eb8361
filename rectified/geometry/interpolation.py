"""Two ways from one cloud to another, and the energies that tell them apart."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.special import digamma, gammaln

from rectified.devices import Array
from rectified.errors import InputError
from rectified.ot.costs import flat_points
from rectified.ot.distances import as_weights, optimal_plan, two_clouds

_TILE_ELEMENTS = 1 << 21


class Cloud(NamedTuple):
    """Points of shape `(n, d)`, with weights that sum to one."""

    points: np.ndarray
    weights: np.ndarray


def displacement_interpolation(
    x: ArrayLike,
    y: ArrayLike,
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> Callable[[float], Cloud]:
    """`t ->` the cloud that moves along the optimal plan: W2's geodesic, at constant speed."""
    x, y = two_clouds(x, y)
    plan = optimal_plan(x, y, x_weights=x_weights, y_weights=y_weights)
    return lambda t: Cloud((1 - t) * x[plan.sources] + t * y[plan.targets], plan.mass)


def mixture_interpolation(
    x: ArrayLike,
    y: ArrayLike,
    *,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> Callable[[float], Cloud]:
    """`t ->` the mixture in which `x` fades and `y` appears. Nothing moves."""
    x, y = two_clouds(x, y)
    a, b = as_weights(x_weights, len(x)), as_weights(y_weights, len(y))
    return lambda t: Cloud(np.r_[x, y], np.r_[(1 - t) * a, t * b])


def _as_cloud(cloud: Cloud | Array) -> Cloud:
    points, weights = cloud if isinstance(cloud, Cloud) else (cloud, None)
    weights = as_weights(weights, len(points))
    return Cloud(np.asarray(flat_points(points))[weights > 0], weights[weights > 0])


def entropy(cloud: Cloud | Array, *, neighbours: int = 8) -> float:
    """`-integral of rho log rho`, from distances to neighbours, for samples in a few dimensions.

    It is concave along a displacement interpolation. The points must be distinct.
    """
    points, weights = _as_cloud(cloud)
    n, d = points.shape
    distances, near = KDTree(points).query(points, range(2, neighbours + 2))
    if n <= neighbours or distances[:, -1].min() == 0:
        raise InputError(f"entropy needs each point to have {neighbours} distinct neighbours")
    log_volume = d / 2 * np.log(np.pi) - gammaln(d / 2 + 1) + d * np.log(distances[:, -1])
    return float(weights @ (log_volume - np.log(weights[near].mean(axis=1))) - digamma(neighbours))


def potential_energy(cloud: Cloud | Array, potential: Callable[[Array], Array]) -> float:
    """`E V(x)`, where `potential` maps points `(n, d)` to values `(n,)`."""
    points, weights = _as_cloud(cloud)
    return float(weights @ np.asarray(potential(points)))


def interaction_energy(cloud: Cloud | Array, kernel: Callable[[Array], Array]) -> float:
    """`E W(x - x') / 2` over all pairs, where `kernel` maps differences `(n, d)` to `(n,)`."""
    points, weights = _as_cloud(cloud)
    (n, d), total = points.shape, 0.0
    for rows in np.array_split(np.arange(n), min(n, 1 + n * n * d // _TILE_ELEMENTS)):
        values = np.asarray(kernel((points[rows, None] - points).reshape(-1, d)))
        total += weights[rows] @ values.reshape(-1, n) @ weights
    return float(total / 2)
