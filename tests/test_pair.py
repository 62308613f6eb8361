from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from oracles import best_permutation, squared_distances

import rectified as rf
from rectified.ot.costs import pose
from rectified.ot.matchers import Matching, match
from rectified.ot.sinkhorn import balanced_plan, draw_columns, unbalanced_plan

EXACT = [rf.Exact(), rf.Exact("hungarian")]
ALL = [*EXACT, rf.Sinkhorn(), rf.Independent()]


def paired(jit, key, x0, x1, matcher, **arrays):
    def call(key, x0, x1, arrays):
        return rf.pair(key, x0, x1, matcher=matcher, **arrays)

    return (jax.jit(call) if jit else call)(key, x0, x1, arrays)


@pytest.fixture
def clouds(rng):
    return rng.normal(size=(2, 48, 2)).astype(np.float32)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("matcher", EXACT)
def test_exact_uses_every_point_once_and_is_optimal(key, clouds, matcher, jit):
    x, y = (clouds + np.float32(1e4)).reshape(2, 48, 1, 2)
    pairs, info = paired(jit, key, x, y, matcher)
    best, costs = best_permutation(x, y), squared_distances(x, y)
    np.testing.assert_array_equal(pairs.x0, x)
    np.testing.assert_array_equal(pairs.x1, y[best])
    assert info.ok
    assert info.relative_cost == pytest.approx(costs[range(48), best].mean() / costs.mean(), 1e-3)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("matcher", ALL)
def test_conditions_travel_and_classes_stay_apart(key, rng, clouds, matcher, jit):
    x, y = clouds
    labels = rng.integers(3, size=48)
    source_labels = rng.permutation(labels)
    cond, source_cond = {"label": labels, "copy": (y,)}, {"label": source_labels, "copy": (x,)}
    cost = rf.Cost(match_on=lambda cond: cond["label"])

    def call(x, y, cond, source_cond):
        return rf.pair(key, x, y, cond=cond, source_cond=source_cond, matcher=matcher, cost=cost)

    pairs, info = (jax.jit(call) if jit else call)(x, y, cond, source_cond)
    assert info.ok
    np.testing.assert_array_equal(pairs.x0, x)
    np.testing.assert_array_equal(pairs.cond["copy"][0], pairs.x1)
    np.testing.assert_array_equal(pairs.cond["label"], source_labels)
    for k in range(3 if matcher in EXACT else 0):
        sources, targets = x[source_labels == k], y[labels == k]
        expected = targets[best_permutation(sources, targets)]
        np.testing.assert_array_equal(pairs.x1[source_labels == k], expected)


@pytest.mark.parametrize("matcher", [rf.Exact(), rf.Sinkhorn()])
@pytest.mark.parametrize("kind", [str, int, float])
def test_each_class_keeps_standard_noise(key, rng, matcher, kind):
    sides = rng.choice([-5, 5], 1024)
    x0, x1 = rng.normal(size=(1024, 1)), (sides + rng.normal(size=1024))[:, None]
    pairs, _ = rf.pair(key, x0, x1, cond=sides.astype(kind), matcher=matcher)
    noise = pairs.x0[pairs.cond.astype(float) > 0]
    assert abs(noise.mean()) < 0.15  # label-blind pairing gives 0.8
    assert noise.std() == pytest.approx(1, abs=0.1)


def test_continuous_conditions_keep_noise_unbiased_and_still_save(key, rng):
    cond = rng.uniform(-500, 500, 1024)
    x0, x1 = rng.normal(size=(1024, 1)), (cond / 100 + rng.normal(size=1024))[:, None]
    pairs, _ = rf.pair(key, x0, x1, cond=cond)
    assert abs(np.corrcoef(pairs.x0[:, 0], pairs.cond)[0, 1]) < 0.1
    assert np.corrcoef(pairs.x0[:, 0], pairs.x1[:, 0] - pairs.cond / 100)[0, 1] > 0.8


def test_unequal_classes_are_an_error_or_a_flag(key, clouds):
    labels = {"cond": np.arange(48) % 2, "source_cond": np.arange(48) % 3 % 2}
    with pytest.raises(rf.InputError, match="class 0 has 32 source points but 24"):
        rf.pair(key, *clouds, **labels)
    assert not paired(True, key, *clouds, rf.Exact(), **labels)[1].ok


@pytest.mark.parametrize("matcher", ALL)
def test_nan_is_an_error_or_a_flag(key, clouds, matcher):
    clouds[1, 5, 0] = np.nan
    with pytest.raises(rf.InputError, match="NaN"):
        rf.pair(key, *clouds, matcher=matcher)
    assert not paired(True, key, *clouds, matcher)[1].ok


@pytest.mark.parametrize("matcher", ALL)
def test_identical_points(key, matcher):
    assert rf.pair(key, np.ones((48, 2)), np.ones((48, 2)), matcher=matcher)[1].ok


