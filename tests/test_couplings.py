from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from oracles import MONGE, gaussians, uvp
from scipy.stats import norm

import rectified as rf
from rectified.couplings.renewal import Generated
from rectified.couplings.smoothing import smoothed
from rectified.data.distributions import draw_rows, hold_out

COUPLINGS = {
    "exact": lambda *data, **cond: rf.Minibatch(*data, block_size=256, **cond),
    "sinkhorn": lambda *data, **cond: rf.Minibatch(
        *data, block_size=256, matcher=rf.Sinkhorn(), **cond
    ),
    "independent": lambda *data, **cond: rf.Minibatch(*data, matcher=rf.Independent(), **cond),
    "semidiscrete": rf.SemidiscreteCoupling,
}


@given(st.integers(1, 30), st.integers(1, 100))
def test_rows_are_drawn_evenly(size, n):
    counts = np.bincount(draw_rows(np.random.default_rng(0), np.arange(size), n), minlength=size)
    assert counts.sum() == n
    assert np.ptp(counts) <= 1


def test_held_out_points_are_apart_and_spare_rare_classes(key):
    data = rf.as_distribution(np.arange(100.0), cond=np.minimum(np.arange(100), 89))
    train, held = hold_out(data, key, 2048)
    assert sorted([*train.rows, *held.rows]) == list(range(100))
    assert len(held) == 10
    assert len(train.classes) == 90


@pytest.mark.parametrize("name", COUPLINGS)
def test_blocks_depend_on_seed_and_number_alone(rng, name):
    coupling = COUPLINGS[name](None, rng.normal(size=(100, 2)))
    pairs, info = coupling.blocks(0, range(3))
    last = coupling.blocks(0, range(2, 3))[0]
    np.testing.assert_array_equal(pairs.x1[-len(last.x1) :], last.x1)
    assert not np.array_equal(coupling.blocks(1, range(2, 3))[0].x1, last.x1)
    assert info.ok.tolist() == [True] * 3
    assert (info.relative_cost < 0.3).all() == (name != "independent")


def test_independent_partners_change_on_every_pass():
    rows = np.arange(200.0)
    pairs, _ = rf.Minibatch(rows, rows, matcher=rf.Independent(), block_size=200).blocks(
        0, range(2)
    )
    assert len({*zip(pairs.x0[:, 0], pairs.x1[:, 0], strict=True)}) > 390


@pytest.mark.parametrize("name", COUPLINGS)
def test_each_class_keeps_standard_noise(rng, name):
    labels = np.repeat([-5, 5], [50, 150])
    coupling = COUPLINGS[name](None, labels + rng.normal(size=200), cond=labels)
    pairs, _ = coupling.blocks(0, range(12))
    np.testing.assert_array_equal(np.sign(pairs.x1[:, 0]), np.sign(pairs.cond))
    assert (pairs.cond > 0).mean() == pytest.approx(0.75, abs=0.03)
    for label in (-5, 5):
        assert abs(pairs.x0[pairs.cond == label].mean()) < 0.12


@pytest.mark.parametrize("name", COUPLINGS)
def test_labelled_sources_stay_in_their_class(rng, name):
    source_labels, labels = rng.choice([-5, 5], 8000, p=[0.2, 0.8]), rng.choice([-5, 5], 40)
    source, target = source_labels + rng.random(8000), rng.random(40) - labels
    coupling = COUPLINGS[name](source, target, cond=labels, source_cond=source_labels)
    pairs, _ = coupling.blocks(0, range(2))
    np.testing.assert_array_equal(np.floor(pairs.x0[:, 0]), pairs.cond)
    np.testing.assert_array_equal(np.floor(pairs.x1[:, 0]), -pairs.cond)


def test_semidiscrete_is_the_quantile_map_on_a_line(rng):
    target = np.sort(rng.normal(size=50)) + 1e4
    target[10] = target[11]
    coupling = rf.SemidiscreteCoupling(
        None, target, cond=np.arange(50), cost=rf.Cost(match_on=lambda _: None)
    )
    pairs, info = coupling.blocks(0, range(20))
    assert np.abs(pairs.cond + 0.5 - 50 * norm.cdf(pairs.x0[:, 0])).max() < 2
    shares = np.bincount(pairs.cond) / len(pairs.cond) * 50
    assert np.mean((shares - 1) ** 2) < 0.05
    assert info.error.max() <= 0.05


