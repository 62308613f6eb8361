"""How each reflow round gets its pairs."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rectified import keys
from rectified.couplings.generated import generate_pairs, pair_counts, repair_pairs
from rectified.couplings.pool import Pool
from rectified.data.distributions import Distribution, Empirical, point_shape
from rectified.errors import InputError
from rectified.flows.flow import Flow
from rectified.keys import Key
from rectified.ot.assignment import require_solvable
from rectified.ot.matchers import Exact, Matcher
from rectified.pairs import concatenate, take

SHARD_ELEMENTS = 1 << 21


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
        guidance: Guides the first round's teacher, so that later flows have it built in. A guided
            flow does not carry real targets back to the source, so it needs `backward=0`.
    """

    pairs: int = 65_536
    repair: Matcher | None = Exact()
    block_size: int = 2048
    backward: float = 0.5
    solver_steps: int = 12
    guidance: float = 1.0

    def __post_init__(self) -> None:
        if min(self.pairs, self.solver_steps) < 1 or not 0 <= self.backward <= 1:
            raise InputError("reflow's sizes must be at least 1, and backward between 0 and 1")
        if self.guidance != 1 and self.backward:
            raise InputError("guided pairs cannot start from real targets: set backward to 0")
        require_solvable(self.block_size)

    def size(self, source: Distribution, target: Distribution) -> int:
        """The number of pairs in a pool."""
        return sum(pair_counts(source, target, self.pairs, self.backward))

    def shards(self, source: Distribution, target: Distribution) -> int:
        """Into how many parts a pool is cut, so that each fits in memory."""
        rows = max(SHARD_ELEMENTS // math.prod(point_shape(target)), self.block_size)
        return -(-self.size(source, target) // rows)

    def renew(
        self, key: Key, flow: Flow, pool: Pool, shard: int, old: Pool | None, round: int, cost: Any
    ) -> None:
        """Write one shard of the pool for `round`, from `flow` and the `old` pool's same shard."""
        generate_key, mix_key, repair_key = keys.split(keys.split(key, pool.shards)[shard], 3)
        forth, back = pair_counts(pool.source, pool.target, self.pairs, self.backward)
        # Dealt out in turn, so that the shards are equal to within one pair.
        n = len(range(shard, forth + back, pool.shards))
        share = len(range(shard, back, pool.shards)) / n
        conditional = flow.conditions is not None
        source = pool.source if conditional else _part(key, pool.source, shard, pool.shards)
        target = _part(key, pool.target, shard, pool.shards) if share else pool.target
        flow = flow.guided(self.guidance if round == 1 else 1)
        generate = partial(generate_pairs, generate_key, flow, source, target, backward=share)
        if old is None:
            pairs = generate(n, steps=self.solver_steps)
        else:
            fresh, pairs = generate(-(-n // round**2), steps=self.solver_steps), old.read(shard)[0]
            generator, n = keys.generator(mix_key), len(pairs.x0)
            kept = take(pairs, generator.permutation(n)[len(fresh.x0) :])
            pairs = take(concatenate([kept, fresh]), generator.permutation(n))
        if self.repair is None:
            return pool.write(shard, pairs, 0.0)
        pairs, info = repair_pairs(
            repair_key, pairs, matcher=self.repair, block_size=self.block_size, cost=cost
        )
        return pool.write(shard, pairs, float(info.error.max()))


def _part(key: Key, data: Distribution, number: int, count: int) -> Distribution:
    """One of `count` disjoint parts of a data set, so that no point starts two pairs."""
    if not isinstance(data, Empirical) or len(data) < count:
        return data
    return replace(data, rows=keys.generator(key).permutation(data.rows)[number::count])
