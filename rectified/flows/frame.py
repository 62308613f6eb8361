"""The coordinates that a network trains in, and the way back to the user's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rectified.devices import Array, namespace
from rectified.flows.paths import per_point
from rectified.flows.velocity import Velocity, evaluate


class Scaling(NamedTuple):
    """A shift and one scale for all features. Scaling them apart would change the Monge map."""

    mean: Array = np.float32(0)
    scale: Array = np.float32(1)

    @classmethod
    def of(cls, x: np.ndarray) -> "Scaling":
        """What gives `x` mean zero and a mean variance of one. It is float64 if `x` needs that."""
        dtype, mean = np.promote_types(x.dtype, np.float32), x.mean(axis=0, dtype=np.float64)
        scale = np.sqrt(np.mean(np.square(x - mean))) or 1
        return cls(mean.astype(dtype), np.asarray(scale, dtype))

    def inward(self, x: Array) -> Array:
        return ((x - self.mean) / self.scale).astype(np.float32, copy=False)

    def outward(self, z: Array) -> Array:
        return z * namespace(z).asarray(self.scale) + self.mean


class Frame(NamedTuple):
    """A scaling for each end of a flow.

    A straight path in the frame is a straight path outside it. It is walked at another pace,
    though, when the two scales differ: `outer_time` converts.
    """

    source: Scaling = Scaling()
    target: Scaling = Scaling()

    def outer_time(self, inner: Array) -> Array:
        """The user's time at the frame's time `inner`."""
        weight = inner * self.source.scale
        return weight / (weight + (1 - inner) * self.target.scale)

    def inner_time(self, outer: Array) -> Array:
        """The frame's time at the user's time `outer`."""
        return Frame(self.target, self.source).outer_time(outer)

    def at(self, outer: Array) -> Scaling:
        """The scaling part of the way along."""
        return jax.tree.map(lambda a, b: (1 - outer) * a + outer * b, self.source, self.target)


@jax.jit
def outer_velocity(inner: Velocity, frame: Frame, t: Array, x: Array, cond: Any = None) -> Array:
    """The velocity in the user's coordinates, from the velocity `inner` in the frame."""
    (source, target), t = frame, jnp.broadcast_to(t, x.shape[:1])
    here = frame.at(per_point(t, x))
    z = (x - here.mean) / here.scale
    drift = target.mean - source.mean + (target.scale - source.scale) * z
    pace = source.scale / here.scale * target.scale
    return drift + pace * evaluate(inner, frame.inner_time(t), z, cond)
