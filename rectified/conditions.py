"""Conditions: pytrees with a row per point. Float leaves are continuous, the others are labels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rectified.devices import Array, as_array, namespace
from rectified.errors import InputError


def as_conditions(cond: Any, n: int) -> Any:
    """Turn the leaves into arrays and check that each has `n` rows. A list of scalars is a leaf."""

    def convert(leaf: Any) -> Array:
        leaf = as_array(leaf)
        if leaf.shape[:1] != (n,):
            raise InputError(
                f"conditions need {n} rows, one per point, but have shape {leaf.shape}"
            )
        return leaf.astype(str) if leaf.dtype == object else leaf

    def is_column(node: Any) -> bool:
        return isinstance(node, list) and all(np.isscalar(item) for item in node)

    return jax.tree.map(convert, cond, is_leaf=is_column)


def require_same_structure(source_cond: Any, cond: Any) -> None:
    """Refuse conditions of the source that cannot be compared with the target's."""
    if len({jax.tree.structure(source_cond), jax.tree.structure(cond)}) > 1:
        raise InputError("the source's conditions must have the same structure as the target's")


def is_continuous(leaf: Array) -> bool:
    """Whether a leaf holds measurements rather than labels."""
    return leaf.dtype.kind not in "US" and jnp.issubdtype(leaf.dtype, jnp.floating)


def _columns(leaves: list[Array]) -> Array | None:
    if not leaves:
        return None
    return namespace(leaves).concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)


def continuous_columns(cond: Any) -> Array | None:
    """The continuous leaves side by side, shape `(n, k)`; `None` if there are none."""
    return _columns([leaf for leaf in jax.tree.leaves(cond) if is_continuous(leaf)])


def label_columns(cond: Any) -> Array | None:
    """The label leaves side by side, shape `(n, k)`. Equal rows form a class."""
    return _columns([leaf for leaf in jax.tree.leaves(cond) if not is_continuous(leaf)])


def rows_by_class(labels: Array) -> dict[tuple[Any, ...], np.ndarray]:
    """The rows of each class in `label_columns`, in their own order."""
    labels = np.asarray(labels)
    order = np.lexsort(labels.T)
    starts = np.flatnonzero((labels[order[1:]] != labels[order[:-1]]).any(axis=1)) + 1
    return {tuple(labels[rows[0]].tolist()): rows for rows in np.split(order, starts)}


def class_rows(cond: Any, n: int) -> list[np.ndarray]:
    """The rows of each class among `n` points; without labels, they are all one class."""
    labels = label_columns(cond)
    return [np.arange(n)] if labels is None else [*rows_by_class(labels).values()]


def class_name(label: tuple[Any, ...]) -> str:
    """A key of `rows_by_class`, as an error message shows it."""
    return repr(label[0] if len(label) == 1 else label)
