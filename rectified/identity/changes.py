"""How two descriptions differ, and which differences training makes by itself."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
from flax import nnx

from rectified.identity.code import is_users
from rectified.identity.descriptions import Describer

_TALLY = "<changed by training>"
_WATCHED_NUMBERS = 1 << 20

_tallies: set[str] = set()
_last_used: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Difference(NamedTuple):
    """It has a `path` from the top, and is `named` from the nearest of the user's own things."""

    path: str
    named: str
    old: Any
    new: Any

    def __str__(self) -> str:
        name, _, last = self.path.rpartition(".")
        if last == "__code__":
            return f"the code of {name.replace('.__class__', '')} has changed"
        return f"{self.path} was {_brief(self.old)} and is now {_brief(self.new)}"


def _brief(value: Any) -> str:
    if isinstance(value, dict) and "type" in value:
        return _brief(value["function"]) if "function" in value else str(value["type"])
    return text if len(text := repr(value)) <= 80 else f"{text[:77]}..."


def _entries(value: Any, named: str) -> tuple[dict[Any, Any], str]:
    """A container's entries, and the name under which they are known wherever it appears."""
    if isinstance(value, list):
        return dict(enumerate(value)), named
    if "__code__" in value or "__class__" in value:
        return value, f"{value.get('type')}{value.get('__code__', '')}"
    if not named.startswith(".") or not isinstance(function := value.get("function"), dict):
        return value, named
    return value, f"{_entries(function, named)[1]}()"  # a `partial`, which is known by its function


def _are_alike(old: Any, new: Any, path: str) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and not path.endswith("shape")
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    return not path or old.get("type") == new.get("type")


def differences(
    old: Any, new: Any, *, by_key: bool = True, path: str = "", named: str = ""
) -> Iterator[Difference]:
    """Where two descriptions differ. Unless `by_key`, a dict with other keys differs as a whole."""
    if _TALLY in (old, new) or old == new:
        return
    if _are_alike(old, new, path):
        (before, owner), (after, _) = _entries(old, named), _entries(new, named)
        if by_key or "type" in before or path.endswith("__") or before.keys() == after.keys():
            for key in before | after:
                inner = {"path": f"{path}.{key}".lstrip("."), "named": f"{owner}.{key}"}
                yield from differences(before.get(key), after.get(key), by_key=by_key, **inner)
            return
    yield Difference(path, named, old, new)


def first_difference(old: Any, new: Any) -> str | None:
    """The same in words."""
    return next(map(str, differences(old, new)), None)


def without_tallies(description: Any, named: str = "") -> Any:
    """With a wildcard for each counter, list or cache that training in this process has filled."""
    if named in _tallies:
        return _TALLY
    if not isinstance(description, dict | list):
        return description
    entries, owner = _entries(description, named)
    masked = {key: without_tallies(value, f"{owner}.{key}") for key, value in entries.items()}
    return masked if isinstance(description, dict) else [*masked.values()]


def _is_tally(change: Difference) -> bool:
    """A number that counts down or decays is none: where it starts is a setting."""
    old, new = change.old, change.new
    if isinstance(old, int | float) and old and math.isfinite(old):
        return isinstance(old, int) and isinstance(new, int) and new > old
    return True


def _glance(value: Any) -> Any:
    return Describer(_WATCHED_NUMBERS, has_weights=False)(value)


def _has_changed(value: Any) -> bool:
    now = _glance(value)
    with suppress(TypeError):  # what cannot be a key here cannot be one to `jit`
        before, _last_used[value] = _last_used.get(value, now), now
        return any(differences(without_tallies(before), without_tallies(now)))
    return False


class Watch:
    """Looks at the user's functions and objects before training, and again on `note`.

    `jit` knows them by identity, so if one has changed since it was last trained with, whatever
    was compiled is dropped.
    """

    def __init__(self, *values: Any) -> None:
        self._values, describer = values, Describer(_WATCHED_NUMBERS, has_weights=False)
        self._before = describer(values)
        own = [v for v in describer.met.values() if is_users(v) and not isinstance(v, nnx.Module)]
        if sum(map(_has_changed, own)):
            jax.clear_caches()

    def note(self) -> None:
        """Take what has changed since the start for tallies."""
        changes = differences(self._before, _glance(self._values), by_key=False)
        _tallies.update(c.named for c in changes if _is_tally(c) and not c.named.startswith("."))


@contextmanager
def watching(*values: Any) -> Iterator[Watch]:
    """A `Watch` that takes note at the end, however that comes."""
    watch = Watch(*values)
    try:
        yield watch
    finally:
        watch.note()
