"""Paths from a source point at `t = 0` to its target at `t = 1`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from rectified.devices import Array

Path = Callable[[Array, Array, Array], Array]
"""`(t, x0, x1) -> x_t`, where `t` broadcasts against the points."""


def linear(t: Array, x0: Array, x1: Array) -> Array:
    """The straight line at constant speed."""
    return (1 - t) * x0 + t * x1


def per_point(values: Array, x: Array) -> Array:
    """Reshape one value per point so that it broadcasts against `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 1))


def interpolate(path: Path, t: Array, x0: Array, x1: Array) -> tuple[jax.Array, jax.Array]:
    """The position on `path` at times `t` of shape `(n,)`, and the velocity there."""
    t = per_point(jnp.asarray(t), x0)
    return jax.jvp(lambda t: path(t, x0, x1), (t,), (jnp.ones_like(t),))
