"""The straight flow between two Gaussians, which a network then only has to correct."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


class GaussianStart(nnx.Module):
    """The velocity of `x -> m1 + A (x - m0)`, where `A` multiplies by `rates` along `basis`.

    Each mean is an intercept followed by a row for each feature of the conditions.
    """

    def __init__(self, m0: Any, m1: Any, basis: Any, inverse: Any, rates: Any) -> None:
        self.m0, self.m1, self.basis, self.inverse, self.rates = (
            nnx.Variable(jax.device_put(np.asarray(part, np.float32)))
            for part in (m0, m1, basis, inverse, rates)
        )

    @classmethod
    def blank(cls, d: int, features: int) -> "GaussianStart":
        """One of the right shapes, to load a stored one into."""
        means, identity = np.zeros((2, 1 + features, d)), np.eye(d)
        return cls(means[0], means[1], identity, identity, np.ones(d))

    def __call__(self, t: jax.Array, x: jax.Array, features: list[jax.Array]) -> jax.Array:
        t, growth = t[:, None], self.rates[...] - 1
        with jax.default_matmul_precision("highest"):
            m0, m1 = (
                mean[0] + (jnp.hstack(features) @ mean[1:] if features else 0)
                for mean in (self.m0[...], self.m1[...])
            )
            along = (x - m0 - t * (m1 - m0)) @ self.inverse[...].T
            return m1 - m0 + (along * growth / (1 + t * growth)) @ self.basis[...].T
