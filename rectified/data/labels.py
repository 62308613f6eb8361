"""Labels that are text, which a network cannot take."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rectified.conditions import Names, is_text
from rectified.data.distributions import Distribution, as_empirical, converted, layout_of

# The sorted names of one array's classes. A pytree has an entry for each leaf, in their order.
ClassNames = tuple[str, ...] | dict[str, tuple[str, ...]]


def class_names(target: Distribution) -> ClassNames:
    """Those of the target's labels; empty if none are text."""
    if not any(map(is_text, jax.tree.leaves(layout_of(target).like))):
        return ()
    cond = as_empirical(target).cond
    names = {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            tuple(np.unique(leaf).tolist()) if is_text(leaf) else ()
        )
        for path, leaf in jax.tree.leaves_with_path(cond)
    }
    return names[""] if isinstance(cond, np.ndarray) else names


def by_leaf(names: ClassNames, cond: Any) -> Names:
    """The names of the classes in each leaf of `cond`."""
    if not names:
        return ((),) * len(jax.tree.leaves(cond))
    return (*names.values(),) if isinstance(names, dict) else (names,)


def _on_text(function: Callable[[Any, Any], Any], cond: Any, names: ClassNames) -> Any:
    leaves, structure = jax.tree.flatten(cond)
    both = zip(leaves, by_leaf(names, cond), strict=True)
    return jax.tree.unflatten(structure, [function(a, own) if own else a for a, own in both])


def as_ranks(labels: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """Each label's rank among `names`, or -1."""
    return np.where(np.isin(labels, names), np.searchsorted(names, labels), -1).astype(np.int32)


def as_names(cond: Any, names: ClassNames) -> Any:
    """Numbered labels as text again. A class that is not among `names` gets the empty name."""
    return _on_text(lambda ranks, own: np.array([*own, ""])[ranks], cond, names)


def numbered(data: Distribution, names: ClassNames) -> Distribution:
    """`data` with its text labels `as_ranks`."""
    if not names or layout_of(data).like is None:
        return data
    return converted(data, lambda cond, _: _on_text(as_ranks, cond, names))


def named(data: Distribution, names: ClassNames) -> Distribution:
    """The inverse of `numbered`."""
    if not names or layout_of(data).like is None:
        return data
    return converted(data, lambda cond, _: as_names(cond, names))
