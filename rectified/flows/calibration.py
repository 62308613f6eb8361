"""A last correction of each column of a table's samples, in the frame and not in the network."""

from dataclasses import replace

import numpy as np

from rectified import keys
from rectified.data.distributions import Distribution, representative, sample_given
from rectified.flows.flow import Flow
from rectified.pairs import take

_SAMPLES, _ELEMENTS = 1 << 16, 1 << 22
_LEVELS = np.r_[0.002, 0.005, np.linspace(0.01, 0.99, 99), 0.995, 0.998]  # quantiles


def calibrated(flow: Flow, target: Distribution) -> Flow:
    """`flow` with its warp bent so that each column of its samples has the target's quantiles.

    A network that takes one step blurs sharp edges, and so draws every column a little off. The
    result is as invertible as `flow`, and its likelihood includes the correction.
    """
    end = flow.frame.target
    if end.warp is None:
        return flow
    real, cond = representative(target, _SAMPLES, _ELEMENTS)
    rows = np.resize(
        np.arange(len(real)), max(len(real), min(_SAMPLES, _ELEMENTS // real.shape[1]))
    )
    cond = take(cond, rows)
    x0 = sample_given(flow.source, keys.derive(1), len(rows), cond).x
    columns = end._replace(warp=end.warp._replace(stretch=None))
    wanted, found = (
        np.quantile(columns.inward(x).astype(float), _LEVELS, axis=0).T
        for x in (real, flow.numbered.solve(x0, cond=cond).x1)
    )
    scores = np.array(end.warp.scores)
    for row, a, b in zip(scores, wanted, found, strict=True):
        if min(np.diff(a).min(), np.diff(b).min()) > 0:  # or the curve could not be inverted
            row += np.interp(row, a, b - a)
    return with_scores(flow, scores)


def with_scores(flow: Flow, scores: np.ndarray) -> Flow:
    """`flow` with these scores in its target's warp."""
    end = flow.frame.target
    assert end.warp
    end = end._replace(warp=end.warp._replace(scores=scores))
    return replace(flow, frame=flow.frame._replace(target=end))
