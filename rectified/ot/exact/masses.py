"""Weights as whole numbers. Rounding must leave no crumb of mass to be carried a long way."""

import math

import numpy as np

from rectified.ot.exact.entries import Entries

_TOTAL = 2.0**60


def whole_masses(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positive integers with equal sums, in the proportions of two sets of positive weights.

    Equal weights and counts keep their proportions exactly, and others to 2^-60 of the total.
    """
    a, b = _as_counts(a), _as_counts(b)
    if a.dtype == b.dtype == np.int64:
        totals = int(a.sum()), int(b.sum())
        if (total := math.lcm(*totals)) <= _TOTAL:
            return a * (total // totals[0]), b * (total // totals[1])
    a, b = a / math.fsum(a), b / math.fsum(b)
    if len(a) == len(b) and (abs(a - b) <= 2.0**-50 * a).all():  # the same, but for their scale
        b = a
    a, b = (np.rint(w * _TOTAL).clip(1).astype(np.int64) for w in (a, b))
    lighter = a if a.sum() < b.sum() else b
    lighter[lighter.argmax()] += abs(a.sum() - b.sum())
    return a, b


def true_shares(plan: Entries, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each entry's share of the total, in the true weight of the lighter of its two points.

    A weight of 1e-30 was rounded up, and that would show if it has very far to go.
    """
    ends = [
        (plan.masses / np.bincount(points, plan.masses)[points], (w / math.fsum(w))[points])
        for points, w in [(plan.rows, a), (plan.columns, b)]
    ]
    return np.where(ends[0][1] <= ends[1][1], *(part * weight for part, weight in ends))


def _as_counts(weights: np.ndarray) -> np.ndarray:
    """The weights as integers, if they are such or are multiples of the least; else as floats."""
    with np.errstate(over="ignore"):
        for counts in (weights / weights.min(), weights):
            whole = counts.round()
            if whole.sum() < 2.0**40 and (abs(counts - whole) <= 2.0**-51 * whole).all():
                return whole.astype(np.int64)
    return weights / weights.max()