def test_vmap_scan_and_grad(key, rng):
    x, y = rng.normal(size=(2, 3, 32, 2)).astype(np.float32)
    expected = np.stack([b[best_permutation(a, b)] for a, b in zip(x, y, strict=True)])

    def partners(a, b):
        return rf.pair(key, a, b)[0].x1

    np.testing.assert_array_equal(jax.vmap(partners)(x, y), expected)
    scanned = jax.lax.scan(lambda _, block: (None, partners(*block)), None, (x, y))[1]
    np.testing.assert_array_equal(scanned, expected)
    gradient = jax.grad(lambda b: jnp.sum(x[0] * partners(x[0], b)))
    for differentiate in (gradient, jax.jit(gradient)):
        np.testing.assert_allclose(differentiate(y[0])[best_permutation(x[0], y[0])], x[0])


def test_precomputed_matrix(key, clouds):
    x, y = clouds
    pairs, _ = rf.pair(key, x, y, cost=squared_distances(x, -y))
    np.testing.assert_array_equal(pairs.x1, y[best_permutation(x, -y)])
    others = np.where(np.eye(48), np.inf, squared_distances(x, y))
    pairs, _ = rf.pair(key, x, y, cost=others, cond=y[:, 0])
    assert (pairs.x1 != y).all()


@pytest.mark.parametrize(("tails", "epsilon"), [(100, 0.2), (100, 0.01), (1.5, 0.05)])
def test_sinkhorn_plan_agrees_with_pot(rng, tails, epsilon):
    costs = squared_distances(*rng.standard_t(tails, (2, 60, 2)))
    costs /= costs.std()
    expected = ot.sinkhorn([], [], costs, epsilon, "sinkhorn_log", 20_000, 1e-6)
    plan = balanced_plan(jnp.asarray(costs), epsilon, 1e-4, 10_000)
    assert plan.error <= 1e-4
    assert np.abs(plan.matrix - expected).sum() < 5e-3


def test_unbalanced_plan_agrees_with_pot(rng):
    costs, uniform = squared_distances(*rng.normal(size=(2, 30, 2))), np.full(30, 1 / 30)
    expected = ot.sinkhorn_unbalanced(uniform, uniform, costs, 0.5, reg_m=2.0, reg_type="kl")
    plan = unbalanced_plan(jnp.asarray(costs), 0.5, 1e-5, 10_000, (0.8, 0.8))
    np.testing.assert_allclose(plan.matrix, expected / expected.sum(), atol=1e-5)


def test_unbalanced_pairing_drops_an_outlier(key, clouds):
    x, y = clouds
    x[0], y[0] = -12, 12
    pairs, _ = rf.pair(key, x, y, matcher=rf.Sinkhorn(tau_source=0.9, tau_target=0.9))
    assert np.abs(pairs[:2]).max() < 5


def test_draw_frequencies_match_the_plan(key):
    weights = np.array([0, 5, 1, 0, 0, 0, 2, 1.5, 0.5, 0, 0]) * 1e-4
    drawn = draw_columns(key, jnp.tile(weights, (40_000, 1)))
    frequencies = np.bincount(drawn, minlength=11) / len(drawn)
    np.testing.assert_allclose(frequencies, weights / weights.sum(), atol=0.01)
    assert not frequencies[weights == 0].any()


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e3, 0), (1, 1e4)])
def test_sinkhorn_ignores_shift_and_scale(key, rng, scale, offset):
    x, y = rng.normal(size=(2, 48, 2))
    plain, _ = rf.pair(key, x, y, matcher=rf.Sinkhorn())
    moved, _ = rf.pair(key, x * scale + offset, y * scale + offset, matcher=rf.Sinkhorn())
    np.testing.assert_array_equal(moved.x1, plain.x1 * scale + offset)


@pytest.mark.parametrize("far", [-30, -9999, 1e7])
@pytest.mark.parametrize("ends", [[0], [1], [0, 1]])
def test_an_outlier_does_not_set_sinkhorns_scale(key, rng, far, ends):
    def bulk_cost(x, y, **options):
        pairs, _ = rf.pair(key, x, y, matcher=rf.Sinkhorn(), **options)
        return np.median(np.square(pairs.x0 - pairs.x1).sum(axis=1))  # independent pairs: 2.8

    clouds = rng.normal(size=(2, 256, 2))
    plain = bulk_cost(*clouds)
    clouds[ends, 0] = far
    assert bulk_cost(*clouds) == pytest.approx(plain, rel=0.2)
    if abs(far) < 1e4:
        assert bulk_cost(*clouds, cost=squared_distances(*clouds)) == pytest.approx(plain, rel=0.2)


