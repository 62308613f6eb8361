import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import MONGE, SOURCE_COV, TARGET_COV, gaussians
from scipy.stats import norm

import rectified as rf

UNIT, WIDE = rf.Gaussian(0, 1), rf.Gaussian(0, 4)
SOURCE, TARGET = rf.Gaussian(0, SOURCE_COV), rf.Gaussian(0, TARGET_COV)
PATHS = [rf.linear, rf.trigonometric, rf.VariancePreserving(), rf.BrownianBridge(1.0)]
X = norm.ppf((np.arange(2000) + 0.5) / 2000)[:, None]  # a normal sample without the noise


@jax.jit
def optimal(t, x):
    return x / (1 + t[:, None])


def test_the_optimal_flow_is_straight_but_depends_on_time():
    assert rf.kinetic_energy(optimal, X) == pytest.approx(1, rel=1e-3)
    assert rf.straightness(optimal, X) < 1e-9
    assert rf.curvature(optimal, X) < 1e-9
    assert rf.time_variation(optimal, X) == pytest.approx(0.5, rel=1e-3)
    assert rf.normalised_path_energy(optimal, X, 2 * X) < 1e-4
    closed_form, t = (
        rf.gaussian_velocity(UNIT, WIDE, rf.gaussian_monge_map(UNIT, WIDE)),
        X[:, 0] % 1,
    )
    np.testing.assert_allclose(closed_form(t, X), optimal(t, X), rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "slope", "energy", "bend"),
    [(WIDE, 2, 1.858407, 0.858407), (UNIT, 1, 2 - np.pi / 2, 2 - np.pi / 2)],
)
def test_independent_pairs_bend_the_paths(target, slope, energy, bend):
    measures = rf.Measures(rf.gaussian_velocity(UNIT, target), X)
    np.testing.assert_allclose(measures.x1, slope * X, atol=1e-4)
    assert measures.kinetic_energy.mean == pytest.approx(energy, rel=1e-3)
    assert measures.straightness.mean == pytest.approx(bend, rel=1e-3)
    assert measures.transport_cost.mean == pytest.approx((slope - 1) ** 2, abs=1e-3)


def test_measures_by_time_and_sample_sum_over_dimensions(rng):
    x, push = rng.normal(size=(2, 3000, 2, 2))
    measures = rf.Measures(jax.jit(lambda t, x, push: 1e3 + 2 * t[:, None, None] * push), x, push)
    squares, middles = np.square(push).sum(axis=(1, 2)), (np.arange(64) + 0.5) / 64
    np.testing.assert_allclose(measures.straightness.by_sample, squares / 3, rtol=2e-3)
    by_time = squares.mean() * (2 * middles - 1) ** 2
    np.testing.assert_allclose(measures.straightness.by_time, by_time, atol=5e-3)
    assert measures.curvature.mean == pytest.approx(4 * squares.mean(), rel=1e-4)
    assert measures.curvature.standard_error == pytest.approx(4 * (8 / 3000) ** 0.5, rel=0.1)


@pytest.mark.parametrize("path", PATHS)
def test_paths_join_their_ends_and_their_marginal_velocity_reaches_the_target(key, path):
    ends = rf.interpolate(
        path, np.array([0.0, 1.0]), np.full((2, 1), 3.0), np.full((2, 1), 7.0), key
    )
    np.testing.assert_allclose(ends[0], [[3], [7]], atol=1e-5)
    assert np.isfinite(ends[1]).all()
    velocity = rf.gaussian_velocity(UNIT, rf.Gaussian(5, 4), path=path)
    carried = rf.integrate(velocity, X[::40], steps=64, solver="rk4").x1
    np.testing.assert_allclose(carried, 5 + 2 * X[::40], atol=0.02)


