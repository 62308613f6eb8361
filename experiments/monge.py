"""Korotin et al.'s Wasserstein-2 benchmark: how close the `monge` preset comes to the true map."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import tyro
from korotin import Problem
from matplotlib.figure import Figure
from recording import remembered, write_table

import rectified as rf

TRAINING_POINTS = 1_000_000
ABLATION_DIMENSION = 16
# Each changes one thing in a shortened preset, so that they fit in a few minutes together.
SHORT = {"steps": 2500, "block_size": 2048, "reuse": 5, "pairs": 50_000, "rounds": 0}
ABLATIONS: dict[str, dict[str, Any]] = {
    "shortened preset": {},
    "independent pairs": {"coupling": "independent"},
    "Sinkhorn pairs": {"coupling": "sinkhorn"},
    "blocks of 256": {"block_size": 256},
    "blocks of 8,192": {"block_size": 8192},
    "MLP field": {"network": "mlp", "width": 192},
    "Adam": {"optimizer": "adam"},
}


@dataclass(frozen=True)
class Benchmark:
    """Finished runs are kept in `out`, and not repeated."""

    folder: tyro.conf.Positional[Path]
    """Holds the benchmark's original files, 2_v1.pt to 128_v2.pt."""
    out: Path = Path("runs/monge")
    dimensions: tuple[int, ...] = (2, 4, 8, 16, 32, 64, 128)
    peer_dimensions: tuple[int, ...] = (16, 64)
    """Where ott's ExpectileNeuralDual gets as long as our run took."""
    ablations: bool = True

    def ours(self, d: int, name: str = "monge", **changes: Any) -> list[dict[str, float]]:
        """For each round: the seconds so far, and L2-UVP by a full solve and by one step."""

        def compute() -> list[dict[str, float]]:
            problem, run = _problem(self.folder, d), self.out / f"{d} {name}"
            data, settings = problem.training_data(TRAINING_POINTS), rf.preset("monge", **changes)
            metrics = rf.reflow(*data, out=run, **settings).metrics
            flows = [rf.load(run, measured["round"]) for measured in metrics]
            return [
                {
                    "seconds": sum(measured["seconds"] for measured in flow.metrics),
                    "full": problem.error(partial(flow.transport, steps=16, solver="rk4")),
                    "one": problem.error(partial(flow.transport, steps=1)),
                }
                for flow in flows
            ]

        return remembered(self.out / f"{d} {name} {changes.get('rounds', '')}.json", compute)

    def peer(self, d: int) -> dict[str, float]:
        seconds = self.ours(d)[-1]["seconds"]
        return remembered(
            self.out / f"{d} ott.json", lambda: _ott(_problem(self.folder, d), seconds)
        )

    def by_dimension(self) -> Iterator[list[Any]]:
        for d in self.dimensions:
            last, peer = self.ours(d)[-1], self.peer(d) if d in self.peer_dimensions else {}
            ours = [last["full"], last["one"], last["seconds"]]
            yield [d, *ours, peer.get("error", ""), peer.get("seconds", "")]

    def by_ablation(self) -> Iterator[list[Any]]:
        for name, changes in ABLATIONS.items():
            last = self.ours(ABLATION_DIMENSION, name, **SHORT | changes)[-1]
            yield [name, last["full"], last["one"], last["seconds"]]

    def run(self) -> None:
        errors = ["L2-UVP %, full solve", "one step", "seconds"]
        table = list(self.by_dimension())
        write_table(self.out / "dimensions.md", ["D", *errors, "ott, L2-UVP %", "seconds"], table)
        figure = Figure(figsize=(9, 3.5), layout="constrained")
        left, right = figure.subplots(1, 2)
        for column, label in [(1, "full solve"), (2, "one step"), (4, "ott, same time")]:
            points = [(row[0], row[column]) for row in table if row[column] != ""]
            left.loglog(*zip(*points, strict=True), "o-", label=label)
        left.set(xlabel="dimension", ylabel="L2-UVP (%)")
        left.set_xticks(self.dimensions, map(str, self.dimensions))
        left.tick_params(axis="x", which="minor", bottom=False)
        left.legend(frameon=False)
        if self.ablations:
            write_table(self.out / "ablations.md", ["change", *errors], self.by_ablation())
            rounds = self.ours(ABLATION_DIMENSION, rounds=6)
            rows = ([k, r["full"], r["one"], r["seconds"]] for k, r in enumerate(rounds))
            write_table(self.out / "rounds.md", ["round", *errors], rows)
            for name in ("full", "one"):
                right.semilogy([r[name] for r in rounds], "o-")
            right.set(xlabel=f"round, at D = {ABLATION_DIMENSION}")
        figure.savefig(self.out / "errors.png", dpi=130)


_problem = cache(Problem)


def _ott(problem: Problem, seconds: float) -> dict[str, float]:
    """ott's networks, annealed over the time given. These settings beat its defaults here."""
    from ott.neural.methods.expectile_neural_dual import ExpectileNeuralDual

    source, target = problem.training_data(TRAINING_POINTS)
    generator = np.random.default_rng(0)

    def batches(x: np.ndarray) -> Iterator[Any]:
        while True:
            yield jnp.asarray(x[generator.integers(len(x), size=1024)])

    def solver(iterations: int) -> Any:
        adam = optax.adam(optax.cosine_decay_schedule(1e-3, iterations, 1e-2), b1=0.9, b2=0.99)
        settings = {
            "num_train_iters": iterations,
            "valid_freq": iterations,
            "expectile_loss_coef": 0.3,
        }
        return ExpectileNeuralDual(source.shape[1], optimizer_f=adam, optimizer_g=adam, **settings)

    def train(dual: Any) -> tuple[Any, float]:
        began = time.perf_counter()
        potentials = dual(*map(batches, [source, target] * 2))
        potentials.transport(source[:2]).block_until_ready()
        return potentials, time.perf_counter() - began

    probe = solver(100)
    train(probe)  # compiles
    potentials, spent = train(solver(round(seconds * 100 / train(probe)[1])))
    return {"error": problem.error(potentials.transport), "seconds": spent}


if __name__ == "__main__":
    tyro.cli(Benchmark).run()
