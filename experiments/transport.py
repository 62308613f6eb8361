"""Exact transport beyond equal blocks: weights, counts, photographs and a million points."""

import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from realistic import cells, pixels
from recording import best_seconds, write_table
from scipy.spatial.distance import cdist

import rectified as rf

Rows = Iterator[list[Any]]

_LARGEST = [(3, 1, False), (5, 2, True), (50, 1, True)]


def _timed(function: Any, *arguments: Any) -> tuple[float, Any]:
    began, result = time.perf_counter(), function(*arguments)
    return time.perf_counter() - began, result


def weighted(real: Path) -> Rows:
    from peers import PEERS

    yield ["n", "d", "p", "weights", "ours, ms", "fastest POT", "ms", "ratio", "difference in cost"]
    for d, p, has_weights in product((3, 5, 50), (1, 2), (False, True)):
        peers = [peer for peer in PEERS if peer.solver.startswith("POT")]
        peers = [peer for peer in peers if p == 2 or peer.preparation != "centred"]
        # The largest size takes POT half a minute, so it gets one row for each `d`.
        for n in (1000, 3000, 10_000)[: 2 + ((d, p, has_weights) in _LARGEST)]:
            x, y = cells(real, n, n * 2 // 3 + 1, d)
            generator = np.random.default_rng(n)
            a, b = (generator.lognormal(size=len(z)) ** has_weights for z in (x, y))
            solve = partial(rf.optimal_plan, x, y, p=p, x_weights=a, y_weights=b)
            cost, ours = solve().cost, best_seconds(solve, 0.2)
            theirs = {peer: _timed(peer, x, y, p, a, b) for peer in peers}
            peers = sorted(peers, key=lambda peer: theirs[peer][0])[:1]
            seconds, plan = theirs[peers[0]]
            difference = f"{abs(np.vdot(plan, cdist(x, y) ** p) / cost - 1):.0e}"
            times = [1e3 * ours, str(peers[0]), 1e3 * seconds, seconds / ours]
            yield [n, d, p, "log-normal" if has_weights else "equal", *times, difference]


def discrete(real: Path) -> Rows:
    from peers import PEERS

    yield ["n", "data", "ours, ms", "fastest peer", "ms", "ratio", "given the matrix"]
    makers = {
        "2 signs of cells": lambda n: [z > 0 for z in cells(real, n, n, 2)],
        "10 signs of cells": lambda n: [z > 0 for z in cells(real, n, n, 10)],
        "50 signs of cells": lambda n: [z > 0 for z in cells(real, n, n, 50)],
        "5 ratings of cells": lambda n: [z.round().clip(-2, 2) for z in cells(real, n, n, 5)],
        "pixels in 16 levels": lambda n: [z // 16 for z in pixels(n)],
    }
    for name, make in makers.items():
        peers = [peer for peer in PEERS if peer.solver in ("POT", "POT warm", "SciPy")]
        for n in (256, 1024):
            x, y = (z.astype(float) for z in make(n))
            theirs = {peer: best_seconds(partial(peer, x, y), 0.02) for peer in peers}
            peers = sorted(peers, key=theirs.__getitem__)[: 4 if n < 1000 else 1]
            ours, costs = best_seconds(partial(rf.wasserstein, x, y)), peers[0].costs(x, y)
            given = best_seconds(partial(peers[0].solve, costs), 0.02)
            given /= best_seconds(partial(rf.assign, cost=costs))
            least = theirs[peers[0]]
            yield [n, name, 1e3 * ours, str(peers[0]), 1e3 * least, least / ours, given]


def photographs(_: Path) -> Rows:
    from peers import Peer

    yield ["solver", "pixels", "seconds"]
    for peer in (Peer("POT", "reduced"), Peer("POT warm", "reduced")):
        yield [str(peer), 6000, _timed(peer, *pixels(6000))[0]]
    for n in (6000, 65_536, 273_280, 1_000_000):
        yield ["ours", n, _timed(rf.assign, *pixels(n))[0]]


def _one_large(n: int, d: int) -> list[Any]:
    # In two dimensions, the colours without their brightness.
    x, y = (z if d == 3 else z[:, ::2] - z[:, 1:2] for z in pixels(n, distinct=True))
    rf.assign(x[:5000], y[:5000])
    seconds, found = _timed(rf.assign, x, y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return [seconds, peak, f"{found.gap / found.cost:.0e}"]


def large(_: Path) -> Rows:
    yield ["n", "d", "seconds", "peak GB", "gap / cost", "growth, as a power of n"]
    for d in (3, 2):
        before = None
        for n in (62_500, 250_000, 1_000_000):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                row = process.submit(_one_large, n, d).result()
            yield [n, d, *row, np.log(row[0] / before) / np.log(4) if before else ""]
            before = row[0]


Part = Literal["large", "weighted", "discrete", "photographs"]


def main(
    real: Path, parts: tuple[Part, ...] = Part.__args__, out: Path = Path("runs/transport")
) -> None:
    """`real` holds the single-cell data that realistic.py describes."""
    for p in (1, 2):  # compiles the solver, or loads it
        rf.wasserstein(*pixels(5000, distinct=True), p)
    rf.assign(cost=np.eye(99)), rf.assign(cost=cdist(*pixels(99)))
    for part in (large, weighted, discrete, photographs):
        if part.__name__ in parts:
            rows = part(real)
            write_table(out / f"{part.__name__}.md", next(rows), rows)


if __name__ == "__main__":
    tyro.cli(main)
