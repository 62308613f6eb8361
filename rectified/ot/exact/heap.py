"""A binary min-heap in the first `size` rows of an array of `(key, item)` rows."""

import numpy as np
from numba import uintp

from rectified.ot.exact.compiling import inlined


@inlined
def rise(heap: np.ndarray, size: int, key: float, item: float) -> None:
    """Add an entry."""
    while size and heap[uintp(size - 1 >> 1), 0] > key:
        here, size = uintp(size), size - 1 >> 1
        heap[here, 0], heap[here, 1] = heap[uintp(size), 0], heap[uintp(size), 1]
    heap[uintp(size), 0], heap[uintp(size), 1] = key, item


@inlined
def sink(heap: np.ndarray, size: int, key: float, item: float) -> None:
    """Replace the least entry."""
    here, child = uintp(0), 1
    while child < size:
        child += heap[uintp(min(child + 1, size - 1)), 0] < heap[uintp(child), 0]
        if heap[uintp(child), 0] >= key:
            break
        heap[here, 0], heap[here, 1] = heap[uintp(child), 0], heap[uintp(child), 1]
        here, child = uintp(child), 2 * child + 1
    heap[here, 0], heap[here, 1] = key, item


@inlined
def pop(heap: np.ndarray, size: int) -> None:
    """Remove the least entry."""
    sink(heap, size - 1, heap[uintp(size - 1), 0], heap[uintp(size - 1), 1])
