"""Class-conditional Fashion-MNIST in one step, judged by a small classifier."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tyro
from flax import nnx
from matplotlib.figure import Figure
from recording import FASHION_MNIST, remembered, write_table

import rectified as rf
from rectified.data.images import read_idx
from rectified.devices import map_rows

ONE, FULL = {"steps": 1}, {"steps": 8, "solver": "rk4"}


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 16, (5, 5), 2, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), 2, rngs=rngs)
        self.hidden, self.output = nnx.Linear(1568, 64, rngs=rngs), nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The features and the logits."""
        h = nnx.relu(self.second(nnx.relu(self.first(images[..., None] / 128 - 0.6))))
        features = nnx.relu(self.hidden(h.reshape(len(h), -1)))
        return features, self.output(features)


def trained_classifier(images: np.ndarray, labels: np.ndarray, steps: int = 2500) -> Callable:
    graph, weights = nnx.split(Classifier(nnx.Rngs(0)))
    optimizer = optax.adam(optax.cosine_decay_schedule(4e-3, steps))

    @jax.jit
    def step(weights: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        def loss(weights: Any) -> jax.Array:
            logits = nnx.merge(graph, weights)(x)[1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        updates, state = optimizer.update(jax.grad(loss)(weights), state)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for rows in np.random.default_rng(0).integers(len(images), size=(steps, 128)):
        weights, state = step(weights, state, images[rows], labels[rows].astype(np.int32))
    return partial(map_rows, jax.jit(lambda x: nnx.merge(graph, weights)(x)))


def score(classify: Callable, images: np.ndarray, labels: np.ndarray, real: np.ndarray) -> list:
    """The Fréchet distance from `real`, squared as in FID, and the percentage recognised."""
    features, logits = classify(images.round().astype(np.uint8))
    distance = rf.frechet_distance(features, classify(real)[0]) ** 2
    return [float(distance), float(100 * np.mean(logits.argmax(axis=1) == labels))]


def main(folder: Path = FASHION_MNIST, out: Path = Path("runs/fashion")) -> None:
    """`folder` holds the IDX files. Finished runs are kept in `out`, and not repeated."""
    data, preset = rf.read(folder, labels="label"), partial(rf.preset, "fashion-mnist")
    reflowed = rf.reflow(None, data, out=out / "reflow", **preset())
    baseline = preset(coupling="independent", block_size=None, rounds=0)
    independent = rf.reflow(None, data, out=out / "independent", **baseline)
    first, guidance = rf.load(out / "reflow", 0), preset()["renewal"].guidance
    samplers = {
        "independent pairs, full solve": (independent, FULL),
        "independent pairs, one step": (independent, ONE),
        "first fit, full solve": (first, FULL),
        f"first fit, full solve, guidance {guidance}": (first.guided(guidance), FULL),
        "first fit, one step": (first, ONE),
        "after reflow, one step": (reflowed, ONE),
    }
    test, labels = (read_idx(next(folder.glob(f"t10k-{kind}*"))) for kind in ("images", "labels"))
    classify, key = trained_classifier(data.x, data.cond), jax.random.key(0)

    def rows() -> Iterator[list[Any]]:
        yield ["test images", *score(classify, test, labels, test), ""]
        yield ["training images", *score(classify, *data.sample(key, len(test)), test), ""]
        for name, (flow, solving) in samplers.items():
            draw = partial(flow.sample, key, len(test), cond=labels, **solving)
            scores = remembered(
                out / f"{name}.json", lambda draw=draw: score(classify, draw(), labels, test)
            )
            yield [name, *scores, sum(measured["seconds"] for measured in flow.metrics) / 60]

    header = ["samples", "Fréchet distance", "class recognised, %", "training, minutes"]
    write_table(out / "table.md", header, rows())
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    for ax, (name, (flow, solving)) in zip(
        figure.subplots(2, 3).flat, samplers.items(), strict=True
    ):
        images = flow.sample(key, 70, cond=np.arange(70) % 10, **solving)
        rf.viz.plot_images(images, columns=10, limits=(0, 255), ax=ax).set_title(name)
    figure.savefig(out / "samples.png", dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
