"""Run by test_devices.py, since JAX fixes its number of devices at start-up."""

import sys

import jax
import numpy as np
from jax.sharding import PartitionSpec

import rectified as rf
from rectified.devices import data_mesh, split_rows

key, results = jax.random.key(0), {}
x, y = np.random.default_rng(0).normal(size=(2, 4096, 2)).astype(np.float32)


def partners(a, b):
    return rf.pair(key, a, b)[0].x1


rows = PartitionSpec("data")
per_shard = jax.shard_map(partners, mesh=data_mesh(), in_specs=rows, out_specs=rows)
results["per_shard"] = jax.jit(per_shard)(x, y)
results["whole"] = jax.jit(partners)(*jax.device_put((x, y), split_rows(4096)))
results["sinkhorn"] = (
    rf.Minibatch(x, y, matcher=rf.Sinkhorn(), block_size=64).blocks(0, range(4))[0].x1
)
model, renewal = rf.MLP(2, width=8, depth=1), rf.Renewal(pairs=1001)
flow = rf.reflow(x, y**2, model=model, steps=50, rounds=1, renewal=renewal, out=sys.argv[1])
results["carried"] = flow.transport(x[:99])
np.savez(sys.argv[1] + ".npz", x=x, y=y, **results)
