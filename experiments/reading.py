"""How long `rf.read` takes on long and wide CSV files, beside pandas's `read_csv`."""

import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import tyro
from recording import write_table

import rectified as rf

SHAPES = [(50_000, 50), (300, 8_000)]


def tables(n: int, d: int) -> Iterator[tuple[str, pd.DataFrame]]:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, d))).add_prefix("x")
    yield "float64", frame
    yield "three decimals", frame.round(3)
    yield "counts", pd.DataFrame(rng.poisson(2, size=(n, d))).add_prefix("x")
    yield "float64 and labels", frame.assign(label=rng.choice(["T", "B", "NK"], n))


def rows(folder: Path, clock: Callable[[], float], repeats: int) -> Iterator[list[Any]]:
    path = folder / "table.csv"
    for n, d in SHAPES:
        for values, frame in tables(n, d):
            frame.to_csv(path, index=False)
            labels = "label" if "label" in frame else None
            readers = partial(rf.read, path, labels=labels), partial(pd.read_csv, path)
            np.testing.assert_array_equal(readers[0]().x, frame.iloc[:, :d])
            times = [
                [timeit.timeit(read, "gc.enable()", clock, number=1) for read in readers]
                for _ in range(repeats)
            ]
            ours, theirs = np.min(times, axis=0)
            yield [f"{n} x {d}", values, 1e3 * ours, 1e3 * theirs, ours / theirs]


def main(out: Path = Path("runs/reading.md"), repeats: int = 5, cpu_time: bool = False) -> None:
    """The best of several reads. On a busy machine, `cpu_time` is steadier than the clock."""
    header = ["rows x columns", "values", "rf.read, ms", "pandas, ms", "ratio"]
    with TemporaryDirectory() as folder:
        clock = time.process_time if cpu_time else time.perf_counter
        write_table(out, header, rows(Path(folder), clock, repeats))


if __name__ == "__main__":
    tyro.cli(main)
