"""The Gaussian solution: where a table's network starts, and the baseline that it must beat."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from flax import nnx

from rectified import keys
from rectified.couplings.smoothing import is_small
from rectified.data.distributions import (
    Distribution,
    draw_conditions,
    representative,
    sample_given,
)
from rectified.evidence.samples import mismatch
from rectified.flows.frame import Frame
from rectified.flows.framing import typical_rows
from rectified.flows.moments import MAX_MIXED_COLUMNS, GaussianMap
from rectified.nets.conditioning import LeafEncoding, encodings_of, feature_matrix
from rectified.nets.mlp import MLP
from rectified.nets.start import GaussianStart
from rectified.pairs import take

_FITTED_ROWS, _TESTED_ROWS = 1 << 16, 2048
_SURE, _SUREST = 3.0, 10.0  # standard errors


@dataclass(frozen=True)
class GaussianSolution:
    """The Monge map between the Gaussians that fit two distributions in `frame`.

    The means follow the conditions, as `encodings` presents them. Images and very wide tables are
    only shifted and scaled.
    """

    source: Distribution
    target: Distribution
    frame: Frame
    encodings: tuple[LeafEncoding, ...]

    @classmethod
    def plain(cls, source: Distribution, target: Distribution, frame: Frame) -> "GaussianSolution":
        """The one that anybody would fit: in the columns as they are, and not warped."""
        encodings = encodings_of(representative(target, _FITTED_ROWS).cond)
        a, b = (end._replace(warp=None, ties=None) for end in frame[:2])
        plain = Frame(a, b, standardized=frame.standardized or frame.is_warped)
        return cls(source, target, plain, encodings)

    def _features(self, cond: Any, n: int) -> np.ndarray:
        return feature_matrix(self.encodings, self.frame.centred(cond), n)

    @cached_property
    def map(self) -> GaussianMap | None:
        """In the frame's coordinates."""
        points, features, n = [], [], _FITTED_ROWS
        for end, scaling in zip((self.source, self.target), self.frame[:2], strict=True):
            draw = representative(end, n, 1 << 22)
            if getattr(end, "match_on", None):  # it is paired regardless of its other conditions
                cond = draw_conditions(self.target, keys.derive(0), len(draw.x))
                draw = sample_given(end, keys.derive(1), len(draw.x), cond)
            if draw.x[0].size > MAX_MIXED_COLUMNS or draw.x.ndim != 2:
                return None
            x, cond = take(draw, np.flatnonzero(typical_rows(draw)))
            x = scaling.ties.spread(keys.generator(keys.derive(0)), x) if scaling.ties else x
            points.append(scaling.inward(x).astype(float))
            features.append(self._features(cond, len(x)))
        frame = self.frame
        units = 1 if frame.standardized or frame.is_warped else frame.target.widths
        return GaussianMap.between(points, features, np.ones(points[0].shape[1]) * units)

    def __call__(self, x: Any, cond: Any) -> np.ndarray:
        z = self.frame.source.inward(x)
        if self.map is not None:
            z = self.map(z.astype(float), self._features(cond, len(x))).astype(np.float32)
        return self.frame.target.outward(z)

    def begun(self, model: MLP) -> MLP:
        """A copy of an untrained network whose velocity is that of this map."""
        model = nnx.clone(model)
        if self.map is not None:
            model.start = GaussianStart(*self.map[:2], *self.map.stretch)
        return model

    def suffices(self) -> bool:
        """Whether all the training points together show nothing that this map misses."""
        real = representative(self.target, _TESTED_ROWS)
        n = min(len(real.x), len(representative(self.source, _TESTED_ROWS).x))
        x1, cond = take(real, np.arange(n))
        samples = self(sample_given(self.source, keys.derive(1), n, cond).x, cond)
        ties = self.frame.target.ties
        x1 = ties.spread(keys.generator(keys.derive(0)), x1) if ties else x1
        # A network also learns the gaps between a small source's points, which throws new ones
        # off. The more columns there are, the more it needs to gain for that.
        sure = min(_SURE + is_small(self.source) * x1.shape[1] / 2, _SUREST)
        return mismatch(samples, x1, cond) < sure
