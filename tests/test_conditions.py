from collections import namedtuple
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given, strategies as st

import rectified as rf
from rectified.alignment import Layout
from rectified.conditions import as_conditions
from rectified.couplings.smoothing import smoothed
from rectified.data.distributions import sample_given
from rectified.runs.directory import Directory

NOISE = 0.3
SMALL = {"model": partial(rf.MLP, width=32, depth=2), "learning_rate": 1e-2}
START = {"max_steps": 1, "rounds": 0, **SMALL}  # which leaves the Gaussian map


def noisy(rng, mean):
    return np.asarray(mean) + NOISE * rng.normal(size=np.shape(mean))


def assert_normal(y, mean, spread=NOISE, within=0.1):
    assert (y.mean(), y.std()) == pytest.approx((mean, spread), abs=within)


def drawn_at(data, cond, n=2000):
    return sample_given(data, 0, n, Layout(data.cond).aligned(cond, n)).x


def test_each_condition_gets_its_map_though_the_ends_share_them_out_differently(key, rng, tmp_path):
    before, after = rng.random(6000), rng.beta(4, 2, 6000)
    a, b = noisy(rng, 3 * before), noisy(rng, 3 * after + 1)
    settings = {"steps": 300, "renewal": rf.Renewal(4096, block_size=512), **SMALL}
    flow = rf.reflow(a, b, cond=after, source_cond=before, rounds=1, out=tmp_path, **settings)
    assert flow.transport(noisy(rng, np.full(2000, 1.2)), cond=0.4).mean() == pytest.approx(
        2.2, abs=0.05
    )
    for c in (0.4, 0.95):
        assert_normal(flow.sample(key, 2000, cond=c), 3 * c + 1)
    assert flow.metrics[-1]["two_sample"] < 0.56
    stored = rf.load(tmp_path)
    np.testing.assert_allclose(*(f.sample(key, 50, cond=0.4) for f in (flow, stored)), atol=1e-5)
    student = rf.distill(stored, b, cond=after, **settings | {"model": stored.model})
    assert_normal(student.sample(key, 2000, cond=0.4), 2.2)
    with pytest.raises(rf.InputError, match="no point near cond = 7"):
        stored.sample(key, 5, cond=7)


def test_days_written_as_floats_with_unequal_counts(key, rng):
    before, after = (rng.choice([0.0, 1, 2], 5000, p=p) for p in ([0.7, 0.2, 0.1], [0.1, 0.2, 0.7]))
    starts, ends = np.array([0, 2, 1]), np.array([1, -1, 3])
    a, b = noisy(rng, starts[before.astype(int)]), noisy(rng, ends[after.astype(int)])
    flow = rf.reflow(a, b, cond=after, source_cond=before, rounds=0, steps=600, **SMALL)
    for day in range(3):
        assert_normal(flow.sample(key, 1000, cond=day, steps=16), ends[day])
    assert flow.metrics[-1]["two_sample"] < 0.56


@pytest.mark.parametrize("kind", ["array", "function", "few rows"])
def test_sample_draws_sources_at_its_condition(key, rng, kind):
    def draw(key, n):
        generator = rf.keys.generator(key)
        return noisy(generator, 10 * (c := generator.random(n))), c

    n = 300 if kind == "few rows" else 5000
    (a, before), (b, after) = draw(1, n), draw(2, n)
    source = draw if kind == "function" else rf.as_distribution(a, before)
    flow = rf.reflow(source, b, cond=after, **START)
    for c in (0, 0.2, 1):
        assert_normal(flow.sample(key, 2000, cond=c), 10 * c, within=0.2 if n < 1000 else 0.1)


def test_draws_follow_several_conditions_of_any_units_up_to_their_corner(rng):
    def mean(c):
        return 4 * c["kind"] + 3e4 * c["dose"] - (c["time"] - 1.7e9) / 100 + (c["mass"] / 1e6) ** 2

    u = rng.random((3, 6000))
    cond = {"dose": 1e-4 * u[0], "time": 1.7e9 + 600 * u[1], "mass": 2e6 * u[2]}
    cond["kind"] = rng.integers(2, size=6000)
    data = rf.as_distribution(noisy(rng, mean(cond)), cond)
    for wanted in ([4e-5, 1.7e9 + 200, 1e6, 0], [1e-4, 1.7e9, 2e6, 1]):
        wanted = dict(zip(cond, wanted, strict=True))
        assert_normal(drawn_at(data, wanted), mean(wanted))


