"""The evidence reported after each round, from points that training never sees."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from rectified import keys
from rectified.conditions import label_columns, rows_by_class
from rectified.data.distributions import (
    Distribution,
    Empirical,
    hold_out,
    point_shape,
    sample_given,
)
from rectified.flows.flow import Flow
from rectified.flows.frame import Frame
from rectified.geometry.straightness import Measures
from rectified.keys import Key
from rectified.ot.distances import wasserstein
from rectified.pairs import Draw

TITLES = {
    "round": "round",
    "straightness": "straightness",
    "transport_cost": "transport cost",
    "kinetic_energy": "kinetic energy",
    "w2_one_step": "W2, one step",
    "w2_many_steps": "W2, many steps",
    "w2_floor": "W2, true samples",
}

_POINTS = 2048
_ELEMENTS = 1 << 18  # large points go with large networks, which are slow to evaluate
_RK4_STEPS = 24


class HeldOut(NamedTuple):
    """Equally many held-out sources and targets, and other true targets, all with one `cond`."""

    source: Draw
    target: Draw
    reference: Draw


def split_data(
    key: Key, source: Distribution, target: Distribution
) -> tuple[Distribution, Distribution, HeldOut]:
    """The source and the target to train on, and the points to evaluate on."""
    source_key, target_key, *draw_keys = keys.split(key, 5)
    most = int(np.clip(_ELEMENTS // np.prod(point_shape(target)), _POINTS // 8, _POINTS))
    source, spare_source = hold_out(source, source_key, most)
    target, spare_target = hold_out(target, target_key, most)
    spares = [spare for spare in (spare_source, spare_target) if isinstance(spare, Empirical)]
    n = min(map(len, spares), default=most)
    targets = spare_target.sample(draw_keys[0], n)
    if isinstance(source, Empirical) and isinstance(spare_source, Empirical):
        # A class too rare to have a held-out source point borrows its training points.
        rare = [rows for label, rows in source.classes.items() if label not in spare_source.classes]
        spare_source = replace(spare_source, rows=np.concatenate([spare_source.rows, *rare]))
    starts = sample_given(spare_source, draw_keys[1], n, targets.cond)
    reference = sample_given(target, draw_keys[2], n, targets.cond)
    return source, target, jax.device_get(HeldOut(starts, targets, reference))


def _distance(points: np.ndarray, target: Draw) -> float:
    """W2, with points moved only within their class."""
    labels = label_columns(target.cond)
    groups = [np.arange(len(points))] if labels is None else rows_by_class(labels).values()
    squares = [len(rows) * wasserstein(points[rows], target.x[rows]) ** 2 for rows in groups]
    return (sum(squares) / len(points)) ** 0.5


def about_source_mean(flow: Flow, held_out: HeldOut, n: int = _POINTS) -> Measures:
    """The measures of `n` held-out paths, shifted to where float32 suffices whatever the offset."""
    origin = flow.frame.source.mean
    local = Frame(*(end._replace(mean=end.mean - origin) for end in flow.frame))
    x0, cond = jax.tree.map(lambda leaf: leaf[:n], (held_out.source.x, held_out.target.cond))
    times = local.outer_time(np.linspace(0, 1, _RK4_STEPS + 1))
    return Measures(replace(flow, frame=local).velocity, x0 - origin, cond, times)


def evaluate_flow(flow: Flow, held_out: HeldOut) -> dict[str, Any]:
    """Straightness, transport cost and kinetic energy, and W2 to the target, in the user's units.

    `w2_floor` is the distance between two true samples, which no flow can be expected to beat.
    A distilled flow has only its Euler steps, so `w2_many_steps` takes those.
    """
    x0, cond = held_out.source.x, held_out.target.cond
    one_step = replace(flow, distilled=False).solve(x0, steps=1, cond=cond).x1
    if flow.distilled:
        path = flow.solve(x0, cond=cond, trajectory=True)
        x1, dt = path.x1, np.diff(path.times)
        moves = np.diff(path.trajectory, axis=0).reshape(len(dt), len(x0), -1).astype(float)
        energy = (np.square(moves).sum(axis=2).mean(axis=1) / dt).sum()
        cost = np.square(moves.sum(axis=0)).sum(axis=1).mean()
        straightness = max(energy - cost, 0)
    else:
        measures = about_source_mean(flow, held_out)
        x1, cost = measures.x1 + flow.frame.source.mean, measures.transport_cost.mean
        straightness, energy = measures.straightness.mean, measures.kinetic_energy.mean
    return {
        "straightness": float(straightness),
        "transport_cost": float(cost),
        "kinetic_energy": float(energy),
        "w2_one_step": _distance(one_step, held_out.target),
        "w2_many_steps": _distance(x1, held_out.target),
        "w2_floor": _distance(held_out.reference.x, held_out.target),
    }
