"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of Shampoo's preconditioner."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

_MAX_SIDE = 1024  # a longer side of a weight matrix is left unrotated


class _Side(NamedTuple):
    covariance: jax.Array
    basis: jax.Array


class _Moments(NamedTuple):
    first: jax.Array
    second: jax.Array  # in the rotated basis
    sides: tuple[_Side | None, _Side | None]


def _rotate(matrix: jax.Array, sides: tuple[_Side | None, _Side | None], back: bool) -> jax.Array:
    left, right = sides
    if left is not None:
        matrix = (left.basis if back else left.basis.T) @ matrix
    if right is not None:
        matrix = matrix @ (right.basis.T if back else right.basis)
    return matrix


def _refreshed(moments: _Moments) -> _Moments:
    """One power iteration on each basis, with the second moments following their directions."""
    second, sides = moments.second, list(moments.sides)
    for axis, side in enumerate(sides):
        if side is not None:
            product = side.covariance @ side.basis
            product += 1e-6 * jnp.abs(product).max() * side.basis
            order = jnp.argsort(-(side.basis * product).sum(axis=0))
            basis = jnp.linalg.qr(product[:, order])[0]
            overlap = jnp.square(basis.T @ side.basis)
            second = second @ overlap.T if axis else overlap @ second
            sides[axis] = side._replace(basis=basis)
    return _Moments(moments.first, second, (sides[0], sides[1]))


def soap(b1: float = 0.95, b2: float = 0.99, refresh: int = 40) -> optax.GradientTransformation:
    """The optimiser at a learning rate of one. Its bases are renewed every `refresh` steps."""

    def start(weights: jax.Array) -> _Moments:
        zeros = jnp.zeros_like(weights).reshape(-1, weights.shape[-1] if weights.ndim else 1)
        left, right = (
            _Side(jnp.zeros((n, n), zeros.dtype), jnp.eye(n, dtype=zeros.dtype))
            if weights.ndim > 1 and n <= _MAX_SIDE
            else None
            for n in zeros.shape
        )
        return _Moments(zeros, zeros, (left, right))

    def init(params: Any) -> Any:
        return jnp.zeros((), jnp.int32), [start(leaf) for leaf in jax.tree.leaves(params)]

    def advance(gradient: jax.Array, old: _Moments, count: jax.Array) -> tuple[jax.Array, _Moments]:
        g = gradient.reshape(old.first.shape)
        first = b1 * old.first + (1 - b1) * g
        second = b2 * old.second + (1 - b2) * jnp.square(_rotate(g, old.sides, back=False))
        size = jnp.sqrt(second / (1 - b2**count)) + 1e-10
        direction = _rotate(first / (1 - b1**count), old.sides, back=False) / size
        left, right = (
            side and side._replace(covariance=b2 * side.covariance + (1 - b2) * outer)
            for side, outer in zip(old.sides, (g @ g.T, g.T @ g), strict=True)
        )
        step = -_rotate(direction, old.sides, back=True).reshape(gradient.shape)
        return step, _Moments(first, second, (left, right))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        (leaves, structure), count = jax.tree.flatten(gradients), state[0] + 1
        steps, moments = zip(*map(advance, leaves, state[1], [count] * len(leaves)), strict=True)
        due = (count % refresh == 0) | (count < 4)
        renewed = jax.lax.cond(due, lambda m: [*map(_refreshed, m)], list, moments)
        return jax.tree.unflatten(structure, steps), (count, renewed)

    return optax.GradientTransformation(init, update)