def test_draws_keep_steps_spreads_counts_and_rare_levels(rng):
    c = rng.random(4000)
    x = np.c_[
        noisy(rng, 5 * np.sign(c - 0.5)), (0.1 + c) * rng.normal(size=4000), rng.poisson(9 * c)
    ]
    for at in (0.1, 0.45, 0.9):
        step, spread, count = drawn_at(rf.as_distribution(x, c), at).T
        assert_normal(step, 5 * np.sign(at - 0.5), within=0.2)
        assert spread.std() == pytest.approx(0.1 + at, rel=0.35)
        assert (count % 1 == 0).all()
    days = np.repeat([0.0, 0.1, 2], [3000, 6, 994])
    rows = drawn_at(rf.as_distribution(np.arange(4000.0), days), np.float32(0.1), 60)
    np.testing.assert_array_equal(np.sort(rows[:, 0]), np.arange(3000, 3006).repeat(10))


@given(st.lists(st.integers(5, 40), min_size=1, max_size=6), st.integers(1, 200), st.integers(0, 9))
def test_a_level_shares_out_its_own_rows_evenly(counts, n, seed):
    levels = np.repeat(np.arange(len(counts)) * 0.3, counts)
    wanted = np.random.default_rng(seed).choice(levels, n)
    data = rf.as_distribution(np.arange(len(levels)) + 0.5, levels)
    rows = sample_given(data, seed, n, wanted).x[:, 0].astype(int)
    np.testing.assert_array_equal(levels[rows], wanted)
    uses = np.bincount(rows, minlength=len(levels))
    assert all(np.ptp(uses[levels == level]) <= 1 for level in levels)


@pytest.mark.parametrize("coupling", [rf.Minibatch, rf.SemidiscreteCoupling])
def test_pairs_start_at_their_condition(rng, coupling):
    before, after = rng.random(5000), rng.beta(4, 2, 200)
    ends = noisy(rng, 3 * before), noisy(rng, -3 * after)
    pairs, _ = coupling(*ends, cond=after, source_cond=before).blocks(0, range(2))
    assert_normal(pairs.x0[:, 0] - 3 * pairs.cond, 0, within=0.05)


def test_a_source_is_drawn_by_what_the_cost_matches_on_also_after_loading(key, rng, tmp_path):
    def end(shift):
        cond = {"c": rng.random(3000), "batch": shift + rng.random(3000)}
        return rf.as_distribution(noisy(rng, 10 * cond["c"] + shift), cond)

    a, b = end(0), end(5)
    with pytest.raises(rf.InputError, match=r"no point near cond\['batch'\] = 5"):
        rf.Minibatch(a, b)
    flow = rf.reflow(a, b, cost=rf.Cost(match_on=lambda cond: cond["c"]), **START)
    rf.save(flow, tmp_path)
    for each in (flow, rf.load(tmp_path)):
        assert_normal(each.sample(key, 2000, cond={"c": 0.2, "batch": 5.5}), 7)


def test_conditions_beyond_the_source_are_refused_unless_it_has_only_one(rng):
    x, c, kinds = rng.normal(size=600), rng.lognormal(size=600), np.arange(600) % 2
    days = np.arange(600) % 3.0
    rf.Minibatch(x, x, cond=rng.lognormal(size=600), source_cond=c)
    rf.Minibatch(x, x, cond=c, source_cond=0 * c)
    many = np.arange(600) % 30
    rf.Minibatch(x, x, cond=(many, rng.lognormal(size=600)), source_cond=(many, c))
    for after, before, message in [
        (days + 1, days, "cond = 3"),
        (np.r_[c[1:], 1e4], c, "cond = 10000"),
        (pd.DataFrame({"dose": c + 500}), pd.DataFrame({"dose": c}), "dose = 5"),
        ((kinds, c + 500), (kinds, c + 500 * kinds), "in class 0"),
    ]:
        with pytest.raises(rf.InputError, match=f"no point near.* {message}"):
            rf.Minibatch(x, x, cond=after, source_cond=before)


def test_jitter_leaves_levels_of_a_condition_as_they_are(key, rng):
    cond = np.c_[np.arange(90) % 3, rng.random(90)]
    data = rf.as_distribution(noisy(rng, cond[:, :1] % 2), cond)
    more = smoothed(key, data, rf.Frame().target, jitter=True)
    assert {*more.cond[:, 0]} == {0, 1, 2}
    assert len({*more.cond[:, 1]}) > 90
    assert_normal(more.x[more.cond[:, 0] == 1], 1)


class Echo(nnx.Module):
    """Moves a point by what `read` makes of its condition."""

    def __init__(self, read):
        self.read, self.weight = read, nnx.Param(jnp.zeros(()))

    def __call__(self, t, x, cond=None):
        return 0 * self.weight * x + self.read(cond)[:, None]


