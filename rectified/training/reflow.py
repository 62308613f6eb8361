"""The driver: fit, then generate pairs from the flow, re-pair them and fit again."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from flax import nnx

from rectified import keys
from rectified.couplings.coupling import Coupling, Given
from rectified.couplings.generated import Renewal
from rectified.couplings.minibatch import Minibatch
from rectified.couplings.semidiscrete import Potentials, Semidiscrete, SemidiscreteCoupling
from rectified.data.distributions import Distribution, as_source_and_target, point_shape
from rectified.data.labels import number_classes
from rectified.errors import InputError
from rectified.flows.flow import Flow
from rectified.flows.paths import linear
from rectified.flows.times import Grid, Uniform
from rectified.flows.velocity import Velocity
from rectified.nets.mlp import MLP
from rectified.ot.matchers import Exact, Matcher
from rectified.training.evaluation import HeldOut, evaluate_flow, split_data
from rectified.training.fit import Callback, conditions_of, fit, frame_of
from rectified.training.recipe import Recipe
from rectified.training.resume import Progress, finish_round, open_run
from rectified.training.run import Run
from rectified.training.settings import describe, describe_data, digest
from rectified.training.storage import load_data, save_data

REFLOW_TIMES = Uniform(at_start=0.25)

_SPLIT, _PAIRS, _FIT = range(3)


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
    later: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Flow:
    """Train a flow from `source` to `target` whose paths are straight and close to optimal.

    A tenth of each array, and at most 2,048 points, is held out for the figures in `flow.metrics`.

    Args:
        source: An array, a distribution or a function `(key, n)`; `None` is the standard normal.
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
        later: The `options` that differ in reflow rounds. Unless `times` is among them, those
            rounds train a quarter of the pairs at `t = 0`. Their path is always straight.
        callback: Called with each record that goes to metrics.jsonl.
        **options: The fields of `Recipe`, such as `steps` for each round, `optimizer` and `loss`.
    """
    if rounds < (teacher is not None) or seed < 0:
        raise InputError("rounds and seed cannot be negative, and a teacher needs a round")
    if teacher is not None and (matcher != Exact() or block_size is not None):
        raise InputError("matcher and block_size have no effect: a teacher replaces the first fit")
    first = Recipe(**options)
    following = replace(first, **{"times": REFLOW_TIMES, "path": linear, **(later or {})})
    if any(isinstance(recipe.times, Grid) for recipe in [first, following][:rounds]):
        raise InputError("a distilled flow cannot teach: distil in a last round of its own")

    *data, names = number_classes(*as_source_and_target(source, target, cond, source_cond))
    source, target, held_out = split_data(keys.derive(seed, _SPLIT), *data)
    shape, conditions = point_shape(target), conditions_of(target)
    if not isinstance(model, nnx.Module):
        model = model(shape, cond=conditions, seed=seed)
    if teacher is not None and not isinstance(teacher, Flow):
        teacher = Flow(teacher, source, shape, conditions=conditions)
    # A student that starts from its teacher's weights must share the teacher's coordinates.
    frame = teacher.frame if teacher and teacher.model is model else frame_of(source, target)
    untrained = Flow(model, source, shape, frame, conditions, names)
    couple = _first_coupling(source, target, matcher, block_size, cost)
    plan = _Rounds(target, held_out, couple, first, following, renewal, cost, seed, callback)
    if out is None:
        return plan.train(untrained, teacher, rounds)

    settings = {"source": describe_data(data[0]), "target": describe_data(data[1])}
    settings |= describe({"seed": seed, "model": model, "teacher": _behaviour(teacher, held_out)})
    settings |= describe({"matcher": matcher, "block_size": block_size, "cost": cost})
    settings |= describe({"first": first, "later": following, "renewal": renewal})
    with open_run(Path(out), untrained, settings, held_out) as run:
        if rounds in run.rounds:
            return run.flow(rounds, model)
        return replace(plan, run=run).train(untrained, teacher, rounds)


@dataclass(frozen=True)
class _Rounds:
    target: Distribution
    held_out: HeldOut
    couple: Callable[[Run | None], Coupling]
    first: Recipe
    following: Recipe
    renewal: Renewal
    cost: Any
    seed: int
    callback: Callback | None
    run: Run | None = None

    def train(self, flow: Flow, teacher: Flow | None, rounds: int) -> Flow:
        pool = None
        for number in range(teacher is not None, rounds + 1):
            began, key = time.perf_counter(), keys.derive(self.seed, _PAIRS, number)
            # Each pool builds on the one before, so a resumed run makes them all again.
            if teacher is not None:
                ends = flow.source, self.target
                pool, error = self.renewal.renew(key, teacher, *ends, pool, number, self.cost)
            if self.run and number in self.run.rounds:
                flow = self.run.flow(number, flow.model)
            else:
                coupling = self.couple(self.run) if pool is None else Given(pool, error)
                flow = self._finish(number, self._fit(number, flow, coupling), began)
            teacher = flow
        return flow

    def _fit(self, number: int, flow: Flow, coupling: Coupling) -> Flow:
        with Progress(self.run, number) if self.run else nullcontext() as progress:
            fitted = fit(
                flow.model,
                coupling,
                seed=int(keys.derive(self.seed, _FIT, number)[0]),
                frame=flow.frame,
                callback=partial(self._report, "step", number),
                checkpoints=progress,
                **vars(self.following if number else self.first),
            )
        steps = fitted.steps if fitted.distilled or number == 0 else 1
        return replace(flow, model=fitted.model, steps=steps, distilled=fitted.distilled)

    def _finish(self, number: int, flow: Flow, began: float) -> Flow:
        measured = evaluate_flow(flow, self.held_out) | {"seconds": time.perf_counter() - began}
        record = self._report("round", number, measured)
        if self.run:
            finish_round(self.run, number, flow)
        return replace(flow, metrics=(*flow.metrics, record))

    def _report(self, kind: str, number: int, values: dict[str, Any]) -> dict[str, Any]:
        record = {"kind": kind, "round": number, **values}
        if self.run:
            self.run.log(record)
        if self.callback:
            self.callback(record)
        return record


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
        if path and path.exists():
            semidiscrete.solution = Potentials(*load_data(path))
        elif path:
            save_data(path, semidiscrete.solution)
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
