"""Densities under a flow, by the instantaneous change of variables."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rectified.devices import Array
from rectified.errors import InputError
from rectified.flows.solvers import (
    Solver,
    SolverLike,
    Steps,
    as_solver,
    checked_solve,
    is_stepwise,
    require_solved,
    time_grid,
)
from rectified.flows.velocity import Velocity, evaluate, run
from rectified.keys import Key, as_key


def inner(a: Array, b: Array) -> Array:
    """The inner product of each point of `a` with the same point of `b`."""
    return (a * b).reshape(len(a), -1).sum(axis=1)


def standard_normal_log_density(x: Array) -> Array:
    """One value per point."""
    return -0.5 * (inner(x, x) + x[0].size * math.log(2 * math.pi))


def with_divergence(
    field: Callable[[Array], Array], x: Array, probes: Array | None = None
) -> tuple[Array, Array]:
    """`field(x)` and its divergence: exact, or Hutchinson's from `probes` `(k, n, ...)`."""
    value, pull_back = jax.vjp(field, x)

    def along(direction: Array) -> Array:
        direction = jnp.broadcast_to(direction, x.shape)
        return inner(direction, pull_back(direction)[0])

    def along_axis(k: Array) -> Array:
        return along(jax.nn.one_hot(k, x[0].size, dtype=x.dtype).reshape(x.shape[1:]))

    # The points already make a batch, so many directions at once would only overflow the cache.
    if probes is not None:
        return value, jax.lax.map(along, probes).mean(axis=0)
    axes = jnp.arange(x[0].size)
    terms = jax.vmap(along_axis)(axes) if len(axes) <= 8 else jax.lax.map(along_axis, axes)
    return value, terms.sum(axis=0)


def _pull_back(
    velocity: Velocity, x: Array, cond: Any, keys: Key, times: Array, solver: Solver, probes: int
) -> Any:
    def draw(key: Key) -> Array:
        return jax.random.rademacher(as_key(key), (probes, *x.shape[1:]), x.dtype)

    signs = jax.vmap(draw, out_axes=1)(keys) if probes else None

    def dynamics(t: Array, state: Any) -> Any:
        return with_divergence(lambda x: evaluate(velocity, t, x, cond), state[0], signs)

    start = x, jnp.zeros(len(x), x.dtype)
    return checked_solve(solver, dynamics, start, jnp.asarray(times, x.dtype), False).final


def log_likelihood(
    velocity: Velocity,
    x1: Array,
    *,
    cond: Any = None,
    source_log_density: Callable[[Array], Array] = standard_normal_log_density,
    steps: Steps = 32,
    solver: SolverLike = "rk4",
    key: Key | int | None = None,
    probes: int = 1,
) -> Array:
    """`log p(x1) = log p0(x0) - integral of div v dt` in nats, one value per point.

    The divergence is exact, at the price of one derivative per dimension. Given a `key`, it is
    Hutchinson's unbiased estimate from `probes` random directions instead.
    """
    if probes < 1 or (key is None and probes != 1):
        raise InputError("probes must be at least 1, and needs a key")
    solver, times = as_solver(solver), time_grid(steps, inverse=True)
    rows = (
        jnp.zeros(len(x1))
        if key is None
        else jax.random.key_data(jax.random.split(as_key(key), len(x1)))
    )
    settings = solver, 0 if key is None else probes
    stepwise = is_stepwise(solver)
    x0, change = run(
        _pull_back, velocity, x1, cond, times, *settings, extra=rows, stepwise=stepwise
    )
    require_solved(change, solver)
    return source_log_density(x0) + change
