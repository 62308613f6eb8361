import numpy as np
import ot
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from oracles import MONGE, SOURCE_COV, TARGET_COV, gaussians, least_cost, squared_distances
from scipy import sparse
from scipy.optimize import linprog
from scipy.spatial.distance import cdist

import rectified as rf

SOURCE, TARGET = rf.Gaussian(0, SOURCE_COV), rf.Gaussian(0, TARGET_COV)
CLOUD = st.sampled_from([1, 4, 5]).flatmap(
    lambda n: arrays(int, (n, 2), elements=st.integers(-9, 9))
)


def linear_programme(a, b, costs):
    """The least cost of a plan with marginals `a` and `b`, by HiGHS."""
    n, m = costs.shape
    sums = sparse.vstack(
        [sparse.kron(sparse.eye(n), np.ones(m)), sparse.hstack([sparse.eye(m)] * n)]
    )
    marginals, tight = np.r_[a / a.sum(), b / b.sum()], {"dual_feasibility_tolerance": 1e-10}
    return linprog(costs.ravel(), A_eq=sums, b_eq=marginals, options=tight).fun


@pytest.mark.parametrize("p", [1, 1.5, 2, 4])
@pytest.mark.parametrize("d", [1, 2, 30])
@pytest.mark.parametrize("uneven", [False, True])
def test_wasserstein_agrees_with_scipy(rng, p, d, uneven):
    x, y = (rng.normal(size=(n, d)) for n in ((80, 50) if uneven else (400, 400)))
    a, b = (rng.random(len(z)) if uneven else np.ones(len(z)) for z in (x, y))
    a[0] *= not uneven
    costs = cdist(x, y) ** p
    expected = (linear_programme(a, b, costs) if uneven else least_cost(costs)) ** (1 / p)
    found = rf.wasserstein(x + 1e4, y + 1e4, p, x_weights=a, y_weights=b)
    assert found == pytest.approx(expected, rel=1e-8)


@given(CLOUD, CLOUD, CLOUD, st.sampled_from([1, 2, 3]))
def test_metric_axioms(x, y, z, p):
    assert rf.wasserstein(x, x[::-1], p) == 0
    assert rf.wasserstein(x, x + np.array([3, 4]), p) == pytest.approx(5)
    assert rf.wasserstein(x, y, p) == pytest.approx(rf.wasserstein(y, x, p), abs=1e-5)
    assert rf.wasserstein(x, z, p) <= rf.wasserstein(x, y, p) + rf.wasserstein(y, z, p) + 1e-5


def test_an_atom_is_split():
    plan = rf.optimal_plan([[0]], [[-1], [1]])
    np.testing.assert_array_equal(plan.matrix, [[0.5, 0.5]])
    assert rf.wasserstein([0], [-1, 1]) == 1


@pytest.mark.parametrize(("m", "p"), [(60, 2), (45, 2), (60, 1)])
def test_potentials_are_c_transforms_and_close_the_gap(rng, m, p):
    x, y = rng.normal(size=(60, 3)), rng.normal(size=(m, 3))
    plan = rf.optimal_plan(x, y, p=p)
    assert plan.f.mean() + plan.g.mean() == pytest.approx(plan.cost)
    np.testing.assert_allclose(rf.c_transform(plan.f, x, y, p), plan.g, atol=1e-6)
    np.testing.assert_allclose(plan.matrix.sum(axis=0), 1 / m)


def test_sinkhorn_divergence_agrees_with_pot(rng):
    def entropic(x, y):
        costs = squared_distances(x, y)
        plan = ot.sinkhorn([], [], costs, 0.8, "sinkhorn_log")
        return np.sum(plan * (costs + 0.8 * np.log(plan * plan.size)))

    x, y = rng.normal(size=(50, 2)), 1 + 2 * rng.normal(size=(40, 2))
    expected = entropic(x, y) - (entropic(x, x) + entropic(y, y)) / 2
    assert rf.sinkhorn_divergence(x + 1e4, y + 1e4, 0.8) == pytest.approx(expected, rel=2e-3)
    sharp = rf.sinkhorn_divergence(x, y, 0.01)
    assert sharp == pytest.approx(rf.wasserstein(x, y) ** 2, rel=0.01)


