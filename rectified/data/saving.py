"""Tables written as CSV, TSV or Parquet."""

import csv
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from rectified.data.contents import Columns
from rectified.data.writing import escaped, writing

_CELLS_AT_ONCE = 1 << 20


def write_table(path: Path, columns: Columns) -> None:
    """Write the format that the suffix names. Text in a CSV never starts a formula."""
    table = pa.table({name: np.ascontiguousarray(values) for name, values in columns})
    suffix = path.suffix.lower()
    with writing(path) as file:
        if suffix == ".parquet":
            parquet.write_table(table, file)
            return
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n")
        writer.writerow(map(escaped, table.column_names))
        for batch in table.to_batches(max(1, _CELLS_AT_ONCE // len(columns))):
            writer.writerows(zip(*map(_cells, batch.columns), strict=True))
        text.detach()


def _cells(column: pa.Array) -> list[str]:
    if pa.types.is_string(column.type):
        return [*map(escaped, column.to_pylist())]
    cells = column.cast(pa.string())
    if pa.types.is_floating(column.type):  # or a continuous 1.0 would come back as the class 1
        cells = compute.replace_substring_regex(cells, r"^(-?\d+)$", r"\1.0")
    return cells.to_numpy(zero_copy_only=False).tolist()
