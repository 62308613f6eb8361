"""Labels that are text, which a network cannot take."""

from dataclasses import replace

import numpy as np

from rectified.data.distributions import Distribution, Empirical


def _has_text(data: Distribution) -> bool:
    cond = getattr(data, "cond", None)
    return isinstance(cond, np.ndarray) and cond.dtype.kind in "US"


def class_names(source: Distribution, target: Distribution) -> tuple[str, ...]:
    """The sorted names of the target's classes, if those of either end are text."""
    cond = getattr(target, "cond", None)
    if not isinstance(cond, np.ndarray) or not (_has_text(source) or _has_text(target)):
        return ()
    return tuple(np.unique(cond.astype(str)).tolist())


def numbered(data: Distribution, names: tuple[str, ...]) -> Distribution:
    """`data` with each label replaced by its rank among `names`, or by -1."""
    if not names or not isinstance(data, Empirical) or not isinstance(data.cond, np.ndarray):
        return data
    text = data.cond.astype(str)  # a file with only the classes 1 and 2 has them as numbers
    codes = np.where(np.isin(text, names), np.searchsorted(names, text), -1)
    return replace(data, cond=codes.astype(np.int32))


def named(data: Distribution, names: tuple[str, ...]) -> Distribution:
    """The inverse of `numbered`. A class that is not among `names` gets the empty name."""
    if not names or not isinstance(data, Empirical) or data.cond is None:
        return data
    return replace(data, cond=np.array([*names, ""])[data.cond])
