"""Where along its path each pair is trained. Any function `(key, n) -> t` will do."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rectified import keys
from rectified.devices import Array
from rectified.errors import InputError
from rectified.keys import Key

TimeSampler = Callable[[Key, int], Array]


@dataclass(frozen=True)
class Uniform:
    """Uniform on [0, 1], except for a share `at_start` at exactly 0, where one Euler step looks."""

    at_start: float = 0.0

    def __call__(self, key: Key, n: int) -> np.ndarray:
        t = keys.generator(key).random(n)
        return np.maximum(t - self.at_start, 0) / (1 - self.at_start)


@dataclass(frozen=True)
class LogitNormal:
    """The sigmoid of a normal: mostly the middle, where crossing paths are hardest to resolve."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, key: Key, n: int) -> np.ndarray:
        return 1 / (1 + np.exp(-keys.generator(key).normal(self.mean, self.std, n)))


@dataclass(frozen=True)
class UShaped:
    """Density `cosh(steepness * (2t - 1))`: mostly the ends, where reflow is hardest."""

    steepness: float = 2.0

    def __call__(self, key: Key, n: int) -> np.ndarray:
        level = keys.generator(key).uniform(-1, 1, n) * np.sinh(self.steepness)
        return (1 + np.arcsinh(level) / self.steepness) / 2


@dataclass(frozen=True)
class Grid:
    """Only the times at which `steps` Euler steps look. Training on it distils the flow."""

    steps: int = 1

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"a flow cannot be distilled to {self.steps} steps")

    def __call__(self, key: Key, n: int) -> np.ndarray:
        return keys.generator(key).integers(self.steps, size=n) / self.steps
