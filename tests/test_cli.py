import numpy as np
import pandas as pd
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
    for text in ("straightness", "Gaussian map", "near-copies", "A classifier cannot tell"):
        assert text in table
    assert table in closing


def test_text_labels():
    assert (
        run("train --target b.npy --labels sides.npy --width 32 --steps 500 --rounds 0 --out c")
        == 0
    )
    assert run("sample c --n 200 --label west --out west.npy") == 0
    assert (np.load("west.npy")[:, 0] < 0).mean() > 0.9


def test_tables_keep_their_names_and_labels(folder):
    a, b, sides = (np.load(f"{name}.npy") for name in ("a", "b", "sides"))
    source = pd.DataFrame(a, columns=["u", "v"]).assign(side=np.where(a[:, 0] > 0, "east", "west"))
    source.to_csv("a.csv", sep=";")
    pd.DataFrame({"side": sides, "v": b[:, 1] + 100, "u": b[:, 0]}).to_parquet("b.parquet")
    train = "train --source a.csv --target b.parquet --labels side --width 32 --steps 500"
    assert run(f"{train} --rounds 0 --out t") == 0
    (folder / "a.csv").unlink()
    source.assign(cell="x")[:300].iloc[:, ::-1].to_csv("x.tsv", sep="\t", index=False)
    assert run("sample t --input x.tsv --label side --out y.csv") == 0
    assert run("sample t --n 300 --out y.parquet") == 0
    carried, drawn = pd.read_csv("y.csv"), pd.read_parquet("y.parquet")
    assert carried.label.tolist() == source.side[:300].tolist()
    for table in (carried, drawn):
        assert list(table) == ["u", "v", "label"]
        assert table.v.mean() == pytest.approx(100, abs=0.5)
        assert ((table.u > 0) == (table.label == "east")).mean() > 0.9


def test_a_number_in_a_file_names_its_class(folder):
    b = np.load("b.npy")[:400, 0]
    pd.DataFrame({"u": b, "k": np.where(b > 0, "1", "X")}).to_csv("k.csv", index=False)
    train = "train --target k.csv --labels k --width 32 --steps 200 --rounds 0 --out k"
    assert run(train) == 0
    (folder / "ones.csv").write_text("u,k\n0.25,1\n-0.5,1\n")
    assert run("sample k --input ones.csv --label k --out moved.csv") == 0
    assert (pd.read_csv("moved.csv").u > 0).all()
    (folder / "k.csv").write_text((folder / "k.csv").read_text().replace("X", "Y"))
    assert run(train) == 1


def test_several_conditions_go_by_their_names(rng):
    for name, shift in [("before", 0), ("after", 1)]:
        table = pd.DataFrame({"drug": rng.choice(["a", "7"], 900), "dose": rng.random(900)})
        table["u"] = 4 * (table.drug == "7") + 3 * table.dose + shift + rng.normal(0, 0.1, 900)
        table.iloc[:, :: 2 * shift - 1].to_csv(f"{name}.csv", index=False)
    table[["dose", "drug"]].to_csv("wanted.csv", index=False)
    train = "train --source before.csv --target after.csv --labels drug,dose --validation after.csv"
    assert run(f"{train} --width 8 --max-steps 1 --rounds 0 --out d") == 0
    for flags in (
        "--n 900",
        "--n 900 --label dose=0.5,drug=7",
        "--n 900 --label wanted.csv",
        "--input before.csv --label drug,dose",
    ):
        assert run(f"sample d {flags} --out y.csv") == 0
        y = pd.read_csv("y.csv", dtype={"drug": str})
        assert list(y) == ["u", "dose", "drug"]
        assert abs(y.u - 4 * (y.drug == "7") - 3 * y.dose - 1).mean() < 0.15
    assert run("sample d --input before.csv --label drug,dose=0.5 --out y.csv") == 0
    assert (pd.read_csv("y.csv").dose == 0.5).all()
    assert run("sample d --n 3 --label 7 --out y.csv") == 1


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
        ("train --target cut.npy", "cut.npy: it is not a whole"),
        ("train --target pickled.npy", "pickled.npy: it is not a whole"),
        ("train --target moon", "moons"),
        ("train --target x.npy --labels sides.npy", "need 500 rows"),
        ("train demo --steps 0", "steps must be at least 1"),
        ("train demo --epsilon 0.1", "--epsilon has no effect"),
        ("train --target moons --block-size 9999999", "limited to"),
        ("train typo.toml", "'stpes'"),
        ("train wrong.toml", "steps: Input should be a valid integer"),
        ("train --target b.npy --teacher run", "give --source"),
        ("train mongo", "monge"),
        ("train demo --stpes 3", "--stpes"),
        ("train demo --steps many", "many"),
        ("train demo --patch 2", "--patch has no effect with --network mlp"),
        ("train demo --network unet", "an image has shape"),
        ("train --target b.npy --ignore id", "column 'id'"),
        ("train --target b.npy --labels kind", "no column 'kind'"),
        ("sample run --n 3 --guidance 2", "guidance has no effect"),
        ("sample run --n 99999999999999", "limit here is"),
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
