"""CSV, TSV and Parquet, through DuckDB."""

import glob
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rectified.data.layout import MISSING, NUMBER, Grid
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
    return np.array([str(value) for value in np.ma.filled(values.astype(object), "")])


def _plain(text: str) -> str:
    return re.sub(f"^'(?={_FORMULA})", "", text)


def _inert(text: str) -> str:
    return re.sub(f"^(?={_FORMULA})", "'", text)


def read_text(path: Path, expected: Collection[str]) -> tuple[Columns, bool]:
    """The columns of delimited text, and whether a header names them."""
    with _database(f"cannot read {path}") as database:
        _cells(database, path).create("cells")
        cells = database.table("cells")
        parsed = np.ma.column_stack([*cells.select(_NUMBER).fetchnumpy().values()])
        filled, numbers = ~np.ma.getmaskarray(parsed), parsed.filled(np.nan)
        top = [[(cell or "").strip() for cell in row] for row in cells.limit(200).fetchall()]
        rows, names, named = Grid(top, numbers, filled, path).layout(expected)

        def column(k: int) -> np.ndarray:
            values = numbers[rows, k]
            written = " ".join(top[row][k] for row in rows[rows < len(top)])
            is_code = re.search(r"(^| )0\d+( |$)", written)  # such as 01, which is not 1
            if not is_code and not np.isnan(values)[filled[rows, k]].any():
                whole = (abs(values) < 2**53).all() and (values == values.round()).all()
                return values.astype(np.int64) if whole and "." not in written else values
            (text,) = cells.select(f"#{k + 1}").fetchnumpy().values()
            words, codes = np.unique(np.strings.strip(_as_text(text)[rows]), return_inverse=True)
            return np.array(["" if word in MISSING else _plain(word) for word in words])[codes]

        return [(_plain(name), column(k)) for k, name in names.items()], named


def _is_spaced(line: str) -> bool:
    words = re.sub('"[^"]*"', "0", line).split(" ")
    return not re.search("[,;|\t]", " ".join(words)) and len([*filter(NUMBER.fullmatch, words)]) > 1


def _cells(database: Any, path: Path) -> Any:
    """Every line as cells of text, so that nothing is skipped or converted on a guess."""
    options = {"header": False, "all_varchar": True, "comment": "", "hive_partitioning": False}
    # NumPy's savetxt and R's write.table separate by spaces, which DuckDB does not look for.
    lines = database.read_csv(_pattern(path), sep="\x1f", quotechar="", **options)
    if sum(_is_spaced(line or "") - 0.5 for (line,) in lines.limit(200).fetchall()) > 0:
        words = lines.select("""regexp_extract_all(#1, '"[^"]*"|[^ ]+') AS words""")
        ((width,),) = words.aggregate("max(len(words))").fetchall()
        return words.select(", ".join(f"trim(words[{k + 1}], '\"') AS c{k}" for k in range(width)))
    return database.read_csv(
        _pattern(path),
        quotechar='"',  # or an apostrophe could pass for one
        escapechar='"',
        null_padding=True,
        parallel=False,  # or a line end inside quotes is refused
        sample_size=-1,
        **options,
    )


def read_parquet(path: Path, expected: Collection[str]) -> tuple[Columns, bool]:
    """The columns of a Parquet file, without a row index from pandas unless it is `expected`."""
    with _database(f"cannot read {path}") as database:
        table = database.read_parquet(_pattern(path), hive_partitioning=False).fetchnumpy()
        query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'pandas'"
        notes = database.execute(query, [_pattern(path)]).fetchall()
    index = json.loads(notes[0][0])["index_columns"] if notes else []
    names = [name for name in table if name in expected or name not in index]
    return [(name, _typed(table[name])) for name in names], names[:2] != ["0", "1"][: len(names)]


def _typed(values: np.ndarray) -> np.ndarray:
    """Numbers, text, or a block from lists of equal length."""
    if values.dtype == object and len({np.shape(value) for value in values}) == 1:
        values = np.ma.stack([*values]) if np.ndim(values[0]) else values
    if values.dtype.kind not in "biuf":
        return _as_text(values)
    return np.asarray(np.ma.filled(values * 1.0, np.nan) if np.ma.is_masked(values) else values)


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
