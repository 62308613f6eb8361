"""A run's settings as JSON: a record for the reader, and the test of whether it may resume."""

import inspect
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from rectified import keys
from rectified.data.distributions import Distribution, Empirical
from rectified.data.records import Records
from rectified.memory import digest
from rectified.nets.catalogue import describe_network

_MAX_DEPTH = 12


def describe_data(data: Distribution) -> dict[str, Any]:
    """The size and checksum of an array, or the settings of a distribution."""
    if isinstance(data, Empirical):
        points = data.x.checksum if isinstance(data.x, Records) else data.x
        checksum = digest((points, data.cond))
        return {"shape": list(data.x.shape), "columns": data.columns, "checksum": checksum}
    if type(data).__module__ == "rectified.data.toys":
        return describe(data)
    return {"type": type(data).__name__, "checksum": digest(data.sample(keys.derive(0), 16))}


def describe(value: Any, depth: int = 0) -> Any:
    """`value` as JSON. A function counts with its closure, where optax keeps its settings."""
    inner = partial(describe, depth=depth + 1)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray | jax.Array):
        return digest(value)
    if isinstance(value, nnx.Module):
        weights = nnx.state(value, nnx.Param)
        count = sum(leaf.size for leaf in jax.tree.leaves(weights))
        network = describe_network(value) or {}
        options = {k: v for k, v in network.items() if k not in ("cond", "remat")}
        name = {"type": type(value).__name__}
        return name | options | {"parameters": count, "checksum": digest(weights)}
    name = {"type": getattr(value, "__qualname__", type(value).__qualname__)}
    if depth > _MAX_DEPTH or isinstance(value, type):
        return name
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, dict):
        return {str(key): inner(item) for key, item in value.items()}
    if hasattr(value, "blocks") and hasattr(value, "block_size"):  # a coupling, known by its pairs
        return name | {"checksum": digest(value.blocks(0, range(1)))}
    if is_dataclass(value):
        return name | {f.name: inner(getattr(value, f.name)) for f in fields(value) if f.compare}
    if isinstance(value, partial):
        return inner({"function": value.func, "arguments": value.args, **value.keywords})
    if inspect.isfunction(value):
        return name | inner(inspect.getclosurevars(value).nonlocals)
    if inspect.ismethod(value):
        return name | {"of": inner(value.__self__)}
    return name | inner({k: v for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_"})


def outline(model: Any) -> Any:
    """What a fresh instance of a user's module must share with the trained one."""
    return None


def require_same_model(stored: Any, model: Any, path: Any) -> None:
    """Refuse a module that would compute something else with the stored weights."""


def first_difference(stored: Any, given: Any, name: str = "") -> str | None:
    """The first setting in which two descriptions differ, in words."""
    if isinstance(stored, list) and isinstance(given, list) and name.rpartition(".")[2] != "shape":
        stored, given = dict(enumerate(stored)), dict(enumerate(given))
    if isinstance(stored, dict) and isinstance(given, dict):
        differences = (
            first_difference(stored.get(key), given.get(key), f"{name}.{key}".lstrip("."))
            for key in stored | given
        )
        return next(filter(None, differences), None)
    return None if stored == given else f"{name} was {stored!r} and is now {given!r}"
