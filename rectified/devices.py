"""Where arrays live: the data mesh, the host, and the passage between them."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from operator import itemgetter
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from threadpoolctl import threadpool_limits

Array = Any  # NumPy or JAX
T = TypeVar("T")

_CHUNK_ROWS = 2048
_CHUNK_ELEMENTS = 1 << 19


@cache
def data_mesh() -> Mesh:
    """All devices on one axis, `data`. It is an Auto axis, as ott and diffrax need."""
    return jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))


def replicated() -> NamedSharding:
    """A full copy on every device."""
    return NamedSharding(data_mesh(), PartitionSpec())


def split_rows(rows: int, axis: int = 0) -> NamedSharding:
    """Share `axis` among the devices, or replicate it if its `rows` do not divide evenly."""
    spec = PartitionSpec(*[None] * axis, "data")
    return replicated() if rows % jax.device_count() else NamedSharding(data_mesh(), spec)


def host_cores() -> int:
    """How many blocks to solve at once: one per core that this process may use, up to eight."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


def ahead(function: Callable[[Any], T], items: Iterable[Any], workers: int) -> Generator[T]:
    """`map`, with `workers` threads running ahead of the consumer."""
    pool, pending = ThreadPoolExecutor(workers), deque[Future[T]]()
    # The threads already fill the cores, so more of them inside BLAS would only spin.
    with threadpool_limits(1, "blas") if workers > 1 else nullcontext():
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap`, `grad` or the like."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(x: Any) -> Array:
    """`x` itself if JAX holds it, and otherwise a NumPy array."""
    return x if isinstance(x, jax.Array) else np.asarray(x)


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if JAX holds any leaf, and otherwise `numpy`, which keeps float64."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def call_on_host(function: Callable[[Any], Any], results: Any, arguments: Any) -> Any:
    """Call a NumPy function from traced code. `results` gives the shapes and dtypes it returns."""
    arguments = jax.lax.stop_gradient(arguments)

    def returning(arguments: Any) -> Any:
        values = function(jax.tree.map(np.asarray, arguments))
        return jax.tree.map(lambda value, like: np.asarray(value, like.dtype), values, results)

    def in_place(_: Any, buffers: Any, arguments: Any) -> None:
        jax.tree.map(np.copyto, jax.tree.map(np.asarray, buffers), returning(arguments))

    if jax.default_backend() == "cpu":  # pure_callback deadlocks under shard_map there
        return buffer_callback(in_place, results, vmap_method="sequential")(arguments)
    return jax.pure_callback(returning, results, arguments, vmap_method="sequential")


def map_rows(function: Callable[[Any], Any], rows: Any) -> Any:
    """Apply a row-wise function to a tree of arrays in bounded memory, over all devices.

    Chunks have one shape, so `function` compiles once. The results are NumPy arrays if the first
    leaf of `rows` is one.
    """
    if is_traced(rows):
        return function(rows)
    first = jax.tree.leaves(rows)[0]
    n = len(first)
    per_device = np.clip(_CHUNK_ELEMENTS // math.prod(first.shape[1:]), 1, _CHUNK_ROWS)
    size, parts = min(n, jax.device_count() * int(per_device)), []

    def collected(part: Any) -> Any:
        return part if isinstance(first, jax.Array) or is_traced(part) else jax.device_get(part)

    if size == n:
        return collected(function(jax.device_put(rows, split_rows(n))))
    rows = jax.tree.map(np.asarray, rows)
    for start in range(0, n, size):
        chunk = jax.tree.map(itemgetter(np.arange(start, start + size).clip(max=n - 1)), rows)
        parts.append(function(jax.device_put(chunk, split_rows(size))))
        if len(parts) > 1:  # one behind, so that the devices are never idle
            parts[-2] = collected(parts[-2])
    parts[-1] = collected(parts[-1])
    return jax.tree.map(lambda *pieces: namespace(pieces).concatenate(pieces)[:n], *parts)
