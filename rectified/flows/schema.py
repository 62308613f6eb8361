"""What a flow knows of the user's data, and the checks on what it is given later."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rectified import keys
from rectified.conditions import as_conditions, is_continuous
from rectified.data.distributions import draw_rows
from rectified.data.points import aligned, checked_points, column_names, listed
from rectified.devices import as_array, is_traced
from rectified.errors import InputError
from rectified.keys import Key
from rectified.pairs import take


@dataclass(frozen=True, eq=False)
class Schema:
    """The shape and the columns of a point, and the conditions and classes of training."""

    shape: tuple[int, ...]
    columns: tuple[str, ...]
    conditions: Any
    class_names: tuple[str, ...]

    def points(self, x: Any) -> Any:
        """`x` as finite points with their columns in the order of training."""
        points = x if is_traced(x) else checked_points(x, "the input")
        points = aligned(points, column_names(x), self.columns, "the input")
        if points.shape[1:] != self.shape:
            raise InputError(f"the flow moves points of shape {self.shape}, not {points.shape[1:]}")
        return points

    def draw_conditions(self, key: Key, n: int) -> Any:
        """`n` of the training conditions, as the user gave them."""
        if self.conditions is None:
            return None
        rows = np.arange(len(jax.tree.leaves(self.conditions)[0]))
        cond = take(self.conditions, draw_rows(keys.generator(key), rows, n))
        return np.array(self.class_names)[cond] if self.class_names else cond

    def encode(self, cond: Any, n: int) -> Any:
        """`cond` with `n` rows, and numbers for its labels. Unknown labels are refused."""
        if (cond is None) != (self.conditions is None):
            raise InputError(
                "this flow is conditional: give a label or condition for each point"
                if cond is None
                else "this flow was trained without conditions, so it takes none"
            )
        one_for_all = isinstance(cond, str) or getattr(cond, "ndim", 1) == 0 or np.isscalar(cond)
        cond = as_conditions(as_array(cond)[None].repeat(n) if one_for_all else cond, n)
        if self.class_names and cond.dtype.kind in "US":
            _require_known(cond.astype(str), np.array(self.class_names))
            cond = np.searchsorted(self.class_names, cond.astype(str))
        leaves, examples = jax.tree.leaves(cond), jax.tree.leaves(self.conditions)
        if [leaf.size // n for leaf in leaves] != [example[0].size for example in examples]:
            shapes = [example.shape[1:] for example in examples]
            raise InputError(
                f"each point's condition must have the shapes {shapes}, as in training"
            )
        for leaf, example in zip(leaves, examples, strict=True):
            if not is_continuous(example) and not is_traced(leaf):
                _require_known(np.asarray(leaf), np.unique(example))
        return cond


def _require_known(labels: np.ndarray, known: np.ndarray) -> None:
    unknown = labels[~np.isin(labels, known)]
    if len(unknown):
        choices = listed(known.tolist(), 20)
        raise InputError(f"unknown label {unknown[0].item()!r}: the flow knows {choices}")