def test_distances_for_large_samples(key, rng):
    x, y = gaussians(rng, 40_000)
    assert rf.frechet_distance(x, y[:30_000]) ** 2 == pytest.approx(3.50758, rel=0.03)
    shifted = np.r_[x[:500], x[:500]] + [3, 4]
    found = rf.sliced_wasserstein(key, x[:500], shifted, directions=4000)
    assert found == pytest.approx(5 / 2**0.5, rel=0.02)


def test_gaussian_closed_forms():
    monge = rf.gaussian_monge_map(SOURCE, TARGET)
    np.testing.assert_allclose(monge.matrix, MONGE, atol=1e-6)
    assert monge.cost(SOURCE) == pytest.approx(3.50758, abs=1e-5)
    assert rf.gaussian_wasserstein(SOURCE, TARGET) ** 2 == pytest.approx(3.50758, abs=1e-5)
    moved = rf.Gaussian([1, -2], TARGET_COV)
    part, whole = rf.gaussian_geodesic(SOURCE, moved, 0.3), (3.50758 + 5) ** 0.5
    assert rf.gaussian_wasserstein(SOURCE, part) == pytest.approx(0.3 * whole, rel=1e-5)
    assert rf.gaussian_wasserstein(part, moved) == pytest.approx(0.7 * whole, rel=1e-5)


def test_plain_reflow_stops_short_of_the_monge_map():
    for found in rf.gaussian_reflow(SOURCE, TARGET, rounds=3):
        miss = found.matrix - MONGE
        assert found.cost(SOURCE) == pytest.approx(5.44786, abs=1e-5)
        assert 10 * np.trace(miss @ SOURCE_COV @ miss.T) == pytest.approx(23.529, abs=1e-3)
        np.testing.assert_allclose(found.push(SOURCE).cov, TARGET_COV, atol=1e-7)


def test_quantile_map(rng):
    monge = rf.quantile_map(rng.random(100_000), rng.exponential(size=70_000))
    points = np.array([0.1, 0.5, 0.9])
    np.testing.assert_allclose(monge(points), -np.log(1 - points), rtol=0.03)


def test_displacement_moves_at_constant_speed_and_mixture_only_fades(rng):
    x, y = rng.normal(size=(60, 2)), 8 + rng.normal(size=(40, 2))
    points, weights = rf.displacement_interpolation(x, y)(0.25)
    assert rf.wasserstein(x, points, y_weights=weights) == pytest.approx(rf.wasserstein(x, y) / 4)
    middle = rf.mixture_interpolation(x, y)(0.25)
    assert middle.weights[middle.points.sum(axis=1) > 8].sum() == pytest.approx(0.25)


def test_energies_along_both_interpolations(rng):
    x, y = rng.normal(size=(2000, 2)), 3 * rng.normal(size=(2000, 2)) + [40, 0]
    moved, faded = rf.displacement_interpolation(x, y)(0.5), rf.mixture_interpolation(x, y)(0.25)
    unit = np.log(2 * np.pi * np.e)

    def squared(points):
        return np.square(points).sum(axis=1)

    assert rf.entropy(moved) == pytest.approx(unit + 2 * np.log(2), abs=0.08)
    mixing = -0.25 * np.log(0.25) - 0.75 * np.log(0.75)
    assert rf.entropy(faded) == pytest.approx(unit + 0.5 * np.log(3) + mixing, abs=0.08)
    assert rf.potential_energy(moved, squared) == pytest.approx(400 + 8, rel=0.01)
    assert rf.interaction_energy(moved, squared) == pytest.approx(8, rel=0.05)
