"""Pairing and OT training against POT, SciPy, lap, ott-jax and torchcfm, side by side."""

import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import ot
import tyro
from recording import FASHION_MNIST, best_seconds, write_table
from scipy.optimize import linear_sum_assignment

import rectified as rf
from rectified.data.images import read_idx
from rectified.ot.centring import centre_pair

KINDS, DIMENSIONS = ("clustered", "heavy-tailed", "real"), (2, 32, 784)
Rows = Iterator[list[Any]]
Clouds = Callable[[str, int, int], tuple[np.ndarray, np.ndarray]]


@cache
def _images(folder: Path) -> np.ndarray:
    return np.concatenate([*map(read_idx, sorted(folder.glob("*-images-*")))]).reshape(-1, 784)


def clouds(folder: Path, kind: str, n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal to eight clusters; Student's t (2.5 degrees) to itself; normal to Fashion-MNIST."""
    generator = np.random.default_rng([2027, n, d])
    x, y = generator.normal(size=(2, n, d))
    if kind == "clustered":
        y = y / 2 + 4 * generator.normal(size=(8, d))[generator.integers(8, size=n)]
    elif kind == "heavy-tailed":
        x, y = np.array([x, y]) / np.sqrt(generator.chisquare(2.5, (2, n, 1)))
    else:
        y = generator.choice(_images(folder), n, replace=False) / np.float32(255)
        if d < 784:
            y = y @ np.linalg.eigh(np.cov(_images(folder)[:4096].T))[1][:, -d:]
    return x.astype(np.float32), y.astype(np.float32)


def within(seconds: float, function: Callable[[], Any]) -> Any:
    """The result of `function` in a child process, or `None` if it takes longer."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    result = receiver.recv() if receiver.poll(seconds) else None
    child.kill()
    child.join()
    return result


def excess(x: np.ndarray, y: np.ndarray, found: rf.Assignment) -> float:
    """A bound on the cost above the optimum, as a share of the saving, all pairs in float64."""
    x, y = x.astype(float), y.astype(float)
    paid = np.square(x - y[found.permutation]).sum(axis=1).mean()
    return (paid - rf.c_transform(found.g, y, x).mean() - found.g.mean()) / found.saving


def _our_costs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    u, v = np.empty_like(x), np.empty_like(y)
    centre_pair(x, y, u, v)
    return u @ v.T


def exact(data: Clouds) -> Rows:
    import lap

    yield ["n", "d", "data", "ours, ms", "fastest peer", "ms", "ratio", "solve alone", "excess"]
    solvers = {
        "POT": lambda costs: ot.emd([], [], costs, numItermax=10**9),
        "SciPy": linear_sum_assignment,
        "lap": lap.lapjv,
    }
    for n, d, kind in product((256, 1024, 4096), DIMENSIONS, KINDS):
        x, y = data(kind, n, d)
        found, name, theirs = rf.assign(x, y), "", 60.0
        ours = best_seconds(partial(rf.assign, x, y))
        for peer, solve in solvers.items():  # a peer is stopped once it cannot be the fastest
            timed = partial(best_seconds, lambda: solve(ot.dist(x, y)), 0.1)  # noqa: B023
            if (seconds := within(theirs + 0.15, timed) or np.inf) < theirs:
                name, theirs = peer, seconds
        alone: Any = ""
        if d == 784:
            costs = ot.dist(x, y)
            theirs_alone = best_seconds(partial(solvers[name], costs))
            rest = ours - best_seconds(partial(_our_costs, x, y))
            alone = theirs_alone / rest if rest > 0 else "lost in noise"
        bound = f"{excess(x, y, found):.0e}"
        yield [n, d, kind, 1e3 * ours, name, 1e3 * theirs, theirs / ours, alone, bound]


def _one_large(x: np.ndarray, y: np.ndarray) -> list[Any]:
    began = time.perf_counter()
    found = rf.assign(x, y)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [seconds, peak / 1e6, f"{found.gap / found.saving:.0e}"]


def large(data: Clouds) -> Rows:
    yield ["n", "d", "data", "seconds", "peak GB", "gap / saving"]
    for d, kind in product(DIMENSIONS[:2], KINDS):
        yield [65_536, d, kind, *within(600, partial(_one_large, *data(kind, 65_536, d)))]


def _marginal_error(plan: Any) -> float:
    return max(float(np.abs(plan.sum(axis) - 1 / len(plan)).sum()) for axis in (0, 1))


def _pot_sinkhorn(x: np.ndarray, y: np.ndarray, epsilon: float) -> float:
    """Seconds to an L1 error of 1e-3, by the first of POT's methods that gets there."""
    for method in ("sinkhorn", "sinkhorn_stabilized", "sinkhorn_log"):
        for threshold in 1e-3 * len(x) ** -np.array([0.25, 0.5]):  # POT stops on the L2 error

            def solve(method: str = method, threshold: float = threshold) -> np.ndarray:
                costs = ot.dist(x, y).astype(float)
                costs -= costs.min(axis=1, keepdims=True)  # or its kernel would underflow
                costs -= costs.min(axis=0)
                return ot.sinkhorn([], [], costs, epsilon, method, 10**5, threshold)

            if _marginal_error(solve()) <= 1e-3:
                return best_seconds(solve)
    return np.inf


def sinkhorn(data: Clouds) -> Rows:
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    yield ["n", "d", "data", "ours, ms", "ott's ratio", "POT's ratio"]
    key, by_ott = (
        jax.random.key(0),
        jax.jit(lambda x, y, e: linear.solve(PointCloud(x, y, epsilon=e))),
    )
    for n, d, kind in product((256, 1024), DIMENSIONS, KINDS):
        x, y = data(kind, n, d)
        epsilon = float(rf.Sinkhorn.epsilon * np.std(2 * (x - x.mean(0)) @ (y - y.mean(0)).T))
        pair = partial(rf.pair, key, x, y, matcher=rf.Sinkhorn())
        pair()
        ours, converged = best_seconds(pair), by_ott(x, y, epsilon).converged
        ott = best_seconds(lambda: by_ott(x, y, epsilon).f.block_until_ready()) / ours  # noqa: B023
        pot = within(5, partial(_pot_sinkhorn, x, y, epsilon))
        ratios = [ott if converged else f"> {ott:.0f}", pot / ours if pot else "no answer in 5 s"]
        yield [n, d, kind, 1e3 * ours, *ratios]


def _torchcfm_step(source: np.ndarray, target: np.ndarray, batch: int) -> float:
    import torch
    from torchcfm import ExactOptimalTransportConditionalFlowMatcher
    from torchcfm.models import MLP

    model = MLP(source.shape[1], w=64, time_varying=True)
    matcher, ends = ExactOptimalTransportConditionalFlowMatcher(), (source, target)
    optimizer, times = torch.optim.Adam(model.parameters()), []
    while sum(times) < 1.5:
        began = time.perf_counter()
        x0, x1 = (torch.from_numpy(x[np.random.randint(len(x), size=batch)]) for x in ends)
        t, x, wanted = matcher.sample_location_and_conditional_flow(x0, x1)
        optimizer.zero_grad()
        torch.mean((model(torch.cat([x, t[:, None]], 1)) - wanted) ** 2).backward()
        optimizer.step()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def training(data: Clouds) -> Rows:
    yield ["batch", "d", "data", "ours, ms a step", "torchcfm", "ratio", "our compilation, s"]
    for batch, d, kind in product((256, 1024), DIMENSIONS, KINDS):
        source, target = data(kind, 20_000, d)
        coupling, steps = rf.Minibatch(source, target, block_size=batch), 2**19 // batch
        steps //= 4 if d == 784 else 1
        train = partial(rf.fit, rf.MLP(d, width=64), coupling, batch_size=batch)
        cold, warm = (best_seconds(partial(train, steps=1), 1e-9) for _ in range(2))
        ours = best_seconds(partial(train, steps=steps)) / steps
        theirs = _torchcfm_step(source, target, batch)
        compilation = cold - warm if kind == KINDS[0] else ""
        yield [batch, d, kind, 1e3 * ours, 1e3 * theirs, theirs / ours, compilation]


def distance(data: Clouds) -> Rows:
    yield ["n", "d", "data", "rf.wasserstein, s", "POT's emd2", "ratio", "relative difference"]
    x, y = (points.astype(float) for points in data("clustered", 10_000, 2))
    rf.wasserstein(x[:9], y[:9])
    began, ours = time.perf_counter(), rf.wasserstein(x, y)
    between, theirs = time.perf_counter(), ot.emd2([], [], ot.dist(x, y), numItermax=10**9) ** 0.5
    times = between - began, time.perf_counter() - between
    yield [len(x), 2, "clustered", *times, times[1] / times[0], f"{abs(ours / theirs - 1):.0e}"]


Part = Literal["exact", "large", "distance", "sinkhorn", "training"]


def main(
    parts: tuple[Part, ...] = Part.__args__,
    fashion_mnist: Path = FASHION_MNIST,
    out: Path = Path("runs/pairing"),
) -> None:
    """`fashion_mnist` holds the IDX files, as Debian's dataset-fashion-mnist installs them."""
    warnings.simplefilter("ignore")  # POT warns of every overflow
    for part in (exact, large, distance, sinkhorn, training):
        if part.__name__ in parts:
            rows = part(partial(clouds, fashion_mnist))
            write_table(out / f"{part.__name__}.md", next(rows), rows)


if __name__ == "__main__":
    tyro.cli(main)
