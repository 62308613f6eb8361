import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import rectified as rf
from rectified.data.files import read_labels, write_points

X = np.random.default_rng(0).normal(size=(12, 3)).round(4)
FRAME = pd.DataFrame(X, columns=["mass", "speed, m/s", "größe"])
KINDS = np.array(["cat", "dog", "sea lion"] * 4)
CLEAN = FRAME.to_csv(index=False)
PLAIN = FRAME.set_axis(["a", "b", "c"], axis=1)

NAMED = {
    "clean": CLEAN,
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n", 3) + ",,\n\n",
    "title": "Results of 2026\n\n" + CLEAN,
    "padded title": "Exported,2026,\n,,\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "quoted": FRAME.to_csv(index=False, quoting=1),
    "pandas index": FRAME.set_axis(range(50, 14, -3)).to_csv(),
    "pandas index, twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "R's write.csv": FRAME.set_axis([f"cell{k}" for k in range(12)]).to_csv(quoting=2),
    "two index levels": FRAME.set_axis(pd.MultiIndex.from_product([[0, 1], range(6)])).to_csv(),
    "R's write.table, spaces": FRAME.set_axis(KINDS).to_csv(sep=" ", index_label=False, quoting=2),
    "R's write.table": FRAME.to_csv(sep="\t", index_label=False),
}
UNNAMED = {
    "no header": FRAME.to_csv(index=False, header=False),
    "title alone": "Results\n" + FRAME.to_csv(index=False, header=False),
    "numbered": pd.DataFrame(X).to_csv(index=False),
    "numbered, with index": pd.DataFrame(X).to_csv(),
    "spaces": "\n".join("  ".join(f"{value:.4e}" for value in row) for row in X.tolist()),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "seed=1" / "data [1].csv"  # DuckDB would see a partition and a pattern
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return rf.read(path, **options)

    return read


@pytest.mark.parametrize("form", NAMED | UNNAMED)
def test_each_form_of_a_table_gives_the_clean_result(read, form):
    data = read((NAMED | UNNAMED)[form])
    np.testing.assert_array_equal(data.x, X)
    assert data.columns == (tuple(FRAME) if form in NAMED else ())


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("options", [{}, {"index": False}, {"index": False, "header": False}])
def test_narrow_tables_from_pandas(read, d, options):
    np.testing.assert_array_equal(read(pd.DataFrame(X[:, :d]).to_csv(**options)).x, X[:, :d])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.to_csv(index=False, sep=";", decimal=","), "decimal commas"),
        (PLAIN.to_csv(index=False, sep=";", decimal=",", header=False), "decimal commas"),
        (PLAIN.to_csv(index=False, decimal=","), "decimal commas"),
        ("x\n1,5\n2,25\n3,75\n", "decimal commas"),
        ("0,1\n3,4\n3,7\n", "header or data"),
        (PLAIN.to_csv(header=False), "column '0' of .* looks like a row index"),
        (PLAIN.assign(cell_id=7).to_csv(index=False), "'cell_id' .* row index"),
        (PLAIN.assign(kind=KINDS).to_csv(index=False), "'kind' .* holds text, such as 'cat'"),
        ("a,b\n1.5,2.5\n3.5,\n1.5,2.5\n", "missing value in data row 2, column 'b'"),
        ("a,b\n1.5,NA\n3.5,1\n1.5,2.5\n", "missing value in data row 1, column 'b'"),
        ("a,b\n1.5,2..5\n3.5,1\n1.5,2.5\n", "'2..5', not a finite number, in data row 1"),
        ("a,b\n1.5\n3.5,1\n1.5,2.5\n", "missing value in data row 1, column 'b'"),
        ("a,b\n" + "1.5,2\n" * 30_000 + "1.5,2,5\n", "30001|30002"),
        (CLEAN.replace("\n", "\r\n", 4), "mixes kinds of line end"),
        ("a,b\n1.5,2\n1.5,2,5\n" + "1.5,3\n" * 4, "data row 2 has more cells"),
        ("a,b,c\n" + "<LOD,5,18\n" * 2 + "3,5,18\n" * 5, "'<LOD', not a finite .* data row 1"),
        ("a,b,c\n0.5,<LOD,\n" + "0.5,1.5,2.5\n" * 5, "data row 1"),
        ("0.5,,\n" + "0.5,1.5,2.5\n" * 5, "data row 1"),
        ("a,b\nmm,kg\n" + "0.5,1.5\n" * 5, "'mm', not a finite number, in data row 1"),
        ("<LOD,5,18\n" + "3,5,18\n" * 5, "header or data"),
        ("sample,400.5,401\ns1,0.5,0.5\ns2,1.5,0.5\n", "call it 'sample'"),
        (PLAIN.assign(CellID=np.arange(12) ** 2).to_csv(index=False), "'CellID' .* row index"),
        ("0.0,0.5\n1.0,0.25\n2.0,0.5\n", "row index"),
        (pd.concat([PLAIN, PLAIN.sum().to_frame("Total").T]).to_csv(), "total of the others"),
        ("a,a\n1.5,2\n", "2 columns named 'a'"),
        ("a,b\n", "no rows"),
        ("", "empty"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("latin-1"), "UTF-8"),
    ],
)
def test_doubtful_tables_are_refused_with_the_cause(read, text, message):
    with pytest.raises(rf.InputError, match=message):
        read(text)


