"""Columns in any units, with offsets, outliers and ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.integrate import trapezoid
from scipy.stats import ks_2samp, lognorm, norm
from sklearn.datasets import load_breast_cancer

import rectified as rf
from rectified.flows.framing import frame_of

QUICK = {"max_steps": 600, "rounds": 1, "network": {"width": 32, "depth": 2}}
QUICK |= {"renewal": rf.Renewal(8192), "optimizer": "adam", "learning_rate": 1e-2}


def people(rng, n, richer=0.0):
    age = rng.uniform(20, 65, n)
    return np.c_[np.exp(rng.normal(10.5 + richer + age / 100, 0.3)), age + 10 * richer]


def worst_column(samples, real):
    return ks_2samp(samples, real).statistic.max()


def test_ages_beside_incomes_are_like_the_datas_in_any_unit(key, rng):
    table, new, factors = people(rng, 6000), people(rng, 6000), np.array([1e-3, 1e3])
    flow, rescaled = (rf.reflow(None, x, **QUICK) for x in (table, table * factors + [5, -7]))
    samples = flow.sample(key, 6000)
    assert worst_column(samples, new) < 0.03
    assert 19 < samples[:, 1].min() < samples[:, 1].max() < 66
    assert np.corrcoef(samples.T)[0, 1] == pytest.approx(np.corrcoef(new.T)[0, 1], abs=0.05)
    assert flow.metrics[-1]["two_sample"] < 0.56 < flow.metrics[-1]["gaussian"]["two_sample"]
    gaps = (rescaled.sample(key, 6000) - [5, -7]) / factors - samples
    assert (gaps.std(axis=0) < 0.05 * table.std(axis=0)).all()
    truth = lognorm(0.3, scale=np.exp(10.5 + new[:500, 1] / 100)).logpdf(new[:500, 0]) - np.log(45)
    assert flow.log_likelihood(new[:500]).mean() == pytest.approx(truth.mean(), abs=0.05)
    back = flow.transport(flow.transport(new[:500], inverse=True), steps=100)
    assert (abs(back - new[:500]).mean(axis=0) < 0.01 * new.std(axis=0)).all()


def test_a_plain_fit_from_noise_gets_narrow_columns_right(key, rng):
    flow = rf.fit(rf.MLP(2, width=32), rf.Minibatch(None, people(rng, 4000)), steps=500)
    assert worst_column(flow.sample(key, 4000), people(rng, 4000)) < 0.05


@pytest.mark.parametrize("standardize", [False, True])
def test_every_column_arrives_between_two_clouds(rng, standardize):
    def bent(n):
        x = people(rng, n, richer=0.5)
        return np.c_[x[:, 0], x[:, 1] ** 3 / 5000]

    flow = rf.reflow(people(rng, 6000), bent(6000), standardize=standardize, **QUICK)
    assert worst_column(flow.transport(people(rng, 6000), steps=1), bent(6000)) < 0.06


@pytest.mark.parametrize("standardize", [False, True])
def test_the_map_is_optimal_for_the_units_that_were_asked_for(rng, tmp_path, standardize):
    units, ends = np.array([300.0, 1.0]), [np.eye(2), np.array([[1, 0.8], [0.8, 1]])]
    a, b = (rng.multivariate_normal([0, 0], cov, 8000) for cov in ends)
    rf.reflow(a * units, b * units, standardize=standardize, out=tmp_path, **QUICK)
    root = np.array([[0.894427, 0.447214], [0.447214, 0.894427]])
    triangular = np.array([[1, 0.8], [0, 0.6]])  # the wide column is moved as if it were alone
    wanted = a @ (root if standardize else triangular)
    assert np.square(rf.load(tmp_path).transport(a * units) / units - wanted).mean() < 0.005


def test_repairing_leaves_narrow_columns_with_their_partners(key, rng):
    x = rng.normal(size=(2000, 2))
    y = np.c_[x[:, 0] + 0.05 * x[:, 1], x[:, 1]]
    before = rf.Pairs(x * [1e4, 1], y * [1e4, 1])
    after, _ = rf.repair_pairs(key, before)
    assert np.corrcoef(after.x0[:, 1], after.x1[:, 1])[0, 1] > 0.95
    assert np.square(after.x0 - after.x1).sum() <= np.square(before.x0 - before.x1).sum()


def test_breast_cancer_has_every_columns_spread(key):
    table = load_breast_cancer().data
    ratios = rf.reflow(None, table, **QUICK).sample(key, 4000).std(axis=0) / table.std(axis=0)
    assert 0.65 < ratios.min() < ratios.max() < 1.35


@pytest.mark.parametrize("how", ["noise", "clouds", "fit"])
@pytest.mark.parametrize("count", [1, 60])
def test_outliers_do_not_harm_the_bulk(key, rng, how, count):
    source, table, new = rng.normal(size=(3, 4000, 2))
    table[:count, 0] = -9999
    if how == "fit":
        flow = rf.fit(rf.MLP(2, width=32), rf.Minibatch(source, table), steps=600)
    else:
        flow = rf.reflow(None if how == "noise" else source, table, **QUICK)
    samples = flow.transport(new)
    assert (abs(samples) > 5).any(axis=1).mean() < 2 * count / 4000 + 0.002
    assert worst_column(samples, rng.normal(size=(4000, 2))) < 0.06


def test_a_timestamp_serves_as_a_condition(key, rng, tmp_path):
    seconds = rng.uniform(0, 60, 5000)
    rf.reflow(
        None, seconds / 6 + rng.normal(size=5000), cond=1.7e9 + seconds, out=tmp_path, **QUICK
    )
    for late in (12.0, 48.0):
        y = rf.load(tmp_path).sample(key, 2000, cond=1.7e9 + late)
        assert (y.mean(), y.std()) == pytest.approx((late / 6, 1), abs=0.15)


def test_timestamps_come_back_whole_from_jax_points(key, rng):
    flow = rf.reflow(None, 1.7e9 + rng.uniform(0, 60, 3000), **QUICK)
    noise = jax.random.normal(key, (3000, 1))
    assert worst_column(flow.transport(noise)[:, 0] - 1.7e9, rng.uniform(0, 60, 3000)) < 0.05
    for collapsed in (
        lambda: jax.jit(flow.transport)(noise),
        lambda: flow.transport(jnp.full((2, 1), 1.7e9), inverse=True),
    ):
        with pytest.raises(rf.InputError, match="too far from zero for float32"):
            collapsed()


def test_flags_counts_and_zeros_come_out_as_such(key, rng):
    def table(n):
        flag = rng.random(n) < 0.3
        spent = np.where(rng.random(n) < 0.6, 0, rng.lognormal(3, 1, n))
        return np.c_[flag, rng.poisson(2 + 3 * flag), spent, np.full(n, 0.1)]

    samples = rf.reflow(None, table(3000), **QUICK).sample(key, 5000)
    assert worst_column(samples, table(5000)) < 0.045
    assert (samples[:, :2] % 1 == 0).all()
    assert samples[:, 2].min() == 0
    assert samples[samples[:, 0] == 1, 1].mean() == pytest.approx(5, abs=0.4)


def test_images_keep_one_scale(rng):
    images = rng.random((50, 4, 4)) * np.logspace(0, 3, 16).reshape(4, 4)
    frame = frame_of(rf.Normal((4, 4)), rf.as_distribution(images), standardize=True)
    assert np.ndim(frame.target.unit) == 0
    assert not frame.is_warped


def warped(table):
    """The flow that only undoes the frame."""
    source = rf.Normal(table.shape[1])
    frame = frame_of(source, rf.as_distribution(table), standardize=True)
    return rf.Flow(jax.jit(lambda t, x: 0 * x), source, table.shape[1:], frame)


@settings(max_examples=25)
@given(st.integers(2, 400), st.integers(-6, 6), st.sampled_from([0, 1, 3]), st.integers(0, 6))
def test_a_warp_is_invertible_and_ignores_units(n, power, skew, digits):
    z = np.random.default_rng(n).normal(size=(n, 2)) @ [[1, 0.7], [0, 0.2]]
    table = np.round(np.exp(skew * z) + z * (skew == 0), digits)
    end, scaled = (warped(x).frame.target for x in (table, table * [2.0**power, 1]))
    inside = end.inward(table)
    assert (abs(end.outward(inside) - table) <= 1e-3 * (end.unit + abs(table))).all()
    np.testing.assert_allclose(scaled.inward(table * [2.0**power, 1]), inside, atol=1e-3)


def test_a_warped_density_integrates_to_one_and_finds_a_lognormal(rng):
    flow, x = warped(rng.lognormal(0, 1.5, (5000, 1))), np.geomspace(1e-4, 1e4, 4000)
    density = np.exp(flow.log_likelihood(x, steps=1))
    assert trapezoid(density, x) == pytest.approx(1, abs=0.01)
    assert trapezoid(abs(density - norm(0, 1.5).pdf(np.log(x)) / x), x) < 0.08


def test_a_warped_flow_agrees_with_its_velocity_and_with_jit(rng):
    flow, x = warped(rng.lognormal(size=(500, 2)) @ [[1, 3], [0, 0.5]]), rng.normal(size=(50, 2))
    y = flow.transport(x, steps=1)
    np.testing.assert_allclose(jax.jit(flow.transport)(x), y, atol=1e-3)
    np.testing.assert_allclose(rf.integrate(flow.velocity, x, solver="rk4").x1, y, atol=0.05)
    np.testing.assert_allclose(jax.jit(flow.log_likelihood)(y), flow.log_likelihood(y), atol=1e-2)


def test_a_rare_far_cluster_is_no_outlier(rng):
    source, target, new = rng.normal(size=(3, 6000, 2))
    target[:120, 0] += 40
    flow = rf.reflow(source, target, **QUICK | {"rounds": 0})
    assert (flow.transport(new)[:, 0] > 20).mean() == pytest.approx(0.02, abs=0.007)


def test_a_warped_velocity_can_be_solved_and_can_teach(key, rng):
    table, noise = people(rng, 3000), rng.normal(size=(500, 2))
    flow = rf.reflow(None, table, **QUICK | {"rounds": 0})
    solved = rf.integrate(flow.velocity, noise, steps=12, solver="rk4").x1
    assert (abs(solved - flow.transport(noise)).mean(axis=0) < 0.02 * table.std(axis=0)).all()
    student = rf.reflow(None, table, teacher=flow.velocity, **QUICK)
    assert worst_column(student.sample(key, 3000), table) < 0.06


def test_gradients_pass_through_rounding(rng):
    flow, z = warped(np.round(rng.normal(size=(2000, 1)) * 3)), jnp.linspace(-1, 1, 50)[:, None]
    assert jax.grad(lambda z: flow.transport(z).mean())(z).sum() == pytest.approx(3, rel=0.15)
