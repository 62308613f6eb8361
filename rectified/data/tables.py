"""CSV, TSV and Parquet, through DuckDB."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rectified.data.layout import MISSING, find_layout
from rectified.data.writing import replacing
from rectified.errors import InputError

Columns = list[tuple[str, np.ndarray]]
"""Each column with its name. A missing number is NaN, and missing text is empty."""

_CAUSES = {
    "unicode": "it is not UTF-8 text; save it as such",
    "sniffing": "it mixes kinds of line end, or a quotation is left open",
}
# A cell's number: NULL if it is blank, and NaN if it is text.
_NUMBER = """coalesce(try_cast(COLUMNS(*) AS DOUBLE), CASE lower(trim(coalesce(COLUMNS(*), '')))
    WHEN '' THEN NULL WHEN 'true' THEN 1 WHEN 'false' THEN 0 ELSE 'nan'::DOUBLE END)"""
_FORMULA = r"'*[=+\-@\t\r]"  # what a spreadsheet would run


@contextmanager
def _database(failure: str) -> Iterator[Any]:
    import duckdb  # slow to import

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection
    except duckdb.Error as error:
        advice = re.split(r"Possible|The search space|LINE \d", str(error))[0]
        cause = next((why for sign, why in _CAUSES.items() if sign in advice.lower()), advice)
        raise InputError(f"{failure}: {' '.join(cause.split())[:300]}") from None


def _pattern(path: Path) -> str:
    return glob.escape(str(path.resolve(strict=True)))


def _as_text(values: np.ndarray) -> np.ndarray:
    return np.ma.filled(values.astype(object), "").astype(str)


def _plain(text: str) -> str:
    return re.sub(f"^'(?={_FORMULA})", "", text)


def _inert(text: str) -> str:
    return re.sub(f"^(?={_FORMULA})", "'", text)


def read_text(path: Path) -> tuple[Columns, bool]:
    """The columns of delimited text, and whether a header names them."""
    with _database(f"cannot read {path}") as database:
        # Every line is kept, as text, so that nothing is skipped or converted on a guess.
        options = {"header": False, "all_varchar": True, "null_padding": True, "comment": ""}
        options |= {"quotechar": '"', "escapechar": '"'}  # or an apostrophe could pass for one
        options |= {"parallel": False}  # or a line end inside quotes is refused
        source = database.read_csv(
            _pattern(path), sample_size=-1, hive_partitioning=False, **options
        )
        source.create("cells")
        cells = database.table("cells")
        if len(cells.columns) == 1:
            cells = _split_at_spaces(cells)
        parsed = np.ma.column_stack([*cells.select(_NUMBER).fetchnumpy().values()])
        filled, numbers = ~np.ma.getmaskarray(parsed), parsed.filled(np.nan)
        top = [[(cell or "").strip() for cell in row] for row in cells.limit(200).fetchall()]
        layout = find_layout(top, numbers, filled, path)

        def column(k: int) -> np.ndarray:
            if not np.isnan(values := numbers[layout.rows, k])[filled[layout.rows, k]].any():
                whole = (abs(values) < 2**53).all() and (values == values.round()).all()
                return values.astype(np.int64) if whole else values
            (text,) = cells.select(f"#{k + 1}").fetchnumpy().values()
            names, codes = np.unique(
                np.strings.strip(_as_text(text)[layout.rows]), return_inverse=True
            )
            return np.array(["" if name in MISSING else _plain(name) for name in names])[codes]

        return [(_plain(name), column(k)) for k, name in layout.columns.items()], layout.named


def _split_at_spaces(cells: Any) -> Any:
    """NumPy's savetxt separates by spaces, the one separator that DuckDB does not look for."""
    words = cells.select(r"string_split_regex(trim(#1), '\s+') AS words")
    count = "len(list_filter(words, lambda word: try_cast(word AS DOUBLE) IS NOT NULL))"
    ((numbers, width),) = words.aggregate(f"median({count}), max(len(words))").fetchall()
    if (numbers or 0) < 2:
        return cells
    return words.select(", ".join(f"trim(words[{k + 1}], '\"') AS c{k}" for k in range(width)))


def read_parquet(path: Path) -> tuple[Columns, bool]:
    """The columns of a Parquet file, without the row index that pandas may have saved."""
    with _database(f"cannot read {path}") as database:
        table = database.read_parquet(_pattern(path), hive_partitioning=False).fetchnumpy()
        query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'pandas'"
        notes = database.execute(query, [_pattern(path)]).fetchall()
    index = json.loads(notes[0][0])["index_columns"] if notes else []
    columns = []
    for name, values in table.items():
        if values.dtype.kind not in "biuf":
            values = _as_text(values)
        elif np.ma.is_masked(values):
            values = values.astype(float).filled(np.nan)
        columns += [] if name in index else [(name, np.asarray(values))]
    return columns, [name for name, _ in columns[:2]] != ["0", "1"][: len(columns)]


def write_table(path: Path, columns: Columns) -> None:
    """Write the format that the suffix names. Text in a CSV never starts a formula."""
    is_parquet = path.suffix.lower() == ".parquet"
    safe = np.vectorize(str if is_parquet else _inert, otypes=[object])
    arrays = {f"c{k}": safe(v) if v.dtype.kind == "U" else v for k, (_, v) in enumerate(columns)}
    names = (safe(name).item().replace('"', '""') for name, _ in columns)
    with _database(f"cannot write {path}") as database, replacing(path) as partial:
        database.register("points", {k: np.ascontiguousarray(v) for k, v in arrays.items()})
        aliases = ", ".join(f'c{k} AS "{name}"' for k, name in enumerate(names))
        table = database.table("points").select(aliases)
        if is_parquet:
            table.write_parquet(str(partial.resolve()))
        else:
            table.write_csv(
                str(partial.resolve()), sep="\t" if path.suffix.lower() == ".tsv" else ","
            )
