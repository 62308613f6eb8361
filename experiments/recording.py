"""Timing, tables and stored results, shared by the experiments."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from hashlib import sha256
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


@cache
def _code() -> str:
    """A checksum of the library, of the experiments and of the locked versions."""
    root = Path(__file__).parents[1]
    files = [
        *root.glob("rectified/**/*.py"),
        *root.glob("experiments/*.py"),
        root / "requirements.lock",
    ]
    return sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """The result stored at `path`, so that a long run can go on, unless the code has changed."""
    stored = json.loads(path.read_text()) if path.exists() else None
    if not isinstance(stored, dict) or stored.get("code") != _code():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"code": _code(), "result": compute()}))
    return json.loads(path.read_text())["result"]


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
