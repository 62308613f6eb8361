"""The settings of `rectified train`, its presets, and the objects that they stand for."""

import math
import tomllib
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import rectified as rf
from rectified.errors import InputError

Times = Literal["uniform", "start-heavy", "logit-normal", "u-shaped"]
Loss = Literal["squared", "pseudo-huber"]


@dataclass(frozen=True)
class Train:
    """Train a flow. Start from a preset (demo, plane, monge) or a TOML file of these settings."""

    out: Path | None = None
    """The run directory. Repeating a command resumes its run."""
    source: str = "normal"
    """A .npy file, or normal, moons, s-curve, eight-gaussians, wide-moons, wide-eight-gaussians."""
    target: str | None = None
    """A .npy file or a built-in distribution."""
    labels: Path | None = None
    """A .npy file with a label, or float conditions, for each target point."""
    source_labels: Path | None = None
    """The same for the source, if it has its own."""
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

    network: Literal["mlp", "gradient"] = "mlp"
    """A gradient field comes closer to the Monge map."""
    width: int | None = None
    """Units in a hidden layer; chosen from the dimension if not given."""
    depth: int = 3
    """Hidden layers."""

    steps: int = 4000
    """Optimiser steps in each round."""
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
    times: Times = "uniform"
    """Where along the paths the first fit trains."""
    path: Literal["linear", "trigonometric", "diffusion", "bridge"] = "linear"
    """The first fit's path between the two points of a pair."""
    loss: Loss = "squared"
    """The first fit's loss."""

    reflow_share: float = 1.0
    """The length of a reflow round, as a share of `steps`."""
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

    teacher: Path | None = None
    """A run whose last flow replaces the first fit, and whose network is trained further."""
    distill: int | None = None
    """Train the teacher's student for exactly this many Euler steps. It needs --rounds 1."""


PRESETS = {
    "demo": Train(
        source="wide-moons",
        target="wide-eight-gaussians",
        coupling="independent",
        learning_rate=1e-2,
    ),
    "plane": Train(
        width=64,
        depth=4,
        optimizer="soap",
        learning_rate=1e-2,
        steps=8000,
        batch_size=512,
        block_size=4096,
        reuse=8,
        reflow_loss="pseudo-huber",
        rounds=1,
    ),
    "monge": Train(
        network="gradient",
        optimizer="soap",
        learning_rate=1e-2,
        steps=14_000,
        batch_size=1024,
        block_size=8192,
        reuse=12,
        reflow_share=0.3,
        reflow_batch_size=512,
        reflow_learning_rate=3e-3,
        reflow_loss="pseudo-huber",
        pairs=200_000,
        solver_steps=8,
        rounds=1,
    ),
}


