"""Labels that are text, which a network cannot take."""

from dataclasses import replace

import numpy as np

from rectified.data.distributions import Distribution, Empirical


def _text_labels(distribution: Distribution) -> np.ndarray | None:
    cond = distribution.cond if isinstance(distribution, Empirical) else None
    return cond.astype(str) if isinstance(cond, np.ndarray) and cond.dtype.kind in "US" else None


def number_classes(
    source: Distribution, target: Distribution
) -> tuple[Distribution, Distribution, tuple[str, ...]]:
    """Replace text labels by their rank among the target's sorted names, which are returned."""
    labels = _text_labels(target)
    if labels is None:
        return source, target, ()
    names = np.unique(labels)

    def numbered(distribution: Distribution) -> Distribution:
        text = _text_labels(distribution)
        if text is None or not isinstance(distribution, Empirical):
            return distribution
        codes = np.where(np.isin(text, names), np.searchsorted(names, text), -1)
        return replace(distribution, cond=codes.astype(np.int32))

    return numbered(source), numbered(target), tuple(names.tolist())
