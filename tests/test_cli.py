import numpy as np
import pytest
from oracles import gaussians, uvp

from rectified.cli.main import main

SETTINGS = 'source = "a.npy"\ntarget = "b.npy"\nwidth = 32\ndepth = 2\nlearning-rate = 0.01\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    a, b = gaussians(np.random.default_rng(0), 5000)
    files = {"a": a, "b": b, "x": a[:500], "wide": np.ones((9, 3)), "empty": np.ones((0, 2))}
    files |= {
        "nan": np.array([[1, 2], [3, np.nan]]),
        "sides": np.where(b[:, 0] > 0, "east", "west"),
    }
    for name, array in files.items():
        np.save(folder / name, array)
    np.save(folder / "pickled", np.array([{}]))
    (folder / "cut.npy").write_bytes((folder / "a.npy").read_bytes()[:500])
    (folder / "run.toml").write_bytes(SETTINGS.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "typo.toml").write_text("stpes = 3")
    (folder / "wrong.toml").write_text('steps = "many"')
    flags = ["--steps", "800", "--rounds", "1", "--out", str(folder / "run")]
    assert main(["train", str(folder / "run.toml"), *flags]) == 0
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def run(line):
    return main(line.split())


def test_sample_carries_points_there_and_back():
    assert run("sample run --input x.npy --steps 1 --out y.npy") == 0
    assert uvp(np.load("x.npy"), np.load("y.npy")) < 0.5
    assert run("sample run --input y.npy --inverse --out back.npy") == 0
    np.testing.assert_allclose(np.load("back.npy"), np.load("x.npy"), atol=0.3)
    assert run("sample run --n 2000 --out drawn.npy") == 0
    np.testing.assert_allclose(np.cov(np.load("drawn.npy").T), [[5, 4], [4, 5]], atol=0.6)


def test_evaluate_repeats_the_closing_table(capsys):
    assert run("train run.toml --steps 800 --rounds 1 --out run") == 0
    closing = capsys.readouterr().out
    assert run("evaluate run") == 0
    table = capsys.readouterr().out
    assert "straightness" in table
    assert table in closing


def test_text_labels():
    assert (
        run("train --target b.npy --labels sides.npy --width 32 --steps 500 --rounds 0 --out c")
        == 0
    )
    assert run("sample c --n 200 --label west --out west.npy") == 0
    assert (np.load("west.npy")[:, 0] < 0).mean() > 0.9


def test_distil_a_run():
    teach = "train --source a.npy --target b.npy --teacher run --distill 1 --rounds 1 --steps 200"
    assert run(f"{teach} --out student") == 0
    assert run("sample student --input x.npy --out z.npy") == 0
    assert uvp(np.load("x.npy"), np.load("z.npy")) < 0.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --target nan.npy", "NaN or infinity at row 1, column 1"),
        ("train --target empty.npy", "empty"),
        ("train --source wide.npy --target b.npy", "shape (3,), but the target's have (2,)"),
        ("train --target missing.npy", "missing.npy"),
        ("train --target cut.npy", "cut.npy is not a whole"),
        ("train --target pickled.npy", "pickled.npy is not a whole"),
        ("train --target moon", "moons"),
        ("train --target x.npy --labels sides.npy", "need 500 rows"),
        ("train demo --steps 0", "steps must be at least 1"),
        ("train demo --epsilon 0.1", "--epsilon has no effect"),
        ("train --target moons --block-size 9999999", "limited to"),
        ("train typo.toml", "'stpes'"),
        ("train wrong.toml", "steps: Input should be a valid integer"),
        ("train mongo", "monge"),
        ("sample run --input wide.npy", "shape (2,), not (3,)"),
        ("sample run --n 3 --label 1", "without conditions"),
        ("sample run", "--n or --input"),
        ("sample . --n 3", "not a run directory"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(folder, capsys, line, message):
    assert run(f"{line} --out nothing.npy") == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert not (folder / "nothing.npy").exists()
