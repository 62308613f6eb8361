from itertools import permutations

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from oracles import best_permutation, far_clusters, least_cost, squared_distances
from ott.geometry import costs as ott_costs
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import rectified as rf

CLOUDS = {
    "normal": lambda rng, n, d: rng.normal(size=(n, d)),
    "clustered": lambda rng, n, d: (
        rng.normal(size=(5, d))[rng.integers(5, size=n)] * 30 + rng.normal(size=(n, d))
    ),
    "cauchy": lambda rng, n, d: rng.standard_cauchy((n, d)),
    "lattice": lambda rng, n, d: rng.integers(3, size=(n, d)).astype(float),
    "duplicates": lambda rng, n, d: rng.normal(size=(3, d))[rng.integers(3, size=n)],
    "atom": lambda rng, n, d: np.ones((n, d)),
}


def check_certificate(found, costs):
    """Everything that an `Assignment` promises, against SciPy in float64."""
    optimum, (rows, columns) = least_cost(costs), found.pairs
    assert len({*columns}) == len(rows) == min(costs.shape)
    size = abs(costs[rows, columns]).mean()
    assert found.cost == pytest.approx(costs[rows, columns].mean(), abs=1e-13 * size)
    assert found.cost == pytest.approx(optimum, abs=1e-11 * size)
    assert found.cost - found.gap <= optimum + 1e-15 * size
    assert found.gap <= 1e-9 * size
    assert (found.f[:, None] + found.g <= costs).all()
    bound = (found.f.sum() + found.g.sum()) / len(rows)
    assert bound == pytest.approx(found.cost - found.gap, abs=1e-10 * size)


@given(
    st.integers(1, 150),
    st.sampled_from([1, 2, 3, 17]),
    st.tuples(*[st.sampled_from(list(CLOUDS))] * 2),
    st.integers(0, 999),
)
def test_agrees_with_scipy(n, d, kinds, seed):
    rng = np.random.default_rng(seed)
    x, y = (CLOUDS[kind](rng, n, d) for kind in kinds)
    check_certificate(rf.assign(x, y), squared_distances(x, y))


@given(far_clusters(equal=True), st.floats(1, 30))
def test_clusters_at_any_scale(clouds, p):
    check_certificate(rf.assign(*clouds), squared_distances(*clouds))
    costs = cdist(*clouds) ** p
    check_certificate(rf.assign(cost=costs), costs)


@pytest.mark.parametrize("tolerance", [0, 1e-12, 1e-6, 1e-2])
def test_two_clusters_far_apart(rng, tolerance):
    x, y = rng.normal(size=(2, 1000, 2))
    x[:500, 0] += 1e4
    y[:500, 0] += 1e4
    found, optimum = rf.assign(x, y, tolerance=tolerance), least_cost(squared_distances(x, y))
    assert optimum == pytest.approx(0.056, abs=5e-4)
    assert found.cost == pytest.approx(optimum, rel=max(tolerance, 1e-12))
    assert found.cost - found.gap <= optimum
    assert rf.wasserstein(x, y) == pytest.approx(optimum**0.5, rel=1e-12)


def test_a_tolerance_ends_the_search_early_and_holds(rng):
    x, y = rng.normal(size=(2, 500, 8))
    found, optimum = rf.assign(x, y, tolerance=1e-2), least_cost(squared_distances(x, y))
    assert 1e-9 < found.gap < 1e-2 * min(optimum, found.saving)
    assert found.cost - found.gap <= optimum <= found.cost * (1 + 1e-15)


def test_columns_a_million_times_apart(rng):
    x, y = rng.normal(size=(2, 600, 3))
    x[:, 0] = y[:, 0] = 1e6 * rng.integers(5, size=600)
    check_certificate(rf.assign(x, y), squared_distances(x, y))


def test_the_bound_holds_under_jit(rng):
    for x, y in rng.normal(size=(20, 2, 30, 2)).astype(np.float32):
        found = jax.jit(rf.assign)(x, y)
        assert found.cost - found.gap <= least_cost(squared_distances(x, y))


