import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.stats import kstest, multivariate_normal, norm

import rectified as rf
from rectified.flows.frame import Scaling

ORDERS = {"euler": 1, "midpoint": 2, "heun": 2, "rk4": 4}
SOLVERS = [*ORDERS, "adaptive"]
MIXING = np.array([[0.3, 0.9], [-0.2, -0.5]])


@jax.jit
def swirl(t, x):
    return 2 * jnp.sin(x[:, ::-1] + 2 * t[:, None]) * jnp.array([1, -1])


@jax.jit
def shear(t, x):
    """Its flow is `x @ (I + t MIXING)`."""
    return x @ jnp.linalg.solve(jnp.eye(2) + t[0] * MIXING, MIXING)


def measured_order(velocity, solver):
    with jax.enable_x64():
        x = np.array([[0.3, -0.8]])
        exact = solve_ivp(
            lambda t, y: velocity(np.array([t]), y[None])[0], (0, 1), x[0], rtol=1e-12, atol=1e-12
        ).y[:, -1]
        ends = [rf.integrate(velocity, x, steps=steps, solver=solver).x1 for steps in (32, 64)]
        coarse, fine = (np.linalg.norm(end - exact) for end in ends)
    return np.log2(coarse / fine)


@pytest.mark.parametrize(("solver", "order"), ORDERS.items())
def test_order_of_convergence(solver, order):
    assert measured_order(swirl, solver) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("solver", SOLVERS)
def test_unit_velocity_moves_by_one_and_calls_are_counted(solver):
    calls = []

    def ones(t, x):
        jax.debug.callback(calls.append, t)
        return jnp.ones_like(x)

    solution = rf.integrate(ones, np.zeros((3, 2)), steps=4, solver=solver, trajectory=True)
    jax.effects_barrier()
    np.testing.assert_allclose(solution.trajectory[:, 0, 0], [0, 0.25, 0.5, 0.75, 1], atol=1e-6)
    np.testing.assert_allclose(solution.x1, 1, atol=1e-6)
    assert solution.evaluations == len(calls)
    assert np.min(calls) == 0


@pytest.mark.parametrize("solver", ["rk4", "adaptive"])
def test_inverse_round_trip_in_chunks(rng, solver):
    x = rng.normal(size=(5000, 2))
    there = rf.integrate(swirl, x, steps=32, solver=solver).x1
    back = rf.integrate(swirl, there, steps=32, solver=solver, inverse=True).x1
    assert np.abs(there - x).max() > 1
    np.testing.assert_allclose(back, x, atol=2e-3)


def test_uneven_grid_conditions_and_numpy_velocity():
    def velocity(t, x, cond):
        return np.asarray(cond) * np.asarray(t)[:, None]

    cond = np.array([[1.0], [10.0]])
    solution = rf.integrate(velocity, np.zeros((2, 1)), steps=[0, 0.2, 1], cond=cond)
    np.testing.assert_allclose(solution.x1, cond * 0.2 * 0.8, rtol=1e-6)


def test_plain_function_sees_changed_weights():
    weights = {"speed": 1.0}

    def velocity(t, x):
        return jnp.full_like(x, weights["speed"])

    for weights["speed"] in (1.0, 2.0):
        assert rf.integrate(velocity, np.zeros((1, 1)), steps=2).x1[0, 0] == weights["speed"]


def test_bfloat16_network_leaves_time_and_state_in_float32():
    @jax.jit
    def velocity(t, x):
        assert t.dtype == x.dtype == jnp.float32
        return jnp.ones_like(x, jnp.bfloat16)

    x1 = rf.integrate(velocity, jnp.full((1, 1), 64, jnp.bfloat16), steps=512).x1
    assert x1[0, 0] == 65


def test_failures_are_named():
    x = np.ones((2, 2))
    with pytest.raises(rf.SolverError, match="max_steps"):
        rf.integrate(swirl, x, solver=rf.Adaptive(max_steps=2))
    with pytest.raises(rf.InputError, match="rise or all fall"):
        rf.integrate(swirl, x, steps=[0, 0.7, 0.5, 1])
    with pytest.raises(rf.InputError, match="velocity has shape"):
        rf.integrate(lambda t, x: t, x)


def test_likelihood_of_a_gaussian(key, rng):
    y, stretch = rng.normal(size=(50, 2)), np.eye(2) + MIXING
    expected = multivariate_normal(cov=stretch.T @ stretch).logpdf(y)
    np.testing.assert_allclose(rf.log_likelihood(shear, y), expected, rtol=1e-4)
    errors = rf.log_likelihood(shear, y, key=key, probes=64) - expected
    assert 0 < errors.std() < 0.3
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(50)


@pytest.fixture
def framed():
    ends = (
        Scaling(np.array([1.0, 2.0]), np.array(0.5)),
        Scaling(np.array([-9.0, 4.0]), np.array(20.0)),
    )
    return rf.Flow(shear, rf.Normal(2), (2,), rf.Frame(*ends))


def test_flow_agrees_with_its_velocity_in_the_users_coordinates(rng, framed):
    x = rng.normal(size=(20, 2))
    y = ((x - [1, 2]) / 0.5) @ (np.eye(2) + MIXING) * 20 + [-9, 4]
    np.testing.assert_allclose(framed.transport(x, steps=1), y, atol=1e-3)
    np.testing.assert_allclose(jax.jit(framed.transport)(x), y, atol=1e-2)
    np.testing.assert_allclose(framed.transport(y, inverse=True), x, atol=1e-4)
    np.testing.assert_allclose(
        framed.velocity(np.full(20, 0.3), 0.7 * x + 0.3 * y), y - x, atol=1e-3
    )
    np.testing.assert_allclose(framed.transport(x, steps=[0, 0.3]), 0.7 * x + 0.3 * y, atol=1e-3)
    path = framed.solve(x, steps=4, trajectory=True)
    np.testing.assert_allclose(path.trajectory, x + path.times[:, None, None] * (y - x), atol=1e-3)


def test_flow_likelihood_in_the_users_coordinates(key, framed):
    y, stretch = framed.sample(key, 20), 40 * (np.eye(2) + MIXING)
    gaussian = multivariate_normal([-9, 4] - np.array([1, 2]) @ stretch, stretch.T @ stretch)
    np.testing.assert_allclose(framed.log_likelihood(y), gaussian.logpdf(y), rtol=1e-4)


@pytest.mark.parametrize(
    ("times", "cdf"),
    [
        (rf.Uniform(), lambda t: t),
        (rf.LogitNormal(0.5, 2), lambda t: norm(0.5, 2).cdf(np.log(t / (1 - t)))),
        (rf.UShaped(3), lambda t: 0.5 + np.sinh(6 * t - 3) / np.sinh(3) / 2),
    ],
)
def test_time_samplers_follow_their_laws(key, times, cdf):
    assert kstest(times(key, 5000), cdf).pvalue > 0.001


def test_time_samplers_with_atoms(key):
    assert (rf.Uniform(at_start=0.25)(key, 10_000) == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert set(rf.Grid(4)(key, 100)) == {0, 0.25, 0.5, 0.75}
