"""Points that stay where they are until a batch needs them."""

from typing import Any

import jax
import numpy as np

from rectified import hosts
from rectified.data.points import checked_points
from rectified.errors import InputError
from rectified.memory import digest
from rectified.pairs import concatenate

_SCANNED_TOGETHER = 256


def is_random_access(data: Any) -> bool:
    """Whether `data` is a source in Grain's sense, or an array on disk as HDF5 and Zarr keep it."""
    is_array = isinstance(data, list | tuple | range | dict | str) or hasattr(data, "__array__")
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return indexed and (not is_array or getattr(data, "chunks", None) is not None)


class Records:
    """A random-access source whose records are points, or tuples of a point and its conditions.

    It is read through once, to check every point and to collect the conditions.
    """

    def __init__(self, source: Any, name: str) -> None:
        if not len(source):
            raise InputError(f"{name} is empty")
        self._source, self._name, first = source, name, _parts(source[0])[0]
        if first.dtype == object:
            raise InputError(f"a record of {name} must be an array, or a tuple (array, conditions)")
        self.shape, self.dtype = (len(source), *first.shape), first.dtype
        scanned = list(hosts.spread(self._scan, range(0, len(source), _SCANNED_TOGETHER)))
        self.checksum = digest([checksum for checksum, _ in scanned])
        self.cond = concatenate([cond for _, cond in scanned])

    def _scan(self, start: int) -> tuple[str, Any]:
        rows = range(start, min(start + _SCANNED_TOGETHER, len(self)))
        points, conds = zip(*(_parts(self._source[row]) for row in rows), strict=True)
        for row, point in zip(rows, points, strict=True):
            checked_points(point[None], name := f"record {row} of {self._name}")
            if (point.shape, point.dtype) != (self.shape[1:], self.dtype):
                raise InputError(
                    f"{name} is {point.dtype} of shape {point.shape}, "
                    f"but record 0 is {self.dtype} of shape {self.shape[1:]}"
                )
        return digest(np.stack(points)), jax.tree.map(lambda *leaves: np.array(leaves), *conds)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for slot, row in enumerate(rows.tolist()):
            result[slot] = _parts(self._source[row])[0]
        return result


def _parts(record: Any) -> tuple[np.ndarray, Any]:
    point, cond = record if isinstance(record, tuple) and len(record) == 2 else (record, None)
    return np.atleast_1d(point), cond
