"""Binary min-heaps of `(key, item)` rows, many of which can share one array."""

import numpy as np
from numba import uintp

from rectified.ot.exact.compiling import inlined


@inlined
def rise(heap: np.ndarray, base: int, size: int, key: int, item: int) -> None:
    """Add an entry to the `size` that start at row `base`."""
    while size and heap[uintp(base + (size - 1 >> 1)), 0] > key:
        here, size = uintp(base + size), size - 1 >> 1
        heap[here, 0], heap[here, 1] = heap[uintp(base + size), 0], heap[uintp(base + size), 1]
    heap[uintp(base + size), 0], heap[uintp(base + size), 1] = key, item


@inlined
def sink(heap: np.ndarray, base: int, size: int, key: int, item: int) -> None:
    """Replace the least of the `size` entries that start at row `base`."""
    here, child, end = uintp(base), base + 1, base + size
    while child < end:
        child += heap[uintp(min(child + 1, end - 1)), 0] < heap[uintp(child), 0]
        if heap[uintp(child), 0] >= key:
            break
        heap[here, 0], heap[here, 1] = heap[uintp(child), 0], heap[uintp(child), 1]
        here, child = uintp(child), 2 * child - base + 1
    heap[here, 0], heap[here, 1] = key, item


@inlined
def pop(heap: np.ndarray, base: int, size: int) -> None:
    """Remove the least of the `size` entries that start at row `base`."""
    last = uintp(base + size - 1)
    sink(heap, base, size - 1, heap[last, 0], heap[last, 1])
