"""A k-d tree: nested boxes, each of which holds consecutive points once they are put in order."""

from typing import NamedTuple

import numpy as np

from rectified.ot.exact.compiling import summing

_LEAF = 6
_DEEPEST = 64  # below this, boxes are halved by count


class Boxes(NamedTuple):
    """Box `k` holds `order[starts[k]:stops[k]]`, and box 0 all points.

    Its halves are `halves[k]` and the box after that, which come later. A leaf has 0 there.
    """

    order: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    halves: np.ndarray

    @classmethod
    def around(cls, x: np.ndarray) -> "Boxes":
        """Boxes are cut at the mean of their widest coordinate, so outliers get their own."""
        return cls(*_divide(x))

    @property
    def leaf_starts(self) -> np.ndarray:
        """Where each leaf starts, in ascending order."""
        return np.sort(self.starts[self.halves == 0])


@summing
def _divide(x: np.ndarray) -> tuple[np.ndarray, ...]:
    n, d = x.shape
    order, sums, squares = np.arange(n), np.empty(d), np.empty(d)
    starts, stops, halves, depths = np.zeros((4, 2 * n), np.int64)
    stops[0], count, box = n, 1, -1
    while box + 1 < count:
        box += 1
        start, stop = starts[box], stops[box]
        if stop - start <= _LEAF:
            continue
        origin, axis = x[order[start]], 0
        for k in range(d):
            sums[k] = squares[k] = 0.0
        for place in range(start, stop):
            point = x[order[place]]
            for k in range(d):
                sums[k] += point[k] - origin[k]
                squares[k] += (point[k] - origin[k]) ** 2
        for k in range(d):
            squares[k] -= sums[k] ** 2 / (stop - start)
            axis = k if squares[k] > squares[axis] else axis
        cut, middle = origin[axis] + sums[axis] / (stop - start), start
        for place in range(start, stop):
            member = order[place]
            order[place], order[middle] = order[middle], member
            middle += x[member, axis] < cut
        if not start < middle < stop or depths[box] >= _DEEPEST:
            middle = (start + stop) // 2
        starts[count], stops[count], starts[count + 1], stops[count + 1] = (
            start,
            middle,
            middle,
            stop,
        )
        depths[count] = depths[count + 1] = depths[box] + 1
        halves[box], count = count, count + 2
    return order, starts[:count], stops[:count], halves[:count]
