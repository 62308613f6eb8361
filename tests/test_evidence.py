import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

import rectified as rf
from rectified.cli.main import main
from rectified.evidence.samples import chance_spread, column_errors, discrepancy, near_copies
from rectified.flows.frame import Scaling


def test_the_classifier_is_at_chance_on_true_samples(rng):
    found = [rf.two_sample(*rng.lognormal(size=(2, 300, 5))) for _ in range(30)]
    assert np.mean(found) == pytest.approx(0.5, abs=0.012)
    assert np.std(found) == pytest.approx(chance_spread(300), rel=0.4)


@pytest.mark.parametrize("d", [10, 200])
def test_shrinking_flatters_w2_and_not_the_classifier(rng, d):
    real, true, other = rng.normal(size=(3, 500, d))
    assert rf.wasserstein(0.7 * other, real) < rf.wasserstein(true, real)
    assert rf.two_sample(0.7 * other, real) > 0.7


def test_a_wrong_narrow_column_or_condition_is_seen_in_any_unit(rng):
    real, samples = rng.normal(size=(2, 1000, 4))
    labels = np.arange(1000) % 3
    assert rf.two_sample(samples + labels[:, None], real + labels[::-1, None], labels) > 0.65
    samples[:, 2] *= 5
    units = np.array([1e4, 1, 2.0**-20, 10])
    assert rf.two_sample(samples * units, real * units) > 0.75
    errors = column_errors(samples * units, real * units)
    np.testing.assert_allclose(errors, ks_2samp(samples, real).statistic, atol=2e-3)


def test_copies_are_counted(rng):
    training, fresh = rng.normal(size=(2, 500, 12))
    mixed = np.r_[training[:100] + 0.01 * fresh[:100], fresh[100:]]
    assert near_copies(np.r_[training, training], mixed, fresh) == pytest.approx(
        [0.2, 0], abs=0.005
    )


def test_the_kernel_scores_standard_error_is_that_between_samples(rng):
    gaps = []
    for _ in range(60):
        real, x = rng.normal(size=(2, 200, 3))
        gaps.append(discrepancy(1.5 * x, real) - discrepancy(x, real))
    means = np.mean(gaps, axis=1)
    assert means.min() > 0
    assert np.std(gaps, axis=1).mean() / 200**0.5 == pytest.approx(means.std(), rel=0.35)


def test_a_failure_is_reported_as_one(rng, tmp_path, capsys):
    name = "[red]<b>$age"
    table = pd.DataFrame({"income": rng.normal(5e4, 1e4, 3000), name: rng.uniform(20, 65, 3000)})
    settings = {"model": rf.MLP(2, width=16), "renewal": rf.Renewal(2048, None, backward=0)}
    wide_only = rf.Frame(target=Scaling(np.array([5e4, 42]), 1.0, np.array([1e4, 1])))
    teacher = rf.Flow(lambda t, x: 0 * x, rf.Normal(2), (2,), wide_only)
    flow = rf.reflow(None, table, teacher=teacher, rounds=1, steps=300, out=tmp_path, **settings)
    last = flow.metrics[-1]
    assert last["w2_one_step"] < 2 * last["w2_floor"]
    assert min(last["two_sample"], last["teacher"]["two_sample"]) > 0.85
    assert last["worst_column"] == name
    assert main(["evaluate", str(tmp_path)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    page = rf.report(tmp_path).read_text("utf-8").replace("&lt;", "<").replace("&gt;", ">")
    for text in ("easily tells", "worse than the Gaussian map", f"Column {name} has the wrong"):
        assert text in printed
        assert text in page


def test_two_sample_takes_unequal_sizes_text_labels_and_named_columns(rng):
    samples, real = rng.normal(size=(3000, 2)) * [1, 5], rng.normal(size=(600, 2)) * [1, 5]
    ordered = samples[np.argsort(samples[:, 0])]
    assert rf.two_sample(ordered, real) == pytest.approx(0.5, abs=0.06)
    assert rf.two_sample(real, ordered) == pytest.approx(0.5, abs=0.06)
    frames = pd.DataFrame(samples, columns=["u", "v"]), pd.DataFrame(real, columns=["u", "v"])
    assert rf.two_sample(frames[0][["v", "u"]], frames[1]) == pytest.approx(0.5, abs=0.06)
    side = np.arange(600)[:, None] % 3
    words = np.array(["west", "north", "east"])[side[:, 0]]
    assert rf.two_sample(samples[:600] + 3 * side, real + 3 * side[::-1], words) > 0.7
    with pytest.raises(rf.InputError, match="row i of both"):
        rf.two_sample(samples, real, words)
