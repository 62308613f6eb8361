"""Pairs made by a trained flow, and their repair by optimal transport."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rectified import keys
from rectified.couplings.minibatch import pair_blocks
from rectified.data.distributions import Distribution, Empirical, sample_given
from rectified.devices import ahead, host_cores
from rectified.errors import InputError
from rectified.flows.flow import Flow
from rectified.flows.solvers import Solver
from rectified.keys import Key
from rectified.ot.matchers import Exact, Matcher
from rectified.pairs import Draw, PairInfo, Pairs, concatenate, take


def _available(distribution: Distribution, n: int) -> int:
    return min(len(distribution), n) if isinstance(distribution, Empirical) else n


def generate_pairs(
    key: Key,
    flow: Flow,
    source: Distribution,
    target: Distribution,
    n: int,
    *,
    backward: float = 0.5,
    steps: int = 16,
    solver: Solver | str = "rk4",
) -> Pairs:
    """Up to `n` pairs that `flow` joins, in random order.

    Forward pairs start at real source points, and a share `backward` of the pairs at real target
    points. With both, the flow's errors at the two ends do not pile up from round to round.
    No point of a finite data set is used twice, which would only repeat its pair.
    """
    if not 0 <= backward <= 1:
        raise InputError(f"backward is a share between 0 and 1, not {backward}")
    source_key, cond_key, target_key, order_key = keys.split(key, 4)
    back = _available(target, round(n * backward))
    forth = n - back if backward < 1 else 0
    if flow.conditions is None:  # otherwise a source point can start a pair for each condition
        forth = _available(source, forth)
    parts = []
    if forth:
        cond = target.sample(cond_key, forth).cond
        x0 = np.asarray(sample_given(source, source_key, forth, cond).x)
        parts.append(Pairs(x0, flow.transport(x0, cond=cond, steps=steps, solver=solver), cond))
    if back:
        x1, cond = target.sample(target_key, back)
        x0 = flow.transport(np.asarray(x1), cond=cond, steps=steps, solver=solver, inverse=True)
        parts.append(Pairs(x0, x1, cond))
    return take(concatenate(parts), keys.generator(order_key).permutation(forth + back))


def repair_pairs(
    key: Key, pairs: Pairs, *, matcher: Matcher = Exact(), block_size: int = 2048, cost: Any = None
) -> tuple[Pairs, PairInfo]:
    """Pair the same points anew in blocks of at most `block_size`, within each class.

    Reflow alone straightens paths but stops short of the Monge map. Exact re-pairing leaves an
    optimal map's pairs as they are, and lowers the cost of any others.
    """
    n = len(pairs.x0)
    blocks = np.array_split(np.arange(n), -(-n // block_size))

    def repair(block: tuple[Key, np.ndarray]) -> tuple[Pairs, PairInfo]:
        x0, x1, cond = take(pairs, block[1])
        return pair_blocks(matcher, cost, [(block[0], Draw(x0, cond), Draw(x1, cond))])

    work = zip(keys.split(key, len(blocks)), blocks, strict=True)
    return concatenate(list(ahead(repair, work, host_cores())))


@dataclass(frozen=True)
class Renewal:
    """How each reflow round gets its pool of pairs.

    A flow trained only on its predecessor's pairs inherits that flow's errors and adds its own.
    So round `k` renews only a share `1 / k^2` of the pool, whose sum is finite: the drift stays
    bounded over any number of rounds. The whole pool is then re-paired in new blocks.

    Attributes:
        pairs: The size of the pool, where the data has that many points.
        repair: The matcher that re-pairs the pool. `None` is plain reflow, which straightens the
            paths without seeking the Monge map, on the last flow's pairs alone.
        block_size: The points re-paired together.
        backward: The share of pairs that are integrated backward from real targets.
        solver_steps: The RK4 steps that generate a pair.
    """

    pairs: int = 65_536
    repair: Matcher | None = Exact()
    block_size: int = 2048
    backward: float = 0.5
    solver_steps: int = 12

    def __post_init__(self) -> None:
        if min(self.pairs, self.block_size, self.solver_steps) < 1 or not 0 <= self.backward <= 1:
            raise InputError("reflow's sizes must be at least 1, and backward between 0 and 1")

    def renew(
        self,
        key: Key,
        flow: Flow,
        source: Distribution,
        target: Distribution,
        pool: Pairs | None,
        round: int,
        cost: Any = None,
    ) -> tuple[Pairs, float]:
        """The pool for `round`, from the one before and `flow`, with re-pairing's largest error."""
        generate_key, mix_key, repair_key = keys.split(key, 3)
        generate = partial(generate_pairs, generate_key, flow, source, target)
        settings: Any = {"backward": self.backward, "steps": self.solver_steps}
        if pool is None or self.repair is None:
            pool = generate(self.pairs, **settings)
        else:
            n, generator = len(pool.x0), keys.generator(mix_key)
            fresh = generate(-(-n // round**2), **settings)
            kept = take(pool, generator.permutation(n)[len(fresh.x0) :])
            pool = take(concatenate([kept, fresh]), generator.permutation(n))
        if self.repair is None:
            return pool, 0.0
        pool, info = repair_pairs(
            repair_key, pool, matcher=self.repair, block_size=self.block_size, cost=cost
        )
        return pool, float(info.error.max())