def test_an_outlier_does_not_set_the_weight_of_conditions(key, rng):
    (x, y), cond = rng.normal(size=(2, 512, 1)), rng.random(512)
    y[0] = 1e7
    pairs, _ = rf.pair(key, x, y, cond=cond)
    assert np.median(abs(pairs.x0 - pairs.x1)) < 0.35  # by the conditions alone it is 0.95


def test_epsilon_moves_from_exact_to_independent(key, rng):
    x, y = rng.normal(size=(2, 256, 8))
    sharp, blurred = (rf.pair(key, x, y, matcher=rf.Sinkhorn(e))[1] for e in (0.01, 100))
    assert sharp.entropy < 0.1 < 0.99 < blurred.entropy
    assert sharp.relative_cost == pytest.approx(rf.pair(key, x, y)[1].relative_cost, rel=0.03)
    assert blurred.relative_cost == pytest.approx(1, abs=0.1)


def test_iteration_cap_is_reported(key, clouds):
    matcher = rf.Sinkhorn(epsilon=1e-3, max_iterations=10)
    with pytest.raises(rf.SolverError, match="did not converge on 1 of 1 blocks"):
        rf.pair(key, *clouds, matcher=matcher)
    assert not paired(True, key, *clouds, matcher)[1].ok
    with pytest.raises(rf.SolverError, match="did not converge"):
        rf.fit(rf.MLP(2), rf.Minibatch(*clouds, matcher=matcher, block_size=48), batch_size=2)


def by_rank(key, problem):
    x, y = problem.points
    return Matching(jnp.argsort(x[:, 0]), jnp.argsort(y[:, 0]))


@pytest.mark.parametrize("jit", [False, True])
def test_own_matcher_is_optimal_on_a_line(key, clouds, jit):
    x, y = clouds[..., :1]
    pairs, info = paired(jit, key, x, y, by_rank)
    best, costs, order = best_permutation(x, y), squared_distances(x, y), np.argsort(x[:, 0])
    np.testing.assert_array_equal(pairs.x0, x[order])
    np.testing.assert_array_equal(pairs.x1, y[best][order])
    assert info.ok
    assert info.relative_cost == pytest.approx(costs[range(48), best].mean() / costs.mean(), 1e-3)


def test_own_matcher_on_a_stack_of_blocks(key, rng):
    blocks = rng.normal(size=(3, 2, 16, 1))
    keys, problems = list(np.ones((3, 2), np.uint32)), [pose(x, y) for x, y in blocks]
    for (x, y), found in zip(blocks, match(by_rank, keys, problems), strict=True):
        np.testing.assert_array_equal(found.targets, best_permutation(x, y)[found.sources])
    with pytest.raises(rf.InputError, match=r"shape \(16,\), not \(3,\)"):
        match(lambda key, problem: Matching(np.arange(3), np.arange(3)), keys, problems)


ROWS = np.arange(48)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (Matching(ROWS[1:], ROWS), r"sources from the matcher mine .* \(48,\), not \(47,\)"),
        (Matching(ROWS, ROWS[:, None]), r"targets from the matcher mine .* \(48,\), not \(48, 1\)"),
        (Matching(ROWS, ROWS * 1.0), "targets from the matcher mine must be integers"),
        (Matching(ROWS, ROWS, rf.PairInfo(error=ROWS)), r"info.error .* shape \(\)"),
        (ROWS, "mine must return a Matching"),
    ],
)
def test_malformed_matching_is_refused(key, clouds, jit, result, cause):
    def mine(key, problem):
        return result

    with pytest.raises(rf.InputError, match=cause):
        paired(jit, key, *clouds, mine)


@pytest.mark.parametrize(
    ("result", "cond"),
    [
        (Matching(ROWS, ROWS + 1), None),
        (Matching(ROWS, ROWS[::-1]), ROWS % 2),
        (Matching(ROWS, ROWS, rf.PairInfo(ok=False)), None),
    ],
)
def test_own_matchers_failure_is_an_error_or_a_flag(key, clouds, result, cond):
    def mine(key, problem):
        return result

    with pytest.raises(rf.SolverError, match="matcher mine failed on 1 of 1 blocks"):
        rf.pair(key, *clouds, matcher=mine, cond=cond)
    assert not paired(True, key, *clouds, mine, cond=cond)[1].ok


def test_unusable_matchers_are_named(key, clouds):
    @dataclass
    class Mutable:
        def __call__(self, key, problem): ...

    for matcher, cause in [(Mutable(), "hashable"), ("exact", "function"), (rf.Exact, "function")]:
        with pytest.raises(rf.InputError, match=cause):
            rf.pair(key, *clouds, matcher=matcher)
    with pytest.raises(rf.InputError, match="needs points"):
        rf.pair(key, *clouds, matcher=by_rank, cost=squared_distances(*clouds))
