"""An invertible map that makes a table's columns normal and uncorrelated, whatever their skew."""

from typing import Any, NamedTuple

import numpy as np

from rectified.devices import namespace
from rectified.flows.moments import MAX_MIXED_COLUMNS, Stretch, covariance
from rectified.flows.ties import by_column, is_common

_THIN = 0.3  # a direction with less spread is widened to this, or solving for it would be stiff
_GRID = np.linspace(-4.5, 4.5, 145)
# Beyond the grid, values grow exponentially with the score, which brings outliers close.
_BEYOND = np.arange(1.0, 21.0)


class Warp(NamedTuple):
    """Points are `stretch` of normal ones, taken through a rising curve in each column.

    The curve of column `j` joins the points `(scores[j, k], values[j, k])` by straight lines.
    """

    scores: Any
    values: Any
    stretch: Stretch | None = None

    @classmethod
    def of(cls, x: np.ndarray, tied: np.ndarray, groups: list[Any], units: np.ndarray) -> "Warp":
        """The warp of standardised points `x`, which are `tied` with its levels spread out.

        `groups` holds the rows of each class and their continuous conditions. `units` are as in
        `Stretch.between`.
        """
        curves = [_better_curve(a, b, groups) for a, b in zip(x.T, tied.T, strict=True)]
        size = max(curve.shape[1] for curve in curves)
        padded = (np.c_[c, c[:, -1:] * np.arange(2, 2 + size - c.shape[1])] for c in curves)
        warp = cls(*np.stack(list(padded), axis=1))
        z, d = warp.inward(x).astype(float).clip(-5, 5), x.shape[1]
        mean, std = z.mean(axis=0), z.std(axis=0).clip(min=1e-3)
        warp = warp._replace(scores=(warp.scores - mean[:, None]) / std[:, None])
        if not 1 < d <= MAX_MIXED_COLUMNS:
            return warp
        stretch = Stretch.between(np.eye(d), covariance((z - mean) / std), units)
        return warp._replace(stretch=stretch._replace(rates=(stretch.rates / _THIN).clip(max=1)))

    def partway(self, share: Any, shares: Any) -> "Warp":
        """The warp whose stretch is a `share`, and whose curves `shares`, from the identity."""
        stretch, shares = self.stretch, shares[:, None]
        stretch = stretch and stretch._replace(rates=1 - share + share * stretch.rates)
        return Warp(self.scores, (1 - shares) * self.scores + shares * self.values, stretch)

    def inward(self, x: Any) -> Any:
        return self._stretched(by_column(_interpolated, x, self.values, self.scores), -1)

    def outward(self, z: Any) -> Any:
        return by_column(_interpolated, self._stretched(z, 1), self.scores, self.values)

    def log_volume(self, x: Any) -> Any:
        """The log-determinant of the Jacobian of `outward`, where it lands on each point of `x`."""
        slopes = by_column(_log_slope, x, self.values, self.scores).sum(axis=1)
        return slopes + (np.log(self.stretch.rates).sum() if self.stretch else 0)

    def _stretched(self, z: Any, power: int) -> Any:
        if self.stretch is None:
            return z
        basis, inverse, rates = self.stretch
        exact = {} if (xp := namespace(z, rates)) is np else {"precision": "highest"}
        return xp.matmul(xp.matmul(z, inverse.T, **exact) * rates**power, basis.T, **exact)


def _interpolated(xp: Any, x: Any, given: Any, wanted: Any) -> Any:
    return xp.interp(x, given, wanted)


def _log_slope(xp: Any, x: Any, values: Any, scores: Any) -> Any:
    k = xp.searchsorted(values, x).clip(1, len(values) - 1)
    return xp.log((values[k] - values[k - 1]) / (scores[k] - scores[k - 1]))


def _with_tails(values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    low, high = (np.diff(values[end]) / np.diff(scores[end]) for end in ([0, 1], [-2, -1]))
    values = np.r_[values[0] - low * np.expm1(_BEYOND[::-1]), values]
    values = np.r_[values, values[-1] + high * np.expm1(_BEYOND)]
    return np.stack([np.r_[scores[0] - _BEYOND[::-1], scores, scores[-1] + _BEYOND], values])


def _quantile_curve(column: np.ndarray, tied: np.ndarray) -> np.ndarray:
    """A smooth curve through a few quantiles, with more of them wherever the data asks."""
    from scipy.interpolate import PchipInterpolator  # slow to import
    from scipy.special import ndtr, ndtri

    values, counts = np.unique(column, return_counts=True)
    n, last = len(column), len(values) - 1
    ranks = (np.cumsum(counts) - counts / 2) / n
    scores, top = ndtri(ranks), ndtri(1 - min(2.5 / n, 0.2))
    knots = np.searchsorted(scores, np.linspace(-top, top, max(3, round(0.65 * n ** (1 / 3)))))
    # Knots on both sides of a common level give it exactly its share.
    repeats = np.unique(tied, return_counts=True)[1]
    ends, common = np.cumsum(repeats), is_common(repeats)
    edges = np.searchsorted(ranks, np.r_[(ends - repeats)[common], ends[common]] / n)
    knots = np.unique(np.r_[knots, edges - 1, edges].clip(0, last))
    # In standard errors. A large table can afford to follow some of its own noise.
    allowed = np.interp(n, [1000, 10_000], [2.5, 1.2])
    while True:
        z, x = scores[knots], values[knots]
        # Each tail goes on as the data does over its last unit of score.
        slopes = [abs(np.interp(z[k] + way, z, x) - x[k]) for k, way in [(0, 1), (-1, -1)]]
        reach = _GRID[[0, -1]] - z[[0, -1]]
        low, high = x[[0, -1]] + reach * np.divide(slopes, min(1, z[-1] - z[0]))
        grid = np.r_[z, _GRID[abs(_GRID[:, None] - z).min(axis=1) > 1e-3]]
        grid.sort()
        curve = PchipInterpolator(np.r_[_GRID[0], z, _GRID[-1]], np.r_[low, x, high])(grid)
        misfit = abs(ndtr(np.interp(values, curve, grid)) - ranks) / np.sqrt(
            ranks * (1 - ranks) / n
        )
        spans = np.split(np.arange(last + 1), knots)
        worst = [span[misfit[span].argmax()] for span in spans if len(span)]
        if not (more := [k for k in worst if misfit[k] > allowed and k not in knots]):
            return _with_tails(curve, grid)
        knots = np.union1d(knots, more)


def _better_curve(column: np.ndarray, tied: np.ndarray, groups: list[Any]) -> np.ndarray:
    """The quantile curve, unless the conditions explain the column better as it is.

    Between classes that lie apart, a quantile curve would close the gap and cut their tails.
    """
    straight = _with_tails(_GRID, _GRID)
    if len(np.unique(column)) < 8 or not np.diff(np.quantile(column, [0.25, 0.75])):
        return straight

    def surprise(curve: np.ndarray) -> float:
        z, total = np.interp(column, curve[1], curve[0]), 0.0
        for rows, features in groups:
            residuals = z[rows] - features @ np.linalg.lstsq(features, z[rows])[0]
            # Two average points more, so that a tiny class cannot be explained perfectly.
            variance = (residuals @ residuals + 2 * z.var()) / (len(rows) + 2)
            total += len(rows) * np.log(variance) / 2
        return total + _log_slope(np, column, curve[1], curve[0]).sum()

    return min(straight, _quantile_curve(column, tied), key=surprise)
