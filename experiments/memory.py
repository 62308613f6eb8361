"""Peak memory of the flow measures on many points, and on wide ones. Each runs in a new process."""

import multiprocessing
import resource
import time
from pathlib import Path
from typing import Any

import jax
import tyro
from recording import write_table

import rectified as rf


def measure(n: int, d: int) -> list[Any]:
    key, began = jax.random.key(0), time.perf_counter()
    x, velocity = rf.Normal(d).sample(key, n).x, rf.MLP(d, width=16, depth=2)
    measures = rf.Measures(velocity, x)
    measures.straightness, measures.curvature  # noqa: B018 (these two compute all five)
    rf.jacobian_asymmetry(key, velocity, x)
    rf.solver_errors(velocity, x, solvers=["euler"])
    for test in (rf.repairing_saving, rf.crossings, rf.monotonicity_violations):
        test(x, measures.x1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return [n, d, peak, time.perf_counter() - began]


def main(out: Path = Path("runs/memory.md")) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = (pool.apply(measure, size) for size in [(100_000, 2), (10_000, 784)])
        write_table(out, ["points", "d", "peak GB", "seconds"], rows)


if __name__ == "__main__":
    tyro.cli(main)