def echo(cond, read):
    target = rf.as_distribution(np.zeros(len(jax.tree.leaves(as_conditions(cond))[0])), cond)
    return rf.Flow.between(Echo(read), rf.Normal(1), target, rf.Frame())


def moves(flow, cond, n=2):
    return flow.transport(np.zeros((n, 1)), cond=cond, steps=1)[:, 0].tolist()


def test_a_frame_is_aligned_by_name_and_one_row_serves_for_all():
    frame = pd.DataFrame({"dose": [1.0, 2.0], "hours": [30, 40]})
    flow = echo(frame, lambda cond: cond[:, 0] + 100 * cond[:, 1])
    swapped = frame[["hours", "dose"]]
    for cond in (swapped, swapped.to_dict("list"), swapped.to_records(False), frame.to_numpy()):
        assert moves(flow, cond) == [3001, 4002]
    row = {"hours": 30, "dose": 1}
    for cond in (swapped[:1], swapped.iloc[0], swapped.to_records(False)[0], row, [1, 30]):
        for n in (1, 2, 3):
            assert moves(flow, cond, n) == [3001] * n
    carried = rf.integrate(flow.velocity, np.zeros((2, 1)), steps=1, cond=swapped)
    assert carried.x1[:, 0].tolist() == [3001, 4002]
    assert moves(flow, {"hours": 30, "dose": [1, 2]}) == [3001, 3002]
    for cond in (frame.dose, frame[["dose"]], frame.assign(age=1), {"dose": 1, "days": 2}):
        with pytest.raises(rf.InputError, match="must have the names 'dose', 'hours', but has"):
            moves(flow, cond)
    for cond in (1.0, np.ones((2, 1)), np.ones(3)):
        with pytest.raises(rf.InputError, match="has shape"):
            moves(flow, cond)
    with pytest.raises(rf.InputError, match="missing value at row 1"):
        moves(flow, frame.assign(dose=[1, np.nan]))


@given(st.permutations("abcd"), st.integers(1, 5))
def test_the_order_of_named_columns_never_matters(order, n):
    values = np.arange(4.0 * n).reshape(n, 4)
    frame = pd.DataFrame(values, columns=[*"cadb"])
    for form in (lambda f: f, lambda f: {"inner": f}, lambda f: (f,)):
        aligned = Layout.of(form(frame)).aligned(form(frame[order]), n)
        np.testing.assert_array_equal(*jax.tree.leaves(aligned), values)


def test_a_module_keeps_its_container_after_loading(tmp_path):
    both = namedtuple("Both", "low high")
    flow = echo(both(np.array([1.0, 2]), np.array([3, 4])), lambda cond: cond.low + 10 * cond.high)
    rf.save(flow, tmp_path)
    assert moves(rf.load(tmp_path, model=flow.model), both(1.5, 4.0)) == [41.5, 41.5]


def test_labels_are_never_taken_for_other_ones():
    flow = echo(np.array([0, 1, 5]), lambda cond: cond)
    assert moves(flow, [5.0, 1.0]) == [5, 1]
    for cond in (2, -1, 0.5, "five"):
        with pytest.raises(rf.InputError, match=r"unknown label|must hold numbers"):
            moves(flow, cond)
    x, labels = np.arange(8.0) % 2, np.arange(8) % 2
    for after, before in [(labels, x), (x, labels), (labels.astype(str), x), (x > 0, labels)]:
        pairs, _ = rf.Minibatch(x, -x, cond=after, source_cond=before).blocks(0, range(1))
        np.testing.assert_array_equal(pairs.x0, -pairs.x1)
    with pytest.raises(rf.InputError, match=r"unknown label 0\.5"):
        rf.Minibatch(x, x, cond=labels, source_cond=x / 2)


def test_a_number_means_the_class_that_it_spells(key, rng, tmp_path):
    numbers = np.arange(1, 1201) % 12 + 1
    flow = rf.reflow(None, noisy(rng, numbers), cond=numbers.astype(str), out=tmp_path, **START)
    for cond in (2, "2", 2.0, np.full(500, 2)):
        assert_normal(flow.sample(key, 500, cond=cond), 2, within=0.2)
    assert_normal(rf.load(tmp_path).sample(key, 500, cond=12), 12, within=0.2)
    assert flow.metrics[-1]["w2_one_step"] < 1
    with pytest.raises(rf.InputError, match="unknown label '0'"):
        flow.sample(key, 1, cond=0)


