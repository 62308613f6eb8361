"""Pairs beyond the shortlists, at all scales, so that mass always has a reasonable way to go.

Where points crowd together or lie along a curve, neighbouring rows list the same few columns, and
little mass can move through those. So each row may also take over the column of a few other rows,
some next to it in the order of the boxes and some far from it.
"""

from typing import Any

import numpy as np

from rectified.ot.exact.compiling import compiled
from rectified.ot.exact.ground import Ground, cost
from rectified.ot.exact.shortlists import Shortlists
from rectified.ot.exact.standing import Standing

_COUNT = 8
_GOLDEN = 0.6180339887498949


def with_detours(ground: Ground, now: Standing, seed: int) -> Shortlists:
    """The shortlists of `now`, with other detours for each `seed`."""
    starts, columns, costs = _detours((*ground,), now.plan.homes, seed)
    detours = now.lists._replace(starts=starts, stops=starts[1:], columns=columns, costs=costs)
    return now.lists.joined(detours, len(now.prices))


@compiled
def _detours(ground: tuple[Any, ...], homes: np.ndarray, seed: int) -> tuple[np.ndarray, ...]:
    n = len(homes)
    columns, costs = np.empty(n * _COUNT, np.int32), np.empty(n * _COUNT)
    ratio = (n / 2) ** (1 / _COUNT)
    for i in range(n):
        distance = ratio ** ((i + seed / _GOLDEN**0.5) * _GOLDEN % 1)
        for k in range(_COUNT):
            other = i + int(distance) * (1 - (i + k + seed) % 2 * 2)
            j = homes[-1 - other if other < 0 else other if other < n else 2 * n - 1 - other]
            columns[i * _COUNT + k], costs[i * _COUNT + k] = j, cost(ground, i, j)
            distance *= ratio
    return np.arange(n + 1) * _COUNT, columns, costs
