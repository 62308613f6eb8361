"""The optimiser's steps, compiled: many in one dispatch, over all devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from rectified.devices import Array, replicated, split_longest_axis, split_rows
from rectified.flows.frame import Frame
from rectified.flows.paths import Path, interpolate
from rectified.flows.velocity import evaluate
from rectified.memory import require_room
from rectified.training.batches import Batches
from rectified.training.losses import Loss
from rectified.training.recipe import Recipe


class State(NamedTuple):
    """Everything that one step hands to the next."""

    step: Array
    params: Any
    average: Any
    others: Any  # dropout keys, batch statistics
    optimizer: Any


class Method(NamedTuple):
    """The part of a recipe that is compiled in. The rest is data, and can change for free."""

    graph: Any
    transformation: optax.GradientTransformation
    loss: Loss
    path: Path
    clip: float | None
    accumulate: int
    shard_state: bool

    @classmethod
    def of(cls, graph: Any, recipe: Recipe) -> "Method":
        return cls(graph, *(getattr(recipe, name) for name in cls._fields[1:]))

    def shardings(self, state: State) -> State:
        """Where each array of the state lives."""
        return jax.tree.map(
            split_longest_axis if self.shard_state else lambda _: replicated(), state
        )


@partial(jax.jit, static_argnums=0)
def fresh_state(method: Method, params: Any, others: Any) -> State:
    """Copies, since training donates its state and the caller's model must stay usable."""
    params = jax.tree.map(lambda p: p.astype(jnp.promote_types(p.dtype, jnp.float32)), params)
    state = State(jnp.zeros((), int), params, params, others, method.transformation.init(params))
    return jax.lax.with_sharding_constraint(jax.tree.map(jnp.copy, state), method.shardings(state))


def _on_cpu() -> bool:
    """There, XLA computes a convolution's gradient twenty times as slowly inside a loop."""
    return jax.default_backend() == "cpu"


def _gradient(method: Method, state: State, batch: Batches, frame: Frame) -> Any:
    """The batch's mean loss and its gradient, and what the model's other variables become."""
    n = len(batch.t)

    def objective(params: Any, others: Any, rows: Any, key: Array) -> tuple[jax.Array, Any]:
        (*ends, cond), t = jax.lax.with_sharding_constraint(rows, split_rows())
        x0, x1 = (
            s.inward(x) if x.dtype == jnp.uint8 else x for s, x in zip(frame, ends, strict=True)
        )
        model = nnx.merge(method.graph, params, others, copy=True)
        x, wanted = interpolate(method.path, t, x0, x1, key)
        loss = jnp.mean(method.loss(evaluate(model, t, x, cond), wanted))
        return loss * (len(t) / n), nnx.state(model, nnx.Not(nnx.Param))

    gradient_of = partial(jax.value_and_grad(objective, has_aux=True), state.params)
    if method.accumulate == 1:
        (loss, others), gradients = gradient_of(state.others, batch[:2], batch.key)
        return (loss, gradients), others

    def add_part(number: Array, carry: Any, length: int) -> Any:
        rows = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, number * size, length), batch[:2]
        )
        (loss, others), gradients = gradient_of(
            carry[1], rows, jax.random.fold_in(batch.key, number)
        )
        return optax.tree.add(carry[0], (loss, gradients)), others

    size = -(-n // method.accumulate)
    carry = (jnp.zeros(()), optax.tree.zeros_like(state.params)), state.others
    carry = jax.lax.fori_loop(0, n // size, partial(add_part, length=size), carry, unroll=_on_cpu())
    return add_part(n // size, carry, n % size) if n % size else carry


class Schedule(NamedTuple):
    """What the steps of a dispatch take besides the state."""

    batches: Batches
    frame: Frame
    rates: Array
    ema: float


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(method: Method, state: State, schedule: Schedule, k: Array) -> tuple[State, jax.Array]:
    """Take step `k` of a dispatch, and return its loss."""
    batch = jax.tree.map(lambda leaf: leaf[k], schedule.batches)
    (loss, gradients), others = _gradient(method, state, batch, schedule.frame)
    if method.clip is not None:
        gradients = optax.clip_by_global_norm(method.clip).update(gradients, ())[0]
    updates, optimizer = method.transformation.update(gradients, state.optimizer, state.params)
    params = optax.apply_updates(state.params, optax.tree.scale(schedule.rates[k], updates))
    # Warmed up, or a short run would end near its initial weights.
    pull = jnp.maximum(1 - schedule.ema, 20 / (state.step + 20))
    average = optax.incremental_update(params, state.average, pull)
    state = State(state.step + 1, params, average, others, optimizer)
    return jax.lax.with_sharding_constraint((state, loss), (method.shardings(state), replicated()))


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _steps(
    method: Method, state: State, schedule: Schedule, count: Array
) -> tuple[State, jax.Array]:
    def step(k: Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, loss = _step(method, carry[0], schedule, k)
        return state, carry[1].at[k].set(loss)

    result = jax.lax.fori_loop(0, count, step, (state, jnp.zeros(len(schedule.rates))))
    return jax.lax.with_sharding_constraint(result, (method.shardings(state), replicated()))


@jax.jit
def _zero_if_finite(weights: Any) -> jax.Array:
    return 0 * optax.tree.sum(weights)


def compiled_steps(
    method: Method, state: State, schedule: Schedule
) -> Callable[[State, Schedule, int], tuple[State, np.ndarray]]:
    """A function that takes the first steps of such a schedule, and returns their losses."""
    lowered = _steps.lower(method, state, schedule, 1)
    one_by_one = _on_cpu() and "stablehlo.convolution" in lowered.as_text()
    compiled = (_step.lower(method, state, schedule, 0) if one_by_one else lowered).compile()
    if (needs := compiled.memory_analysis()) is not None:
        require_room(
            needs.argument_size_in_bytes + needs.temp_size_in_bytes,
            "a training step",
            "lower batch_size, or use accumulate, remat or shard_state",
            (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"),
        )

    def take_steps(state: State, schedule: Schedule, count: int) -> tuple[State, np.ndarray]:
        parts = []
        for number in range(count) if one_by_one else [count]:
            state, part = compiled(state, schedule, number)
            parts.append(np.asarray(part))
        losses = np.hstack(parts)[:count]
        # The last update can ruin the weights after the last loss was seen.
        losses[-1] += np.asarray(_zero_if_finite(state.average))
        return state, losses

    return take_steps
