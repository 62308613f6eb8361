"""The driver: fit, then generate pairs from the flow, re-pair them and fit again."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from flax import nnx

from rectified import hosts, keys
from rectified.couplings.coupling import Coupling
from rectified.couplings.minibatch import Minibatch
from rectified.couplings.renewal import Renewal
from rectified.couplings.semidiscrete import Potentials, Semidiscrete, SemidiscreteCoupling
from rectified.data.distributions import Distribution, Empirical, as_source_and_target, point_shape
from rectified.data.labels import number_classes
from rectified.data.points import listed
from rectified.errors import InputError
from rectified.flows.flow import Flow
from rectified.flows.frame import Frame
from rectified.flows.paths import linear
from rectified.flows.times import Grid, Uniform
from rectified.flows.velocity import Velocity
from rectified.memory import digest
from rectified.nets.mlp import MLP
from rectified.ot.matchers import Exact, Matcher
from rectified.pairs import take
from rectified.training.evaluation import HeldOut, split_data
from rectified.training.fit import Callback, frame_of, untrained_flow
from rectified.training.recipe import Recipe
from rectified.training.resume import open_run
from rectified.training.rounds import SPLIT, Rounds
from rectified.training.run import Run
from rectified.training.settings import describe, describe_data
from rectified.training.storage import load_data, save_data

REFLOW_TIMES = Uniform(at_start=0.25)


def reflow(
    source: Any,
    target: Any,
    *,
    rounds: int = 2,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    cond: Any = None,
    source_cond: Any = None,
    model: nnx.Module | Callable[..., nnx.Module] = MLP,
    matcher: Matcher | Semidiscrete = Exact(),
    block_size: int | None = None,
    cost: Any = None,
    renewal: Renewal = Renewal(),
    teacher: Flow | Velocity | None = None,
    max_steps: int = Recipe.steps,
    reflow_share: float = 1.0,
    later: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Flow:
    """Train a flow from `source` to `target` whose paths are straight and close to optimal.

    A tenth of each array, and at most 2,048 points, is held out for the figures in `flow.metrics`.

    Args:
        source: An array, a random-access source, a distribution or a function `(key, n)`;
            `None` is the standard normal.
        target: The same, with points of the same shape.
        rounds: Reflow rounds after the first fit, which is round 0.
        seed: Decides everything that is random.
        out: A run directory. If it holds this run, the run goes on from where it stopped.
        cond: The labels or conditions of an array `target`.
        source_cond: Those of an array `source`, if it has its own.
        model: An NNX module, which is left unchanged, or a class like `MLP` to build one from.
        matcher: How the first fit's pairs are made.
        block_size: The points in each of the first fit's blocks; 1,024 by default.
        cost: An ott `CostFn` or a `Cost`, for the first fit and for re-pairing.
        renewal: How each reflow round gets its pairs.
        teacher: A flow or velocity that replaces the first fit.
        max_steps: The first fit's optimiser steps, unless `steps` gives them outright. A source
            with few points for its dimension gets fewer, or the network would learn it by heart.
        reflow_share: The length of a reflow round, as a share of the first fit's.
        later: The `options` that differ in reflow rounds. Unless `times` is among them, those
            rounds train a quarter of the pairs at `t = 0`. Their path is always straight.
        callback: Called with each record that goes to metrics.jsonl, on the first host.
        **options: The fields of `Recipe`, such as `steps`, `optimizer` and `loss`.
    """
    if rounds < (teacher is not None) or seed < 0:
        raise InputError("rounds and seed cannot be negative, and a teacher needs a round")
    if teacher is not None and (matcher != Exact() or block_size is not None):
        raise InputError("matcher and block_size have no effect: a teacher replaces the first fit")
    if not 0 < reflow_share < math.inf:
        raise InputError(f"reflow_share must be positive, not {reflow_share}")
    *data, names = number_classes(*as_source_and_target(source, target, cond, source_cond))
    source, target, held_out = split_data(keys.derive(seed, SPLIT), *data)
    first = replace(Recipe(max_steps), **options)
    first = first if "steps" in options else replace(first, steps=_safe_steps(source, first))
    changes = {
        "steps": math.ceil(first.steps * reflow_share),
        "times": REFLOW_TIMES,
        "path": linear,
    }
    following = replace(first, **{**changes, **(later or {})})
    if any(isinstance(recipe.times, Grid) for recipe in [first, following][:rounds]):
        raise InputError("a distilled flow cannot teach: distil in a last round of its own")

    untrained = replace(untrained_flow(model, source, target, Frame()), class_names=names)
    if not isinstance(model, nnx.Module):
        model = model(untrained.shape, cond=untrained.conditions, seed=seed)
    if teacher is not None and not isinstance(teacher, Flow):
        teacher = replace(untrained, model=teacher)
    _require_teachable(teacher, untrained)
    # A student that starts from its teacher's weights must share the teacher's coordinates.
    frame = teacher.frame if teacher and teacher.model is model else frame_of(source, target)
    untrained = replace(untrained, model=model, frame=frame)
    if renewal.guidance != 1:  # fails now, rather than after the first fit
        probe = take(held_out, np.arange(1))
        (teacher or untrained).guided(renewal.guidance).solve(
            probe.source.x, steps=1, cond=probe.target.cond
        )
    couple = _first_coupling(source, target, matcher, block_size, cost)
    parts = untrained, teacher, target, held_out, couple, first, following, renewal, cost
    plan = partial(Rounds, *parts, seed, callback)
    if out is None:
        with TemporaryDirectory() as folder:
            return plan(Path(folder)).train(rounds)

    settings = {"source": describe_data(data[0]), "target": describe_data(data[1])}
    settings["target"] |= {"classes": names} if names else {}
    settings |= describe({"seed": seed, "model": model, "teacher": _behaviour(teacher, held_out)})
    settings |= describe({"matcher": matcher, "block_size": block_size, "cost": cost})
    settings |= describe({"first": first, "later": following, "renewal": renewal})
    with open_run(Path(out), untrained, settings, held_out) as run:
        return plan(run.path, run).train(rounds)


def _safe_steps(source: Distribution, recipe: Recipe) -> int:
    """Longer fits carry a small source's own points well, and fling all others far off."""
    if not isinstance(source, Empirical):
        return recipe.steps
    by_dimension = 25 * len(source) // math.prod(point_shape(source))
    return min(recipe.steps, max(100, by_dimension, 100 * len(source) // recipe.batch_size))


def _require_teachable(teacher: Flow | None, student: Flow) -> None:
    for name in ("columns", "class_names") if teacher else ():
        theirs, ours = getattr(teacher, name), getattr(student, name)
        if theirs and ours and theirs != ours:
            raise InputError(f"the teacher's {name} are {listed(theirs)}, not {listed(ours)}")


def _first_coupling(
    source: Distribution, target: Distribution, matcher: Any, block_size: int | None, cost: Any
) -> Callable[[Run | None], Coupling]:
    """Check the first fit's settings now, and leave the work that they imply for later."""
    if not isinstance(matcher, Semidiscrete):
        size = {} if block_size is None else {"block_size": block_size}
        coupling = Minibatch(source, target, matcher=matcher, cost=cost, **size)
        return lambda run: coupling
    if block_size is not None:
        raise InputError("block_size has no effect on semidiscrete pairing, which has no blocks")
    semidiscrete = SemidiscreteCoupling(source, target, cost=cost, settings=matcher)

    def couple(run: Run | None) -> Coupling:
        path = run and run.path / "potentials.npz"
        if path and hosts.once(path.exists):
            semidiscrete.solution = Potentials(*load_data(path))
        elif path:
            hosts.once(partial(save_data, path, semidiscrete.solution))
        return semidiscrete

    return couple


def _behaviour(teacher: Flow | None, held_out: HeldOut) -> str | None:
    """What identifies a teacher of any kind: its answers."""
    if teacher is None:
        return None
    return digest(
        teacher.transport(held_out.source.x, steps=teacher.steps, cond=held_out.target.cond)
    )


def distill(flow: Flow, target: Any, *, to_steps: int = 1, **settings: Any) -> Flow:
    """Teach a copy of `flow` to land where `flow` does in exactly `to_steps` Euler steps.

    The result is for those steps alone: it has no inverse and no likelihood. `target` is the data
    that `flow` was trained on, and `settings` are those of `reflow`.
    """
    later = {**settings.pop("later", {}), "times": Grid(to_steps)}
    settings = {"model": flow.model, "renewal": Renewal(repair=None), **settings}
    return reflow(flow.source, target, rounds=1, teacher=flow, later=later, **settings)
