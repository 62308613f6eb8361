"""Losses between a predicted velocity and the path's. optax's regression losses fit too."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Loss = Callable[[jax.Array, jax.Array], jax.Array]
"""`(predicted, wanted) -> values` of any shape, whose mean is minimised."""


def squared_loss(predicted: jax.Array, wanted: jax.Array) -> jax.Array:
    """Its minimiser is the mean velocity, which is what carries the source to the target."""
    return jnp.square(predicted - wanted)


def pseudo_huber_loss(predicted: jax.Array, wanted: jax.Array, knee: float = 0.03) -> jax.Array:
    """`sqrt(|error|^2 + c^2) - c` per point, with `c = knee * sqrt(d)`, divided by `sqrt(d)`.

    It leans to the median velocity, so use it only where paths rarely cross: in reflow rounds.
    """
    mean_square = jnp.square(predicted - wanted).reshape(len(wanted), -1).mean(axis=1)
    return jnp.sqrt(mean_square + knee**2) - knee
