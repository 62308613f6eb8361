"""A `match_on` function as the columns that it depends on, which a run can store."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rectified.memory import digest


def picked_columns(match_on: Callable[[Any], Any], cond: Any) -> list[list[int]]:
    """For each leaf of `cond`, the columns whose shifting by a row changes `match_on(cond)`."""
    (leaves, structure), before = jax.tree.flatten(cond), digest(match_on(cond))

    def matters(number: int, column: int) -> bool:
        flat = leaves[number].reshape(len(leaves[number]), -1).copy()
        flat[:, column] = np.roll(flat[:, column], 1)
        changed = [*leaves[:number], flat.reshape(leaves[number].shape), *leaves[number + 1 :]]
        return digest(match_on(jax.tree.unflatten(structure, changed))) != before

    return [[k for k in range(leaf[0].size) if matters(j, k)] for j, leaf in enumerate(leaves)]


def pick(columns: list[list[int]], cond: Any) -> list[Any]:
    """Those `picked_columns` of `cond`."""
    both = zip(jax.tree.leaves(cond), columns, strict=True)
    return [leaf.reshape(len(leaf), -1)[:, own] for leaf, own in both if own]
