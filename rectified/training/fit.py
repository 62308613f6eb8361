"""Flow matching: fit a velocity to the pairs of any coupling."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from rectified import keys
from rectified.couplings.coupling import Coupling, Given
from rectified.data.distributions import Distribution, as_empirical, point_shape
from rectified.devices import Array, replicated
from rectified.errors import SolverError
from rectified.flows.flow import Flow
from rectified.flows.frame import Frame, Scaling
from rectified.flows.paths import Path, interpolate
from rectified.flows.times import Grid
from rectified.flows.velocity import evaluate
from rectified.pairs import Pairs, take
from rectified.training.batches import Batches, dispatches
from rectified.training.losses import Loss
from rectified.training.recipe import Recipe

Callback = Callable[[dict[str, Any]], object]

_FRAME_ELEMENTS = 1 << 23


class State(NamedTuple):
    """Everything that one step hands to the next."""

    step: Array
    params: Any
    average: Any
    others: Any  # dropout keys, batch statistics
    optimizer: Any


class Checkpoints(Protocol):
    """Where a fit keeps its state, so that it can be resumed."""

    def restore(self, fresh: State) -> State: ...

    def offer(self, state: State) -> None: ...


class _Step(NamedTuple):
    graph: Any
    optimizer: optax.GradientTransformation
    loss: Loss
    path: Path


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _train(
    how: _Step, state: State, batches: Batches, rates: Array, count: Array, ema: Array
) -> tuple[State, jax.Array]:
    """Take the first `count` steps of a dispatch, and return their losses."""

    def objective(params: Any, others: Any, batch: Batches) -> tuple[jax.Array, Any]:
        (x0, x1, cond), t, key = batch
        model = nnx.merge(how.graph, params, others, copy=True)
        x, wanted = interpolate(how.path, t, x0, x1, key)
        loss = jnp.mean(how.loss(evaluate(model, t, x, cond), wanted))
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    def step(k: Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        (number, params, average, others, optimizer), losses = carry
        batch = jax.tree.map(lambda leaf: leaf[k], batches)
        gradient_of = jax.value_and_grad(objective, has_aux=True)
        (loss, others), gradients = gradient_of(params, others, batch)
        updates, optimizer = how.optimizer.update(gradients, optimizer, params)
        params = optax.apply_updates(params, optax.tree.scale(rates[k], updates))
        # Warmed up, or a short run would end near its initial weights.
        average = optax.incremental_update(
            params, average, jnp.maximum(1 - ema, 20 / (number + 20))
        )
        return State(number + 1, params, average, others, optimizer), losses.at[k].set(loss)

    state, losses = jax.lax.fori_loop(0, count, step, (state, jnp.zeros(len(rates))))
    # The last update can ruin the weights after the last loss was seen.
    losses = losses.at[count - 1].add(0 * optax.tree.sum(state.average))
    return jax.lax.with_sharding_constraint((state, losses), replicated())


@partial(jax.jit, static_argnums=0)
def _fresh_state(optimizer: optax.GradientTransformation, params: Any, others: Any) -> State:
    """Copies, since training donates its state and the caller's model must stay usable."""
    average = jax.tree.map(lambda p: p.astype(jnp.promote_types(p.dtype, jnp.float32)), params)
    state = State(jnp.zeros((), int), params, average, others, optimizer.init(params))
    return jax.tree.map(jnp.copy, state)


def frame_of(source: Distribution, target: Distribution) -> Frame:
    """The frame in which both distributions have mean zero and unit scale."""
    n = int(np.clip(_FRAME_ELEMENTS // np.prod(point_shape(target)), 256, 16_384))
    return Frame(*(Scaling.of(np.asarray(d.sample(keys.derive(0), n).x)) for d in (source, target)))


def conditions_of(target: Distribution) -> Any:
    """The conditions that a flow to `target` is trained on."""
    if target.sample(keys.derive(0), 1).cond is None:
        return None
    data = as_empirical(target)
    return take(data.cond, data.rows)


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
        checkpoints: Resumes the fit, and is offered its state after each dispatch.
        **options: The fields of `Recipe`.
    """
    recipe = Recipe(**options)
    coupling = Given(coupling) if isinstance(coupling, Pairs) else coupling
    frame, shape = frame or frame_of(coupling.source, coupling.target), point_shape(coupling.target)
    model = nnx.clone(model)
    model.train()
    graph, params, others = cast(Any, nnx.split(model, nnx.Param, ...))
    how = _Step(graph, recipe.transformation, recipe.loss, recipe.path)
    state = _fresh_state(how.optimizer, *jax.device_put((params, others), replicated()))
    state = jax.device_put(checkpoints.restore(state) if checkpoints else state, replicated())

    stream = dispatches(coupling, recipe, frame, int(np.prod(shape)), seed, int(state.step))
    with closing(stream):
        asked = time.perf_counter()
        for start, stop, batches, info in stream:
            received, rates = time.perf_counter(), recipe.rates(start, len(batches.t))
            state, losses = _train(how, state, batches, rates, stop - start, recipe.ema)
            losses = np.asarray(losses)[: stop - start]
            if not np.isfinite(losses).all():
                step = start + 1 + np.argmin(np.isfinite(losses))
                cause = "the model or the loss" if step == 1 else "too high a learning rate"
                raise SolverError(f"the loss is not finite at step {step}; likely cause: {cause}")
            if callback:
                callback(
                    {
                        "step": stop,
                        "steps": recipe.steps,
                        "loss": float(losses.mean()),
                        "relative_cost": float(info.relative_cost.mean()),
                        "pairing_error": float(info.error.max()),
                        "entropy": float(info.entropy.mean()),
                        "waiting": (received - asked) / (time.perf_counter() - asked),
                    }
                )
            if checkpoints:
                checkpoints.offer(state)
            asked = time.perf_counter()

    trained = nnx.merge(graph, state.average, state.others)
    trained.eval()
    distilled = isinstance(recipe.times, Grid)
    steps = recipe.times.steps if isinstance(recipe.times, Grid) else Flow.steps
    conditions = conditions_of(coupling.target)
    return Flow(trained, coupling.source, shape, frame, conditions, (), steps, distilled)
