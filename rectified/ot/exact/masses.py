"""Weights as whole numbers. Rounding must leave no crumb of mass to be carried a long way."""

import math

import numpy as np

_TOTAL = 2.0**60


def whole_masses(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positive integers with equal sums, in the proportions of two sets of positive weights.

    Equal weights and counts keep their proportions exactly, and others to float64's precision.
    """
    a, b = _as_counts(a), _as_counts(b)
    if a.dtype == b.dtype == np.int64:
        totals = int(a.sum()), int(b.sum())
        if (total := math.lcm(*totals)) <= _TOTAL:
            return a * (total // totals[0]), b * (total // totals[1])
    a, b = (np.rint(w / math.fsum(w) * _TOTAL).clip(1).astype(np.int64) for w in (a, b))
    lighter = a if a.sum() < b.sum() else b
    lighter[lighter.argmax()] += abs(a.sum() - b.sum())
    return a, b


def _as_counts(weights: np.ndarray) -> np.ndarray:
    """The weights as integers, if they are such or are multiples of the least; else as floats."""
    with np.errstate(over="ignore"):
        for counts in (weights / weights.min(), weights):
            whole = counts.round()
            if whole.sum() < 2.0**40 and (abs(counts - whole) <= 2.0**-51 * whole).all():
                return whole.astype(np.int64)
    return weights / weights.max()
