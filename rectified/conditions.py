"""Conditions: pytrees with a row per point. Float leaves are continuous, the others are labels."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rectified.devices import Array, as_array, namespace
from rectified.errors import InputError
from rectified.tensors import is_tensor

Names = tuple[tuple[str, ...], ...]  # some for each leaf

_MOST_LEVELS, _ROWS_AT_A_LEVEL = 32, 5


def as_conditions(cond: Any, n: int | None = None, *, keep_tensors: bool = False) -> Any:
    """Turn the leaves into arrays, of `n` rows each if that is given. A list of scalars is a leaf.

    A frame is one leaf if its columns are all text or all numbers, and otherwise a dict of them.
    """

    def convert(path: Any, leaf: Any) -> Array:
        given, leaf = leaf, as_leaf(leaf, jax.tree_util.keystr(path, simple=True, separator="."))
        if n is not None and leaf.shape[:1] != (n,):
            raise InputError(
                f"conditions need {n} rows, one per point, but have shape {leaf.shape}"
            )
        return given if keep_tensors and is_tensor(given) else leaf

    return jax.tree.map_with_path(convert, _unpacked(cond), is_leaf=is_column)


def condition_names(cond: Any) -> Names:
    """The names of each leaf's columns, which `as_conditions` drops; empty if no leaf has any."""

    def of_leaf(leaf: Any) -> tuple[str, ...]:
        names = tuple(getattr(leaf, "columns", [getattr(leaf, "name", None)]))
        return names if all(isinstance(name, str) and name for name in names) else ()

    names = tuple(map(of_leaf, jax.tree.leaves(_unpacked(cond), is_leaf=is_column)))
    return names if any(names) else ()


def is_column(node: Any) -> bool:
    """Whether `node` is a list of single values, which counts as one leaf."""
    return isinstance(node, list) and all(np.isscalar(item) or _is_missing(item) for item in node)


def columns_of(table: Any) -> dict[Any, Any] | None:
    """The columns of a frame, a structured array or a matrix of objects, in their order."""
    dtype = getattr(table, "dtype", None)
    names = getattr(table, "columns", getattr(dtype, "names", None))
    if names is None:
        is_matrix = isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype == object
        return dict(enumerate(table.T)) if is_matrix else None
    if len({*names}) < len(names):
        raise InputError(f"two conditions have the same name, among {[*names]}")
    return {name: table[name] for name in names}


def _unpacked(cond: Any) -> Any:
    """`cond` with a dict in place of each table that one array cannot hold."""

    def unpack(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {name: _unpacked(part) for name, part in node.items()}
        columns = columns_of(node)
        is_structured = getattr(getattr(node, "dtype", None), "names", None)
        if columns is None or not (is_structured or _is_mixed(columns)):
            return node
        return {str(name): column for name, column in columns.items()}

    return jax.tree.map(
        unpack, cond, is_leaf=lambda node: is_column(node) or isinstance(node, Mapping)
    )


def _is_mixed(columns: dict[Any, Any]) -> bool:
    """Plain integers join floats, as in NumPy. Flags and categories stay labels."""
    leaves = [as_leaf(column, name) for name, column in columns.items()]
    is_category = any(
        not is_continuous(leaf) and (leaf.dtype == bool or str(column.dtype) == "category")
        for leaf, column in zip(leaves, columns.values(), strict=True)
    )
    has_vectors = any(leaf.ndim > 1 for leaf in leaves)
    has_floats = any(map(is_continuous, leaves))
    return len({*map(is_text, leaves)}) > 1 or has_vectors or (is_category and has_floats)


def as_leaf(values: Any, name: Any = "") -> Array:
    """One array of text or numbers, whatever holds them. None may be missing."""
    if (columns := columns_of(values)) is not None:
        return np.stack([as_leaf(column, name) for name, column in columns.items()], axis=-1)
    # NumPy would turn a NaN in a list of words into the word "nan".
    is_words = isinstance(values, list | tuple) and any(isinstance(v, str) for v in values)
    leaf = np.array(values, object) if is_words else as_array(values)
    if leaf.dtype.kind == "S":
        return np.char.decode(leaf, "utf-8")
    is_untyped = leaf.dtype.kind in "OT"
    if is_untyped or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
        missing = np.vectorize(_is_missing, [bool])(leaf) if is_untyped else np.isnan(leaf)
        if missing.any():
            which, row = f" {name!r}" * (name != ""), np.argwhere(np.atleast_1d(missing))[0, 0]
            raise InputError(
                f"the condition{which} has NaN or a missing value at row {row} (counted from 0)"
            )
    return _typed(leaf.astype(object)) if is_untyped else leaf


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return bool(is_nan) or value is None or type(value).__name__ in ("NAType", "NaTType")


def _typed(objects: Any) -> np.ndarray:
    kinds = {*map(type, objects.flat)}
    if all(issubclass(kind, Integral | np.bool_ | np.ndarray | list) for kind in kinds):
        leaf = np.array(objects.tolist())
        return leaf.astype(str) if leaf.dtype == object else leaf  # beyond 64 bits
    is_real = all(issubclass(kind, Real) or kind.__name__ == "Decimal" for kind in kinds)
    return objects.astype(float if is_real else str)


def require_same_structure(source_cond: Any, cond: Any) -> None:
    """Refuse conditions of the source that cannot be compared with the target's."""
    if len({jax.tree.structure(source_cond), jax.tree.structure(cond)}) > 1:
        raise InputError("the source's conditions must have the same structure as the target's")


def is_text(leaf: Array) -> bool:
    """Whether a leaf holds labels that a network cannot take as they are."""
    return leaf.dtype.kind in "US"


def is_continuous(leaf: Array) -> bool:
    """Whether a leaf holds measurements rather than labels."""
    return not is_text(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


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


def level_columns(values: np.ndarray) -> np.ndarray:
    """Which of `continuous_columns` take a few values that many rows share, as days do."""
    is_level, groups = np.zeros(values.shape[1], bool), np.zeros(len(values), int)
    for k, column in enumerate(values.T):
        if len(np.unique(column[: 8 * _MOST_LEVELS])) > _MOST_LEVELS:  # spares a long sort
            continue
        levels, ranks = np.unique(column, return_inverse=True)
        finer = np.unique(groups * len(levels) + ranks, return_inverse=True)[1]
        if 1 < len(levels) <= _MOST_LEVELS and (finer.max() + 1) * _ROWS_AT_A_LEVEL <= len(column):
            is_level[k], groups = True, finer
    return is_level


def level_rows(cond: Any, n: int) -> list[np.ndarray]:
    """`class_rows`, divided further by the values of the `level_columns`."""
    classes, values = class_rows(cond, n), continuous_columns(cond)
    if values is None or not (is_level := level_columns(values := np.asarray(values))).any():
        return classes
    levels = values[:, is_level]
    return [rows[part] for rows in classes for part in rows_by_class(levels[rows]).values()]


def class_name(label: tuple[Any, ...]) -> str:
    """A key of `rows_by_class`, as an error message shows it."""
    return repr(label[0] if len(label) == 1 else label)