@pytest.mark.parametrize("path", PATHS[1:])
def test_fit_learns_each_path(path):
    coupling = rf.Minibatch(UNIT, WIDE, matcher=rf.Independent())
    model, x = rf.MLP(1, width=32, depth=2), X[100:-100:50]
    flow = rf.fit(model, coupling, path=path, frame=rf.Frame(), steps=2000, learning_rate=1e-2)
    t = np.full(len(x), 0.7)
    exact = rf.gaussian_velocity(UNIT, WIDE, path=path)
    np.testing.assert_allclose(flow.velocity(t, x), exact(t, x), atol=0.25)
    np.testing.assert_allclose(flow.transport(x), 2 * x, atol=0.2)


def test_mixture_velocity_gives_the_quantile_map():
    target = rf.GaussianMixture((rf.Gaussian(-2, 0.25), rf.Gaussian(3, 1)), weights=(1, 3))
    y = rf.integrate(rf.gaussian_velocity(UNIT, target), X[::40], steps=64, solver="rk4").x1
    levels = 0.25 * norm(-2, 0.5).cdf(y) + 0.75 * norm(3, 1).cdf(y)
    np.testing.assert_allclose(levels, norm.cdf(X[::40]), atol=1e-4)


def test_dataset_velocity_shares_the_noise_evenly():
    y = rf.integrate(rf.dataset_velocity([-3, 0, 1, 9]), X, steps=200, solver="rk4").x1
    assert np.mean(np.abs(y[:, 0] - np.repeat([-3, 0, 1, 9], 500)) < 0.05) > 0.995


def test_continuity_residual():
    def log_density(t, x):
        return jax.scipy.stats.norm.logpdf(x[:, 0], scale=1 + t)

    assert np.abs(rf.continuity_residual(optimal, log_density, 0.4, X)).max() < 1e-5
    at_rest = rf.continuity_residual(lambda t, x: 0 * x, log_density, 0.0, X)
    np.testing.assert_allclose(at_rest, X[:, 0] ** 2 - 1, atol=1e-5)


def test_solver_errors_for_exponential_growth():
    growth, solvers = jax.jit(lambda t, x: x), ["euler", "heun", "adaptive"]
    curves = rf.solver_errors(growth, np.ones((2, 1)), solvers=solvers, evaluations=(1, 4))
    np.testing.assert_allclose(curves["euler"], [[1, 4], np.e - np.array([2, 1.25**4])], rtol=1e-4)
    np.testing.assert_allclose(curves["heun"], [[4], [np.e - 1.625**2]], rtol=1e-4)
    assert curves["adaptive"].errors[-1] < 1e-3


def test_crossings_on_a_line_are_changes_of_order(rng):
    x, y = rng.normal(size=(2, 150))
    swapped = np.sum((x[:, None] - x) * (y[:, None] - y) < 0) / (150 * 149)
    assert rf.crossings(x, y) == rf.monotonicity_violations(x, y) == pytest.approx(swapped)


def test_optimality_tests_tell_the_monge_map_from_a_straight_flow(key, rng):
    x = gaussians(rng, 2000)[0]
    assert rf.repairing_saving(x, x @ MONGE) < 1e-6
    assert rf.monotonicity_violations(x, x @ MONGE) == rf.crossings(x, x @ MONGE) == 0
    velocity = rf.gaussian_velocity(SOURCE, TARGET, rf.gaussian_monge_map(SOURCE, TARGET))
    assert rf.jacobian_asymmetry(key, velocity, x) < 1e-6

    stalled = rf.gaussian_reflow(SOURCE, TARGET)[-1]
    velocity, matrix = rf.gaussian_velocity(SOURCE, TARGET, stalled), stalled.matrix
    assert rf.straightness(velocity, x) < 1e-6
    assert rf.repairing_saving(x, stalled(x)) == pytest.approx(1 - 3.50758 / 5.44786, abs=0.03)
    twisted = np.square(matrix - matrix.T).sum() / 4 / np.square(matrix).sum()
    assert rf.jacobian_asymmetry(key, velocity, x) == pytest.approx(twisted, rel=0.05)
    assert rf.monotonicity_violations(x, x @ jnp.diag(jnp.array([0, -1]))) == 1
