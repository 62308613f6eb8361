"""How a network is fitted to pairs."""

from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import numpy as np
import optax

from rectified.errors import InputError
from rectified.flows.paths import Path, linear
from rectified.flows.times import TimeSampler, Uniform
from rectified.training.losses import Loss, squared_loss
from rectified.training.soap import soap

_WARMUP = 0.02


@dataclass(frozen=True)
class Recipe:
    """The options that `fit` and `reflow` take as keywords.

    Attributes:
        steps: Optimiser steps.
        batch_size: Pairs in a step, over all devices together.
        reuse: How many steps each pair serves in. Above 1, large blocks cost less.
        optimizer: `"adam"`, or any optax optimiser, which then brings its own learning rate.
        learning_rate: The peak of a short warm-up and a linear decay to zero.
        loss: `(predicted, wanted) -> values`, whose mean is minimised.
        times: `(key, n) -> t`.
        path: `(t, x0, x1) -> x_t`.
        ema: The decay of the weights' moving average, reached after a warm-up.
        clip: The largest global norm of a gradient.
        accumulate: In how many parts a batch's gradient is computed, which saves memory.
        shard_state: Share the weights and the optimiser's state among the devices.
    """

    steps: int = 4000
    batch_size: int = 256
    reuse: int = 1
    optimizer: Literal["adam", "soap"] | optax.GradientTransformation = "adam"
    learning_rate: float | None = None
    loss: Loss = squared_loss
    times: TimeSampler = Uniform()
    path: Path = linear
    ema: float = 0.999
    clip: float | None = None
    accumulate: int = field(default=1, compare=False)  # these two may change when a run resumes
    shard_state: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "reuse", "accumulate"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}")
        if not 0 <= self.ema < 1:
            raise InputError(f"ema must lie in [0, 1), not {self.ema}")
        if not isinstance(self.optimizer, str) and self.learning_rate is not None:
            raise InputError("learning_rate has no effect on your own optimizer: set it there")
        for name in ("learning_rate", "clip"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name} must be positive, not {value}")
        self.transformation  # noqa: B018 (refuses an unknown name)

    @property
    def transformation(self) -> optax.GradientTransformation:
        """The optimiser, whose updates `rates` then scales."""
        return _built_in(self.optimizer) if isinstance(self.optimizer, str) else self.optimizer

    def rates(self, start: int, count: int) -> np.ndarray:
        """The factor on each step's update. It is data, so a new schedule compiles nothing."""
        if not isinstance(self.optimizer, str):
            return np.ones(count, np.float32)
        progress = (np.arange(start, start + count) + 0.5) / self.steps
        shape = np.minimum(progress / _WARMUP, (1 - progress) / (1 - _WARMUP))
        return ((self.learning_rate or 3e-3) * shape).astype(np.float32)


@cache  # one object, so that `jit` knows it again
def _built_in(name: str) -> optax.GradientTransformation:
    if name == "adam":
        return optax.adam(1.0, b2=0.99)
    if name == "soap":
        return soap()
    raise InputError(f"optimizer must be 'adam', 'soap' or an optax optimiser, not {name!r}")
