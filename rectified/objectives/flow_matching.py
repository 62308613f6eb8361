"""Flow matching (Lipman et al. 2023; Liu, Gong and Liu 2023): the default objective."""

from dataclasses import dataclass
from typing import Any

import jax

from rectified.flows.paths import Path, interpolate, linear
from rectified.flows.times import TimeSampler, Uniform, draw_times
from rectified.flows.velocity import evaluate
from rectified.objectives.losses import Loss, squared_loss
from rectified.pairs import Pairs


@dataclass(frozen=True)
class FlowMatching:
    """`E loss(model(t, x_t), d/dt x_t)`, with `x_t` on a pair's `path` at random `times`."""

    times: TimeSampler = Uniform()
    loss: Loss = squared_loss
    path: Path = linear

    def __call__(
        self, model: Any, average: Any, key: jax.Array, pairs: Pairs, t: Any = None
    ) -> tuple[jax.Array, dict[str, Any]]:
        t = self.draw(key, len(pairs.x0)) if t is None else t
        x, wanted = interpolate(self.path, t, pairs.x0, pairs.x1, jax.random.fold_in(key, 1))
        return self.loss(evaluate(model, t, x, pairs.cond), wanted).mean(), {}

    def draw(self, key: jax.Array, n: int) -> jax.Array:
        """The times of a whole batch, which stay the same when `accumulate` cuts it in parts."""
        return draw_times(self.times, key, n)


def _flatten(objective: FlowMatching) -> tuple[Any, Any]:
    """Uniform times are data, so that reflow rounds reuse the first fit's compiled step."""
    data = objective.times if type(objective.times) is Uniform else None
    return [data], (None if data else objective.times, objective.loss, objective.path)


jax.tree_util.register_pytree_node(
    FlowMatching, _flatten, lambda static, data: FlowMatching(data[0] or static[0], *static[1:])
)
