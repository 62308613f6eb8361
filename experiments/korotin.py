"""The Mix3-to-Mix10 problems of Korotin et al. (2021), whose Monge maps are known.

The weights are the authors' `{D}_v1.pt` and `{D}_v2.pt`, from
github.com/iamalexkorotin/Wasserstein2Benchmark (MIT licence). Reading them needs PyTorch.
"""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from rectified.devices import map_rows


def _convex_potential(weights: dict[str, np.ndarray], x: jax.Array) -> jax.Array:
    def quadratic(layer: int) -> jax.Array:
        q, w, b = (
            weights[f"quadratic_layers.{layer}.{name}"]
            for name in ("quadratic_decomposed", "weight", "bias")
        )
        return (x @ q[:, 0]) ** 2 + x @ w.T + b

    h = quadratic(0)
    for layer in (1, 2):
        h = jax.nn.celu(h @ weights[f"convex_layers.{layer - 1}.weight"].T + quadratic(layer))
    return (h @ weights["final_layer.weight"].T).sum() + 0.005 * jnp.square(x).sum()


class Problem:
    """Three Gaussians in `d` dimensions, and their image under the gradient of a convex network."""

    def __init__(self, folder: Path, d: int) -> None:
        import torch

        files = [torch.load(folder / f"{d}_v{k}.pt", "cpu", weights_only=True) for k in (1, 2)]
        networks = [{name: value.numpy() for name, value in file.items()} for file in files]
        self._gradient = jax.jit(jax.grad(lambda x: sum(_convex_potential(w, x) for w in networks)))

        state = np.random.RandomState(0)
        centres = np.stack([state.choice(3, 3, replace=False) - 1.0 for _ in range(d)], axis=1)
        factors = state.normal(size=(3, d, d))
        factors *= 0.4 / np.linalg.norm(factors, axis=2, keepdims=True)
        size = np.sqrt(np.mean(centres**2) + 0.16)
        self.centres, self.factors = centres / size, factors / size

        raw = map_rows(self._gradient, self.source(2**14, seed=1000))
        self._shift, self._scale = -raw.mean(axis=0), raw.var(axis=0).mean() ** -0.5

    def source(self, n: int, seed: int) -> np.ndarray:
        generator = np.random.default_rng(seed)
        modes = generator.integers(3, size=n)
        x = generator.standard_normal((n, self.centres.shape[1]), np.float32)
        for mode in range(3):
            x[modes == mode] = x[modes == mode] @ self.factors[mode].T + self.centres[mode]
        return x

    def monge_map(self, x: np.ndarray) -> np.ndarray:
        return self._scale * (np.asarray(map_rows(self._gradient, x)) + self._shift)

    def training_data(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Independent draws from the two ends: no point is the image of another."""
        return self.source(n, seed=1), self.monge_map(self.source(n, seed=2))

    def error(self, transport: Callable[[np.ndarray], np.ndarray], n: int = 2**14) -> float:
        """L2-UVP in percent, on fresh points."""
        x = self.source(n, seed=3)
        y = self.monge_map(x)
        return float(100 * np.square(transport(x) - y).sum(axis=1).mean() / y.var(axis=0).sum())
