"""How well a velocity moves the density that it should, and how many steps that takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rectified.devices import Array, Scalar
from rectified.flows.likelihood import inner, with_divergence
from rectified.flows.solvers import Adaptive, RungeKutta, SolverLike, as_solver, integrate
from rectified.flows.velocity import Velocity, evaluate, run

_TOLERANCES = (1e-1, 1e-2, 1e-3, 1e-4)


class ErrorCurve(NamedTuple):
    """The root mean square distance from the true endpoints, for each number of evaluations."""

    evaluations: np.ndarray
    errors: np.ndarray


def solver_errors(
    velocity: Velocity,
    x0: Array,
    *,
    cond: Any = None,
    solvers: Sequence[SolverLike] = ("euler", "midpoint", "heun", "rk4"),
    evaluations: Sequence[int] = (1, 2, 4, 8, 16, 32, 64),
    warp: Callable[[Array], Array] = np.asarray,
) -> dict[str, ErrorCurve]:
    """What each solver gets for its evaluations, against RK4 with the largest number as its steps.

    An adaptive solver is run at several tolerances instead. `warp` bends the even grids of times.
    The keys are the solvers as strings.
    """

    def solve(solver: Any, steps: int) -> Any:
        times = warp(np.linspace(0, 1, steps + 1))
        return integrate(velocity, x0, steps=times, solver=solver, cond=cond)

    truth, curves = np.asarray(solve("rk4", max(*evaluations, 64)).x1), {}
    for name in solvers:
        if isinstance(solver := as_solver(name), Adaptive):
            solutions = (solve(replace(solver, rtol=tol, atol=tol), 1) for tol in _TOLERANCES)
        else:
            known = isinstance(solver, RungeKutta) and len(solver.weights)
            stages = known or solve(solver, 1).evaluations
            solutions = (solve(solver, n // stages) for n in evaluations if n >= stages)
        misses = ((s.evaluations, np.asarray(s.x1) - truth) for s in solutions)
        points = [(count, np.sqrt(inner(miss, miss).mean())) for count, miss in misses]
        curves[str(name)] = ErrorCurve(*map(np.array, zip(*points, strict=True)))
    return curves


def _residual(velocity: Velocity, x: Array, cond: Any, t: Array, _: None, log_density: Any) -> Any:
    t = jnp.asarray(t, x.dtype)
    v, divergence = with_divergence(lambda x: evaluate(velocity, t, x, cond), x)
    return divergence + jax.jvp(log_density, (t, x), (jnp.ones_like(t), v))[1]


def continuity_residual(
    velocity: Velocity,
    log_density: Callable[[Array, Array], Array],
    t: Scalar,
    x: Array,
    *,
    cond: Any = None,
) -> Array:
    """`(d rho/dt + div(rho v)) / rho` at each point: zero everywhere if `velocity` moves `rho`.

    `log_density(t, x)` takes the arguments of a velocity. Many velocities move the same densities,
    so a residual of zero says nothing about optimality.
    """
    return run(_residual, velocity, x, cond, None, log_density, extra=jnp.broadcast_to(t, len(x)))
