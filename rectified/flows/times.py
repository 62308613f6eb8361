"""Where along its path each pair is trained. Any function `(key, n) -> t` will do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rectified import keys
from rectified.devices import Array, call_on_host, is_traced, namespace
from rectified.errors import InputError
from rectified.keys import Key
from rectified.shapes import require_shape

TimeSampler = Callable[[Key, int], Array]


def draw_times(sampler: TimeSampler, key: jax.Array, n: int) -> jax.Array:
    """`sampler(key, n)` in traced code. One that is written in NumPy runs on the host."""
    try:
        t = sampler(key, n)
    except (jax.errors.JAXTypeError, TypeError):
        t = np.empty(0)
    if not is_traced(t):  # as a constant, it would be the same in every step
        like = jax.ShapeDtypeStruct((n,), np.float32)
        t = call_on_host(lambda words: sampler(words, n), like, jax.random.key_data(key))
    require_shape(t, (n,), "the times")
    return jax.numpy.asarray(t, np.float32)


def _uniform(key: Key, n: int) -> Any:
    if is_traced(key):
        return jax.random.uniform(keys.as_key(key), (n,))
    return keys.generator(key).random(n)


@jax.tree_util.register_dataclass  # so that reflow rounds reuse the first fit's compiled step
@dataclass(frozen=True)
class Uniform:
    """Uniform on [0, 1], except for a share `at_start` at exactly 0, where one Euler step looks."""

    at_start: float = 0.0

    def __call__(self, key: Key, n: int) -> Array:
        return (_uniform(key, n) - self.at_start).clip(min=0) / (1 - self.at_start)


@dataclass(frozen=True)
class LogitNormal:
    """The sigmoid of a normal: mostly the middle, where crossing paths are hardest to resolve."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, key: Key, n: int) -> Array:
        z: Any
        if is_traced(key):
            z = jax.random.normal(keys.as_key(key), (n,))
        else:
            z = keys.generator(key).normal(size=n)
        return 1 / (1 + namespace(z).exp(-self.mean - self.std * z))


@dataclass(frozen=True)
class UShaped:
    """Density `cosh(steepness * (2t - 1))`: mostly the ends, where reflow is hardest."""

    steepness: float = 2.0

    def __call__(self, key: Key, n: int) -> Array:
        level = (2 * _uniform(key, n) - 1) * np.sinh(self.steepness)
        return (1 + namespace(level).arcsinh(level) / self.steepness) / 2


@dataclass(frozen=True)
class Grid:
    """Only the times at which `steps` Euler steps look. Training on it distils the flow."""

    steps: int = 1

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"a flow cannot be distilled to {self.steps} steps")

    def __call__(self, key: Key, n: int) -> Array:
        return _uniform(key, n) * self.steps // 1 / self.steps
