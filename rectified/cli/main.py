"""`rectified COMMAND`: parse the arguments, run the command, and keep errors to one line."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import Positional, subcommand

from rectified.cli.config import Train, refuse_idle_options, starting_point
from rectified.errors import RectifiedError


@dataclass(frozen=True)
class Sample:
    """Draw new points from a run, or carry given ones through it."""

    run: Positional[Path]
    """The run directory."""
    out: Path
    """The .npy file to write."""
    n: int | None = None
    """How many points to draw."""
    input: Path | None = None
    """A .npy file of points to carry, in place of --n."""
    label: str | None = None
    """One class for all points, or a .npy file with a label or condition for each."""
    steps: int | None = None
    """Solver steps; if not given, 1 after reflow and 100 after a first fit alone."""
    solver: Literal["euler", "midpoint", "heun", "rk4", "adaptive"] = "euler"
    """The ODE solver."""
    inverse: bool = False
    """Carry --input from the target back to the source."""
    round: int | None = None
    """The round to use; the last if not given."""
    seed: int = 0
    """For the points that --n draws."""


@dataclass(frozen=True)
class Evaluate:
    """Measure every round of a run on its held-out points."""

    run: Positional[Path]
    """The run directory."""


@dataclass(frozen=True)
class Report:
    """Write one self-contained HTML page on a run, or compare several."""

    runs: Positional[tuple[Path, ...]]
    """The run directories."""
    out: Path | None = None
    """The page; report.html in the first run if not given."""


def _run(arguments: list[str]) -> None:
    start, from_file = Train(), False
    if arguments[:1] == ["train"] and arguments[1:] and not arguments[1].startswith("-"):
        from_file = arguments[1].lower().endswith(".toml")
        start = starting_point(arguments.pop(1))
    command = tyro.cli(
        Annotated[Train, subcommand("train", default=start)] | Sample | Evaluate | Report,
        args=arguments,
        prog="rectified",
        description="Straight, near-optimal flows between two distributions.",
    )
    from rectified.cli import commands  # only now, so that --help does not wait for JAX

    if isinstance(command, Train):
        unchosen = vars(Train() if from_file else start)
        refuse_idle_options(command, {k for k, v in vars(command).items() if v != unchosen[k]})
        commands.train(command)
    elif isinstance(command, Sample):
        commands.sample(**vars(command))
    elif isinstance(command, Evaluate):
        commands.evaluate(command.run)
    else:
        commands.report(command.runs, command.out)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except (RectifiedError, OSError) as error:
        print(f"rectified: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("rectified: interrupted; repeat the command to go on", file=sys.stderr)
        return 130
    return 0
