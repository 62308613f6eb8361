"""Pairing and image training on whatever device JAX and PyTorch find; in small, on a CPU."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device

import jax
import numpy as np
import ot
import tyro
from ott.geometry.pointcloud import PointCloud
from ott.solvers import linear
from ott.tools.unreg import hungarian
from recording import best_seconds, write_table

import rectified as rf

Rows = Iterator[list[Any]]


def images(n: int) -> np.ndarray:
    """Blocky pictures of CIFAR-10's shape, with a few strong principal axes as real ones have."""
    generator = np.random.default_rng(0)
    coarse = generator.integers(192, size=(n, 4, 4, 3), dtype=np.uint8)
    return coarse.repeat(8, 1).repeat(8, 2) + generator.integers(
        64, size=(n, 32, 32, 3), dtype="u1"
    )


def pairing(small: bool) -> Rows:
    key, pair = jax.random.key(0), rf.pair
    solvers = {
        "exact, auction": partial(pair, key),
        "exact, Hungarian": partial(pair, key, matcher=rf.Exact("hungarian")),
        "Sinkhorn": partial(pair, key, matcher=rf.Sinkhorn()),
        "POT's emd": lambda x, y: ot.emd([], [], ot.dist(x, y), numItermax=10**9),
        "ott's Hungarian": jax.jit(lambda x, y: hungarian(PointCloud(x, y))[1].paired_indices),
        "ott's Sinkhorn": jax.jit(
            lambda x, y: linear.solve(PointCloud(x, y, epsilon=_epsilon(x, y))).f
        ),
    }
    yield ["n", *(f"{name}, ms" for name in solvers)]
    for n in (128, 1024) if small else (128, 1024, 4096):
        x, y = rf.Normal(3072).sample(key, n).x, images(n).reshape(n, -1) / np.float32(128)
        row: list[Any] = [n]
        for name, solve in solvers.items():
            if "Hungarian" in name and n > (1024 if small else 128):
                row.append("not run")  # it takes a dispatch for each of its n^2 small steps
                continue
            jax.block_until_ready(solve(x, y))
            row.append(1e3 * best_seconds(lambda: jax.block_until_ready(solve(x, y))))  # noqa: B023
        yield row


def _epsilon(x: jax.Array, y: jax.Array) -> jax.Array:
    """The one that `rf.Sinkhorn` uses."""
    return rf.Sinkhorn.epsilon * (2 * (x - x.mean(0)) @ (y - y.mean(0)).T).std()


def _ours(data: np.ndarray, width: int, batch: int, precision: str, matcher: Any) -> list[float]:
    """Images a second, and the share of the time spent waiting for pairs."""
    marks: list[tuple[float, int, float]] = []

    def mark(record: dict[str, Any]) -> None:
        marks.append((time.perf_counter(), record["step"], record["waiting"]))
        if marks[-1][0] - marks[0][0] > 10:
            raise TimeoutError

    model = rf.UNet(data.shape[1:], width=width, precision=precision)
    coupling, preset = rf.Minibatch(None, data, matcher=matcher), rf.preset("cifar10")
    options = {name: preset[name] for name in ("learning_rate", "ema", "clip")}
    with suppress(TimeoutError):
        rf.fit(model, coupling, steps=10**6, batch_size=batch, callback=mark, **options)
    seconds, steps, waiting = np.transpose(marks)
    return [batch * np.ptp(steps) / np.ptp(seconds), 100 * waiting[1:].mean()]


def _torchcfm(data: np.ndarray, width: int, batch: int, precision: str) -> float:
    """Its CIFAR-10 recipe: POT on each batch, Adam, clipping and a moving average."""
    import torch
    from torchcfm import ExactOptimalTransportConditionalFlowMatcher
    from torchcfm.models.unet.unet import UNetModelWrapper

    device = "cuda" if torch.cuda.is_available() else "cpu"
    heads = {"num_heads": 4, "num_head_channels": 64, "attention_resolutions": "16"}
    model = UNetModelWrapper((3, 32, 32), width, 2, [1, 2, 2, 2], dropout=0.1, **heads).to(device)
    weights, matcher = [*model.parameters()], ExactOptimalTransportConditionalFlowMatcher()
    optimizer, average = torch.optim.Adam(weights, 2e-4), [w.detach().clone() for w in weights]
    marks: list[float] = []
    while len(marks) < 4 or marks[-1] - marks[2] < 10:
        x1 = torch.from_numpy(data[np.random.randint(len(data), size=batch)]).to(device)
        x1 = x1.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        t, x, wanted = matcher.sample_location_and_conditional_flow(torch.randn_like(x1), x1)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = torch.mean((model(t, x) - wanted) ** 2)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        torch._foreach_lerp_(average, [w.detach() for w in weights], 1e-4)
        loss.item()
        marks.append(time.perf_counter())
    return batch * (len(marks) - 3) / (marks[-1] - marks[2])


def training(small: bool) -> Rows:
    yield ["precision", "pairs", "images a second", "waiting, %", "torchcfm", "ratio"]
    task = (images(4096), 32, 8) if small else (images(50_000), 128, 128)
    for precision in ("float32", "bfloat16"):
        ours, theirs = _ours(*task, precision, rf.Exact()), _torchcfm(*task, precision)
        yield [precision, "exact", *ours, theirs, ours[0] / theirs]
    yield [precision, "independent", *_ours(*task, precision, rf.Independent()), "", ""]


def main(out: Path = Path("runs/accelerator")) -> None:
    print(f"On {jax.device_count()} of {jax.devices()[0].device_kind}")
    for part in (pairing, training):
        rows = part(small=jax.default_backend() == "cpu")
        write_table(out / f"{part.__name__}.md", next(rows), rows)


if __name__ == "__main__":
    tyro.cli(main)
