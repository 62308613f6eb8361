"""What can be drawn from: arrays, samplers and Gaussians. Draws happen on the host."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from rectified import keys
from rectified.conditions import (
    as_conditions,
    class_name,
    label_columns,
    require_same_structure,
    rows_by_class,
)
from rectified.data.points import aligned, checked_points, column_names
from rectified.data.records import Records, is_random_access
from rectified.errors import InputError
from rectified.keys import Key
from rectified.pairs import Draw, take

_REPRESENTATIVE_DRAWS = 16_384
_FLAT_IMAGE = 64


@runtime_checkable
class Distribution(Protocol):
    """Anything that draws `n` points, in random order, as a pure function of a key."""

    def sample(self, key: Key, n: int) -> Draw: ...


@dataclass(frozen=True)
class Normal:
    """The standard normal on points of this shape."""

    shape: int | tuple[int, ...]

    def sample(self, key: Key, n: int) -> Draw:
        shape = (n, *np.atleast_1d(self.shape))
        return Draw(keys.generator(key).standard_normal(shape, np.float32))


@dataclass(frozen=True)
class Sampler:
    """A function `(key, n)` that returns points, or points and conditions."""

    function: Callable[[Key, int], Any]

    def sample(self, key: Key, n: int) -> Draw:
        drawn = self.function(key, n)
        x, cond = drawn if isinstance(drawn, tuple) else (drawn, None)
        return jax.device_get(Draw(checked_points(x, "a draw"), as_conditions(cond, n)))


@dataclass(frozen=True, eq=False)
class Empirical:
    """The given `rows` of `x`, with their conditions. Build one with `as_distribution`."""

    x: Any  # an array, or `Records`
    cond: Any
    rows: np.ndarray
    columns: tuple[str, ...] = ()

    def sample(self, key: Key, n: int) -> Draw:
        """No row repeats before all have been drawn."""
        return self[draw_rows(keys.generator(key), self.rows, n)]

    def __getitem__(self, rows: np.ndarray) -> Draw:
        return take(Draw(self.x, self.cond), rows)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def classes(self) -> dict[tuple[Any, ...], np.ndarray]:
        """The rows of each class; empty without labels."""
        labels = label_columns(self.cond)
        groups = {} if labels is None else rows_by_class(labels[self.rows])
        return {label: self.rows[members] for label, members in groups.items()}


def draw_rows(generator: np.random.Generator, rows: np.ndarray, n: int) -> np.ndarray:
    """`n` of `rows` in random order, each as often as any other, give or take one."""
    passes, rest = divmod(n, len(rows))
    chosen = generator.choice(rows, rest, replace=False)
    return generator.permutation(np.r_[np.tile(rows, passes), chosen]) if passes else chosen


def as_distribution(data: Any, cond: Any = None, name: str = "the data") -> Distribution:
    """A distribution from an array or a random-access source, a function `(key, n)`, or itself."""
    if isinstance(data, str | os.PathLike):
        raise InputError(f"{name} is a path: open it with rf.read")
    if isinstance(data, Empirical) and data.cond is None and cond is not None:
        return replace(data, cond=_checked_conditions(cond, len(data.x), name))
    if not hasattr(data, "__array__") and (isinstance(data, Distribution) or callable(data)):
        if cond is not None:
            raise InputError(f"{name} is not an array, so it must draw its own conditions")
        return data if isinstance(data, Distribution) else Sampler(data)
    x = Records(data, name) if is_random_access(data) else checked_points(data, name)
    cond = x.cond if cond is None and isinstance(x, Records) else cond
    cond = _checked_conditions(cond, len(x), name)
    return Empirical(x, cond, np.arange(len(x)), column_names(data))


def _checked_conditions(cond: Any, n: int, name: str) -> Any:
    cond = jax.device_get(as_conditions(cond, n))
    for leaf in jax.tree.leaves(cond):
        if leaf.dtype.kind == "f":
            checked_points(leaf, f"the condition of {name}")
    return cond


def as_source_and_target(
    source: Any, target: Any, cond: Any = None, source_cond: Any = None
) -> tuple[Distribution, Distribution]:
    """Two distributions that a flow can join. A source of `None` is the standard normal."""
    target = as_distribution(target, cond, "the target")
    shape = point_shape(target)
    source = as_distribution(Normal(shape) if source is None else source, source_cond, "the source")
    if isinstance(target, Empirical) and target.columns and (names := column_names(source)):
        x = aligned(target.x, target.columns, names, "the target")
        target, shape = replace(target, x=x, columns=names), x.shape[1:]
    if point_shape(source) != shape:
        raise InputError(
            f"the source's points have shape {point_shape(source)}, but the target's have {shape}"
        )
    return source, target


def point_shape(distribution: Distribution) -> tuple[int, ...]:
    """The shape of one point."""
    return distribution.sample(keys.derive(0), 2).x.shape[1:]


def as_empirical(
    distribution: Distribution, key: Key = keys.derive(0), n: int = _REPRESENTATIVE_DRAWS
) -> Empirical:
    """The distribution itself if it is finite, and otherwise `n` draws from it."""
    if isinstance(distribution, Empirical):
        return distribution
    x, cond = jax.device_get(distribution.sample(key, n))
    return Empirical(x, cond, np.arange(len(x)))


def is_table(distribution: Distribution) -> bool:
    """Whether a point is a row of columns with units of their own, and no image, flat or not."""
    x = distribution.sample(keys.derive(0), 2).x
    return x.ndim == 2 and not (x.dtype == np.uint8 and x.shape[1] >= _FLAT_IMAGE)


def representative(distribution: Distribution, most: int, elements: int = 1 << 23) -> Draw:
    """Each point of a small data set once, or as many draws as `most` and `elements` allow."""
    n = int(np.clip(elements // np.prod(point_shape(distribution)), 256, most))
    n = min(n, len(distribution)) if isinstance(distribution, Empirical) else n
    return jax.device_get(distribution.sample(keys.derive(0), n))


def draw_conditions(distribution: Distribution, key: Key, n: int) -> Any:
    """The conditions of `n` draws. A data set's points are not read for that."""
    if isinstance(distribution, Empirical):
        return take(distribution.cond, draw_rows(keys.generator(key), distribution.rows, n))
    return distribution.sample(key, n).cond


