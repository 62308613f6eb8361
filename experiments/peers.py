"""The exact solvers that ours is timed against, each with every preparation that may help it."""

from itertools import product
from typing import Any, NamedTuple

import lap
import numpy as np
import ot
from scipy.optimize import linear_sum_assignment

_ENDLESS = 10**9
_COARSE = 4


class Peer(NamedTuple):
    """A solver, and the form in which it gets its costs."""

    solver: str
    preparation: str

    def __str__(self) -> str:
        return f"{self.solver}, {self.preparation}"

    def __call__(self, x: np.ndarray, y: np.ndarray, p: float = 2, a: Any = (), b: Any = ()) -> Any:
        """From the points to the solver's answer."""
        return self.solve(self.costs(x, y, p), a, b)

    def costs(self, x: np.ndarray, y: np.ndarray, p: float = 2) -> np.ndarray:
        """A matrix with the same optimal plan as that of `|x - y|^p`."""
        if self.preparation == "plain" or p != 2:
            costs = ot.dist(x, y) if p == 2 else ot.dist(x, y) ** (p / 2)
        else:
            costs = (x.mean(axis=0) - x) @ (y - y.mean(axis=0)).T
        if self.preparation == "reduced":
            costs -= costs.min(axis=1, keepdims=True)
            costs -= costs.min(axis=0)
        return costs

    def solve(self, costs: np.ndarray, a: Any = (), b: Any = ()) -> Any:
        """POT alone takes weights, and gives a dense plan."""
        if not self.solver.startswith("POT"):
            solvers = {"SciPy": linear_sum_assignment, "lapjv": lap.lapjv, "lapjvs": lap.lapjvs}
            return solvers[self.solver](costs)
        a, b = (
            w / w.sum() if len(w) else ot.unif(n) for w, n in zip((a, b), costs.shape, strict=True)
        )
        start = _warm_start(costs, a, b) if self.solver == "POT warm" else None
        return ot.emd(a, b, costs, _ENDLESS, potentials_init=start)


def _warm_start(costs: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The potentials of a subsample, carried to all points."""
    a, b, part = a[::_COARSE], b[::_COARSE], costs[::_COARSE, ::_COARSE].copy()
    g = ot.emd(a / a.sum(), b / b.sum(), part, _ENDLESS, log=True)[1]["v"]
    f = (costs[:, ::_COARSE] - g).min(axis=1)
    return f, (costs - f[:, None]).min(axis=0)


_SOLVERS = ("POT", "POT warm", "SciPy", "lapjv", "lapjvs")
PEERS = [Peer(*both) for both in product(_SOLVERS, ("plain", "centred", "reduced"))]
