"""Real clouds for the benchmarks of exact transport. The solver was tuned on none of them.

The photographs come with scikit-learn. The cells are read from a folder that holds:

- `embryoid-body/cells.npy` and `times.npy`: Moon et al. 2019 in five principal components, from
  github.com/BasisResearch/wasserstein-residuals, `data/RNA_PCA_5`.
- `cite-seq/day-2.npy`, `day-3.npy`, `day-4.npy` and `day-7.npy`: the Open Problems competition in
  fifty, from github.com/ngushchin/LightSB, `data/full_cite_pcas_50_day_*.npy`.
"""

from functools import cache
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images

Clouds = tuple[np.ndarray, np.ndarray]


def cells(folder: Path, n: int, m: int, d: int, seed: int = 0) -> Clouds:
    """`n` earlier and `m` later cells: embryoid body up to five dimensions, and else CITE-seq."""
    if d <= 5:
        times = np.load(folder / "embryoid-body" / "times.npy")
        in_time = np.load(folder / "embryoid-body" / "cells.npy")[times.argsort(kind="stable")]
    else:
        in_time = np.vstack([np.load(folder / "cite-seq" / f"day-{k}.npy") for k in (2, 3, 4, 7)])
    earlier, later = np.split(in_time[:, :d].astype(float), [len(in_time) * 3 // 5])
    generator = np.random.default_rng([seed, n, d])
    return generator.choice(earlier, n, replace=False), generator.choice(later, m, replace=False)


@cache
def _colours() -> list[np.ndarray]:
    return [image.reshape(-1, 3).astype(float) for image in load_sample_images().images]


def pixels(n: int, seed: int = 0, *, distinct: bool = False) -> Clouds:
    """The colours of `n` of the 273,280 pixels of a temple, and of a flower.

    More than that are drawn with replacement. So are `distinct` ones, which are then spread evenly
    over their 8-bit bins.
    """
    generator = np.random.default_rng([seed, n])
    x, y = (
        generator.choice(colours, n, replace=distinct or n > len(colours)) for colours in _colours()
    )
    return (x + generator.random(x.shape), y + generator.random(y.shape)) if distinct else (x, y)
