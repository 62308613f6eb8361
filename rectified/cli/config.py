"""The settings of each command. Their docstrings are its help."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

Times = Literal["uniform", "start-heavy", "logit-normal", "u-shaped"]
Loss = Literal["squared", "pseudo-huber"]


@dataclass(frozen=True)
class Train:
    """Train, from a TOML file or a preset (demo, plane, monge, fashion-mnist, cifar10)."""

    out: Path | None = None
    """The run directory. Repeating a command resumes its run."""
    source: str = "normal"
    """A file, or normal, moons, s-curve, eight-gaussians, wide-moons, wide-eight-gaussians."""
    target: str | None = None
    """A .npy, .npz, .csv, .tsv or .parquet file, a folder of images, or a built-in distribution."""
    labels: str | None = None
    """A column, or a file with a label or float conditions for each target. A folder's is label."""
    source_labels: str | None = None
    """The same for the source. If it has the column of --labels, that is used."""
    columns: tuple[str, ...] = ()
    """The columns to train on; all but the labels if not given."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out."""
    tensorboard: bool = False
    """Log to the run's tensorboard folder too."""
    rounds: int = 2
    """Reflow rounds after the first fit."""
    seed: int = 0
    """Decides everything that is random."""

    coupling: Literal["independent", "exact", "sinkhorn", "semidiscrete"] = "exact"
    """How the first fit's pairs are made."""
    block_size: int | None = None
    """Points paired together by exact or sinkhorn; 1024 if not given."""
    epsilon: float | None = None
    """Sinkhorn's regularisation, as a share of the cost's spread; 0.05 if not given."""
    cond_weight: float = 100.0
    """The weight of float conditions in the cost."""

    network: Literal["mlp", "gradient", "unet", "transformer"] = "mlp"
    """A gradient field comes closer to the Monge map. The last two are for images."""
    width: int | None = None
    """Units, or channels, in a hidden layer. Each network has its own defaults."""
    depth: int | None = None
    """Hidden layers, or a UNet's blocks at each resolution."""
    patch: int | None = None
    """The side of a transformer's patches."""
    multipliers: tuple[int, ...] | None = None
    """A UNet's channels at each resolution, as multiples of the width."""
    attention: tuple[int, ...] | None = None
    """The heights, in pixels, at which a UNet attends."""
    dropout: float | None = None
    """The rate inside an image network."""
    label_dropout: float | None = None
    """The share of points that an image network sees without labels, which guidance needs."""
    precision: Literal["float32", "bfloat16"] | None = None
    """What an image network computes in. Its weights stay in float32."""
    remat: bool = False
    """Compute an image network's blocks again for the gradient, to save memory."""

    steps: int | None = None
    """Optimiser steps in each round."""
    max_steps: int = 4000
    """The steps if --steps is not given. A small source gets fewer, lest it be learnt by heart."""
    batch_size: int = 256
    """Pairs in a step, over all devices together."""
    reuse: int = 1
    """How many steps each of the first fit's pairs serves in."""
    optimizer: Literal["adam", "soap"] = "adam"
    """SOAP costs more per step, and needs fewer."""
    learning_rate: float = 3e-3
    """The peak of the schedule."""
    ema: float = 0.999
    """The decay of the weights' moving average."""
    clip: float | None = None
    """The largest global norm of a gradient."""
    accumulate: int = 1
    """In how many parts a batch's gradient is computed, to save memory."""
    shard_state: bool = False
    """Share the weights and the optimiser's state among the devices."""
    times: Times = "uniform"
    """Where along the paths the first fit trains."""
    path: Literal["linear", "trigonometric", "diffusion", "bridge"] = "linear"
    """The first fit's path between the two points of a pair."""
    loss: Loss = "squared"
    """The first fit's loss."""

    reflow_share: float = 1.0
    """The length of a reflow round, as a share of the first fit's."""
    reflow_batch_size: int | None = None
    """The batch size of reflow rounds, if it differs."""
    reflow_learning_rate: float | None = None
    """The learning rate of reflow rounds, if it differs."""
    reflow_times: Times = "start-heavy"
    """Where reflow rounds train; start-heavy puts a quarter of the pairs at t = 0."""
    reflow_loss: Loss = "squared"
    """The loss of reflow rounds."""
    repair: bool = True
    """Re-pair generated pairs by exact OT. Without it, reflow stops short of the Monge map."""
    repair_block_size: int = 2048
    """Points re-paired together."""
    pairs: int = 65_536
    """The size of the pool of generated pairs."""
    backward: float = 0.5
    """The share of generated pairs that start from real targets."""
    solver_steps: int = 12
    """The RK4 steps that generate a pair."""
    reflow_guidance: float = 1.0
    """The guidance of the first generated pairs, which later flows keep. It needs --backward 0."""

    teacher: Path | None = None
    """A run whose last flow replaces the first fit, and whose network is trained further."""
    distill: int | None = None
    """Train the teacher's student for exactly this many Euler steps. It needs --rounds 1."""


@dataclass(frozen=True)
class Sample:
    """Draw new points from a run, or carry given ones through it."""

    run: Positional[Path]
    """The run directory."""
    out: Path
    """A .npy, .npz, .csv, .tsv or .parquet file, or a new folder for PNG files."""
    n: int | None = None
    """How many points to draw."""
    input: Path | None = None
    """A file or folder of points to carry, in place of --n."""
    label: str | None = None
    """One class for all points, a column of --input, or a file with a label for each."""
    columns: tuple[str, ...] = ()
    """The columns of --input that hold the points; by default those of the run."""
    ignore: tuple[str, ...] = ()
    """Columns of --input to leave out."""
    guidance: float = 1.0
    """The scale of classifier-free guidance."""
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


@dataclass(frozen=True)
class Launch:
    """Join other hosts, then run the command or the Python script that follows these options.

    Under Slurm or Open MPI, and on TPU pods, no option is needed.
    """

    coordinator: str | None = None
    """The first host's address, as HOST:PORT."""
    processes: int | None = None
    """How many processes there are."""
    process_id: int | None = None
    """This one's number, from 0."""
