"""The Gaussian view of a table: its bulk, its moments, and the optimal map between two of them."""

from typing import NamedTuple

import numpy as np

MAX_MIXED_COLUMNS = 512  # wider tables are taken column by column
FAR = 12.0  # deviations of the bulk
_GROUP, _FAR_FOR_A_GROUP = 5, 100.0  # so many far rows are a cluster or a tail, up to a point

_SHRINKAGES = np.r_[np.logspace(-6, -1, 11), 0.15, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1]
_RIDGES = np.logspace(-3, 4, 15)
_FOLDS, _VALIDATED_ROWS = 5, 4096


def bulk_rows(x: np.ndarray) -> np.ndarray:
    """Which rows are no outliers in any column, judged by its central 95%."""
    skipped = max(len(x) // 40, int(len(x) > 15))
    low, high = np.partition(x, (skipped, -1 - skipped), axis=0)[[skipped, -1 - skipped]]
    distances = abs(x - (low + high) / 2) / np.where(high > low, (high - low) / 4, np.inf)
    is_group = ((distances > FAR) & (distances <= _FAR_FOR_A_GROUP)).sum(axis=0) >= _GROUP
    rows = (distances <= np.where(is_group, _FAR_FOR_A_GROUP, FAR)).all(axis=1)
    return rows | (rows.mean() < 0.8)  # so many far rows are no outliers


def covariance(x: np.ndarray, of_new_points: bool = False) -> np.ndarray:
    """Of centred points, with the correlations shrunk as far as cross-validation asks.

    Whitened by a sample's covariance, new points come out wider than the sample does, unless it is
    widened to that `of_new_points`.
    """
    spread = np.sqrt(np.square(x).mean(axis=0))
    spread = spread.clip(min=1e-6 * spread.max() or 1e-6)
    z, (n, d) = x / spread, x.shape
    if n <= _FOLDS or d > MAX_MIXED_COLUMNS:
        return np.diag(spread**2)
    total, (widths, volumes) = z.T @ z, np.zeros((2, len(_SHRINKAGES)))
    for fold in range(_FOLDS):
        held = z[fold:_VALIDATED_ROWS:_FOLDS]
        values, axes = np.linalg.eigh((total - held.T @ held) / (n - len(held)))
        variances = np.outer(1 - _SHRINKAGES, values.clip(min=0)) + _SHRINKAGES[:, None]
        widths += (np.square(held @ axes).mean(axis=0) / variances).mean(axis=1) / _FOLDS
        volumes += np.log(variances).mean(axis=1) / _FOLDS
    best = (widths + volumes).argmin()
    share = _SHRINKAGES[best] * min(1, _VALIDATED_ROWS / n)
    widening = max(widths[best], 1) if of_new_points and n <= _VALIDATED_ROWS else 1
    return widening * ((1 - share) * total / n + share * np.eye(d)) * np.outer(spread, spread)


def regression(x: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An intercept and slopes, as rows, and the leave-one-out residuals that chose their ridge."""
    mean, centre = x.mean(axis=0), features.mean(axis=0)
    left, values, right = np.linalg.svd(features - centre, full_matrices=False)
    centred = x - mean
    along, weights = left.T @ centred, 1 / (centred.var(axis=0) + 1e-30)

    def residuals(ridge: float) -> np.ndarray:
        kept = values**2 / (values**2 + ridge)
        return (centred - left @ (kept[:, None] * along)) / (1 - left**2 @ kept)[:, None]

    ridges = _RIDGES if len(values) else _RIDGES[:1]
    ridge = min(ridges, key=lambda ridge: np.square(residuals(ridge)).mean(axis=0) @ weights)
    slopes = right.T @ ((values / (values**2 + ridge))[:, None] * along)
    return np.vstack([mean - centre @ slopes, slopes]), residuals(ridge)


class Stretch(NamedTuple):
    """The linear map that multiplies by `rates` along the columns of `basis`."""

    basis: np.ndarray
    inverse: np.ndarray
    rates: np.ndarray

    @classmethod
    def between(cls, source: np.ndarray, target: np.ndarray, units: np.ndarray) -> "Stretch":
        """The Monge map between two covariances, whose columns the cost multiplies by `units`."""
        # Beyond this ratio the map has reached its limit, and float32 would lose it.
        units = (units / units.max()).clip(min=1e-3)
        a, b = (units[:, None] * np.linalg.cholesky(cov) for cov in (source, target))
        # Unlike the usual roots of a product, this never squares a condition number.
        left, _, right = np.linalg.svd(a.T @ b)
        matrix = np.linalg.solve(a.T, (b @ right.T @ left.T).T)
        rates, axes = np.linalg.eigh((matrix + matrix.T) / 2)
        return cls(axes / units[:, None], axes.T * units, rates.clip(min=1e-4))


class GaussianMap(NamedTuple):
    """The Monge map between Gaussians whose means are linear in the conditions' features."""

    source_mean: np.ndarray
    target_mean: np.ndarray
    stretch: Stretch

    @classmethod
    def between(
        cls, points: list[np.ndarray], features: list[np.ndarray], units: np.ndarray
    ) -> "GaussianMap":
        """From flat `points` of both ends, each with its `features`."""
        (m0, r0), (m1, r1) = map(regression, points, features)
        covariances, d = (covariance(r0, of_new_points=True), covariance(r1)), len(units)
        stretch = Stretch.between(*covariances, units)
        # As James and Stein would: of a stretch that sampling alone could explain, little is kept.
        ratios = np.linalg.eigvals(np.linalg.solve(*covariances)).real.clip(min=1e-12)
        chance = (d * (d + 1) - 4) * (1 / len(r0) + 1 / len(r1))
        kept = max(0, 1 - max(chance, 0) / (np.square(np.log(ratios)).sum() + 1e-30))
        return cls(m0, m1, stretch._replace(rates=stretch.rates**kept))

    def __call__(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        m0, m1 = (mean[0] + features @ mean[1:] for mean in self[:2])
        basis, inverse, rates = self.stretch
        return m1 + ((x - m0) @ inverse.T * rates) @ basis.T
