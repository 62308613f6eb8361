"""Marginal velocities `E[dx_t/dt given x_t = x]` in closed form: what a perfect network learns.

They hold for any path of the form `a(t) x0 + b(t) x1`, plus noise if it has a `spread`.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy.integrate import solve_ivp

from rectified.devices import Array
from rectified.errors import InputError
from rectified.flows.paths import Path, linear
from rectified.flows.velocity import Velocity
from rectified.ot.costs import flat_points
from rectified.ot.gaussian import AffineMap, Gaussian, GaussianMixture

_matmul = partial(jnp.matmul, precision="highest")


def _weights(path: Path, t: Array) -> Any:
    """The path's weights on `x0`, `x1` and its noise, and their rates of change."""
    spread, on, off = getattr(path, "spread", jnp.zeros_like), jnp.ones_like(t), jnp.zeros_like(t)
    return jax.jvp(lambda t: (path(t, on, off), path(t, off, on), spread(t)), (t,), (on,))


def _moments(joint: Any, weights: Any, rates: Any) -> Any:
    """For jointly Gaussian ends: the mean of `x_t` and of its velocity, and their covariances."""
    (m0, m1, c0, c1, cross), (a, b, s), (da, db, ds) = joint, weights, rates
    with_x0, with_x1, eye = a * c0 + b * cross, a * cross.T + b * c1, np.eye(len(m0))
    cov = a * with_x0 + b * with_x1 + s * s * eye
    return a * m0 + b * m1, cov, da * m0 + db * m1, da * with_x0 + db * with_x1 + ds * s * eye


def _mixture_field(path: Path, shares: Array, joints: Any, t: Array, x: Array) -> Array:
    def component(t: Array, x: Array, joint: Any) -> tuple[Array, Array]:
        mean, cov, drift, coupling = _moments(joint, *_weights(path, t))
        lower = jnp.linalg.cholesky(cov)
        pull = jax.scipy.linalg.cho_solve((lower, True), x - mean)
        log_density = -jnp.sum((x - mean) * pull) / 2 - jnp.log(jnp.diag(lower)).sum()
        return log_density, drift + _matmul(coupling, pull)

    each = jax.vmap(jax.vmap(component, (None, None, 0)), (0, 0, None))
    log_densities, velocities = each(t, x, joints)
    return (jax.nn.softmax(log_densities + jnp.log(shares))[..., None] * velocities).sum(axis=1)


def _joint(source: Gaussian, target: Gaussian, coupling: AffineMap | None) -> Any:
    cross = 0 * source.cov if coupling is None else source.cov @ coupling.matrix.T
    return source.mean, target.mean, source.cov, target.cov, cross


@cache  # one function for each path, so that `jit` knows it again
def _on_path(field: Callable[..., Array], path: Path) -> Callable[..., Array]:
    return jax.jit(partial(field, path))


def gaussian_velocity(
    source: Gaussian | GaussianMixture,
    target: Gaussian | GaussianMixture,
    coupling: AffineMap | None = None,
    *,
    path: Path = linear,
) -> Velocity:
    """The marginal velocity between Gaussians or mixtures of them, for a few dimensions.

    The ends are independent, unless a `coupling` maps one Gaussian onto the other.
    """
    a, b = (
        end if isinstance(end, GaussianMixture) else GaussianMixture((end,))
        for end in (source, target)
    )
    joints = [_joint(*pair, coupling) for pair in product(a.components, b.components)]
    if coupling is not None:
        image, wanted = coupling.push(a.components[0]), b.components[0]
        if len(joints) > 1 or not np.allclose(image.cov, wanted.cov, atol=1e-4 * wanted.cov.max()):
            raise InputError("a coupling must map a single Gaussian source onto the target")
    shares, stacked = (
        np.outer(a.shares, b.shares).ravel(),
        tuple(map(np.stack, zip(*joints, strict=True))),
    )
    return Partial(_on_path(_mixture_field, path), shares, stacked)


def _dataset_field(path: Path, data: Array, std: Array, t: Array, x: Array) -> Array:
    (a, b, s), (da, db, ds) = _weights(path, t[:, None])
    flat, variance = x.reshape(len(x), -1), a**2 + (b * std) ** 2 + s**2
    closeness = b * _matmul(flat, data.T) - b**2 * jnp.square(data).sum(axis=1) / 2
    expected = _matmul(jax.nn.softmax(closeness / variance), data)
    growth = (a * da + b * db * std**2 + s * ds) / variance
    return (db * expected + growth * (flat - b * expected)).reshape(x.shape)


def dataset_velocity(data: Array, *, std: float = 1e-2, path: Path = linear) -> Velocity:
    """The marginal velocity from the standard normal to a finite data set, paired independently.

    Each point is blurred by `std`, which keeps the velocity finite at `t = 1`.
    """
    return Partial(_on_path(_dataset_field, path), jnp.asarray(flat_points(data)), jnp.asarray(std))


def gaussian_reflow(source: Gaussian, target: Gaussian, rounds: int = 1) -> list[AffineMap]:
    """The endpoint maps of plain reflow from independent pairs, with a perfect network.

    The first is that of the first fit. Later rounds straighten its paths and keep its map.
    """
    d, maps = len(source.mean), list[AffineMap]()
    for _ in range(rounds + 1):
        joint = _joint(source, target, maps[-1] if maps else None)

        def growth(t: float, matrix: np.ndarray, joint: Any = joint) -> np.ndarray:
            _, cov, _, coupling = _moments(joint, (1 - t, t, 0), (-1, 1, 0))
            return (coupling @ np.linalg.solve(cov, matrix.reshape(d, d))).ravel()

        solution = solve_ivp(growth, (0, 1), np.eye(d).ravel(), "DOP853", rtol=1e-11, atol=1e-12)
        matrix = solution.y[:, -1].reshape(d, d)
        maps.append(AffineMap(matrix, target.mean - matrix @ source.mean))
    return maps
