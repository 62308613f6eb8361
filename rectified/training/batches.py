"""The stream of training batches, solved ahead on other threads while the optimiser runs."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np

from rectified import hosts, keys
from rectified.couplings.coupling import Coupling
from rectified.data.distributions import draw_rows
from rectified.devices import Array, place, split_rows
from rectified.flows.frame import Frame, Scaling
from rectified.memory import require_room
from rectified.pairs import PairInfo, Pairs, concatenate, take
from rectified.training.recipe import Recipe

_DISPATCH_STEPS = 100
_DISPATCH_ELEMENTS = 1 << 22
_LOAD_ROWS = 1 << 15
_SHUFFLE, _TIMES, _NOISE = range(3)


class Batches(NamedTuple):
    """What several steps train on. The first axis counts steps."""

    pairs: Pairs  # in the frame, unless they are bytes
    t: Array
    key: Array  # for paths with noise


class Dispatch(NamedTuple):
    """The batches of steps `start` to `stop`, on the devices, padded to one shape."""

    start: int
    stop: int
    batches: Batches
    info: PairInfo


def _for_device(x: Array, scaling: Scaling) -> Array:
    """Bytes travel as they are, and are scaled on arrival. float64 would not survive the trip."""
    return x if x.dtype == np.uint8 else scaling.inward(x)


def require_stream_fits(recipe: Recipe, block_size: int, size: int) -> None:
    """Refuse blocks or batches, of points of `size` numbers, that would exhaust the memory."""
    rows = block_size * (2 * recipe.reuse + 2 * hosts.cores()) + 4 * recipe.batch_size
    require_room(8 * rows * size, "the pairs in waiting", "lower block_size, reuse or batch_size")


def dispatches(
    coupling: Coupling, recipe: Recipe, frame: Frame, size: int, seed: int, start: int
) -> Generator[Dispatch]:
    """The batches from step `start` on, for points of `size` numbers.

    Blocks are solved a load at a time. Each load opens a stretch of the stream, which is a shuffle
    of the last `recipe.reuse` loads. A step's pairs depend on its number alone, so training can
    resume anywhere.
    """
    batch, reuse = recipe.batch_size, recipe.reuse
    steps = int(np.clip(_DISPATCH_ELEMENTS // (batch * size), 1, _DISPATCH_STEPS))
    blocks = max(1, min(steps * batch, _LOAD_ROWS) // coupling.block_size)
    stretch_rows = blocks * coupling.block_size * reuse
    first_stretch, skipped = divmod(start * batch, stretch_rows)
    numbers = range(max(first_stretch - reuse + 1, 0), -(-recipe.steps * batch // stretch_rows))

    def load(number: int) -> tuple[Pairs, PairInfo]:
        (x0, x1, cond), info = coupling.blocks(seed, range(number * blocks, (number + 1) * blocks))
        return Pairs(_for_device(x0, frame.source), _for_device(x1, frame.target), cond), info

    def stretches(loads: Iterator[tuple[Pairs, PairInfo]]) -> Iterator[Any]:
        window: deque[Pairs] = deque(maxlen=reuse)
        for number, (pairs, info) in zip(numbers, loads, strict=True):
            window.append(pairs)
            if number >= first_stretch:
                pool = concatenate(window)
                generator = keys.generator(keys.derive(seed, _SHUFFLE, number))
                order = draw_rows(generator, np.arange(len(pool.x0)), stretch_rows)
                yield pool, order[skipped if number == first_stretch else 0 :], info

    def by_step(leaf: np.ndarray) -> np.ndarray:
        shape = steps, batch, *leaf.shape[1:]
        return leaf.reshape(shape) if len(leaf) == steps * batch else np.resize(leaf, shape)

    def cut(stream: Iterator[Any]) -> Iterator[Dispatch]:
        order = np.empty(0)
        for first in range(start, recipe.steps, steps):
            stop, parts = min(first + steps, recipe.steps), []
            missing = (stop - first) * batch
            while missing:
                if not len(order):
                    pool, order, info = next(stream)
                rows, order = order[:missing], order[missing:]
                parts.append((take(pool, rows), info))
                missing -= len(rows)
            chosen, infos = concatenate(parts)
            t = recipe.times(keys.derive(seed, _TIMES, first), steps * batch)
            arrays = jax.tree.map(by_step, (chosen, np.asarray(t, np.float32)))
            noise = keys.split(keys.derive(seed, _NOISE, first), steps)
            pairs, t = place(arrays, split_rows(batch, axis=1))
            yield Dispatch(first, stop, Batches(pairs, t, noise), infos)

    with closing(hosts.spread(load, numbers)) as loads:
        stream = cut(stretches(loads))
        if hosts.count() > 1:  # hosts exchange their loads, which only this thread may do
            yield from stream
        else:
            yield from hosts.ahead(lambda _: next(stream), range(start, recipe.steps, steps), 1)
