from itertools import permutations

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from oracles import best_permutation, least_cost, squared_distances
from ott.geometry import costs as ott_costs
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


def check_certificate(found, costs, tolerance=1e-6):
    n, optimum = len(costs), least_cost(costs)
    saving, rounding = costs.mean() - optimum, 1e-12 * max(np.abs(costs).max(), 1)
    assert sorted(found.permutation) == list(range(n))
    paid = costs[np.arange(n), found.permutation].mean()
    assert paid - optimum <= tolerance * saving + rounding
    centred = costs - costs.mean(0) - costs.mean(1)[:, None] + costs.mean()
    single = 1e-6 * np.abs(centred).max() + 1e3 * rounding
    assert (found.f[:, None] + found.g - costs).max() <= 10 * single
    assert found.f.mean() + found.g.mean() == pytest.approx(paid - found.gap, abs=single)
    assert found.gap <= tolerance * saving + single


@given(
    st.integers(1, 150),
    st.sampled_from([1, 2, 3, 17]),
    st.tuples(*[st.sampled_from(list(CLOUDS))] * 2),
    st.sampled_from([1e-6, 1e-9]),
    st.integers(0, 999),
)
def test_agrees_with_scipy(n, d, kinds, tolerance, seed):
    rng = np.random.default_rng(seed)
    x, y = (CLOUDS[kind](rng, n, d) for kind in kinds)
    check_certificate(rf.assign(x, y, tolerance=tolerance), squared_distances(x, y), tolerance)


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
    x = rng.normal(size=(5001, 2))
    order = rng.permutation(len(x))
    y = (x @ [[2, 1], [1, 3]] + x**3 / 10)[order]  # a convex function's gradient
    found = rf.assign(x, y, tolerance=1e-11)
    np.testing.assert_array_equal(order[found.permutation], np.arange(len(x)))


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e3, 0), (1, 1e4), (1e-20, 0), (1, 1e8)])
def test_shift_and_scale_change_nothing(rng, scale, offset):
    x, y = rng.normal(size=(2, 200, 3))
    for a, b in [(x * scale + offset, y * scale + offset), (x, y * scale + offset)]:
        np.testing.assert_array_equal(rf.assign(a, b).permutation, best_permutation(x, y))


def test_far_outliers_leave_the_rest_exact(rng):
    x, y = rng.normal(size=(2, 300, 2))
    x[0], y[0] = -9999, -9999
    np.testing.assert_array_equal(
        rf.assign(x, y).permutation[1:], 1 + best_permutation(x[1:], y[1:])
    )


def test_huge_penalty_does_not_swamp_the_costs(rng):
    x, y = rng.normal(size=(2, 120, 2))
    labels = np.arange(120) // 40
    found = rf.assign(cost=squared_distances(x, y) + 1e12 * (labels[:, None] != labels))
    apart = [40 * k + best_permutation(x[labels == k], y[labels == k]) for k in range(3)]
    np.testing.assert_array_equal(found.permutation, np.concatenate(apart))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, jax.numpy.bfloat16, np.float32])
def test_every_dtype_pairs_alike(rng, dtype):
    x, y = rng.integers(256, size=(2, 64, 4, 4))
    found = rf.assign(x.astype(dtype), y.astype(float))
    np.testing.assert_array_equal(found.permutation, best_permutation(x, y))


def test_other_costs(rng):
    x, y = rng.normal(size=(2, 80, 3)) + 1e4
    found = rf.assign(x, y, cost=ott_costs.Euclidean())
    assert found.cost == pytest.approx(least_cost(cdist(x, y)), rel=1e-5)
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
        ({"cost": np.ones((3, 4))}, "n by n"),
        ({"x0": np.ones((10**6, 1)), "x1": np.ones((10**6, 1))}, "limited to"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(rf.InputError, match=message):
        rf.assign(**arguments)
