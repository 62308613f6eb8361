"""Linen and Equinox models as the NNX modules that training takes."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from rectified.errors import InputError


def _is_weight(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


class PytreeModule(nnx.Module):
    """A callable pytree, such as an Equinox module, whose float arrays are trained."""

    def __init__(self, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(tree)
        self.structure = nnx.static(structure)
        self.constants = tuple(None if hasattr(leaf, "shape") else leaf for leaf in leaves)
        arrays = (leaf for leaf in leaves if hasattr(leaf, "shape"))
        self.arrays = nnx.List([(nnx.Param if _is_weight(a) else nnx.Variable)(a) for a in arrays])

    @property
    def tree(self) -> Any:
        """The model itself, with the present weights."""
        arrays = iter(self.arrays)
        leaves = (next(arrays)[...] if leaf is None else leaf for leaf in self.constants)
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *arguments: Any) -> Any:
        return self.tree(*arguments)


def is_model(model: Any) -> bool:
    """Whether `model` is a network, as opposed to a class or function that builds one."""
    has_weights = callable(model) and any(map(_is_weight, jax.tree.leaves(model)))
    return isinstance(model, nnx.Module | linen.Module) or has_weights


def as_module(model: Any, x: Any = None, cond: Any = None, seed: int = 0) -> nnx.Module:
    """A copy of `model` in NNX. A Linen module gets its weights from the example `x` and `cond`."""
    if isinstance(model, nnx.Module):
        return nnx.clone(model)
    if isinstance(model, linen.Module):
        if x is None:
            raise InputError(
                "a Linen module has no weights yet: pass "
                "nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(t, x)"
            )
        example = jnp.zeros(len(x)), jnp.zeros(x.shape), *([] if cond is None else [cond])
        return nnx.bridge.ToNNX(model, rngs=nnx.Rngs(seed)).lazy_init(*example)
    if not is_model(model):
        raise InputError(
            f"the model must be an NNX, Linen or Equinox module, not {type(model).__name__}: "
            "for instance rf.MLP(shape)"
        )
    return PytreeModule(model)
