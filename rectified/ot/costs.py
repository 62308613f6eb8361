"""From points, conditions and a choice of cost to the problem that a solver sees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rectified.conditions import (
    class_name,
    continuous_columns,
    label_columns,
    require_same_structure,
    rows_by_class,
)
from rectified.devices import Array, is_traced, namespace
from rectified.errors import InputError
from rectified.options import Pairing

MAX_MATRIX_POINTS = 32_768


@dataclass(frozen=True)
class Cost:
    """What it costs to pair two points. The default is their squared distance.

    Attributes:
        between: An ott `CostFn`, or the matrix of all costs. `None` is the squared distance.
        features: Maps a batch of points to the features that are compared, such as an encoder's.
        match_on: Picks the part of `cond` that the pairing respects; the rest only travels along.
            By default all of it: labels must agree, and continuous conditions should be close.
        cond_weight: The weight of the squared distance between continuous conditions, where both
            it and the cost between points are scaled to the same spread.
        coordinates: A function for the source's points and one for the target's, applied before
            `features`. This is how `standardize` takes the columns' units out of the cost.
    """

    between: Any = None
    features: Callable[[Array], Array] | None = None
    match_on: Callable[[Any], Any] | None = None
    cond_weight: float = Pairing.cond_weight
    coordinates: tuple[Callable[[Array], Array], Callable[[Array], Array]] | None = None

    def __post_init__(self) -> None:
        if not self.cond_weight >= 0:
            raise InputError(f"cond_weight cannot be negative, but is {self.cond_weight}")

    @property
    def is_squared_distance(self) -> bool:
        """Whether the points themselves are compared, so that the optimal map is a gradient."""
        return self.between is None and self.features is None

    def compared(self, x: Array, end: int) -> Array:
        """What the cost sees of points of the source (`end` 0) or of the target (1)."""
        x = x if self.coordinates is None else self.coordinates[end](x)
        return x if self.features is None else self.features(x)

    def matched(self, cond: Any) -> Any:
        """The part of `cond` that the pairing respects."""
        return cond if cond is None or self.match_on is None else self.match_on(cond)


class Problem(NamedTuple):
    """One block to pair: flat points `x` and `y` under the squared distance, or else `matrix`.

    Only rows whose `x_labels` and `y_labels` agree may be paired.
    """

    x: Array
    y: Array
    matrix: Array = None
    x_labels: Array = None
    y_labels: Array = None

    @property
    def n(self) -> int:
        return len(self.x if self.matrix is None else self.matrix)


def as_cost(cost: Any) -> Cost:
    """`cost`, where an ott cost function or a matrix stands for `Cost(between=...)`."""
    return cost if isinstance(cost, Cost) else Cost(cost)


def flat_points(x: Any) -> Array:
    """Floats of shape `(n, d)`: on the host, where float64 survives, unless they are traced."""
    x = x if isinstance(x, jax.core.Tracer) else np.asarray(x)
    if x.ndim == 0 or x.size == 0 or x.dtype.kind not in "biufV":
        raise InputError(f"expected a batch of real points, not {x.dtype} of shape {x.shape}")
    if x.dtype.kind != "f" or x.dtype.itemsize < 4:
        x = x.astype(float if x.dtype.itemsize >= 4 else np.float32)
    return x.reshape(len(x), -1)


def pose(x0: Any, x1: Any, cost: Any = None, cond0: Any = None, cond1: Any = None) -> Problem:
    """The problem of pairing `x0` with `x1`, which carry `cond0` and `cond1`."""
    cost = as_cost(cost)
    if cost.between is None or hasattr(cost.between, "all_pairs"):
        x0, x1 = cost.compared(x0, 0), cost.compared(x1, 1)
        problem = Problem(flat_points(x0), flat_points(x1))
        if problem.x.shape != problem.y.shape:
            raise InputError(f"cannot pair shape {np.shape(x0)} with shape {np.shape(x1)}")
        if cost.between is not None:
            problem = _under_ott_cost(problem, cost.between)
    else:
        if cost.features is not None:
            raise InputError("features have no effect on a precomputed cost matrix")
        problem = Problem(None, None, _checked_matrix(cost.between, x0, x1))
    if cond1 is None:
        return problem
    return _with_conditions(problem, cost.matched(cond0), cost.matched(cond1), cost.cond_weight)


def _checked_matrix(matrix: Any, *clouds: Any) -> Array:
    shape = np.shape(matrix)
    sizes = {*shape, *(len(x) for x in clouds if x is not None)}
    if len(shape) != 2 or len(sizes) != 1:
        given = f"shape {shape}" if shape else repr(matrix)
        raise InputError(
            f"cost must be an ott CostFn or an n by n matrix for n points: got {given}"
        )
    return flat_points(matrix)


def require_matrix_fits(n: int) -> None:
    """Refuse a block whose dense cost matrix would exhaust the memory."""
    if n > MAX_MATRIX_POINTS:
        raise InputError(
            f"{n} points need a dense cost matrix, whose limit is {MAX_MATRIX_POINTS}: "
            "use smaller blocks, or exact pairing under the squared distance"
        )


@jax.jit
def all_pairs(cost_fn: Any, x: Array, y: Array) -> jax.Array:
    """An ott cost function's matrix, at full precision on any device."""
    with jax.default_matmul_precision("highest"):
        return cost_fn.all_pairs(x, y)