def test_semidiscrete_respects_continuous_conditions(rng):
    cond = rng.uniform(-5, 5, 500)
    pairs, _ = rf.SemidiscreteCoupling(None, cond + rng.normal(size=500), cond=cond).blocks(
        0, range(4)
    )
    assert abs(np.corrcoef(pairs.x0[:, 0], pairs.cond)[0, 1]) < 0.1


def test_semidiscrete_failure_is_an_error(rng):
    settings = rf.Semidiscrete(tolerance=1e-4, max_solves=4)
    with pytest.raises(rf.SolverError, match="chi-square"):
        rf.SemidiscreteCoupling(None, rng.normal(size=(50, 2)), settings=settings).blocks(
            0, range(1)
        )


def test_given_pairs_stay_together(rng):
    x = rng.normal(size=(70, 2))
    pairs, _ = rf.Given(rf.Pairs(x, -x, {"first": x[:, 0]})).blocks(0, range(1))
    np.testing.assert_array_equal(pairs.x1, -pairs.x0)
    np.testing.assert_array_equal(pairs.cond["first"], pairs.x0[:, 0])


def test_generated_pairs_start_from_real_points_at_both_ends(key, rng):
    source, target = map(rf.as_distribution, gaussians(rng, 300))
    flow = rf.Flow(jax.jit(lambda t, x: x), source, (2,))
    pairs = rf.generate_pairs(key, flow, source, target, 1000)
    np.testing.assert_allclose(pairs.x1, np.e * pairs.x0, rtol=1e-4)
    assert np.isin(pairs.x0[:, 0], source.x).sum() == np.isin(pairs.x1[:, 0], target.x).sum() == 300


def test_repair_undoes_a_swirl_and_leaves_the_monge_map(key, rng):
    x = gaussians(rng, 3000)[0]
    swirled = (x / [3, 1]) @ [[0.6, 0.8], [-0.8, 0.6]] * [3, 1] @ MONGE
    assert uvp(*rf.repair_pairs(key, rf.Pairs(x, swirled))[0][:2]) < 2 < 20 < uvp(x, swirled)
    assert uvp(*rf.repair_pairs(key, rf.Pairs(x, x @ MONGE))[0][:2]) < 1e-4


@pytest.mark.parametrize(
    ("renewal", "shares"),
    [
        (rf.Renewal(3600), [1, 1 / 4, 1 / 9]),
        (rf.Renewal(3600, renew_all=True), [1, 1, 1]),
        (rf.Renewal(3600, repair=None), [1, 1, 1]),
    ],
)
def test_each_round_renews_its_share_of_the_pool(key, renewal, shares):
    """Round k's flow moves a second column to near 1000 k, which tells whose pair it is."""
    noise, pool, renewal = rf.Normal(2), None, replace(renewal, backward=0)
    for k, share in enumerate(shares, 1):
        flow = rf.Flow(lambda t, x, k=k: 0 * x + np.array([0, 1000 * k]), noise, (2,))
        pool = Generated(jax.random.fold_in(key, k), flow, noise, noise, renewal, None, k, pool)
        pairs, _ = pool.shard(0)
        assert len(pairs.x0) == 3600
        assert (np.round(pairs.x1[:, 1] / 1000) == k).mean() == pytest.approx(share)


def test_jitter_keeps_clusters_their_spread_and_their_labels(key, rng):
    labels = np.arange(300) % 2
    x = rng.normal(size=(300, 3)) * [1, 0.1, 2] + 50 * rng.choice([-1, 1], (300, 1)) * [1, 0, 0]
    x[:, 2] += 30 * labels
    more = smoothed(key, rf.as_distribution(x, labels), rf.Frame().target, jitter=True)
    assert len(np.unique(more.x[:, 0])) > 50 * len(x)
    assert abs(abs(more.x[:, 0]) - 50).max() < 6
    np.testing.assert_array_equal(more.x[:, 2] > 15, more.cond)
    assert more.x[more.cond == 0, 1:].std(axis=0) == pytest.approx([0.1, 2], rel=0.2)
