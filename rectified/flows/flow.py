"""A trained velocity with its source."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from rectified import keys
from rectified.conditions import as_conditions, is_continuous
from rectified.data.distributions import Distribution, Normal, draw_rows, sample_given
from rectified.data.points import aligned, checked_points, column_names, listed
from rectified.devices import Array, as_array, is_traced, namespace
from rectified.errors import InputError
from rectified.flows.frame import Frame, outer_velocity
from rectified.flows.guidance import guide
from rectified.flows.likelihood import log_likelihood, standard_normal_log_density
from rectified.flows.solvers import Solution, Solver, integrate
from rectified.flows.velocity import Velocity, as_pytree
from rectified.keys import Key
from rectified.memory import require_room
from rectified.pairs import take


@dataclass(frozen=True, eq=False, repr=False)
class Flow:
    """What training returns and `load` gives back. NumPy points come back as NumPy points.

    Attributes:
        model: The network, which works inside `frame`. `velocity` is the one to analyse.
        source: What `sample` starts from.
        shape: Of one point.
        frame: The coordinates of `model`.
        conditions: The conditions of the training targets; `None` for an unconditional flow.
        class_names: If the labels are text, the name of each integer that the network sees.
        steps: The number of forward Euler steps to take when none is given. Other solves take 100.
        distilled: Whether the network was trained for exactly `steps` Euler steps.
        metrics: The held-out measures of every round up to this one.
        columns: The names of a point's columns, if the data had any. Results are in this order.
        uint8: Whether the source and the target were uint8. Points that arrive at such an end
            are clipped to the range from 0 to 255, except by `solve`.
    """

    model: Any
    source: Distribution
    shape: tuple[int, ...]
    frame: Frame = field(default_factory=Frame)
    conditions: Any = None
    class_names: tuple[str, ...] = ()
    steps: int = 100
    distilled: bool = False
    metrics: tuple[dict[str, Any], ...] = ()
    columns: tuple[str, ...] = ()
    uint8: tuple[bool, bool] = (False, False)

    def __repr__(self) -> str:
        return f"Flow({type(self.model).__name__}, shape={self.shape}, steps={self.steps})"

    @cached_property
    def _inner(self) -> Velocity:
        return as_pytree(self.model) or self.model

    @cached_property
    def velocity(self) -> Velocity:
        """The velocity in the user's own coordinates. Labels are integers here."""
        return Partial(outer_velocity, as_pytree(self.model) or Partial(self.model), self.frame)

    def guided(self, scale: float) -> "Flow":
        """This flow under classifier-free guidance, as in `guide`. A scale of 1 changes nothing."""
        return self if scale == 1 else replace(self, model=guide(self.model, scale))

    def transport(
        self,
        x: Array,
        *,
        steps: int | Array = None,
        cond: Any = None,
        solver: Solver | str = "euler",
        inverse: bool = False,
    ) -> Array:
        """Carry source points to the target, or target points back if `inverse`.

        `cond` has a row per point, or is one label for all. The rest is as in `integrate`.
        """
        x1 = self.solve(x, steps=steps, cond=cond, solver=solver, inverse=inverse).x1
        return x1.clip(0, 255) if self.uint8[not inverse] and not np.ndim(steps) else x1

    def solve(
        self,
        x: Array,
        *,
        steps: int | Array = None,
        cond: Any = None,
        solver: Solver | str = "euler",
        inverse: bool = False,
        trajectory: bool = False,
    ) -> Solution:
        """`transport`, with the count of evaluations and the trajectory on request.

        Equal steps are equal in the frame, which suits ends of very different scale. `times`
        gives them in the user's time, as a grid passed as `steps` is.
        """
        if steps is None:
            steps = self.steps if solver == "euler" and not inverse else Flow.steps
        if self.distilled and (
            np.ndim(steps) or (steps, solver, inverse) != (self.steps, "euler", 0)
        ):
            raise InputError(f"this flow was distilled: it takes {self.steps} forward Euler steps")
        points, start = self._points(x), float(inverse)
        if np.ndim(steps):
            grid = as_array(steps)
            start, steps = grid[-1 if inverse else 0], self.frame.inner_time(grid)
        inner = integrate(
            self._inner,
            self.frame.at(start).inward(points),
            steps=steps,
            solver=solver,
            cond=self.encode(cond, len(points)),
            inverse=inverse,
            trajectory=trajectory,
        )
        times = self.frame.outer_time(inner.times)
        times = times.astype(np.result_type(points.dtype, self.frame.target.scale, np.float32))
        x1, path = self.frame.at(times[-1]).outward(inner.x1), None
        if trajectory:
            path = self.frame.at(times.reshape(-1, *[1] * x1.ndim)).outward(inner.trajectory)
        x1, path = jax.tree.map(namespace(as_array(x), x1).asarray, (x1.reshape(np.shape(x)), path))
        return Solution(x1, path, times, inner.evaluations)

    def sample(
        self,
        key: Key,
        n: int,
        *,
        steps: int | Array = None,
        cond: Any = None,
        solver: Solver | str = "euler",
    ) -> np.ndarray:
        """Draw `n` points. Without `cond`, a conditional flow draws training conditions."""
        if n < 1:
            raise InputError(f"cannot draw {n} points")
        require_room(16 * n * math.prod(self.shape), f"{n:,} points", "draw them in several parts")
        cond = self.encode(self.draw_conditions(key, n) if cond is None else cond, n)
        x0 = np.asarray(sample_given(self.source, keys.split(key)[0], n, cond).x)
        return self.transport(x0, steps=steps, cond=cond, solver=solver)

    def draw_conditions(self, key: Key, n: int) -> Any:
        """The conditions that `sample(key, n)` draws; `None` for an unconditional flow."""
        if self.conditions is None:
            return None
        rows = np.arange(len(jax.tree.leaves(self.conditions)[0]))
        cond = take(self.conditions, draw_rows(keys.generator(keys.split(key)[1]), rows, n))
        return np.array(self.class_names)[cond] if self.class_names else cond

    def log_likelihood(
        self,
        x: Array,
        *,
        cond: Any = None,
        source_log_density: Callable[[Array], Array] | None = None,
        **options: Any,
    ) -> Array:
        """The flow's log-density at `x`. `options` are those of `rf.log_likelihood`.

        A source other than the standard normal needs its `source_log_density`.
        """
        if self.distilled:
            raise InputError("a distilled flow has no likelihood: use the flow that taught it")
        if source_log_density is None and not isinstance(self.source, Normal):
            raise InputError("the source is not a standard normal: pass its source_log_density")
        density, (source, target) = source_log_density or standard_normal_log_density, self.frame
        z = target.inward(self._points(x))
        options["source_log_density"] = lambda z0: density(source.outward(z0))
        stretch = z[0].size * np.log(target.scale / source.scale)
        return log_likelihood(self._inner, z, cond=self.encode(cond, len(z)), **options) - stretch

    def _points(self, x: Array) -> Array:
        points = x if is_traced(x) else checked_points(x, "the input")
        points = aligned(points, column_names(x), self.columns, "the input")
        if points.shape[1:] != self.shape:
            raise InputError(f"the flow moves points of shape {self.shape}, not {points.shape[1:]}")
        return points

    def encode(self, cond: Any, n: int) -> Any:
        """`cond` as the network takes it, with `n` rows. Labels unseen in training are refused."""
        if (cond is None) != (self.conditions is None):
            raise InputError(
                "this flow is conditional: give a label or condition for each point"
                if cond is None
                else "this flow was trained without conditions, so it takes none"
            )
        one_for_all = isinstance(cond, str) or getattr(cond, "ndim", 1) == 0 or np.isscalar(cond)
        cond = as_conditions(as_array(cond)[None].repeat(n) if one_for_all else cond, n)
        if self.class_names and cond.dtype.kind in "US":
            _require_known(cond.astype(str), np.array(self.class_names))
            cond = np.searchsorted(self.class_names, cond.astype(str))
        leaves, examples = jax.tree.leaves(cond), jax.tree.leaves(self.conditions)
        if [leaf.size // n for leaf in leaves] != [example[0].size for example in examples]:
            shapes = [example.shape[1:] for example in examples]
            raise InputError(
                f"each point's condition must have the shapes {shapes}, as in training"
            )
        for leaf, example in zip(leaves, examples, strict=True):
            if not is_continuous(example) and not is_traced(leaf):
                _require_known(np.asarray(leaf), np.unique(example))
        return cond


def _require_known(labels: np.ndarray, known: np.ndarray) -> None:
    unknown = labels[~np.isin(labels, known)]
    if len(unknown):
        choices = listed(known.tolist(), 20)
        raise InputError(f"unknown label {unknown[0].item()!r}: the flow knows {choices}")