def test_labels_and_chosen_columns(read, tmp_path):
    text = PLAIN.assign(kind=KINDS, id=range(12)).to_csv(index=False)
    data = read(text, labels="kind", ignore=["id"])
    np.testing.assert_array_equal(data.x, X)
    np.testing.assert_array_equal(data.cond, KINDS)
    np.testing.assert_array_equal(read(text, columns=["id", "a"]).x, np.c_[range(12), X[:, 0]])
    for header in (True, False):
        for labels in (KINDS, np.arange(12) % 3):
            pd.Series(labels, name="kind").to_csv(tmp_path / "l.csv", index=False, header=header)
            np.testing.assert_array_equal(read_labels(tmp_path / "l.csv", 12), labels)
    with pytest.raises(rf.InputError, match="missing value in data row 2, column 'kind'"):
        read(text.replace("dog", "", 1), labels="kind", ignore=["id"])


def test_no_row_below_the_header_is_lost(read):
    table = PLAIN.assign(dose=["ctl"] * 4 + ["01", "1"] * 4, note=[""] * 4 + ["ok"] * 8)
    data = read(table.to_csv(index=False), labels="dose", ignore="note")
    assert (data.x.tolist(), data.cond.tolist()) == (X.tolist(), table.dose.tolist())
    spectra = read("sample,400.5,401\ns1,0.5,0.5\ns2,1.5,0.5\n", ignore="sample")
    assert (len(spectra), spectra.columns) == (2, ("400.5", "401"))


def test_parquet_loses_its_index_and_reports_its_gaps(tmp_path):
    path = tmp_path / "a.parquet"
    FRAME.assign(kind=pd.Categorical(KINDS)).set_axis(pd.Index(X[:, 0], name="t")).to_parquet(path)
    data = rf.read(path, labels="kind")
    np.testing.assert_array_equal(data.x, X)
    assert (data.columns, data.cond.tolist()) == (tuple(FRAME), KINDS.tolist())
    pd.DataFrame({"embedding": list(X), "tags": [["a"] * k for k in range(12)]}).to_parquet(path)
    np.testing.assert_array_equal(rf.read(path).x, X)
    FRAME.mask(X[4, 0] == X).to_parquet(path)
    with pytest.raises(rf.InputError, match="missing value in data row 5, column 'mass'"):
        rf.read(path)


def test_archives(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X, y=KINDS)
    data = rf.read(path, labels="y")
    assert (data.x.tolist(), data.cond.tolist()) == (X.tolist(), KINDS.tolist())
    np.savez(path, train=X, test=-X)
    np.testing.assert_array_equal(rf.read(path, columns=["test"]).x, -X)
    with pytest.raises(rf.InputError, match="choose the points with --columns"):
        rf.read(path)


@given(
    arrays(float, (3, 2), elements=st.floats(-1e30, 1e30)),
    st.lists(
        st.text("ab =+-@'\",;é", max_size=4).map("{}x".format), min_size=3, max_size=3, unique=True
    ),
    st.sampled_from(["csv", "tsv", "parquet", "npz"]),
)
def test_what_is_written_is_read_back(tmp_path_factory, x, words, suffix):
    path, words = tmp_path_factory.getbasetemp() / f"a.{suffix}", [word.strip() for word in words]
    names = (words[0], words[1] + "y")
    write_points(path, x, names, [("label", np.array(words))])
    data = rf.read(path, labels="label", columns=names)
    assert (data.x.tolist(), data.cond.tolist()) == (x.tolist(), words)


def test_written_text_is_no_formula(tmp_path):
    write_points(tmp_path / "a.csv", -np.ones((1, 1)), ["=1+1"], [("label", np.array(["@cmd"]))])
    assert (tmp_path / "a.csv").read_text().split() == ["'=1+1,label", "-1.0,'@cmd"]


def test_columns_line_up_by_name():
    coupling = rf.Minibatch(FRAME, FRAME.iloc[:, ::-1] + 1, block_size=12)
    pairs, _ = coupling.blocks(0, range(1))
    np.testing.assert_allclose(pairs.x1, pairs.x0 + 1)
    with pytest.raises(rf.InputError, match="the target has no column 'größe', 'mass'"):
        rf.Minibatch(FRAME, PLAIN)


def test_folders_of_images(rng, tmp_path):
    images = rng.integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    rf.write_images(tmp_path / "cats", images[:1] + 0.4)
    rf.write_images(tmp_path / "dogs", images[1:])
    (tmp_path / "dogs" / "._000000.png").write_text("left by macOS")
    data = rf.read(tmp_path, labels="label")
    np.testing.assert_array_equal(data[data.rows].x, images, strict=True)
    assert data.cond.tolist() == ["cats", "dogs", "dogs", "dogs"]
    with pytest.raises(rf.InputError, match="not an empty folder"):
        rf.write_images(tmp_path / "dogs", images)
    Image.new("RGB", (9, 9)).save(tmp_path / "dogs" / "large.jpg")
    with pytest.raises(rf.InputError, match=r"large.jpg has size \(9, 9\)"):
        rf.read(tmp_path)


def test_idx_files(tmp_path):
    content = bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)])
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, 7, 3]))
    data = rf.read(tmp_path, labels="label")
    assert (data.x.tolist(), data.cond.tolist()) == ([[[0, 1], [2, 3]], [[4, 5], [6, 7]]], [7, 3])
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content[:-1]))
    with pytest.raises(rf.InputError, match="not a whole IDX file"):
        rf.read(tmp_path)