def starting_point(name: str) -> Train:
    """The settings of a preset or a TOML file. Paths in a file are relative to that file."""
    if name in PRESETS:
        return PRESETS[name]
    if not name.lower().endswith(".toml"):
        raise InputError(f"{name!r} is neither a .toml file nor a preset ({', '.join(PRESETS)})")
    from pydantic import TypeAdapter, ValidationError  # slow to import

    try:
        written = tomllib.loads(Path(name).read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{name} is not valid TOML in UTF-8: {error}") from None
    values = {key.replace("-", "_"): value for key, value in written.items()}
    if unknown := sorted(values.keys() - {field.name for field in fields(Train)}):
        raise InputError(
            f"{name} has an unknown setting, {unknown[0]!r}: see rectified train --help"
        )
    try:
        config = TypeAdapter(Train).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{name}: {problem['loc'][0]}: {problem['msg']}") from None
    beside = Path(name).parent
    moved: dict[str, Any] = {k: beside / v for k, v in vars(config).items() if isinstance(v, Path)}
    files = {k: v for k in ("source", "target") if Path(v := getattr(config, k) or "").suffix}
    moved |= {key: str(beside / file) for key, file in files.items()}
    return replace(config, **moved)


def refuse_idle_options(config: Train, given: set[str]) -> None:
    """Refuse any of the `given` settings that the others leave without effect."""
    reflowing = {"repair", "repair_block_size", "pairs", "backward", "solver_steps"}
    reflowing |= {field.name for field in fields(Train) if field.name.startswith("reflow_")}
    first_fit = {"coupling", "block_size", "epsilon", "reuse", "times", "path", "loss"}
    rules = [
        (config.coupling != "sinkhorn", {"epsilon"}, f"--coupling {config.coupling}"),
        (config.coupling in ("independent", "semidiscrete"), {"block_size"}, "this coupling"),
        (config.labels is None, {"source_labels", "cond_weight"}, "no --labels"),
        (config.rounds == 0, reflowing, "--rounds 0"),
        (not config.repair, {"repair_block_size"}, "--no-repair"),
        (config.teacher is None, {"distill"}, "no --teacher"),
        (config.teacher is not None, first_fit | {"network", "width", "depth"}, "a --teacher"),
        (config.distill is not None, {"reflow_times"}, "--distill"),
    ]
    for applies, idle, cause in rules:
        if applies and idle & given:
            raise InputError(f"--{min(idle & given).replace('_', '-')} has no effect with {cause}")


def reflow_arguments(config: Train) -> dict[str, Any]:
    """The keywords of `rf.reflow` that say how to train, as opposed to what on."""
    from rectified.nets.catalogue import NETWORKS
    from rectified.training.reflow import REFLOW_TIMES

    times = {
        "uniform": rf.Uniform(),
        "start-heavy": REFLOW_TIMES,
        "logit-normal": rf.LogitNormal(),
        "u-shaped": rf.UShaped(),
    }
    losses = {"squared": rf.squared_loss, "pseudo-huber": rf.pseudo_huber_loss}
    paths = {
        "linear": rf.linear,
        "trigonometric": rf.trigonometric,
        "diffusion": rf.VariancePreserving(),
        "bridge": rf.BrownianBridge(),
    }
    matchers = {
        "independent": rf.Independent(),
        "exact": rf.Exact(),
        "sinkhorn": rf.Sinkhorn() if config.epsilon is None else rf.Sinkhorn(config.epsilon),
        "semidiscrete": rf.Semidiscrete(),
    }
    later = {
        "steps": math.ceil(config.steps * config.reflow_share),
        "batch_size": config.reflow_batch_size,
        "learning_rate": config.reflow_learning_rate,
        "times": times[config.reflow_times] if config.distill is None else rf.Grid(config.distill),
        "loss": losses[config.reflow_loss],
    }
    repair = rf.Exact() if config.repair else None
    unchanged = ("rounds", "steps", "batch_size", "reuse", "optimizer", "learning_rate", "ema")
    arguments = {name: getattr(config, name) for name in unchanged} | {
        "times": times[config.times],
        "path": paths[config.path],
        "loss": losses[config.loss],
        "cost": rf.Cost(cond_weight=config.cond_weight),
        "later": {name: value for name, value in later.items() if value is not None},
        "renewal": rf.Renewal(
            config.pairs, repair, config.repair_block_size, config.backward, config.solver_steps
        ),
    }
    if config.teacher is not None:
        teacher = rf.load(config.teacher)
        return arguments | {"teacher": teacher, "model": teacher.model}
    return arguments | {
        "model": partial(NETWORKS[config.network], width=config.width, depth=config.depth),
        "matcher": matchers[config.coupling],
        "block_size": None if config.coupling == "semidiscrete" else config.block_size,
    }


def preset(name: str, **changes: Any) -> dict[str, Any]:
    """A preset or TOML file as keywords: `rf.reflow(a, b, **rf.preset("monge", rounds=3))`.

    `changes` are named like the flags of `rectified train`.
    """
    return reflow_arguments(replace(starting_point(name), **changes))
