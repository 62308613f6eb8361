"""Writing to a run directory so that a run which stops anywhere can go on from there."""

import json
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rectified import hosts
from rectified.errors import RunError
from rectified.flows.flow import Flow
from rectified.training.evaluation import HeldOut
from rectified.training.run import Run, numbered
from rectified.training.settings import first_difference
from rectified.training.step import State
from rectified.training.storage import load_checkpoint, save_checkpoint

CHECKPOINT_SECONDS = 60.0

_LOCK = ".lock"


@contextmanager
def open_run(path: Path, untrained: Flow, settings: Any, held_out: HeldOut) -> Iterator[Run]:
    """Create a run, or reopen one with the same settings, as its only writer."""
    settings = json.loads(json.dumps(settings))
    if difference := first_difference(hosts.once(lambda: settings), settings):
        raise RunError(f"this process's settings are not the first one's: {difference}")
    with ExitStack() as stack:
        hosts.once(lambda: stack.enter_context(_locked(path)) and None)
        hosts.once(lambda: _prepare(Run(path), untrained, settings, held_out))
        yield Run(path)


def _locked(path: Path) -> Any:
    run, is_new = Run(path), not (path / "run.json").exists()
    others = {entry.name for entry in path.glob("*")} - {_LOCK, "run.json.partial"}
    if path.is_file() or (is_new and others):
        raise RunError(f"{path} is neither empty nor a run directory, and is left as it is")
    if not is_new:
        run.manifest  # noqa: B018 (refuses another program's directory before it is touched)
    path.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise RunError(f"another process is writing to {path}") from None


def _prepare(run: Run, untrained: Flow, settings: Any, held_out: HeldOut) -> None:
    path, has_learnt = run.path, run.rounds or any(run.path.glob("progress/*/*"))
    if has_learnt or (path / "data.npz").exists():
        if not (difference := first_difference(run.manifest["settings"], settings)):
            return
        if has_learnt:
            raise RunError(f"{path} holds another run ({difference}): choose a new directory")
    # Nothing was learnt yet, so other settings may take the directory over.
    for name in ("data.npz", "potentials.npz"):
        (path / name).unlink(missing_ok=True)
    shutil.rmtree(path / "pairs", ignore_errors=True)
    run.write_manifest(untrained, settings)
    Run(path).write_data(untrained, held_out)


class Progress:
    """The checkpoints inside one round's fit. While open, SIGTERM and Ctrl-C save first."""

    def __init__(self, run: Run, round: int) -> None:
        self._run, self._round, self._folder = run, round, run.path / "progress" / str(round)
        self._saved_at, self._signal = time.monotonic(), 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Progress":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._defer)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_handlers()
        number, self._signal = self._signal, 0
        if number:
            signal.raise_signal(number)

    def _defer(self, number: int, _: object) -> None:
        self._signal = number
        self._restore_handlers()  # so that a second signal acts at once

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def restore(self, fresh: State) -> State:
        """The latest state, with the metrics cut back to its step."""
        step = hosts.once(lambda: max(numbered(self._folder), default=0))
        state = load_checkpoint(self._folder / str(step), fresh) if step else fresh
        hosts.once(lambda: self._run.cut_log(self._round, step))
        return state

    def offer(self, state: State) -> None:
        """Save if it is time to, or if any process has had a signal."""
        is_due = time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        signals, due = zip(*hosts.exchange(lambda: (self._signal, is_due)), strict=True)
        if any(signals) or any(due):
            save_checkpoint(self._folder / str(int(state.step)), state)
            hosts.once(self._keep_last_two)
            self._saved_at = time.monotonic()
        if any(signals):
            self._signal = max(signals)
            self.__exit__()

    def _keep_last_two(self) -> None:
        for step in numbered(self._folder)[:-2]:
            shutil.rmtree(self._folder / str(step))


def finish_round(run: Run, round: int, flow: Flow) -> None:
    """Store a round's result, which makes the checkpoints inside it needless."""
    run.write_round(round, flow)
    hosts.once(lambda: shutil.rmtree(run.path / "progress", ignore_errors=True))
