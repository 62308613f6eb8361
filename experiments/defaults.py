"""The defaults on real tables and on few points, in one step, beside the simplest baselines.

Every score is on rows that neither training nor stopping saw. The data is public:

- `real` holds magic/magic.csv (UCI's MAGIC Gamma Telescope, with a header and its `class`) and
  emt/emt.csv (data/emt.csv of github.com/zhenyiizhang/DeepRUOTv2).
- `w2` holds the weights of Korotin et al.'s benchmark, as korotin.py describes.
- `sbibm` is the folder tasks/two_moons/files of the PyPI package sbibm (Lueckmann et al. 2021).
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import jax
import numpy as np
import ot
import pandas as pd
import tyro
from korotin import Problem
from recording import write_table
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import ks_2samp, multivariate_normal
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPClassifier

import rectified as rf

Rows = Iterator[list[Any]]
Map = Callable[[np.ndarray], np.ndarray]
Part = Literal["magic", "small", "maps", "linear", "cells", "posteriors"]
KEY = jax.random.key(0)


def split(x: Any, seed: int, n: int | None = None) -> tuple[Any, Any]:
    """`n` rows to train on, by default 70%, and the rest to test on."""
    rows = np.split(np.random.default_rng(seed).permutation(len(x)), [n or int(0.7 * len(x))])
    return x.take(rows[0], axis=0), x.take(rows[1], axis=0)


def accuracy(classifier: Any, a: np.ndarray, b: np.ndarray) -> float:
    labels, folds = np.repeat([0, 1], [len(a), len(b)]), KFold(5, shuffle=True, random_state=1)
    return cross_val_score(classifier, np.r_[a, b], labels, cv=folds).mean()


def copies(train: np.ndarray, x: np.ndarray) -> float:
    """The percentage of `x` under half as far from one training row as from any other."""
    unit = train.std(axis=0)
    search = NearestNeighbors(n_neighbors=2).fit(np.unique(train, axis=0) / unit)
    distances = search.kneighbors(x / unit)[0]
    return 100 * np.mean(distances[:, 0] < distances[:, 1] / 2)


def gaussian_map(a: np.ndarray, b: np.ndarray) -> Map:
    return rf.gaussian_monge_map(rf.Gaussian.of(a.astype(float)), rf.Gaussian.of(b.astype(float)))


def entropic_maps(a: np.ndarray, b: np.ndarray) -> Iterator[Map]:
    """Pooladian and Niles-Weed's estimator, at several shares of the mean cost as epsilon."""
    costs = cdist(a, b, "sqeuclidean")
    for epsilon in costs.mean() * np.array([0.005, 0.01, 0.02, 0.05]):
        log = ot.sinkhorn([], [], costs, epsilon, stopThr=1e-3 / len(a) ** 0.5, log=True)[1]
        yield (
            lambda x, e=epsilon, v=log["v"]: (
                softmax(np.log(v) - cdist(x, b, "sqeuclidean") / e, axis=1) @ b
            )
        )


