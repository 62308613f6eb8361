"""Random keys for work on the host, which must not queue behind the training step."""

import jax
import numpy as np

Key = jax.Array | np.ndarray  # a typed JAX key, or the raw uint32 pair that JAX accepts for one


def derive(*path: int) -> np.ndarray:
    """A raw key that depends on `path` alone: a seed, then any counters."""
    return np.random.SeedSequence([len(path), *path]).generate_state(2)


def _words(key: Key) -> np.ndarray:
    return np.asarray(jax.random.key_data(key) if isinstance(key, jax.Array) else key)


def split(key: Key, count: int = 2) -> np.ndarray:
    """`count` independent raw keys."""
    return np.random.SeedSequence(_words(key)).generate_state(2 * count).reshape(count, 2)


def generator(key: Key) -> np.random.Generator:
    """A NumPy generator seeded by `key`."""
    return np.random.default_rng(_words(key))
