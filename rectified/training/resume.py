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

from rectified.errors import RunError
from rectified.flows.flow import Flow
from rectified.training.evaluation import HeldOut
from rectified.training.fit import State
from rectified.training.run import Run, numbered
from rectified.training.settings import first_difference
from rectified.training.storage import load_checkpoint, save_checkpoint, writing

CHECKPOINT_SECONDS = 60.0

_LOCK = ".lock"


@contextmanager
def open_run(path: Path, untrained: Flow, settings: Any, held_out: HeldOut) -> Iterator[Run]:
    """Create a run, or reopen one with the same settings, as its only writer."""
    run, is_new = Run(path), not (path / "run.json").exists()
    others = {entry.name for entry in path.glob("*")} - {_LOCK, "run.json.partial"}
    if path.is_file() or (is_new and others):
        raise RunError(f"{path} is neither empty nor a run directory, and is left as it is")
    if not is_new:
        run.manifest  # noqa: B018 (refuses another program's directory before it is touched)
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path / _LOCK, timeout=0))
        except Timeout:
            raise RunError(f"another process is writing to {path}") from None
        run = Run(path)  # read again, now that nobody else can write
        if run.rounds or any((path / "progress").glob("*/*")):
            given = json.loads(json.dumps(settings))
            if difference := first_difference(run.manifest["settings"], given):
                raise RunError(f"{path} holds another run ({difference}): choose a new directory")
        else:  # nothing was learnt yet, so other settings may take the directory over
            for name in ("data.npz", "potentials.npz"):
                (path / name).unlink(missing_ok=True)
            run.write_manifest(untrained, settings)
            run.write_data(untrained, held_out)
        yield run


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
        step = max(numbered(self._folder), default=0)
        state = load_checkpoint(self._folder / str(step), fresh) if step else fresh
        with_step = [(r, (r["round"], r.get("step", float("inf")))) for r in self._run.records()]
        kept = [json.dumps(r) + "\n" for r, when in with_step if when <= (self._round, step)]
        with writing(self._run.path / "metrics.jsonl") as file:
            file.write("".join(kept).encode())
        return state

    def offer(self, state: State) -> None:
        """Save if it is time to, keeping the checkpoint before this one too."""
        if self._signal or time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            save_checkpoint(self._folder / str(int(state.step)), state)
            for step in numbered(self._folder)[:-2]:
                shutil.rmtree(self._folder / str(step))
            self._saved_at = time.monotonic()
        if self._signal:
            self.__exit__()


def finish_round(run: Run, round: int, flow: Flow) -> None:
    """Store a round's result, which makes the checkpoints inside it needless."""
    run.write_round(round, flow)
    shutil.rmtree(run.path / "progress", ignore_errors=True)
