"""Any setting as JSON that changes when the setting does, and is the same in the next process.

A user's function counts with its code, its defaults, its closure and the globals that it names,
and a user's object with its attributes and its class. A library's count by name and by the values
that they hold, so that an upgrade changes nothing.
"""

import inspect
import json
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import Path, PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
from flax import nnx

from rectified.identity import attributes, code
from rectified.memory import digest, digest_json
from rectified.nets.catalogue import describe_network
from rectified.nets.foreign import PytreeModule

_MAX_DEPTH = 64
_MAX_LISTED = 64  # a longer container is known by its checksum
_CONTAINERS = (list, tuple, set, frozenset, dict)


def describe(value: Any) -> Any:
    """`value` as JSON. Nothing of the user's is called, but for what pickling would call."""
    return Describer()(value)


@dataclass(frozen=True)
class Describer:
    """`describe`, with options.

    Attributes:
        largest: An array of more numbers than this is known by its shape alone.
        has_weights: Without this, the values of a module's variables are left out.
        opens_libraries: Without this, another library's object is known by its type alone.
        met: Is filled with the functions, classes and objects on the way, by their `id`.
    """

    largest: float = math.inf
    has_weights: bool = True
    opens_libraries: bool = True
    met: dict[int, Any] = field(default_factory=dict)
    _places: dict[int, str] = field(default_factory=dict)
    _path: tuple[str, ...] = ()
    _file: str | None = None  # of the nearest function
    _within: frozenset[int] = frozenset()

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self._each({"type": type(value).__qualname__, str(value.name): value.value})
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            value = value.item()
        if value is None or isinstance(value, bool | int | float):
            return str(value) if isinstance(value, float) and not math.isfinite(value) else value
        if isinstance(value, str | PurePath):
            return self._text(os.fspath(value))
        if isinstance(value, np.dtype | np.generic | complex | range | slice):
            return str(value)
        if isinstance(value, bytes | bytearray):
            return digest(np.frombuffer(value, np.uint8))
        if isinstance(value, nnx.Variable):
            return digest_json(self(jax.tree.leaves(value))) if self.has_weights else None
        if id(value) in self._places:
            return {"same as": self._places[id(value)]}
        if id(value) in self._within or len(self._within) > _MAX_DEPTH:
            return {"type": type(value).__qualname__}
        inner = replace(self, _within=self._within | {id(value)})
        if isinstance(value, np.ndarray | jax.Array):
            return inner._array(value)
        return inner._items(value) if type(value) in _CONTAINERS else inner._part(value)

    def _each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: replace(self, _path=(*self._path, name))(v) for name, v in values.items()}

    def _text(self, text: str) -> str:
        """A run is shared, and can be moved: it holds neither folders nor what may be a secret."""
        if (path := PurePath(text)).is_absolute():
            scripts = self._file, getattr(sys.modules["__main__"], "__file__", None)
            holds_code = any(path in Path(file).resolve().parents for file in scripts if file)
            text = "the program's folder" if holds_code else path.name
        is_private = any(name.startswith("_") for name in self._path)
        return digest_json(text) if is_private and self._path[-1] != "type" else text

    def _array(self, value: Any) -> str:
        content = ""
        with suppress(RuntimeError, TypeError, ValueError):  # it is deleted or traced
            if math.prod(value.shape) <= self.largest:
                is_key = isinstance(value, jax.Array) and "key" in str(value.dtype)
                array = np.asarray(jax.random.key_data(value) if is_key else value)
                is_plain = array.dtype.kind not in "OT"
                content = digest(array) if is_plain else digest_json(self(array.tolist()))
        return f"{tuple(value.shape)} {content}".strip()

    def _items(self, value: Any) -> Any:
        def label(key: Any) -> str:
            return self._text(key) if isinstance(key, str) else json.dumps(self._apart(key))

        items: Any
        if isinstance(value, dict):
            names = [
                key if isinstance(key, str) and "/" not in key else label(key) for key in value
            ]
            if len({*names}) < len(names):
                return self._items([*value.items()])
            items = self._each(dict(zip(names, value.values(), strict=True)))
        elif isinstance(value, set | frozenset):
            items = sorted(map(self._apart, value), key=json.dumps)
        elif len(value) > _MAX_LISTED and {*map(type, value)} <= {int, float}:
            items = value
        else:
            items = [*self._each({str(k): item for k, item in enumerate(value)}).values()]
        return items if len(items) <= _MAX_LISTED else f"{len(items)} items {digest_json(items)}"

    def _apart(self, value: Any) -> Any:
        """For what comes in no fixed order, and so must not refer to what came before."""
        return replace(self, _places=dict(self._places), _path=(*self._path, "key"))(value)

    def _part(self, value: Any) -> Any:
        is_function, package = isinstance(value, FunctionType), attributes.package_of(value)
        is_brief = (
            is_function or isinstance(value, type) or package in ("rectified", "jax", "jaxlib")
        )
        if code.is_users(value) or not is_brief:  # described once, so that a web of them ends
            self._places[id(value)] = ".".join(self._path)
        self.met[id(value)] = value
        return self._function(value) if is_function else self._object(value)

    def _function(self, function: FunctionType) -> dict[str, Any]:
        body, closure = function.__code__, {}
        for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                closure[name] = cell.cell_contents
        if not code.is_users(function):
            return self._each(closure) | {"type": body.co_qualname}  # optax's settings are there
        free, named = code.reads(body, "LOAD_DEREF"), code.reads(body, "LOAD_GLOBAL", "LOAD_NAME")
        closure = {name: _only(value, free.get(name)) for name, value in closure.items()}
        known = function.__globals__
        found = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
            "__dict__": {k: v for k, v in vars(function).items() if not k.startswith("__")},
            "__globals__": {
                k: _only(known[k], named[k]) for k in named if k in known and not k.startswith("__")
            },
        }
        return (
            {"type": body.co_qualname, "__code__": code.checksum(body)}
            | replace(self, _file=body.co_filename)._each(
                closure | {name: part for name, part in found.items() if part}
            )
            | {f"__import__ {name}": checksum for name, checksum in code.imported(body).items()}
        )

    def _object(self, value: Any) -> Any:
        kind, package = type(value), attributes.package_of(value)
        name: dict[str, Any] = {"type": kind.__qualname__}
        is_users = code.is_users(value)
        if isinstance(value, type):
            return {"type": value.__qualname__} | self._each(attributes.of_class(value))
        if isinstance(value, ModuleType):
            members = vars(value).items() if code.is_users_module(value.__name__) else ()
            public = {k: v for k, v in members if not k.startswith("__")}
            return {"type": value.__name__} | self._each({"__globals__": public} if public else {})
        if isinstance(value, PytreeModule):
            return replace(self, largest=self.largest if self.has_weights else 0)(value.tree)
        if isinstance(value, nnx.Module) and (network := describe_network(value)):
            return name | self._network(value, network)
        if wrapped := _wrapped(value):
            return name | self._each(wrapped)
        if package != "rectified" and not is_users and not self.opens_libraries:
            return name
        if not is_users and hasattr(kind, "__array__") and hasattr(kind, "shape"):
            columns = [*map(str, getattr(value, "columns", ()))]
            return name | {"values": self._array(value), "columns": self(columns)}
        if hasattr(kind, "_fields") and isinstance(value, tuple):
            held = dict(zip(kind._fields, value, strict=True))
        else:
            held = attributes.of_object(value)
        return name | self._each(held | ({"__class__": kind} if is_users else {}))

    def _network(self, model: nnx.Module, network: dict[str, Any]) -> dict[str, Any]:
        options = {k: v for k, v in network.items() if k not in ("cond", "remat")}
        count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
        weights = digest(nnx.state(model, nnx.Not(nnx.RngState))) if self.has_weights else None
        return self._each(options) | {"parameters": count, "checksum": weights}