def _under_ott_cost(problem: Problem, cost_fn: Any) -> Problem:
    from ott.geometry import costs  # slow to import, and the caller already has

    if type(cost_fn) is costs.SqEuclidean:
        return problem
    require_matrix_fits(problem.n)
    # Costs of x - y cancel in float32 far from the origin.
    origin = problem.x.mean(0) if isinstance(cost_fn, costs.TICost | costs.Euclidean) else 0
    matrix = all_pairs(cost_fn, problem.x - origin, problem.y - origin)
    return Problem(None, None, flat_points(matrix))


def condition_coordinates(values: Array, like: Array, weight: float) -> Array:
    """Continuous conditions, standardised so that `like` has a squared radius of `weight`."""
    values, like = flat_points(values), flat_points(like)
    spread = like.var(axis=0) * like.shape[1]
    return (values - like.mean(axis=0)) * (weight / (spread + (spread == 0))) ** 0.5


def joint_radius(x: Array, y: Array) -> Array:
    """The geometric mean of two clouds' radii, whose square is the scale of their costs."""
    return (x.var(axis=0).sum() * y.var(axis=0).sum()) ** 0.25


def _with_conditions(problem: Problem, cond0: Any, cond1: Any, weight: float) -> Problem:
    require_same_structure(cond0, cond1)
    if not is_traced((cond0, cond1)):
        cond0, cond1 = jax.tree.map(np.asarray, (cond0, cond1))
    x_labels, y_labels = label_columns(cond0), label_columns(cond1)
    if isinstance(x_labels, np.ndarray) and isinstance(y_labels, np.ndarray):
        _require_equal_classes(x_labels, y_labels)
        # As small integers, so that strings and 64-bit labels can go to a device.
        codes = np.unique(np.stack([x_labels, y_labels]), return_inverse=True)[1]
        x_labels, y_labels = codes.reshape(2, *x_labels.shape)
    problem = problem._replace(x_labels=x_labels, y_labels=y_labels)
    a, b = continuous_columns(cond0), continuous_columns(cond1)
    if b is None or weight == 0:
        return problem
    a, b = (condition_coordinates(values, b, weight) for values in (a, b))
    xp, (x, y, matrix) = namespace(problem, a), problem[:3]
    if matrix is None:
        size = joint_radius(x, y)
        return problem._replace(x=xp.hstack([x, size * a]), y=xp.hstack([y, size * b]))
    distances = ((a[:, None] - b[None]) ** 2).sum(axis=-1)
    return problem._replace(matrix=matrix + 0.5 * _doubly_centred(matrix).std() * distances)


def _require_equal_classes(x_labels: np.ndarray, y_labels: np.ndarray) -> None:
    sources, targets = rows_by_class(x_labels), rows_by_class(y_labels)
    for label in [*sources, *targets]:
        have, need = len(sources.get(label, ())), len(targets.get(label, ()))
        if have != need:
            raise InputError(
                f"class {class_name(label)} has {have} source points but {need} target points; "
                "rf.Minibatch draws blocks with equal counts"
            )


def _doubly_centred(matrix: Array) -> Array:
    matrix = matrix - matrix.mean(axis=1, keepdims=True)
    return matrix - matrix.mean(axis=0)


def near_origin(problem: Problem) -> Problem:
    """The same problem, moved so that it survives the cast to float32."""
    if problem.matrix is not None:
        return problem
    origin = problem.y.mean(axis=0)
    return problem._replace(x=problem.x - origin, y=problem.y - origin)


def dense_costs(problem: Problem, *, balanced: bool = True) -> jax.Array:
    """The cost matrix on the device, in units of its spread.

    A term that depends on one point alone cannot change a balanced plan, so the spread is the
    standard deviation without such terms, and a `balanced` matrix drops them.
    """
    require_matrix_fits(problem.n)
    if problem.matrix is None:
        x, y = problem.x - problem.x.mean(axis=0), problem.y - problem.y.mean(axis=0)
        centred = jnp.matmul(-2 * x, y.T, precision="highest")
    else:
        centred = _doubly_centred(jnp.asarray(problem.matrix))
    spread = jnp.sqrt(jnp.mean(centred**2))
    costs = centred
    if not balanced and problem.matrix is None:
        shift = problem.x.mean(axis=0) - problem.y.mean(axis=0)
        costs += ((x + shift) ** 2).sum(axis=1)[:, None] + (y * (y - 2 * shift)).sum(axis=1)
    elif not balanced:
        costs = problem.matrix
    return costs / jnp.where(spread == 0, 1, spread)


def same_class(problem: Problem) -> jax.Array:
    """Whether each pair is allowed: shape `(n, n)`, or a scalar if there are no labels."""
    if problem.x_labels is None:
        return jnp.array(True)
    return (problem.x_labels[:, None] == problem.y_labels[None]).all(axis=-1)


def relative_cost(problem: Problem, sources: Array, targets: Array) -> Array:
    """The mean cost of the chosen pairs over that of all pairs. Not finite if the input is not."""
    xp = namespace(problem, targets)
    x, y, matrix = jax.tree.map(xp.asarray, problem[:3])
    if matrix is not None:
        paired, independent = matrix[sources, targets].mean(), matrix.mean()
    else:
        x_mean, y_mean = x.mean(axis=0), y.mean(axis=0)
        paired = xp.square(x[sources] - y[targets]).sum()
        independent = xp.square(x - x_mean).sum() + xp.square(y - y_mean).sum()
        independent += len(x) * xp.square(x_mean - y_mean).sum()
    zero = independent == 0
    return (paired + zero) / (independent + zero) + 0 * independent
