"""What the auction for masses keeps track of. Costs, prices and bids are whole numbers."""

from typing import NamedTuple

import numpy as np

# Mass that a row has placed with a column. A column's holdings form a heap by `key`, which is the
# bid as it was when the holding took its place there.
HOLDING = np.dtype(
    [(name, np.int64) for name in ("key", "bid", "mass")]
    + [(name, np.int32) for name in ("row", "column", "arc", "cost", "left", "right", "sibling")],
    align=True,
)


class Arcs(NamedTuple):
    """The pairs that may carry mass, as records of the other end and the cost."""

    starts: np.ndarray
    by_row: np.ndarray
    column_starts: np.ndarray
    by_column: np.ndarray
    steps: np.ndarray  # each row's tick


class Books(NamedTuple):
    """The state of the auction."""

    # By column
    prices: np.ndarray
    room: np.ndarray
    lowest: np.ndarray  # the top of its heap
    # By arc
    holdings: np.ndarray  # a pool, of which only the start is ever touched
    held: np.ndarray  # the arc's holding, or -1
    # By row
    unplaced: np.ndarray
    levels: np.ndarray  # none of its offers is lower
    cursors: np.ndarray
    queue: np.ndarray  # a ring of the rows with unplaced mass
    counts: np.ndarray  # the queue's head and tail, the first free holding, and the pool's extent
