"""A line on a terminal or in a notebook that says what a long solve is doing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LONG_WAIT = 30_000  # points

_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=lambda _: None)


def report(step: str) -> None:
    """Say what comes next, if anyone is shown it."""
    _listener.get()(step)


@contextmanager
def shown(points: int) -> Iterator[None]:
    """Show the reports of a solve for this many points, unless it runs in the background."""
    if points < _LONG_WAIT or threading.current_thread() is not threading.main_thread():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), "Exact transport: {task.description}"
    console = Console(stderr=True)
    is_watched = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not is_watched) as line:
        task = line.add_task("sorting the points")
        token = _listener.set(lambda step: line.update(task, description=step, refresh=True))
        try:
            yield
        finally:
            _listener.reset(token)
