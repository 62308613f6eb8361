"""Flow matching: fit a velocity to the pairs of any coupling."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

import jax
import numpy as np
from flax import nnx

from rectified import hosts, keys
from rectified.couplings.coupling import Coupling, Given
from rectified.data.distributions import Distribution, as_empirical, point_shape
from rectified.data.points import column_names
from rectified.devices import place, replicated, whole
from rectified.errors import SolverError
from rectified.flows.flow import Flow
from rectified.flows.frame import Frame, Scaling
from rectified.flows.times import Grid
from rectified.pairs import Pairs, take
from rectified.training.batches import Dispatch, dispatches, require_stream_fits
from rectified.training.recipe import Recipe
from rectified.training.step import Method, Schedule, State, compiled_steps, fresh_state

Callback = Callable[[dict[str, Any]], object]

_FRAME_ELEMENTS = 1 << 23


class Checkpoints(Protocol):
    """Where a fit keeps its state, so that it can be resumed."""

    def restore(self, fresh: State) -> State: ...

    def offer(self, state: State) -> None: ...


def frame_of(source: Distribution, target: Distribution) -> Frame:
    """The frame in which both distributions have mean zero and unit scale."""
    n = int(np.clip(_FRAME_ELEMENTS // np.prod(point_shape(target)), 256, 16_384))
    return Frame(*(Scaling.of(np.asarray(d.sample(keys.derive(0), n).x)) for d in (source, target)))


def untrained_flow(model: Any, source: Distribution, target: Distribution, frame: Frame) -> Flow:
    """`model` with all that a flow knows of the two distributions."""
    (x0, _), (x1, cond) = (end.sample(keys.derive(0), 2) for end in (source, target))
    if cond is not None:
        data = as_empirical(target)
        cond = take(data.cond, data.rows)
    columns = column_names(source) or column_names(target)
    uint8 = bool(x0.dtype == np.uint8), bool(x1.dtype == np.uint8)
    return Flow(model, source, x1.shape[1:], frame, cond, columns=columns, uint8=uint8)


def fit(
    model: nnx.Module,
    coupling: Coupling | Pairs,
    *,
    seed: int = 0,
    frame: Frame | None = None,
    callback: Callback | None = None,
    checkpoints: Checkpoints | None = None,
    **options: Any,
) -> Flow:
    """Minimise `E loss(model(t, x_t), d/dt x_t)`, and return the flow of the averaged weights.

    Args:
        model: Any NNX module that is called as `(t, x, cond=None)`. It is left unchanged.
        coupling: Where the pairs come from, or the pairs themselves.
        seed: Decides the pairs, their order and their times.
        frame: The coordinates that `model` works in. By default both ends are centred and scaled.
            Pass a flow's own to train its model further, or `Frame()` for the data as it is.
        callback: Called after each dispatch with the step, the loss and the pairing diagnostics.
            With several processes, only the first calls it.
        checkpoints: Resumes the fit, and is offered its state after each dispatch.
        **options: The fields of `Recipe`.
    """
    recipe = Recipe(**options)
    coupling = Given(coupling) if isinstance(coupling, Pairs) else coupling
    size = math.prod(point_shape(coupling.target))
    require_stream_fits(recipe, coupling.block_size, size)
    frame = frame or frame_of(coupling.source, coupling.target)
    model = nnx.clone(model)
    model.train()
    graph, *variables = cast(Any, nnx.split(model, nnx.Param, ...))
    method = Method.of(graph, recipe)
    state = fresh_state(method, *place(variables, replicated()))
    if checkpoints:
        state = place(checkpoints.restore(state), method.shardings(state))

    take_steps, scalings = None, place(jax.tree.map(np.float32, frame), replicated())
    with closing(dispatches(coupling, recipe, frame, size, seed, int(state.step))) as stream:
        dispatch, waited = next(stream, None), 0.0
        while dispatch:
            began, count = time.perf_counter(), dispatch.stop - dispatch.start
            rates = recipe.rates(dispatch.start, len(dispatch.batches.t))
            schedule = Schedule(dispatch.batches, scalings, rates, recipe.ema)
            take_steps = take_steps or compiled_steps(method, state, schedule)
            state, losses = take_steps(state, schedule, count)
            _require_finite(losses, dispatch.start)
            share = waited / (waited + time.perf_counter() - began)
            if callback:
                hosts.once(partial(_report, callback, dispatch, recipe, losses, share))
            if checkpoints:
                checkpoints.offer(state)
            asked, dispatch = time.perf_counter(), next(stream, None)
            waited = time.perf_counter() - asked

    weights = jax.tree.map(whole, (state.average, state.others))
    trained = nnx.merge(graph, *jax.device_put(weights, replicated(local=True)))
    trained.eval()
    flow = untrained_flow(trained, coupling.source, coupling.target, frame)
    if isinstance(recipe.times, Grid):
        return replace(flow, steps=recipe.times.steps, distilled=True)
    return flow


def _require_finite(losses: np.ndarray, start: int) -> None:
    if not np.isfinite(losses).all():
        step = start + 1 + np.argmin(np.isfinite(losses))
        cause = "the model or the loss" if step == 1 else "too high a learning rate"
        raise SolverError(f"the loss is not finite at step {step}; likely cause: {cause}")


def _report(
    callback: Callback, dispatch: Dispatch, recipe: Recipe, losses: np.ndarray, waiting: float
) -> None:
    callback(
        {
            "step": dispatch.stop,
            "steps": recipe.steps,
            "loss": float(losses.mean()),
            "relative_cost": float(dispatch.info.relative_cost.mean()),
            "pairing_error": float(dispatch.info.error.max()),
            "entropy": float(dispatch.info.entropy.mean()),
            "waiting": waiting,
        }
    )
