"""What a user's function does, read from its bytecode, which knows no comments, lines or paths."""

import dis
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from rectified.memory import digest_json

_LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


@cache
def is_users_file(name: str) -> bool:
    """Whether this file's code is neither Python's, nor an installed library's, nor ours."""
    if name.startswith("<"):  # typed at a prompt, unless it is built into Python
        return not name.startswith("<frozen")
    path = Path(name).resolve()
    is_installed = {"site-packages", "dist-packages"} & {*path.parts}
    return not (is_installed or any(map(path.is_relative_to, _LIBRARIES)))


def is_users_module(name: str) -> bool:
    """The same for a module. A notebook's or a script's counts as the user's."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names and not hasattr(sys.modules.get(package), "__file__"):
        return False
    files = (getattr(sys.modules.get(module), "__file__", None) for module in (name, package))
    return name == "__main__" or is_users_file(next(filter(None, files), "<unknown>"))


def is_users(value: Any) -> bool:
    """The same for a function, a class or an instance."""
    if isinstance(value, FunctionType):
        return is_users_file(value.__code__.co_filename)
    return is_users_module(str((value if isinstance(value, type) else type(value)).__module__))


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return checksum(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


@cache
def checksum(code: CodeType) -> str:
    """It covers the functions that are defined inside, and leaves the docstring out."""
    steps: list[Any] = []
    for step in dis.get_instructions(code):
        if step.argval in ("__doc__", "__firstlineno__") and step.opname == "STORE_NAME":
            steps.pop()
        else:
            is_constant = step.opcode in dis.hasconst
            steps.append(
                [
                    step.opname,
                    _constant(code.co_consts[step.arg or 0] if is_constant else step.argval),
                ]
            )
    return digest_json([steps, inspect.getargs(code), code.co_exceptiontable.hex()])


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@cache
def reads(code: CodeType, *operations: str) -> dict[str, set[str | None]]:
    """The names that a function loads by these operations, such as `LOAD_GLOBAL`.

    With each come the attributes that it takes, and `None` if it uses the value as a whole.
    """
    found: dict[str, set[str | None]] = {}
    for step, following in pairwise(_instructions(code)):
        if step.opname in operations:
            takes = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            found.setdefault(step.argval, set()).add(following.argval if takes else None)
    return dict(sorted(found.items()))


def imported(code: CodeType) -> dict[str, str]:
    """The checksums of the user's modules that a function imports itself. None is run."""
    names = {*reads(code, "IMPORT_NAME")} - {"__main__"}
    specs = (find_spec(name) for name in sorted(names) if name.isidentifier())
    return {
        spec.name: checksum(spec.loader.get_code(spec.name))  # type: ignore[union-attr]
        for spec in specs
        if spec and str(spec.origin).endswith(".py") and is_users_file(str(spec.origin))
    }


def may_answer(function: Any) -> bool:
    """Whether a call may return anything but `None`."""
    while isinstance(function, partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return code is None or any(
        step.argval is not None
        if step.opname == "RETURN_CONST"
        else step.is_jump_target or (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, step in pairwise(dis.get_instructions(code))
        if step.opname in ("RETURN_CONST", "RETURN_VALUE")
    )