def sample_given(distribution: Distribution, key: Key, n: int, cond: Any) -> Draw:
    """Draw `n` points whose labels are those in `cond`, row by row.

    Points with no conditions of their own take on `cond`.
    """
    draw, labels = distribution.sample(key, n), label_columns(cond)
    if draw.cond is None:
        return Draw(draw.x, cond)
    require_same_structure(draw.cond, cond)
    if labels is None:
        return draw
    distribution = as_empirical(distribution, key, max(_REPRESENTATIVE_DRAWS, 4 * n))
    generator, rows = keys.generator(key), np.empty(n, np.int64)
    for label, slots in rows_by_class(np.asarray(labels)).items():
        if label not in distribution.classes:
            raise InputError(f"the source has no point of class {class_name(label)}")
        rows[slots] = draw_rows(generator, distribution.classes[label], len(slots))
    return distribution[rows]


def hold_out(distribution: Distribution, key: Key, n: int) -> tuple[Distribution, Distribution]:
    """Split into a part to train on and a part to evaluate on: a tenth, and at most `n` points.

    Every class keeps a point to train on. A distribution that is not finite serves as both.
    """
    if not isinstance(distribution, Empirical):
        return distribution, distribution
    rows = distribution.rows
    spare = np.setdiff1d(rows, [members[0] for members in distribution.classes.values()] or rows[0])
    if not len(spare):
        raise InputError("too few points: some class needs two, so that one can be held out")
    held = keys.generator(key).permutation(spare)[: np.clip(len(rows) // 10, 1, n)]
    return replace(distribution, rows=np.setdiff1d(rows, held)), replace(distribution, rows=held)
