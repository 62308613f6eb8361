"""The 2-D benchmark of Tong et al.: one step of our flow against 100 steps of torchcfm's OT-CFM."""

import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from matplotlib.figure import Figure
from recording import remembered, write_table
from scipy.spatial import KDTree
from scipy.stats import norm, qmc
from sklearn.datasets import make_moons, make_s_curve

import rectified as rf

POINTS = 10_000
EVEN = "W2, 1 step from even normals"


def normal(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=(POINTS, 2))


def gaussians(radius: float, std: float, seed: int) -> np.ndarray:
    return rf.EightGaussians(radius, std).sample(jax.random.key(seed), POINTS).x


def wide_moons(seed: int) -> np.ndarray:
    x = make_moons(POINTS, noise=0.1, random_state=seed)[0]
    return 7 * (x - x.mean()) / x.std()


def moons(seed: int) -> np.ndarray:
    return 2 * make_moons(POINTS, noise=0.05, random_state=seed)[0] - [1, 0]


def s_curve(seed: int) -> np.ndarray:
    return 1.5 * make_s_curve(POINTS, noise=0.05, random_state=seed)[0][:, [0, 2]]


PROBLEMS = {
    "normal to 8 Gaussians": (normal, partial(gaussians, 5, 1)),
    "moons to 8 Gaussians": (wide_moons, partial(gaussians, 12, 1.5)),
    "normal to moons": (normal, moons),
    "normal to S-curve": (normal, s_curve),
}


def data(problem: str, first_seed: int = 0) -> list[Any]:
    """Training source and target, then test source and target. Training draws its own normals."""
    ends = PROBLEMS[problem] * 2
    source, *rest = (end(seed).astype(np.float32) for seed, end in enumerate(ends, first_seed))
    return [None if ends[0] is normal else source, *rest]


@cache
def optimal_cost(problem: str) -> float:
    return rf.wasserstein(*data(problem)[2:]) ** 2


def score(velocity: rf.Velocity, problem: str, seconds: float) -> dict[str, Any]:
    x, y = data(problem)[2:]
    one, many = (np.asarray(rf.integrate(velocity, x, steps=steps).x1) for steps in (1, 100))
    measures, optimum = rf.Measures(velocity, x), optimal_cost(problem)
    return {
        "W2, 1 step": rf.wasserstein(one, y),
        "W2, 100 steps": rf.wasserstein(many, y),
        "NPE": abs(float(measures.kinetic_energy.mean) - optimum) / optimum,
        "straightness": float(measures.straightness.mean),
        "seconds": seconds,
        "samples": one[:3000].tolist(),
    }


def even_normal() -> np.ndarray:
    """Normal points without the clumps of a random sample."""
    return norm.ppf(qmc.Halton(2, seed=0).random(POINTS)).astype(np.float32)


def exact_map(problem: str) -> float:
    """What the training data's own Monge map scores, extended to the nearest test points."""
    source, target, x, y = data(problem)
    source = even_normal() if source is None else source
    images = target[rf.assign(source, target).permutation]
    return rf.wasserstein(images[KDTree(source).query(x)[1]], y)


def ours(problem: str, seed: int) -> dict[str, Any]:
    jax.clear_caches()  # every run pays for its own compilation
    began = time.perf_counter()
    flow = rf.reflow(*data(problem)[:2], seed=seed, **rf.preset("plane"))
    result = score(flow.velocity, problem, time.perf_counter() - began)
    if problem == "normal to moons":  # whose test target has no clumps either
        result[EVEN] = rf.wasserstein(flow.transport(even_normal(), steps=1), data(problem)[3])
    return result


def torchcfm_ot(problem: str) -> dict[str, Any]:
    """The published protocol: a 3x64 SELU MLP, AdamW, 20,000 steps of 512, path noise 0.1."""
    import torch
    from torchcfm import ExactOptimalTransportConditionalFlowMatcher
    from torchcfm.models import MLP

    torch.manual_seed(0)
    np.random.seed(0)

    def batch(x: np.ndarray | None) -> torch.Tensor:
        return (
            torch.randn(512, 2) if x is None else torch.from_numpy(x)[torch.randperm(POINTS)[:512]]
        )

    source, target = data(problem)[:2]
    model, matcher = MLP(2, time_varying=True), ExactOptimalTransportConditionalFlowMatcher(0.1)
    optimizer, began = torch.optim.AdamW(model.parameters(), 1e-3), time.perf_counter()
    for _ in range(20_000):
        t, x, wanted = matcher.sample_location_and_conditional_flow(batch(source), batch(target))
        optimizer.zero_grad()
        torch.mean((model(torch.cat([x, t[:, None]], 1)) - wanted) ** 2).backward()
        optimizer.step()
    seconds = time.perf_counter() - began

    def velocity(t: Any, x: Any) -> np.ndarray:
        return model(torch.from_numpy(np.c_[x, t])).detach().numpy()

    return score(velocity, problem, seconds)


def main(out: Path = Path("runs/plane"), seeds: int = 5, peer: bool = True) -> None:
    """Finished runs are kept in `out`, and not repeated."""
    columns = ["W2, 1 step", "W2, 100 steps", "NPE", "straightness", "seconds"]
    figure = Figure(figsize=(11, 8), layout="constrained")
    panels = figure.subplots(3, len(PROBLEMS), sharex="col", sharey="col")

    def rows() -> Iterator[list[Any]]:
        for problem, axes in zip(PROBLEMS, panels.T, strict=True):
            axes[0].scatter(*data(problem)[3][:3000].T, s=1, color="0.3")
            axes[0].set_title(problem)
            methods = {
                "torchcfm": [partial(torchcfm_ot, problem)] * peer,
                "rectified": [partial(ours, problem, seed) for seed in range(seeds)],
            }
            best = remembered(out / f"{problem} exact.json", partial(exact_map, problem))
            yield [problem, "exact map", best, "", "", "", ""]
            for (method, jobs), ax in zip(methods.items(), axes[1:], strict=True):
                paths = (out / f"{problem} {method} {k}.json" for k in range(len(jobs)))
                if runs := list(map(remembered, paths, jobs)):
                    ax.scatter(*np.transpose(runs[0]["samples"]), s=1)
                    values = np.array([[run[column] for column in columns] for run in runs]).T
                    spreads = [f" ± {v.std(ddof=1):.1g}" if len(v) > 1 else "" for v in values]
                    cells = (f"{v.mean():.3g}{s}" for v, s in zip(values, spreads, strict=True))
                    yield ["", method, *cells]
                    if EVEN in runs[0]:
                        even = float(np.mean([run[EVEN] for run in runs]))
                        yield ["", f"{method}, even normals", even, "", "", "", ""]

    write_table(out / "table.md", ["problem", "method", *columns], rows())
    for ax, label in zip(
        panels, ["test set", "torchcfm, 1 step", "rectified, 1 step"], strict=True
    ):
        ax[0].set_ylabel(label)
    figure.savefig(out / "samples.png", dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
