"""Trees of arrays on disk: weights through Orbax, and data as `.npz`. Nothing is pickled."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import jax
import numpy as np

from rectified import hosts
from rectified.data.writing import writing
from rectified.devices import whole
from rectified.errors import RunError


def save_data(path: Path, tree: Any) -> None:
    """Store dicts and lists of arrays. Other containers come back as lists of their leaves."""
    leaves, structure = jax.tree.flatten(tree)
    outline = json.dumps(jax.tree.unflatten(structure, range(len(leaves))), default=jax.tree.leaves)
    with writing(path) as file:
        np.savez(file, *leaves, outline=outline)


def load_data(path: Path) -> Any:
    """What `save_data` stored."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return jax.tree.map(lambda k: file[f"arr_{k}"], json.loads(file["outline"].item()))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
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
def _checkpointer(failure: str) -> Iterator[Any]:
    """Orbax for this process alone, with any failure as one error."""
    import orbax.checkpoint as ocp  # slow to import

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    except Exception as error:  # Orbax raises a bare Exception for unreadable arrays
        cause = str(error).partition("\n")[0].partition(" [")[0][:300]
        raise RunError(f"{failure}: {cause}") from error


def save_checkpoint(path: Path, tree: Any) -> None:
    """Write an Orbax checkpoint, which appears at `path` whole or not at all.

    It holds whole arrays, so that it does not depend on the devices. Every process must call this.
    """
    arrays = {name: np.asarray(whole(leaf)) for name, leaf in _by_name(tree).items()}

    def write() -> None:
        with _checkpointer(f"cannot write the checkpoint {path}") as checkpointer:
            checkpointer.save(path.resolve(), arrays)

    hosts.once(write)


def load_checkpoint(path: Path, like: Any) -> Any:
    """The checkpoint at `path`, in the structure of `like`, whose shapes it must have."""
    advice = "remove it to go on from the one before"
    with _checkpointer(f"the checkpoint {path} is damaged ({advice})") as checkpointer:
        stored = checkpointer.restore(path.resolve())
    wanted = _by_name(like)
    for name in [*wanted, *stored]:
        have, need = (np.shape(t[name]) if name in t else "absent" for t in (stored, wanted))
        if have != need:
            raise RunError(
                f"{path} holds another architecture: {name} is {have} there and {need} here"
            )
    leaves, structure = jax.tree.flatten(like)
    restored = (
        jax.random.wrap_key_data(stored[name], impl=jax.random.key_impl(leaf))
        if _is_key(leaf)
        else np.asarray(stored[name], leaf.dtype)
        for name, leaf in zip(wanted, leaves, strict=True)
    )
    return jax.tree.unflatten(structure, restored)
