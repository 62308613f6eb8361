"""A multilayer perceptron as a velocity field."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rectified.errors import InputError
from rectified.nets.conditioning import condition_features, encodings_of
from rectified.nets.layers import dense
from rectified.nets.start import GaussianStart

TIME_FEATURES = 5

hidden_layer = partial(dense, gain=1.5, bias=0.3)


def time_features(t: jax.Array) -> jax.Array:
    """Chebyshev polynomials on [0, 1], shape `(n, TIME_FEATURES)`."""
    features = [2 * t - 1, 2 * (2 * t - 1) ** 2 - 1]
    while len(features) < TIME_FEATURES:
        features.append(2 * features[0] * features[-1] - features[-2])
    return jnp.stack(features, axis=1)


class MLP(nnx.Module):
    """`depth` hidden layers of `width` SiLU units, on flattened points.

    Args:
        shape: Of one point.
        width: By default 128, or 256 from 16 dimensions on.
        depth: The number of hidden layers; by default 3.
        cond: The training conditions, from which it learns what classes and scales to expect.
        seed: For the initial weights.
    """

    _DEPTH = 3

    def __init__(
        self,
        shape: int | tuple[int, ...],
        *,
        width: int | None = None,
        depth: int | None = None,
        cond: Any = None,
        seed: int = 0,
    ) -> None:
        d = int(np.prod(shape))
        self.width = self._default_width(d) if width is None else width
        self.depth = self._DEPTH if depth is None else depth
        if min(self.width, self.depth) < 1:
            raise InputError("a network's width and depth must be at least 1")
        self.encodings = nnx.static(encodings_of(cond))
        inputs = d + 1 + sum(encoding.size for encoding in self.encodings)
        # A rate for each feature, so that points wider than the network can still be denoised.
        self.stretch = dense(TIME_FEATURES, d)
        self._build(inputs, d, np.random.default_rng(seed))
        self.start: GaussianStart | None = nnx.data(None)

    @property
    def is_untrained(self) -> bool:
        """Whether the velocity is still zero everywhere."""
        return self.start is None and not np.asarray(self.output.kernel[...]).any()

    @staticmethod
    def _default_width(d: int) -> int:
        return 128 if d < 16 else 256

    def _build(self, inputs: int, d: int, generator: np.random.Generator) -> None:
        sizes = [inputs, *[self.width] * (self.depth - 1)]
        self.hidden = nnx.List([hidden_layer(size, self.width, generator) for size in sizes])
        self.output = dense(self.width, d)

    def _inputs(self, t: jax.Array, flat: jax.Array, cond: Any) -> jax.Array:
        return jnp.hstack([flat, 4 * t[:, None] - 2, *condition_features(self.encodings, cond)])

    def _field(self, t: jax.Array, flat: jax.Array, cond: Any) -> jax.Array:
        h = self._inputs(t, flat, cond)
        for layer in self.hidden:
            h = jax.nn.silu(layer(h))
        return self.output(h)

    def __call__(self, t: jax.Array, x: jax.Array, cond: Any = None) -> jax.Array:
        flat = x.reshape(len(x), -1)
        velocity = self._field(t, flat, cond) + self.stretch(time_features(t)) * flat
        if self.start is not None:
            velocity += self.start(t, flat, condition_features(self.encodings, cond))
        return velocity.reshape(x.shape)
