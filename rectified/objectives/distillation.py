"""Distillation (Liu, Gong and Liu 2023): train only where a fixed number of Euler steps look."""

from dataclasses import dataclass
from typing import Any

import jax

from rectified.flows.paths import per_point
from rectified.flows.times import Grid
from rectified.flows.velocity import evaluate
from rectified.objectives.flow_matching import FlowMatching


@dataclass(frozen=True)
class Distillation(FlowMatching):
    """Flow matching on a `Grid` of times. Between them the network means nothing: it is no ODE."""

    times: Grid = Grid(1)

    @property
    def steps(self) -> int:
        return self.times.steps

    @staticmethod
    def advance(
        model: Any, start: jax.Array, stop: jax.Array, x: jax.Array, cond: Any
    ) -> jax.Array:
        return x + per_point(stop - start, x) * evaluate(model, start, x, cond)
