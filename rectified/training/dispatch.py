"""Many steps in one compiled call, so that Python does not hold the devices up."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rectified.devices import replicated
from rectified.flows.frame import Scaling
from rectified.memory import require_room
from rectified.pairs import Pairs
from rectified.training.step import State, step

Metrics = dict[str, np.ndarray]


@partial(jax.jit, donate_argnums=0)
def _step(state: State, batches: Pairs, scalings: list[Scaling], k: Any) -> tuple[State, Any]:
    *ends, cond = jax.tree.map(lambda leaf: leaf[k], batches)
    x0, x1 = (
        s.inward(x) if x.dtype == jnp.uint8 else x for s, x in zip(scalings, ends, strict=True)
    )
    return step(state, Pairs(x0, x1, cond))


@partial(jax.jit, donate_argnums=0)
def _steps(state: State, batches: Pairs, scalings: list[Scaling], count: Any) -> tuple[State, Any]:
    def one(k: Any, carry: tuple[State, Any]) -> tuple[State, Any]:
        state, info = _step(carry[0], batches, scalings, k)
        return state, {name: carry[1][name].at[k].set(value) for name, value in info.items()}

    names = _step.eval_shape(state, batches, scalings, jnp.zeros_like(count))[1]
    blank = {name: jnp.zeros(len(batches.x0), jnp.float32) for name in names}
    result = jax.lax.fori_loop(jnp.zeros_like(count), count, one, (state, blank))
    return jax.lax.with_sharding_constraint(result, (state.shardings, replicated()))


@jax.jit
def _zero_if_finite(weights: Any) -> jax.Array:
    return 0 * optax.tree.sum(weights)


def compiled_steps(
    state: State, batches: Pairs, scalings: list[Scaling]
) -> Callable[[State, Pairs, int], tuple[State, Metrics]]:
    """A function that takes a step on each of the first of such batches, with its metrics.

    `scalings` bring bytes into the frame. The state that the function is given is used up.
    """
    arguments = state, batches, scalings, np.int32(0)
    lowered = _steps.lower(*arguments)
    # On a CPU, XLA computes a convolution's gradient twenty times as slowly inside a loop.
    one_by_one = jax.default_backend() == "cpu" and "stablehlo.convolution" in lowered.as_text()
    compiled = (_step.lower(*arguments) if one_by_one else lowered).compile()
    if (needs := compiled.memory_analysis()) is not None:
        require_room(
            needs.argument_size_in_bytes + needs.temp_size_in_bytes,
            "a training step",
            "lower batch_size, or use accumulate, remat or shard_state",
            (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"),
        )

    def take_steps(state: State, batches: Pairs, count: int) -> tuple[State, Metrics]:
        parts = []
        for number in range(count) if one_by_one else [count]:
            state, part = compiled(state, batches, scalings, np.int32(number))
            parts.append(jax.device_get(part))
        metrics = {name: np.hstack([part[name] for part in parts])[:count] for name in parts[0]}
        # The last update can ruin the weights after the last loss was seen.
        metrics["loss"][-1] += np.asarray(_zero_if_finite(state.average))
        return state, metrics

    return take_steps
