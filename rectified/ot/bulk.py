"""The centre and spread of a cloud without its far outliers, in NumPy or under `jit`."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from rectified.devices import Array, is_traced, namespace

_OUTLYING = 25.0  # times the mean squared radius
_SWAMPED = 0.5  # outliers are set aside when the rest have less of the spread than this
_FAR = 10.0  # radii


class Bulk(NamedTuple):
    """`weights` sum to one, and are zero for the outliers. `spread` is the mean squared radius."""

    weights: Array
    centre: Array
    spread: Array
    squares: Array  # each point's squared distance from the centre

    @property
    def pull(self) -> Array:
        """For each point a factor on its offset, which is 1 but for the farthest outliers.

        It keeps their directions and their order, and brings them to where float32 can hold their
        costs beside those of the bulk.
        """
        xp = namespace(self.squares)
        far = (self.squares / (self.spread + (self.spread == 0))) ** 0.5 / _FAR
        far = xp.where(self.weights > 0, 1, xp.maximum(far, 1))
        return (1 + xp.log(far)) / far


def bulk(x: Array) -> Bulk:
    """Of points of shape `(n, d)`. A cloud that no outlier dominates is all bulk."""
    xp = namespace(x)

    def measured(kept: Array) -> Bulk:
        weights = kept.astype(x.dtype) / kept.sum().astype(x.dtype)
        centre = weights @ x if xp is np else xp.matmul(weights, x, precision="highest")
        offsets = x - centre
        squares = np.einsum("ik,ik->i", offsets, offsets) if xp is np else (offsets**2).sum(axis=1)
        return Bulk(weights, centre, (weights * squares).sum(), squares)

    def inner(found: Bulk) -> Array:
        return (found.squares <= _OUTLYING * found.spread) & (found.weights > 0)

    def may_shrink(state: tuple[Bulk, Array]) -> Array:
        found, has_shrunk = state
        return has_shrunk & (inner(found) != (found.weights > 0)).any() & xp.isfinite(found.spread)

    def shrink(state: tuple[Bulk, Array]) -> tuple[Bulk, Array]:
        """One layer of outliers at a time, as the farthest hide the next."""
        found, rest = state[0], measured(inner(state[0]))
        # A rest that differs only by rounding is one point, and has no scale to give.
        rounding = (8 * xp.finfo(x.dtype).eps) ** 2 * xp.square(rest.centre).sum()
        is_swamped = (rounding < rest.spread) & (rest.spread < _SWAMPED * found.spread)
        return jax.tree.map(partial(xp.where, is_swamped), rest, found), is_swamped

    state = measured(xp.ones(len(x), bool)), xp.asarray(True)
    if is_traced(x):
        return jax.lax.while_loop(may_shrink, shrink, state)[0]
    while may_shrink(state):
        state = shrink(state)
    return state[0]