def _only(value: Any, taken: set[str | None] | None) -> Any:
    """Just the attributes that a function takes, as of `args` or of a module, if that is all."""
    if isinstance(value, ModuleType) and not code.is_users_module(value.__name__):
        return value.__name__
    held = inspect.getattr_static(value, "__dict__", None) is not None and vars(value)
    if taken and held and not isinstance(value, type) and taken <= {*held}:
        return {name: held[name] for name in sorted(map(str, taken))}
    return value


def _wrapped(value: Any) -> dict[str, Any]:
    """The function inside a wrapper such as `partial` or `jit`, with what is bound to it."""
    if isinstance(value, partial | partialmethod):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"function": value.__func__, "of": value.__self__}
    if isinstance(value, BuiltinMethodType):
        owner = None if isinstance(value.__self__, ModuleType) else value.__self__
        return {"type": value.__qualname__, "of": owner}
    if isinstance(value, np.ufunc):
        return {"type": value.__name__}
    if isinstance(value, property | cached_property):
        return {"function": value.fget if isinstance(value, property) else value.func}
    if isinstance(value, staticmethod | classmethod):
        return {"function": value.__func__}
    held = getattr(value, "__dict__", {})
    if "__wrapped__" not in held or code.is_users(value):
        return {}
    rules = {name: held[name] for name in ("jvp", "fwd", "bwd") if name in held}  # of derivatives
    return {"function": held["__wrapped__"], **rules}
