"""Trees of arrays on disk: weights through Orbax, and data as `.npz`. Nothing is pickled."""

import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import jax
import numpy as np

from rectified import hosts
from rectified.data.writing import writing
from rectified.devices import whole
from rectified.errors import RunError
from rectified.runs import checksums

_NOTES = "notes.json"


def save_data(path: Path, tree: Any) -> None:
    """Store dicts and lists of arrays. Other containers come back as lists of their leaves."""
    leaves, structure = jax.tree.flatten(tree)
    outline = json.dumps(jax.tree.unflatten(structure, range(len(leaves))), default=jax.tree.leaves)
    with writing(path) as file:
        np.savez(file, *leaves, outline=outline)


def load_data(path: Path) -> Any:
    """What `save_data` stored."""
    try:
        with ZipFile(path) as archive:  # NumPy checks only the entries that it reads to their end
            if name := archive.testzip():
                raise ValueError(f"{name} does not match its checksum")
        with np.load(path, allow_pickle=False) as file:
            return jax.tree.map(lambda k: file[f"arr_{k}"], json.loads(file["outline"].item()))
    except Exception as error:  # a damaged archive can raise nearly anything
        raise RunError(f"{path} is missing or damaged: {error}") from error


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            jax.random.key_data(leaf) if _is_key(leaf) else leaf
        )
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """Once one array fails, Orbax would print a traceback for each of the others."""
    usual, loggers = sys.unraisablehook, [logging.getLogger(name) for name in ("absl", "asyncio")]

    def unless_loop_is_closed(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            usual(event)

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    sys.unraisablehook = unless_loop_is_closed
    for logger in loggers:
        logger.addFilter(has_no_traceback)
    yield
    # Only after a success, since what a failure left running ends later, on other threads.
    sys.unraisablehook = usual
    for logger in loggers:
        logger.removeFilter(has_no_traceback)


@contextmanager
def _checkpointer(failure: str) -> Iterator[Any]:
    """Orbax for this process alone, with any failure as one error."""
    import orbax.checkpoint as ocp  # slow to import

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    try:
        with _quietly(), ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    except Exception as error:  # Orbax raises a bare Exception for unreadable arrays
        cause = str(error).partition("\n")[0].partition(" [")[0][:300]
        if number := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error)):
            cause = os.strerror(int(number[1]))
        raise RunError(f"{failure}: {cause}") from error


def save_checkpoint(path: Path, tree: Any, owner: str | None, notes: Any = None) -> None:
    """Write an Orbax checkpoint, which appears at `path` whole, with its checksums, or not at all.

    It holds whole arrays, so that it does not depend on the devices, and any `notes` as JSON. Only
    the same `owner` can load it. Every process must call this.
    """
    arrays = {name: np.asarray(whole(leaf)) for name, leaf in _by_name(tree).items()}
    unsealed = path.resolve().with_suffix(".partial")

    def remove_unfinished() -> None:
        for folder in unsealed.parent.glob(f"{unsealed.name}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def write() -> None:
        remove_unfinished()
        try:
            with _checkpointer(f"cannot write the checkpoint {path}") as checkpointer:
                checkpointer.save(unsealed, arrays)
                if notes:
                    (unsealed / _NOTES).write_text(json.dumps(notes), "utf-8")
                checksums.seal(unsealed, owner)
                unsealed.rename(path)
        finally:
            remove_unfinished()

    hosts.once(write)


def load_notes(path: Path) -> dict[str, Any]:
    """The notes of a checkpoint that `load_checkpoint` has accepted."""
    return json.loads((path / _NOTES).read_bytes()) if (path / _NOTES).exists() else {}


def load_checkpoint(path: Path, like: Any, owner: str | None) -> Any:
    """The checkpoint at `path`, in the structure of `like`, whose shapes it must have.

    Without an `owner`, as in format 1, it need not have checksums.
    """
    failure = f"the checkpoint {path} is damaged (remove it to go on from the one before)"
    if (owner or (path / checksums.LISTING).exists()) and (flaw := checksums.flaw(path, owner)):
        raise RunError(f"{failure}: {flaw}")
    with _checkpointer(failure) as checkpointer:
        stored = checkpointer.restore(path.resolve())
    wanted, (leaves, structure) = _by_name(like), jax.tree.flatten(like)
    for name, leaf in zip(wanted, leaves, strict=True):
        if _is_key(leaf) and name in stored:  # JAX's default kind of key may have been another
            stored[name] = stored[name].take(range(wanted[name].shape[-1]), axis=-1, mode="wrap")
    for name in [*wanted, *stored]:
        have, need = (np.shape(t[name]) if name in t else "absent" for t in (stored, wanted))
        if have != need:
            raise RunError(
                f"{path} holds another architecture: {name} is {have} there and {need} here"
            )
    restored = (
        jax.random.wrap_key_data(stored[name], impl=jax.random.key_impl(leaf))
        if _is_key(leaf)
        else np.asarray(stored[name], leaf.dtype)
        for name, leaf in zip(wanted, leaves, strict=True)
    )
    return jax.tree.unflatten(structure, restored)
