"""Run by test_devices.py, since JAX fixes its devices and processes at start-up."""

import shutil
import sys

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec

import rectified as rf
from rectified.couplings import renewal
from rectified.devices import data_mesh, split_rows
from rectified.runs import progress

key, out, results = jax.random.key(0), sys.argv[1], {}
x, y = np.random.default_rng(0).normal(size=(2, 4096, 2)).astype(np.float32)
renewal.SHARD_ELEMENTS, progress.CHECKPOINT_SECONDS = 1024, 0


def partners(a, b):
    return rf.pair(key, a, b)[0].x1


class Counted(rf.Minibatch):
    solved = 0

    def blocks(self, seed, numbers):
        self.solved += len(numbers)
        return super().blocks(seed, numbers)


if jax.process_count() == 1:
    rows = PartitionSpec("data")
    per_shard = jax.shard_map(partners, mesh=data_mesh(), in_specs=rows, out_specs=rows)
    results["per_shard"] = jax.jit(per_shard)(x, y)
    results["whole"] = jax.jit(partners)(*jax.device_put((x, y), split_rows(4096)))
results["sinkhorn"] = (
    rf.Minibatch(x, y, matcher=rf.Sinkhorn(), block_size=64).blocks(0, range(4))[0].x1
)

# Dropout, a batch that divides among no number of devices, and SGD, which magnifies no rounding.
images = Counted(None, y.reshape(-1, 4, 4), cond=np.arange(512) % 2, block_size=64)
model = rf.Transformer((4, 4), width=8, depth=1, patch=2, dropout=0.1, cond=np.arange(2))
for shard_state in (False, True)[: jax.device_count()]:
    images.solved, options = 0, {"batch_size": 13, "optimizer": optax.sgd(0.1, momentum=0.5)}
    trained = rf.fit(model, images, steps=196, shard_state=shard_state, **options).model
    weights = jax.tree.leaves(nnx.state(trained, nnx.Param))
    results[f"weights {shard_state}"] = np.hstack([np.ravel(leaf) for leaf in weights])


def stop(record):
    if (record["round"], record.get("step")) == (1, 150):
        raise KeyError("in the first process alone")


settings = {"model": rf.MLP(2, width=8, depth=1), "renewal": rf.Renewal(1001, block_size=128)}
settings |= {"steps": 150, "rounds": 2, "out": out, "shard_state": True}
try:
    rf.reflow(x, y**2, callback=stop, **settings)
except (KeyError, rf.RunError):
    if jax.process_count() == 1:
        shutil.copytree(out, f"{out}-stopped")
    results["carried"] = rf.reflow(x, y**2, **settings).transport(x[:99])
np.savez(f"{out}-{jax.process_index()}.npz", x=x, y=y, solved=images.solved, **results)
