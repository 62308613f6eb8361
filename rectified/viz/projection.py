"""A plane to draw points of any dimension on."""

from collections.abc import Callable

import numpy as np

from rectified.devices import Array

Projection = Callable[[Array], np.ndarray]


def plane_of(*clouds: Array) -> Projection:
    """A map from points `(n, ...)` to `(n, 2)`: the clouds' two leading principal axes.

    Points in the plane stay as they are.
    """
    flat = np.concatenate([np.reshape(cloud, (len(cloud), -1))[:2048] for cloud in clouds])
    d = flat.shape[1]
    origin, axes = np.zeros(d), np.eye(d, 2)
    if d > 2:
        origin = flat.mean(axis=0, dtype=float)
        axes = np.linalg.svd(flat - origin, full_matrices=False)[2][:2].T
    return lambda points: (np.reshape(points, (-1, d)) - origin) @ axes
