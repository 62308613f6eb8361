"""Timing, tables and stored results, shared by the experiments."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def best_seconds(function: Callable[[], Any], budget: float = 0.3) -> float:
    """The fastest of as many calls as fit in `budget` seconds, and at least one."""
    times: list[float] = []
    while sum(times) < budget:
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """The result stored at `path`, computed first if need be, so that a long run can go on."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table row by row, and store it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for part in ([header, ["---"] * len(header)], rows):
            for row in part:
                cells = (f"{c:.3g}" if isinstance(c, float) and c < 999 else c for c in row)
                line = " | ".join(f"{c:.0f}" if isinstance(c, float) else str(c) for c in cells)
                print(f"| {line} |", flush=True)
                print(f"| {line} |", file=file)
