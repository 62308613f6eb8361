"""Tests of optimality that need no ground truth. Each is zero for the Monge map."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rectified import keys
from rectified.devices import Array
from rectified.errors import InputError
from rectified.flows.likelihood import inner
from rectified.flows.solvers import SOLVERS, Steps, time_grid
from rectified.flows.velocity import Velocity, evaluate, run
from rectified.geometry.straightness import kinetic_energy
from rectified.keys import Key
from rectified.ot.assignment import assign
from rectified.ot.costs import flat_points
from rectified.ot.distances import wasserstein

_COMPARED_ELEMENTS = 1 << 26
_COMPARED_COUPLES = 1 << 22
_TILE_ELEMENTS = 1 << 20
_NEAR_MISS = 0.25


def _shuffled_pairs(x0: Array, x1: Array) -> tuple[Array, Array, np.ndarray]:
    """The flat points, and an order in which neighbours are unrelated."""
    x0, x1 = flat_points(x0), flat_points(x1)
    if x0.shape != x1.shape or len(x0) < 2:
        raise InputError(f"expected two or more pairs, not shapes {x0.shape} and {x1.shape}")
    if not np.isfinite(x0.sum() + x1.sum()):
        raise InputError("cannot measure pairs that contain NaN or infinity")
    return x0, x1, np.random.default_rng(0).permutation(len(x0))


def repairing_saving(x0: Array, x1: Array, *, block_size: int = 4096) -> float:
    """The share of the cost of pairing `x0[i]` with `x1[i]` that exact re-pairing saves.

    Larger blocks find more. In high dimensions few points have a better partner nearby, so a
    saving of zero is weaker evidence there.
    """
    x0, x1, order = _shuffled_pairs(x0, x1)
    before = after = 0.0
    for rows in np.array_split(order, -(-len(order) // block_size)):
        a, b = x0[rows].astype(float), x1[rows].astype(float)
        before += np.square(a - b).sum()
        after += np.square(a - b[assign(a, b).permutation]).sum()
    return max(1 - after / before, 0.0) if before else 0.0


def _couples(x0: Array, x1: Array) -> Iterator[tuple[Array, Array, Array]]:
    """`|a|^2`, `a . b` and `|b|^2` for the separations `a` and `b` of two paths at their ends.

    It covers all couples of a small sample, and an even share of those of a large one.
    """
    x0, x1, order = _shuffled_pairs(x0, x1)
    n, d = x0.shape
    total = min(n * (n - 1), max(n, min(_COMPARED_COUPLES, _COMPARED_ELEMENTS // d)))
    for start in range(0, total, stride := 1 + _TILE_ELEMENTS // d):
        lag, row = np.divmod(np.arange(start, min(start + stride, total)), n)
        i, j = order[row], order[(row + lag + 1) % n]
        a, b = x0[i] - x0[j], x1[i] - x1[j]
        yield inner(a, a), inner(a, b), inner(b, b)


def monotonicity_violations(x0: Array, x1: Array) -> float:
    """The share of couples with `(x0_i - x0_j) . (x1_i - x1_j) < 0`, which gain by swapping."""
    return float(np.concatenate([ab < 0 for _, ab, _ in _couples(x0, x1)]).mean())


def crossings(x0: Array, x1: Array) -> float:
    """The share of couples whose straight paths meet, which is what bends the marginal velocity.

    To meet is to come, at the same time, within a quarter of the smaller of the distances at the
    two ends. On a line that means changing order. Monotone pairs never come closer than 0.7 of it.
    """
    met = [
        (ab < 0) & (aa * bb - ab**2 < _NEAR_MISS**2 * np.minimum(aa, bb) * (aa + bb - 2 * ab))
        for aa, ab, bb in _couples(x0, x1)
    ]
    return float(np.concatenate(met).mean())


def _probe_jacobian(velocity: Velocity, x0: Array, cond: Any, signs: Array, times: Array) -> Any:
    @jax.checkpoint
    def dynamics(t: Array, x: Array) -> Array:
        return evaluate(velocity, t, x, cond)

    def carry(x: Array) -> Array:
        return SOLVERS["rk4"].solve(dynamics, x, jnp.asarray(times, x.dtype), False).final

    probe = signs.astype(x0.dtype)
    forward, (backward,) = jax.jvp(carry, (x0,), (probe,))[1], jax.vjp(carry, x0)[1](probe)
    return inner(forward - backward, forward - backward), inner(forward, forward) + inner(
        backward, backward
    )


def jacobian_asymmetry(
    key: Key | int, velocity: Velocity, x0: Array, *, cond: Any = None, steps: Steps = 16
) -> float:
    """The share of the endpoint map's squared Jacobian that is antisymmetric, from 0 to 1.

    The Monge map is a gradient, so its Jacobian is symmetric. One random probe per point gives
    the estimate, which stays informative in high dimensions.
    """
    signs = 2 * keys.generator(key).integers(2, size=np.shape(x0), dtype=np.int8) - 1
    twisted, whole = run(_probe_jacobian, velocity, x0, cond, time_grid(steps), extra=signs)
    return float(twisted.sum() / (2 * whole.sum()))


def normalised_path_energy(
    velocity: Velocity, x0: Array, x1: Array, *, cond: Any = None, steps: Steps = 64
) -> float:
    """NPE: `|kinetic energy - W2^2| / W2^2`, with W2 between the samples `x0` and `x1`.

    `x1` holds true target points. In high dimensions a sample's W2 is far above the true one.
    """
    optimum = wasserstein(x0, x1) ** 2
    if optimum == 0:
        raise InputError("the two samples are the same, so there is no cost to compare with")
    return abs(float(kinetic_energy(velocity, x0, cond=cond, steps=steps)) - optimum) / optimum