def test_text_and_numbers_mix_in_one_frame(key, rng, tmp_path):
    def mean(frame):
        return 4.0 * (frame.drug == "b") + 2.0 * (frame.organ == "lung") + 3 * frame.dose

    def end(n, shift, share):
        drugs = pd.Categorical(rng.choice(["a", "b"], n, p=[share, 1 - share]))
        frame = pd.DataFrame({"drug": drugs, "organ": rng.choice(["gut", "lung"], n)})
        frame["dose"] = rng.random(n)
        return noisy(rng, mean(frame) + shift), frame

    (a, before), (b, after), (held, held_cond) = end(5000, 0, 0.8), end(5000, 1, 0.3), end(99, 1, 1)
    validation = None, (held, held_cond.iloc[:, ::-1])
    given = {"cond": after, "source_cond": before.iloc[:, ::-1], "validation": validation}
    rf.reflow(a, b, out=tmp_path, **given, **START)
    flow, row = rf.load(tmp_path), {"organ": "lung", "dose": 0.5, "drug": "b"}
    assert flow.class_names == {"dose": (), "drug": ("a", "b"), "organ": ("gut", "lung")}
    for cond in (row, pd.Series(row), pd.DataFrame([row])):
        assert_normal(flow.sample(key, 1000, cond=cond), 8.5)
    drawn = pd.DataFrame(flow.draw_conditions(key, 1000))
    assert_normal(flow.sample(key, 1000)[:, 0] - mean(drawn), 1)
    assert not Directory(tmp_path).held_out.target.cond["drug"].any()
    with pytest.raises(rf.InputError, match="unknown label 'lung'"):
        flow.sample(key, 1, cond=row | {"drug": "lung"})


def test_several_text_columns_keep_their_own_classes(key, rng, tmp_path):
    frame = pd.DataFrame({"u": rng.choice(["a", "b"], 900), "v": rng.choice(["b", "c"], 900)})
    target = noisy(rng, 4.0 * (frame.u == "b") + 2.0 * (frame.v == "b"))
    rf.save(rf.reflow(None, target, cond=frame, **START), tmp_path)
    assert_normal(rf.load(tmp_path).sample(key, 1000, cond={"v": "b", "u": "a"}), 2)
    with pytest.raises(rf.InputError, match="unknown label 'c': the flow knows 'a', 'b'"):
        rf.load(tmp_path).sample(key, 1, cond={"u": "c", "v": "b"})


def test_the_ends_are_aligned_by_name_in_couplings_and_in_pair(key, rng):
    frame = pd.DataFrame(rng.random((64, 2)) * [1, 100], columns=["dose", "hours"])
    x, swapped = frame[["dose"]].to_numpy(), frame[["hours", "dose"]]
    pairs, _ = rf.pair(key, x, -x, cond=frame, source_cond=swapped)
    np.testing.assert_array_equal(pairs.x0, -pairs.x1)
    pairs, _ = rf.Minibatch(x, -x, cond=frame, source_cond=swapped).blocks(0, range(1))
    np.testing.assert_allclose(pairs.x0, -pairs.x1, atol=0.1)
    with pytest.raises(rf.InputError, match="must have the names"):
        rf.Minibatch(x, x, cond=frame, source_cond=frame.rename(columns={"hours": "days"}))


@pytest.mark.parametrize(
    "cond",
    [
        ["a", "b", None],
        ["a", "b", np.nan],
        np.array(["a", "b", np.nan], object),
        pd.Series(["a", "b", None]),
        pd.Series(["a", "b", pd.NA], dtype="string"),
        pd.Categorical(["a", "b", None]),
        pd.array([1, 2, None], "Int64"),
        pd.array([True, False, None], "boolean"),
        pd.DataFrame({"dose": [1.0, 2, 3], "drug": ["a", "b", None]}),
        {"drug": ["a", "b", None]},
    ],
)
def test_a_missing_condition_is_an_error_with_its_row(cond):
    with pytest.raises(rf.InputError, match="missing value at row 2"):
        rf.reflow(None, np.arange(3.0), cond=cond)


@pytest.mark.parametrize(
    ("cond", "kinds"),
    [
        (np.array([0.5, 2], object), "f"),
        (pd.Series([1, 2], dtype=object), "i"),
        (pd.array([1, 2], "Int64"), "i"),
        (pd.Categorical([1, 2]), "i"),
        (pd.DataFrame({"a": pd.array([1, 2], "Int64"), "b": pd.array([0.5, 1], "Float64")}), "f"),
        (pd.DataFrame({"a": pd.Categorical([1, 2]), "b": [0.5, 1]}), "if"),
        (pd.DataFrame({"a": [True, False], "b": [0.5, 1]}), "bf"),
        (np.array([["a", 0.5], ["b", 1.5]], object), "Uf"),
    ],
)
def test_a_column_counts_as_what_it_holds(cond, kinds):
    assert "".join(leaf.dtype.kind for leaf in jax.tree.leaves(as_conditions(cond, 2))) == kinds