@given(
    st.tuples(st.integers(1, 60), st.integers(1, 60)),
    st.sampled_from([2, 7, 10**9]),
    st.sampled_from([0, 0.5, 0.9]),
    st.integers(0, 999),
)
def test_any_matrix_as_in_scipy(shape, levels, forbidden, seed):
    rng = np.random.default_rng(seed)
    costs = rng.integers(1, levels + 1, size=shape) * rng.choice([-0.1, 0.1])
    costs[rng.random(shape) < forbidden] = np.inf
    if seed % 2:  # repeated rows and columns
        costs = costs[np.ix_(*(rng.integers(-(-size // 4), size=size) for size in shape))]
    try:
        linear_sum_assignment(costs)
    except ValueError:
        with pytest.raises(rf.InputError, match="no assignment exists"):
            rf.assign(cost=costs)
    else:
        check_certificate(rf.assign(cost=costs), costs)


def test_forbidden_pairs_and_rows_that_are_left_out():
    assert rf.assign(cost=[[1, np.inf], [np.inf, 2]]).permutation.tolist() == [0, 1]
    tall = np.array([[5.0, 9.0], [1.0, 2.0], [3.0, 9.0]])
    for assign in (rf.assign, jax.jit(rf.assign)):
        assert assign(cost=tall).permutation.tolist() == [-1, 1, 0]
        assert assign(cost=tall.T).permutation.tolist() == [2, 1]
    assert not jax.jit(rf.assign)(cost=np.array([[1, np.inf], [2, np.inf]])).ok
    with pytest.raises(rf.InputError, match="NaN"):
        rf.assign(cost=[[1, np.nan], [np.inf, 2]])


@given(st.integers(1, 6).flatmap(lambda n: arrays(int, (n, n), elements=st.integers(-9, 9))))
def test_matrix_agrees_with_brute_force(costs):
    rows = np.arange(len(costs))
    best = min(costs[rows, columns].sum() for columns in permutations(rows))
    assert costs[rows, rf.assign(cost=costs).permutation].sum() == best


@pytest.mark.parametrize("kind", CLOUDS)
def test_matrix_of_distances(rng, kind):
    costs = squared_distances(*(CLOUDS[kind](rng, 600, 2) for _ in "xy"))
    check_certificate(rf.assign(cost=costs), costs)


def test_block_without_a_matrix_finds_a_planted_map(rng):
    x = rng.normal(size=(9001, 2))
    order = rng.permutation(len(x))
    y = (x @ [[2, 1], [1, 3]] + x**3 / 10)[order]  # a convex function's gradient
    found = rf.assign(x, y)
    np.testing.assert_array_equal(order[found.permutation], np.arange(len(x)))


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e3, 0), (1, 1e4), (1e-20, 0), (1, 1e8)])
def test_shift_and_scale_change_nothing(rng, scale, offset):
    x, y = rng.normal(size=(2, 200, 3))
    for a, b in [(x * scale + offset, y * scale + offset), (x, y * scale + offset)]:
        np.testing.assert_array_equal(rf.assign(a, b).permutation, best_permutation(x, y))


@pytest.mark.parametrize("far", [-9999, 1e6, 1e12])
def test_far_outliers_leave_the_rest_exact(rng, far):
    x, y = rng.normal(size=(2, 300, 2))
    x[0], y[0] = far, far
    np.testing.assert_array_equal(
        rf.assign(x, y).permutation[1:], 1 + best_permutation(x[1:], y[1:])
    )


def test_huge_penalty_does_not_swamp_the_costs(rng):
    x, y = rng.normal(size=(2, 120, 2))
    labels = np.arange(120) // 40
    found = rf.assign(cost=squared_distances(x, y) + 1e12 * (labels[:, None] != labels))
    apart = [40 * k + best_permutation(x[labels == k], y[labels == k]) for k in range(3)]
    np.testing.assert_array_equal(found.permutation, np.concatenate(apart))


@pytest.mark.parametrize(
    "dtype", [np.uint8, np.int64, np.float16, jax.numpy.bfloat16, np.float32, ">f8", np.longdouble]
)
def test_every_dtype_pairs_alike(rng, dtype):
    x, y = rng.integers(256, size=(2, 64, 4, 4))
    found = rf.assign(x.astype(dtype), y.astype(float))
    np.testing.assert_array_equal(found.permutation, best_permutation(x, y))
    costs = x[:16].reshape(16, 16)
    assert rf.assign(cost=costs.astype(dtype)).cost == least_cost(costs)


def test_other_costs(rng):
    x, y = rng.normal(size=(2, 80, 3)) + 1e7 * (np.arange(80) % 2)[:, None]
    found = rf.assign(x, y, cost=ott_costs.Euclidean())
    assert found.cost == pytest.approx(least_cost(cdist(x, y)), rel=1e-8)
    found = rf.assign(x, y, cost=rf.Cost(features=lambda points: points[:, :1]))
    np.testing.assert_array_equal(found.permutation, best_permutation(x[:, :1], y[:, :1]))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_input_is_an_error_or_a_flag(rng, bad):
    x, y = rng.normal(size=(2, 20, 2))
    assert jax.jit(rf.assign)(x, y).ok
    x[3, 1] = bad
    with pytest.raises(rf.InputError, match="NaN or infinity"):
        rf.assign(x, y)
    found = jax.jit(rf.assign)(x, y)
    assert not found.ok
    assert sorted(found.permutation) == list(range(20))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x0": np.ones((3, 2)), "x1": np.ones((4, 2))}, r"\(3, 2\) with shape \(4, 2\)"),
        ({"x0": np.ones((0, 2)), "x1": np.ones((0, 2))}, "batch of real points"),
        ({"cost": np.ones((3, 4, 1))}, "n by m"),
        ({"x0": np.ones(3), "x1": np.ones(3), "cost": np.ones((3, 4))}, "n by m"),
        ({"cost": np.ones((3, 3)), "tolerance": -1}, "negative"),
        (dict.fromkeys(["x0", "x1"], np.arange(18e5).reshape(-1, 6)), "limited to"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(rf.InputError, match=message):
        rf.assign(**arguments)