def two_moons(theta: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The simulator of Greenberg et al. (2019)."""
    angle, radius = (
        generator.uniform(-0.5, 0.5, len(theta)),
        generator.normal(0.1, 0.01, len(theta)),
    )
    arc = radius[:, None] * np.c_[np.cos(np.pi * angle), np.sin(np.pi * angle)] + [0.25, 0]
    return arc + np.c_[-abs(theta.sum(axis=1)), theta[:, 1] - theta[:, 0]] / 2**0.5


@dataclass(frozen=True)
class Study:
    """Each figure is a mean over `seeds`, which decide the data's split and the training."""

    real: Path
    w2: Path
    sbibm: Path
    parts: tuple[Part, ...] = Part.__args__
    seeds: int = 3
    preset: str | None = None
    """Train from this preset or TOML file, and not with the defaults."""
    dimensions: tuple[int, ...] = (16, 64)
    sizes: tuple[int, ...] = (300, 1000, 10_000)
    out: Path = Path("runs/defaults")

    def train(self, source: Any, target: Any, seed: int, **data: Any) -> rf.Flow:
        settings = rf.preset(self.preset) if self.preset else {}
        return rf.reflow(source, target, seed=seed, **data, **settings)

    def mean(self, scores: Callable[[int], Any]) -> list[float]:
        return np.mean([scores(seed) for seed in range(self.seeds)], axis=0).tolist()

    def magic(self) -> Rows:
        yield ["samples", "classifier", "shape error, %", "near-copies, %", "seconds"]
        table = pd.read_csv(self.real / "magic/magic.csv")
        table["class"] = table["class"] == "g"

        def by_command(train: pd.DataFrame, seed: int) -> tuple[np.ndarray, float]:
            with TemporaryDirectory() as folder:
                train.to_csv(Path(folder, "magic.csv"), index=False)
                line = f"train {self.preset or ''} --target magic.csv --labels class --out run"
                command = [sys.executable, "-m", "rectified", *line.split(), "--seed", str(seed)]
                began = time.perf_counter()
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
                seconds, flow = time.perf_counter() - began, rf.load(Path(folder, "run"))
            n, key = len(train), jax.random.key(seed)
            return np.c_[flow.sample(key, n, steps=1), flow.draw_conditions(key, n)], seconds

        def by_mixture(train: pd.DataFrame, seed: int, parts: int) -> tuple[np.ndarray, float]:
            began, samples = time.perf_counter(), []
            for label, rows in train.groupby("class"):
                x = rows.to_numpy(float)[:, :-1]
                mixture = GaussianMixture(parts, random_state=seed).fit(x / x.std(axis=0))
                samples.append(np.c_[mixture.sample(len(x))[0] * x.std(axis=0), [label] * len(x)])
            return split(np.vstack(samples), 0, len(train))[0], time.perf_counter() - began

        def scores(method: Any, seed: int, factors: dict[str, float]) -> list[float]:
            scaled = table.assign(**{name: table[name] * k for name, k in factors.items()})
            train, test = split(scaled, seed, 15_000)
            samples, seconds = method(train, seed) if method else (test.to_numpy(float), 0.0)
            train, test = train.to_numpy(float), test.to_numpy(float)
            rival = samples[: len(test)] if method else train[: len(test)]
            shape = 100 * ks_2samp(samples[:, :-1], train[:, :-1]).statistic.mean()
            told = accuracy(HistGradientBoostingClassifier(random_state=0), rival, test)
            return [told, shape, copies(train[:, :-1], samples[:, :-1]), seconds]

        for name, method, factors in [
            ("test rows", None, {}),
            ("a Gaussian for each class", lambda *a: by_mixture(*a, 1), {}),
            ("30 Gaussians for each class", lambda *a: by_mixture(*a, 30), {}),
            ("rectified", by_command, {}),
            (
                "the same, fDist x 1,000 and fConc x 0.001",
                by_command,
                {"fDist": 1e3, "fConc": 1e-3},
            ),
        ]:
            yield [name, *self.mean(lambda seed: scores(method, seed, factors))]  # noqa: B023

    def small(self) -> Rows:
        likelihoods = ["test log-likelihood", "a Gaussian's", "the worst seed's gain"]
        yield ["table", "rows", *likelihoods, "near-copies, %", "test rows', %"]
        tables = {
            "wine": datasets.load_wine().data,
            "breast cancer": datasets.load_breast_cancer().data,
            "diabetes": datasets.load_diabetes(scaled=False).data,
        }

        def scores(x: np.ndarray, seed: int) -> list[float]:
            train, test = split(x, seed)
            flow, unit = self.train(None, train, seed), train.std(axis=0)
            normal = multivariate_normal(train.mean(axis=0) / unit, np.cov((train / unit).T))
            gaussian = normal.logpdf(test / unit).mean() - np.log(unit).sum()
            near = [copies(train, x) for x in (flow.sample(KEY, 2000, steps=1), test)]
            return [flow.log_likelihood(test).mean(), gaussian, *near]

        for name, x in tables.items():
            found = np.array([scores(x, seed) for seed in range(self.seeds)])
            mean, worst = found.mean(axis=0).tolist(), float(min(found[:, 0] - found[:, 1]))
            yield [name, int(0.7 * len(x)), *(f"{m:.2f}" for m in mean[:2]), worst, *mean[2:]]

    def maps(self) -> Rows:
        yield ["D", "n", "Gaussian map", "entropic map", "rectified", "share of the better"]

        def scores(problem: Problem, n: int, seed: int) -> list[float]:
            a, b = (
                problem.source(n, 10 + 2 * seed),
                problem.monge_map(problem.source(n, 11 + 2 * seed)),
            )
            flow, entropic = self.train(a, b, seed), entropic_maps(a, b)
            ours = problem.error(lambda x: flow.transport(x, steps=1), 4096)
            baselines = [problem.error(found, 4096) for found in (gaussian_map(a, b), *entropic)]
            return [baselines[0], np.nanmin(baselines[1:]), ours]

        for d in self.dimensions:
            problem = Problem(self.w2, d)
            for n in self.sizes:
                errors = self.mean(lambda seed: scores(problem, n, seed))  # noqa: B023
                yield [d, n, *errors, errors[2] / min(errors[:2])]

    def linear(self) -> Rows:
        yield ["true map", "D", "n", "Gaussian map", "rectified", "ratio"]
        magic = pd.read_csv(self.real / "magic/magic.csv").to_numpy()[:, :10].astype(float)
        cells = pd.read_csv(self.real / "emt/emt.csv").query("samples == 1").to_numpy()[:, 1:]

        def scores(x: np.ndarray, n: int, stretch: float, seed: int) -> list[float]:
            d, (train, test) = x.shape[1], split(x, seed, 2 * n)
            mixing = np.random.default_rng(seed).normal(size=(d, d))
            matrix = np.eye(d) + stretch * mixing @ mixing.T / d
            a, b, wanted = train[:n], train[n:] @ matrix, test @ matrix
            found = gaussian_map(a, b)(test), self.train(a, b, seed).transport(test, steps=1)
            return [100 * np.square(y - wanted).mean() / wanted.var(axis=0).mean() for y in found]

        normal = np.random.default_rng(0).normal(size=(6000, 16))
        for name, x, n, stretch in [
            ("linear, on normal points", normal, 300, 1),
            ("linear, on normal points", normal, 1000, 1),
            ("linear, on MAGIC", magic, 1000, 1),
            ("none: two samples of MAGIC", magic, 380, 0),
            ("none: two samples of EMT's time 1", cells, 300, 0),
        ]:
            errors = self.mean(lambda seed: scores(x, n, stretch, seed))  # noqa: B023
            yield [name, x.shape[1], n, *errors, errors[1] / errors[0]]

    def cells(self) -> Rows:
        yield ["EMT", "mean shift", "Gaussian map", "rectified", "its spread over the cells'"]
        table = pd.read_csv(self.real / "emt/emt.csv")

        def scores(start: int, stop: int, seed: int) -> list[float]:
            (a, x), (b, y) = (
                split(table[table.samples == t].to_numpy()[:, 1:], seed) for t in (start, stop)
            )
            ours = self.train(a, b, seed).transport(x, steps=1)
            found = x + b.mean(axis=0) - a.mean(axis=0), gaussian_map(a, b)(x), ours
            return [
                *(rf.wasserstein(z, y) for z in found),
                (ours.var(0).sum() / y.var(0).sum()) ** 0.5,
            ]

        for start, stop in [(0, 2), (1, 3)]:
            yield [f"W2, time {start} to {stop}", *self.mean(lambda s: scores(start, stop, s))]  # noqa: B023

    def posteriors(self) -> Rows:
        yield ["two moons", "a linear Gaussian", "rectified"]

        def test(number: int, draw: Callable[[np.ndarray], np.ndarray]) -> float:
            folder = self.sbibm / f"num_observation_{number}"
            real = pd.read_csv(folder / "reference_posterior_samples.csv.bz2").to_numpy()
            samples = draw(pd.read_csv(folder / "observation.csv").to_numpy().repeat(len(real), 0))
            classifier = MLPClassifier((20, 20), max_iter=10_000, random_state=1)
            return accuracy(
                classifier, *((z - real.mean(0)) / real.std(0) for z in (real, samples))
            )

        def scores(seed: int) -> list[float]:
            generator = np.random.default_rng(seed)
            theta = generator.uniform(-1, 1, (10_000, 2))
            x = two_moons(theta, generator)
            flow, design = self.train(None, theta, seed, cond=x), np.c_[x, np.ones(len(x))]
            slopes = np.linalg.lstsq(design, theta)[0]
            noise = rf.Gaussian(0, np.cov((theta - design @ slopes).T)).sample(KEY, len(x)).x
            gaussian = test(seed + 1, lambda x: x @ slopes[:2] + slopes[2] + noise)
            ours = [
                test(k, lambda x: flow.sample(KEY, len(x), cond=x, steps=1)) for k in range(1, 11)
            ]
            return [gaussian, np.mean(ours)]

        yield ["classifier test", *self.mean(scores)]

    def run(self) -> None:
        for part in self.parts:
            rows = getattr(self, part)()
            write_table(self.out / f"{part}.md", next(rows), rows)


if __name__ == "__main__":
    tyro.cli(Study).run()
