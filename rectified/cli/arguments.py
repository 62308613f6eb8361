"""The objects that the settings of `rectified train` stand for."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

import rectified as rf
from rectified.cli.config import Train
from rectified.cli.presets import starting_point
from rectified.errors import InputError
from rectified.nets.catalogue import NETWORKS, options_of
from rectified.training.reflow import REFLOW_TIMES


def refuse_idle_options(config: Train, given: set[str]) -> None:
    """Refuse any of the `given` settings that the others leave without effect."""
    reflowing = {"repair", "repair_block_size", "pairs", "backward", "solver_steps"}
    reflowing |= {field.name for field in fields(Train) if field.name.startswith("reflow_")}
    first_fit = {"coupling", "block_size", "epsilon", "reuse", "times", "path", "loss"}
    shaping = {option for kind in NETWORKS for option in options_of(kind)}
    rules = [
        (True, shaping - {*options_of(config.network)}, f"--network {config.network}"),
        (config.coupling != "sinkhorn", {"epsilon"}, f"--coupling {config.coupling}"),
        (config.coupling in ("independent", "semidiscrete"), {"block_size"}, "this coupling"),
        (config.labels is None, {"source_labels", "cond_weight"}, "no --labels"),
        (config.steps is not None, {"max_steps"}, "--steps"),
        (config.rounds == 0, reflowing, "--rounds 0"),
        (not config.repair, {"repair_block_size"}, "--no-repair"),
        (config.teacher is None, {"distill"}, "no --teacher"),
        (config.teacher is not None, first_fit | shaping | {"network"}, "a --teacher"),
        (config.distill is not None, {"reflow_times"}, "--distill"),
    ]
    for applies, idle, cause in rules:
        if applies and idle & given:
            raise InputError(f"--{min(idle & given).replace('_', '-')} has no effect with {cause}")


def reflow_arguments(config: Train) -> dict[str, Any]:
    """The keywords of `rf.reflow` that say how to train, as opposed to what on."""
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
        "batch_size": config.reflow_batch_size,
        "learning_rate": config.reflow_learning_rate,
        "times": times[config.reflow_times] if config.distill is None else rf.Grid(config.distill),
        "loss": losses[config.reflow_loss],
    }
    repair = rf.Exact() if config.repair else None
    unchanged = ["rounds", "max_steps", "reflow_share", "batch_size", "reuse", "optimizer"]
    unchanged += ["learning_rate", "ema", "clip", "accumulate", "shard_state"]
    unchanged += [] if config.steps is None else ["steps"]
    arguments = {name: getattr(config, name) for name in unchanged} | {
        "times": times[config.times],
        "path": paths[config.path],
        "loss": losses[config.loss],
        "cost": rf.Cost(cond_weight=config.cond_weight),
        "later": {name: value for name, value in later.items() if value is not None},
        "renewal": rf.Renewal(
            config.pairs,
            repair,
            config.repair_block_size,
            config.backward,
            config.solver_steps,
            config.reflow_guidance,
        ),
    }
    if config.teacher is not None:
        teacher = rf.load(config.teacher)
        return arguments | {"teacher": teacher, "model": teacher.model}
    options = {name: getattr(config, name) for name in options_of(config.network)}
    options = {name: value for name, value in options.items() if value is not None}
    return arguments | {
        "model": partial(NETWORKS[config.network], **options),
        "matcher": matchers[config.coupling],
        "block_size": None if config.coupling == "semidiscrete" else config.block_size,
    }


def preset(name: str, **changes: Any) -> dict[str, Any]:
    """A preset or TOML file as keywords: `rf.reflow(a, b, **rf.preset("monge", rounds=3))`.

    `changes` are named like the flags of `rectified train`.
    """
    return reflow_arguments(replace(starting_point(name), **changes))
