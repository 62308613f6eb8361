"""ODE solvers, and `integrate`, which carries points along a velocity."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rectified.devices import Array, as_array, is_traced
from rectified.errors import InputError, SolverError
from rectified.flows.velocity import Velocity, evaluate, run
from rectified.memory import require_room

Dynamics = Callable[[Array, Any], Any]


class Solved(NamedTuple):
    """The state at the last time; at every time, if asked for; and the calls that it took."""

    final: Any
    states: Any
    evaluations: Array


@dataclass(frozen=True)
class RungeKutta:
    """An explicit method whose stages each start from the slope of the one before.

    Stage `k` looks a share `offsets[k]` of the step ahead, and counts `weights[k]` in the result.
    """

    offsets: tuple[float, ...]
    weights: tuple[float, ...]

    def solve(self, dynamics: Dynamics, state: Any, times: Array, keep: bool) -> Solved:
        def step(state: Any, interval: Array) -> tuple[Any, Any]:
            t, dt = interval[0], interval[1] - interval[0]

            def stage(carry: Any, offset_and_weight: Array) -> tuple[Any, None]:
                (slope, result), (offset, weight) = carry, offset_and_weight
                slope = dynamics(t + offset * dt, _moved(state, offset * dt, slope))
                return (slope, _moved(result, weight * dt, slope)), None

            # A loop over the stages compiles the network once, not once per stage.
            start = jax.tree.map(jnp.zeros_like, state), state
            stages = jnp.array([self.offsets, self.weights], times.dtype).T
            state = jax.lax.scan(stage, start, stages)[0][1]
            return state, state if keep else None

        final, later = jax.lax.scan(step, state, jnp.stack([times[:-1], times[1:]], axis=1))
        states = jax.tree.map(lambda a, b: jnp.vstack([a[None], b]), state, later) if keep else None
        return Solved(final, states, len(self.weights) * (len(times) - 1))


def _moved(state: Any, dt: Array, slope: Any) -> Any:
    return jax.tree.map(lambda x, v: x + dt * v, state, slope)


@dataclass(frozen=True)
class Adaptive:
    """diffrax's Tsitouras 5(4) method, which picks its own steps; the grid says what is saved.

    Points in a chunk share their steps, which keep the root mean square error within tolerance.
    """

    rtol: float = 1e-5
    atol: float = 1e-5
    max_steps: int = 4096

    def solve(self, dynamics: Dynamics, state: Any, times: Array, keep: bool) -> Solved:
        import diffrax  # slow to import

        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, state, _: dynamics(t, state)),
            diffrax.Tsit5(),
            times[0],
            times[-1],
            (times[-1] - times[0]) / 16,
            state,
            saveat=diffrax.SaveAt(ts=times) if keep else diffrax.SaveAt(t1=True),
            stepsize_controller=diffrax.PIDController(rtol=self.rtol, atol=self.atol),
            max_steps=self.max_steps,
            throw=False,  # throwing would replicate a sharded result
        )
        done = solution.result == diffrax.RESULTS.successful
        states = jax.tree.map(lambda y: jnp.where(done, y, jnp.nan), solution.ys)
        # Each step, accepted or not, takes its first slope from the step before.
        evaluations = 6 * solution.stats["num_steps"] + 1
        return Solved(jax.tree.map(lambda y: y[-1], states), states if keep else None, evaluations)


Solver = RungeKutta | Adaptive

SOLVERS: dict[str, Solver] = {
    "euler": RungeKutta((0.0,), (1.0,)),
    "midpoint": RungeKutta((0.0, 0.5), (0.0, 1.0)),
    "heun": RungeKutta((0.0, 1.0), (0.5, 0.5)),
    "rk4": RungeKutta((0.0, 0.5, 0.5, 1.0), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
    "adaptive": Adaptive(),
}


def as_solver(solver: Solver | str) -> Solver:
    """A solver, from its name if need be."""
    if isinstance(solver, str) and solver not in SOLVERS:
        raise InputError(f"unknown solver {solver!r}: choose from {', '.join(SOLVERS)}")
    return SOLVERS[solver] if isinstance(solver, str) else solver


def time_grid(steps: int | Array, inverse: bool = False) -> Array:
    """`steps` equal steps from 0 to 1, or the given times; backwards if `inverse`."""
    if isinstance(steps, int | np.integer):
        if steps < 1:
            raise InputError(f"steps must be at least 1, not {steps}")
        steps = np.linspace(0, 1, steps + 1)
    times = as_array(steps) * 1.0
    if times.ndim != 1 or len(times) < 2:
        raise InputError("steps must be a whole number, or a grid of at least two times")
    if not is_traced(times) and abs(np.sign(np.diff(times)).sum()) != len(times) - 1:
        raise InputError("the times in a grid must all rise or all fall")
    return times[::-1] if inverse else times


class Solution(NamedTuple):
    """Where the points ended up.

    Attributes:
        x1: The points at the last time, which is 0 for an inverse solve.
        trajectory: The points at every time, shape `(len(times), n, ...)`, if asked for.
        times: The grid.
        evaluations: How often the velocity was evaluated at a point; the most for any point.
    """

    x1: Array
    trajectory: Array
    times: Array
    evaluations: Array


def _carry(
    velocity: Velocity, x: Array, cond: Any, times: Array, solver: Solver, keep: bool
) -> Any:
    solved = solver.solve(
        lambda t, x: evaluate(velocity, t, x, cond), x, jnp.asarray(times, x.dtype), keep
    )
    trajectory = solved.states.swapaxes(0, 1) if keep else None
    return solved.final, trajectory, jnp.full(len(x), solved.evaluations)


def require_solved(result: Array, solver: Solver) -> None:
    """Outside `jit`, turn a result that is not finite into an error."""
    if not is_traced(result) and not np.isfinite(result).all():
        hint = ", or the solver needs more than max_steps" if isinstance(solver, Adaptive) else ""
        raise SolverError(f"the points or the velocity along their paths are not finite{hint}")


def integrate(
    velocity: Velocity,
    x0: Array,
    *,
    steps: int | Array = 100,
    solver: Solver | str = "euler",
    cond: Any = None,
    inverse: bool = False,
    trajectory: bool = False,
) -> Solution:
    """Solve `dx/dt = velocity(t, x, cond)` from `t = 0` to `t = 1`, in chunks of points.

    Args:
        velocity: An NNX module, `flow.velocity` or a `jax.jit` function, which compile once; or
            any other callable, which runs step by step.
        x0: The starting points, shape `(n, ...)`.
        steps: The number of equal steps, or a grid of times.
        solver: `"euler"` (order 1), `"midpoint"` or `"heun"` (2), `"rk4"` (4), or `"adaptive"`.
        cond: Conditions with a row per point.
        inverse: Walk the grid backwards, from the target to the source.
        trajectory: Keep the points at every time of the grid.
    """
    solver, times = as_solver(solver), time_grid(steps, inverse)
    if trajectory:
        size = 8 * len(times) * np.size(x0)
        require_room(size, "this trajectory", "keep fewer points or fewer times")
    stepwise = isinstance(solver, RungeKutta)
    x1, path, counts = run(_carry, velocity, x0, cond, times, solver, trajectory, stepwise=stepwise)
    require_solved(x1, solver)
    evaluations = counts.max() if is_traced(counts) else int(np.max(np.asarray(counts)))
    return Solution(x1, path.swapaxes(0, 1) if trajectory else None, times, evaluations)
