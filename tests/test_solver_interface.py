"""diffrax's solvers, and a user's own, wherever a solver goes."""

from dataclasses import dataclass

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm
from scipy.stats import multivariate_normal
from test_solvers import measured_order

import rectified as rf
from rectified.flows.solvers import RungeKutta, Solved, as_solver

MIXING = np.array([[0.3, 0.9], [-0.2, -0.5]])
ON_GRID = ["Euler", "Heun", "Midpoint", "Bosh3", "Tsit5", "Dopri5", "Dopri8"]
ON_GRID += ["LeapfrogMidpoint", "ReversibleHeun"]


@jax.jit
def swirl(t, x):
    return 2 * jnp.sin(x[:, ::-1] + 2 * t[:, None]) * jnp.array([1, -1])


@jax.jit
def linear(t, x):
    """Its flow is `x @ expm(t MIXING)`."""
    return x @ MIXING


@dataclass(frozen=True)
class Trapezoid:
    def solve(self, dynamics, state, times, keep):
        def step(state, interval):
            t, dt = interval
            first = dynamics(t, state)
            second = dynamics(t + dt, jax.tree.map(lambda x, v: x + dt * v, state, first))
            state = jax.tree.map(lambda x, v, w: x + dt * (v + w) / 2, state, first, second)
            return state, state

        final, later = jax.lax.scan(step, state, (times[:-1], jnp.diff(times)))
        states = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), state, later)
        return Solved(final, states if keep else None, 2 * (len(times) - 1))


@pytest.mark.parametrize(("solver", "order"), [(diffrax.Bosh3(), 3), (Trapezoid(), 2)], ids=str)
def test_order_of_convergence(solver, order):
    assert measured_order(swirl, solver) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize(
    "solver",
    [
        *(pytest.param(getattr(diffrax, name)(), id=name) for name in ON_GRID),
        pytest.param(rf.Adaptive(1e-3, 1e-3, method=diffrax.Heun()), id="adaptive Heun"),
        pytest.param(rf.Adaptive(method=diffrax.Dopri8()), id="adaptive Dopri8"),
    ],
)
def test_calls_are_counted(solver):
    calls = []

    def kinked(t, x):  # so that an adaptive solver rejects steps
        jax.debug.callback(calls.append, t)
        return jnp.where(t[:, None] < 0.4, 1.0, -x)

    solution = rf.integrate(kinked, np.zeros((1, 1)), steps=[0, 0.3, 0.5, 1], solver=solver)
    jax.effects_barrier()
    assert solution.evaluations == len(calls)


def test_diffrax_steps_on_the_grid():
    x1 = rf.integrate(linear, np.eye(2), steps=[0, 0.25, 1], solver=diffrax.Euler()).x1
    expected = (np.eye(2) + 0.25 * MIXING) @ (np.eye(2) + 0.75 * MIXING)
    np.testing.assert_allclose(x1, expected, atol=1e-6)


@pytest.mark.parametrize(
    "solver",
    [diffrax.Dopri8(), rf.Adaptive(method=diffrax.Dopri5()), Trapezoid()],
    ids=["grid", "adaptive", "own"],
)
def test_inverse_trajectory_and_likelihood(rng, solver):
    y, times = rng.normal(size=(8, 2)), np.linspace(0, 1, 33) ** 1.5
    back = rf.integrate(linear, y, steps=times, solver=solver, inverse=True, trajectory=True)
    expected = [y @ expm((t - 1) * MIXING) for t in times[::-1]]
    np.testing.assert_allclose(back.trajectory, expected, atol=5e-4)
    np.testing.assert_array_equal(back.x1, back.trajectory[-1])
    density = multivariate_normal(cov=expm(MIXING).T @ expm(MIXING)).logpdf(y)
    np.testing.assert_allclose(rf.log_likelihood(linear, y, solver=solver), density, rtol=1e-3)


def test_own_solver_runs_a_numpy_velocity():
    solution = rf.integrate(lambda t, x: np.asarray(x), [[1.0]], steps=1, solver=Trapezoid())
    assert (solution.x1[0, 0], solution.evaluations) == (2.5, 2)


def test_error_curves_are_the_given_solvers_own(rng):
    solvers = ["heun", diffrax.Heun(), Trapezoid()]
    curves = rf.solver_errors(swirl, rng.normal(size=(8, 2)), solvers=solvers, evaluations=[2])
    for name in ("Heun()", "Trapezoid()"):
        np.testing.assert_allclose(curves[name], curves["heun"], rtol=1e-4)


def test_equal_solvers_compile_once():
    traces = []

    def velocity(t, x):
        traces.append(t)
        return -x

    def solve():
        rf.integrate(jax.tree_util.Partial(velocity), np.ones((1, 1)), solver=diffrax.Euler())
        return len(traces)

    assert solve() == solve()
    assert as_solver(as_solver(diffrax.Dopri5())) == as_solver(diffrax.Dopri5())
    assert as_solver(diffrax.Dopri5()) != as_solver(diffrax.Tsit5())


@dataclass
class Mutable:
    def solve(self, dynamics, state, times, keep): ...


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: diffrax.Kvaerno3(), "Kvaerno3 is implicit"),
        (lambda: diffrax.ShARK(), "ShARK is not one of diffrax's explicit ODE solvers"),
        (lambda: diffrax.Dopri5, r"is a class: pass Dopri5\(\)"),
        (lambda: rf.Adaptive(method=diffrax.Euler()), "no error estimate"),
        (lambda: rf.Adaptive(method="rk4"), "'rk4' is not one of diffrax's"),
        (lambda: RungeKutta((0.0, 0.5), (1.0,)), "one entry for each stage"),
        (lambda: Mutable(), "Mutable must be hashable"),
        (lambda: None, "None is no solver"),
        (lambda: "rk5", "unknown solver"),
    ],
)
def test_unusable_solvers_are_named(make, cause):
    with pytest.raises(rf.InputError, match=cause):
        rf.integrate(linear, np.ones((3, 2)), solver=make())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda s: s.final, "Spoilt must return a Solved"),
        (lambda s: s._replace(final=s.final[0]), r"`final` .* Spoilt .* \(3, 2\), not \(2,\)"),
        (lambda s: s._replace(states=s.states[1:]), r"`states` .* \(5, 3, 2\), not \(4, 3, 2\)"),
        (lambda s: s._replace(states=None), "`states` .* must be a pytree like the state"),
        (lambda s: s._replace(evaluations=None), r"`evaluations` .* shape \(\)"),
    ],
)
def test_malformed_result_is_refused(spoil, cause):
    class Spoilt:
        def solve(self, *arguments):
            return spoil(Trapezoid().solve(*arguments))

    with pytest.raises(rf.InputError, match=cause):
        rf.integrate(linear, np.ones((3, 2)), steps=4, solver=Spoilt(), trajectory=True)
