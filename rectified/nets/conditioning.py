"""Conditions as a network's input features."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from rectified.conditions import as_conditions, is_continuous, is_text
from rectified.errors import InputError


@dataclass(frozen=True)
class LeafEncoding:
    """One leaf of `cond`: labels become one-hot over `classes`, and floats are standardised."""

    columns: int
    classes: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    origin: tuple[float, ...] = ()  # already subtracted, in float64, from what the network sees

    @classmethod
    def of(cls, leaf: Any) -> "LeafEncoding":
        """The encoding that suits these training values."""
        leaf = np.asarray(leaf).reshape(len(leaf), -1)
        if is_text(leaf):  # training numbers it by rank
            return cls(leaf.shape[1], classes=tuple(range(len(np.unique(leaf)))))
        if is_continuous(leaf):
            mean, std = leaf.mean(axis=0, dtype=float), leaf.std(axis=0, dtype=float)
            std[std == 0] = 1
            return cls(leaf.shape[1], mean=tuple(mean.tolist()), std=tuple(std.tolist()))
        if leaf.dtype.kind not in "biu" or (leaf != leaf.astype(np.int32)).any():
            raise InputError("a network takes labels as 32-bit integers: number the classes first")
        return cls(leaf.shape[1], classes=tuple(np.unique(leaf).astype(int).tolist()))

    @property
    def size(self) -> int:
        return self.columns * max(len(self.classes), 1)

    def __call__(self, leaf: Any) -> Any:
        leaf = leaf.reshape(len(leaf), -1)
        if self.classes:
            return (leaf[..., None] == np.array(self.classes)).reshape(len(leaf), -1)
        return (leaf - np.subtract(self.mean, self.origin or 0)) / np.array(self.std)


def encodings_of(cond: Any) -> tuple[LeafEncoding, ...]:
    """An encoding for each leaf of the training conditions. Encodings stay as they are."""
    if isinstance(cond, list | tuple) and all(isinstance(leaf, LeafEncoding) for leaf in cond):
        return tuple(cond)
    return tuple(LeafEncoding.of(leaf) for leaf in jax.tree.leaves(as_conditions(cond)))


def condition_features(encodings: tuple[LeafEncoding, ...], cond: Any) -> list[jax.Array]:
    """The features of each leaf of `cond`, shape `(n, size)`."""
    leaves = jax.tree.leaves(cond)
    if encodings and not leaves:
        raise InputError(
            "the network needs conditions: for guidance, train an image network with label_dropout"
        )
    if len(leaves) != len(encodings):
        raise InputError(
            f"the network was built for {len(encodings)} condition arrays, but got {len(leaves)}"
        )
    return [encode(leaf) for encode, leaf in zip(encodings, leaves, strict=True)]


def feature_matrix(encodings: tuple[LeafEncoding, ...], cond: Any, n: int) -> np.ndarray:
    """The same side by side, on the host; zeros for points without conditions."""
    if cond is None:
        return np.zeros((n, sum(encoding.size for encoding in encodings)))
    return np.hstack([np.empty((n, 0)), *condition_features(encodings, cond)])


def expect_origins(model: Any, origins: list[Any] | None) -> None:
    """Tell a built-in network what its frame subtracts from each leaf of the conditions."""
    owner = getattr(model, "context", model)
    encodings = getattr(owner, "encodings", ())
    if encodings and all(isinstance(encoding, LeafEncoding) for encoding in encodings):
        owner.encodings = tuple(
            replace(encoding, origin=() if origin is None else tuple(np.ravel(origin).tolist()))
            for encoding, origin in zip(encodings, origins or [None] * len(encodings), strict=False)
        )
