"""The values that an object or a class holds, without the bookkeeping of Python and Flax."""

import inspect
import sys
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Any

from flax import linen

from rectified.identity.code import is_users

_PUBLIC_SETTINGS = ("rectified", "jax", "jaxlib", "flax")
# Python's other objects, such as files, locks and loggers, are no settings.
_PLAIN_VALUES = {"argparse", "array", "collections", "datetime", "decimal", "fractions"}
_PLAIN_VALUES |= {"configparser", "operator", "random", "re", "types"}
_BOOKKEEPING = ("_pytree__", "_object__", "_abc_")
_LINEN_BOOKKEEPING = ("_id", "_state", "_parent_ref", "scope")
_IDLE_METHODS = {"__repr__", "__str__", "__eq__", "__hash__", "__setattr__", "__delattr__"}
_IDLE_METHODS |= {"__replace__", "__annotate_func__"}


def package_of(value: Any) -> str:
    """The top-level package that defines the value's type."""
    return str(type(value).__module__).partition(".")[0]


def _state(value: Any) -> dict[str, Any]:
    """What pickling would store, which covers slots and objects that are written in C."""
    with suppress(Exception):
        _, arguments, *rest = value.__reduce_ex__(2)
        state, *items = rest or [None]
        is_slotted = isinstance(state, tuple) and len(state) == 2 and hasattr(value, "__slots__")
        state = (state[0] or {}) | state[1] if is_slotted else state or {}
        named = state if isinstance(state, dict) else {"state": state}
        arguments = [argument for argument in arguments if not isinstance(argument, type)]
        contents = arguments + [item for part in items if part for item in part]
        return {str(name): item for name, item in named.items()} | (
            {"contents": contents} if contents else {}
        )
    return dict(getattr(value, "__dict__", {}))


def _is_default(kind: type, name: str, value: Any) -> bool:
    with suppress(KeyError, TypeError, ValueError):
        return inspect.signature(kind.__init__).parameters[name].default is value  # type: ignore[misc]
    return False


def of_object(value: Any) -> dict[str, Any]:
    """A library's object omits those at their defaults, so that a new option changes nothing."""
    kind, package = type(value), package_of(value)
    is_own = is_users(value)
    if package == "rectified" and is_dataclass(value):
        kept = (f.name for f in fields(value) if f.compare and f.name != "metrics")
        return {name: getattr(value, name) for name in kept}
    if not is_own and package in sys.stdlib_module_names and package not in _PLAIN_VALUES:
        return {}
    return {
        name: item
        for name, item in sorted(_state(value).items())
        if not name.startswith("_" if package in _PUBLIC_SETTINGS else _BOOKKEEPING)
        and not (isinstance(value, linen.Module) and name in _LINEN_BOOKKEEPING)
        and not isinstance(inspect.getattr_static(kind, name, None), cached_property)
        and (is_own or not _is_default(kind, name, item))
    }


def of_class(kind: type) -> dict[str, Any]:
    """The methods and constants that the user wrote into a class or its bases."""
    members: dict[str, Any] = {}
    for base in kind.__mro__:
        for name, member in vars(base).items() if is_users(base) else ():
            is_special = name.startswith("__") and name.endswith("__")
            is_method = callable(member) or hasattr(type(member), "__get__")
            is_idle = name in _IDLE_METHODS or name.startswith(_BOOKKEEPING)
            is_slot = inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)
            if not (is_idle or is_slot or (is_special and not is_method)):
                members[f"{base.__name__}.{name}" if name in members else name] = member
    return members
