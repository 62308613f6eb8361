"""Drawing points of a data set at given values of their continuous conditions."""

from functools import cached_property
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import numpy as np

from rectified.conditions import level_columns

_MOST, _USUAL, _FEWEST = 256, 16, 8  # neighbours
_LOOKUPS, _CHUNK = 1 << 15, 1 << 16
_SAME, _NEARLY_AS_NEAR = 1e-4, 0.6  # deviations of each condition
_LEVELS_FIRST = 1e3
_TREE_COLUMNS, _SHIFTED_COLUMNS, _TERMS = 16, 1024, 64
_DEGREES = 0, 2, 3, 5, 8, 13  # of the terms beside the linear ones
_FITTED_ROWS, _PROBES = 4096, 256


def _sites(z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An order of the rows that joins equal ones, and where each run of them starts, how long."""
    order = np.lexsort(z.T)
    starts = np.flatnonzero(np.r_[True, (z[order[1:]] != z[order[:-1]]).any(axis=1)])
    return order, starts, np.diff(np.r_[starts, len(z)])


def _terms(z: np.ndarray, degree: int) -> np.ndarray:
    """`z`, then products of up to `degree` columns, squashed so that tails cannot swing them."""
    squashed = np.moveaxis(z / np.sqrt(z**2 + 9), -1, 0)
    products: dict[tuple[int, ...], Any] = {(): 1}
    for k in range(1, degree + 1):
        for factors in combinations_with_replacement(range(z.shape[-1]), k):
            products[factors] = products[factors[:-1]] * squashed[factors[-1]]
    return np.stack([*np.moveaxis(z, -1, 0), *[*products.values()][1:]], axis=-1)


class Neighbours:
    """The `rows` of `x`, which are one class, with the `values` of their continuous conditions.

    A draw for a condition is one of the rows whose standardised conditions are nearest. A table's
    row is then moved along the trend of `x` in the conditions, from its own to the wanted one
    (Beaumont, Zhang and Balding 2002). Without that, draws would be too wide, and near an edge of
    the conditions they would lean toward the middle. A row whose condition is the wanted one stays.
    """

    def __init__(self, x: Any, rows: np.ndarray, values: np.ndarray) -> None:
        self._x, self._rows, values = x, rows, np.asarray(values, float)
        low, self._centre, high = np.quantile(values, [0.05, 0.5, 0.95], axis=0)
        spread = np.where(high > low, (high - low) / 3.3, values.std(axis=0))
        self._unit = np.where(np.ptp(values, axis=0) > 0, spread, np.inf)
        self._z, self._is_level = (values - self._centre) / self._unit, level_columns(values)
        self._order, self._starts, self._counts = _sites(self._z)
        self._sites = self._z[self._order[self._starts]]
        self._weights = np.where(self._is_level, _LEVELS_FIRST, 1)
        self._most = int(np.clip(min(2 * len(rows) ** 0.5, len(rows) / 3), 1, _MOST))
        is_table = isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind == "f"
        self._can_shift = is_table and x.shape[1] <= _SHIFTED_COLUMNS

    def draw(self, generator: np.random.Generator, wanted: Any) -> tuple[np.ndarray, Any]:
        """A row for each of the `wanted` conditions, and what to add to its point, if anything."""
        z = (np.asarray(wanted, float) - self._centre) / self._unit
        parts = [self._draw_sites(generator, z[k : k + _CHUNK]) for k in range(0, len(z), _CHUNK)]
        sites = np.concatenate(parts)
        places = generator.integers(self._counts[sites])
        order, starts, counts = _sites(sites[:, None])
        is_shared = (counts > 1) & (self._counts[sites[order[starts]]] > 1)
        for start, count in zip(starts[is_shared], counts[is_shared], strict=True):
            slots = order[start : start + count]
            size = self._counts[sites[slots[0]]]
            places[slots] = np.resize(generator.choice(size, min(size, count), False), count)
        rows, own = self._rows[self._order[self._starts[sites] + places]], self._sites[sites]
        if not self._can_shift or np.allclose(z, own, 0, _SAME):
            return rows, None
        low, high = self._sites.min(axis=0), self._sites.max(axis=0)
        # Beyond an edge, the trend goes on as its mirror image, where a polynomial would run away.
        edge, (degree, slopes) = z.clip(low, high), self._trend
        terms = 2 * _terms(edge, degree) - _terms((2 * edge - z).clip(low, high), degree)
        return rows, (terms - _terms(own, degree)) @ slopes

    def _draw_sites(self, generator: np.random.Generator, z: np.ndarray) -> np.ndarray:
        """Which of the distinct conditions serves each row of `z`. Equal rows share theirs out."""
        shuffled = generator.permutation(len(z))
        order, starts, counts = _sites(z[shuffled])
        # Many different conditions give a spread of points even with few neighbours for each.
        k = min(max(_LOOKUPS // len(starts), _USUAL), self._size)
        near, weights = self._shares(z[shuffled[order[starts]]], k)
        group = np.repeat(np.arange(len(starts)), counts)
        offsets = generator.uniform(1e-6, 1 - 1e-6, len(starts))
        shares = (np.arange(len(z)) - starts[group] + offsets[group]) / counts[group]
        totals = weights.cumsum(axis=1)
        bounds = np.arange(len(starts))[:, None] + totals / totals[:, -1:]
        sites = np.empty(len(z), int)
        sites[shuffled[order]] = near.ravel()[np.searchsorted(bounds.ravel(), group + shares)]
        return sites

    def _shares(self, z: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The sites around each row of `z` that hold about `k` rows, and a weight for each."""
        distances, near = self._nearest(z, max(k, 2))
        levels = self._sites[:, self._is_level][near] - z[:, None, self._is_level]
        off_level = np.linalg.norm(levels, axis=2)
        rest = np.sqrt((distances**2 - (_LEVELS_FIRST * off_level) ** 2).clip(min=0))
        counts = self._counts[near]
        is_needed = counts.cumsum(axis=1) - counts < k
        edge = np.where(is_needed, distances, 0).max(axis=1, keepdims=True)
        kept = (distances <= edge * (1 + 1e-6)) & (off_level <= off_level[:, :1] + _SAME)
        is_near = rest <= rest[:, :1] + _NEARLY_AS_NEAR * (~self._is_level).sum() ** 0.5 + _SAME
        has_own = (rest[:, 0] < _SAME) & (off_level[:, 0] < _SAME)
        is_near[~has_own, :_FEWEST] = True  # or a condition in a thin tail would get one point
        is_near[has_own & (counts[:, 0] >= _USUAL), 1:] = False
        kept &= is_near
        return near, kept * np.minimum(counts, k)

    def _nearest(self, z: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The distances and numbers of up to `k` sites for each row of `z`, the nearest first."""
        z, k = z * self._weights, min(k, len(self._sites))
        if z.shape[1] <= _TREE_COLUMNS:
            distances, near = self._tree.query(z, k)
            return distances.reshape(len(z), k), near.reshape(len(z), k)
        return self._scan.kneighbors(z, k)

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree  # slow to import

        return KDTree(self._sites * self._weights, balanced_tree=False)

    @cached_property
    def _scan(self) -> Any:
        from sklearn.neighbors import NearestNeighbors  # slow to import

        return NearestNeighbors(algorithm="brute").fit(self._sites * self._weights)

    def _points(self, members: np.ndarray) -> np.ndarray:
        return np.asarray(self._x[self._rows[members]], float)

    @cached_property
    def _probes(self) -> np.ndarray:
        """Some rows in the first column, each followed by a row of its nearest other sites."""
        chosen = np.unique(np.linspace(0, len(self._sites) - 1, _PROBES).astype(int))
        return self._order[self._starts[self._nearest(self._sites[chosen], self._most + 1)[1]]]

    @cached_property
    def _trend(self) -> tuple[int, np.ndarray]:
        """A polynomial's degree, and its coefficients. Each column of `x` uses the terms it needs.

        A column has none if they would make neighbours less alike, as a line through a step does,
        or if it holds counts or levels.
        """
        n, p = self._z.shape
        fitted = self._order[np.unique(np.linspace(0, n - 1, _FITTED_ROWS).astype(int))]
        options = {degree: p + comb(p + degree, degree) - 1 for degree in _DEGREES}
        options = {k: size for k, size in options.items() if size <= _TERMS or not k}
        options = {k: size for k, size in options.items() if 3 * size < len(fitted) - 1}
        x, degree, sizes = self._points(fitted), max(options, default=0), options.values()
        terms, probes = _terms(self._z[fitted], degree), self._probes[:, : _USUAL + 1]
        ordered, run = np.sort(x, axis=0), max(len(x) // 20, 2)
        is_free = (x % 1 != 0).any(axis=0) & (ordered[run:] != ordered[:-run]).all(axis=0)
        gaps, steps = self._points(probes), _terms(self._z[probes], degree)
        gaps, steps = gaps[:, 1:] - gaps[:, :1], steps[:, 1:] - steps[:, :1]
        x, terms, allowed = x - x.mean(axis=0), terms - terms.mean(axis=0), abs(gaps).sum((0, 1))
        slopes, best = np.zeros((terms.shape[1], x.shape[1])), np.square(x).sum(axis=0)
        for size in sizes:
            found, _, rank, _ = np.linalg.lstsq(terms[:, :size], x, rcond=1e-9)
            misfit = np.square(x - terms[:, :size] @ found).sum(axis=0)
            misfit *= len(x) ** (rank / len(x))  # the Bayesian information criterion
            helps = abs(gaps - steps[..., :size] @ found).sum(axis=(0, 1)) <= 1.01 * allowed
            is_better = is_free & helps & (misfit < best)
            slopes[:size, is_better], best[is_better] = found[:, is_better], misfit[is_better]
        return degree, slopes

    @cached_property
    def _size(self) -> int:
        """The most neighbours that are about as much like a row as its very nearest are."""
        if not self._can_shift or self._is_level.all() or len(self._sites) <= _FEWEST:
            return min(self._most, 4 * _USUAL, max(self._most // 2, _FEWEST))
        (degree, slopes), probes = self._trend, self._probes
        members, places = np.unique(probes, return_inverse=True)
        seen = slice(None, None, -(-slopes.shape[1] // _USUAL))
        rest = self._points(members)[:, seen] - _terms(self._z[members], degree) @ slopes[:, seen]
        rest = (rest / (rest.std(axis=0) + 1e-300))[places.reshape(probes.shape)]
        by_rank = abs(rest[:, 1:] - rest[:, :1]).mean(axis=(0, 2))
        unlike = by_rank.cumsum() / np.arange(1, len(by_rank) + 1)
        return int(np.flatnonzero(unlike <= 1.05 * unlike[:_FEWEST][-1])[-1]) + 1
