"""From rough prices to the optimum, in rounds that each look at all pairs and then solve a few."""

import math

import numpy as np

from rectified.errors import SolverError
from rectified.ot.exact import market, simplex
from rectified.ot.exact.progress import report
from rectified.ot.exact.standing import Scan, Standing, survey

REACH = 10  # times an auction's last tick: pairs with more slack are seldom needed after it

# Ticks are shares of the spread of a typical shortlist's offers.
_FIRST_TICK = 0.1
_LAST_TICK = 2.0  # over the root of the number of points: a pivot takes longer the more there are
_COARSE_TICK = 0.015
_SHRINK = 7.0
_ATTEMPTS = 6
_CYCLES, _LAST_CYCLES = 15, 200  # a phase that needs more is better off with new shortlists
_VERY_MANY = 100_000
_MOST_ROUNDS = 1000


def solve(scan: Scan, start: Standing) -> Standing:
    """The optimum."""
    near, tick = approach(scan, start, is_final=True)
    return finish(scan, near, REACH * tick)


def approach(scan: Scan, now: Standing, *, is_final: bool) -> tuple[Standing, float]:
    """Auction with ever smaller ticks, until the simplex method is faster. Returns the last tick.

    A level that is not final only has to give the next one a start.
    """
    n, total, spread = len(now.lists.best), now.plan.masses.sum(), _spread(now)
    shares = _shares(n + len(now.prices), is_final)
    for phase, share in enumerate(shares, 1):
        # What is left unplaced must stay below what one layer of points across the cloud carries.
        spare = 0 if is_final and phase == len(shares) else int(total * math.sqrt(share / n))
        for _ in range(_ATTEMPTS):
            if (tick := share * spread) <= now.noise or now.is_optimal:
                return now, max(tick, now.noise)
            report(f"auction among {n:,} points, phase {phase} of {len(shares)}")
            plan, prices = market.run_phase(now, tick, spare, _CYCLES if spare else _LAST_CYCLES)
            before, now = now, survey(scan, plan, prices)
            for _ in range(_ATTEMPTS):
                if _share_above(now, 10 * tick) < 0.05 or (eased := _eased(before, now)) is None:
                    break
                now = survey(scan, plan, eased)
            lost = _share_above(now, 10 * tick)
            spread = _spread(now) if lost > 0.3 and phase == 1 else spread
            if _share_above(now, 3 * tick) > 0.05:  # the new lists alone would mislead as well
                now = now._replace(lists=now.lists.joined(before.lists, len(prices)))
            # Among very many points, a single stray pair costs the simplex method dearly.
            has_strays = not spare and n > _VERY_MANY and now.slack.max() > 100 * tick
            if lost <= 0.5 and not has_strays:
                break
    return now, tick


def _share_above(now: Standing, slack: float) -> float:
    return now.plan.masses @ (now.slack > slack) / now.plan.masses.sum()


def _eased(before: Standing, now: Standing) -> np.ndarray | None:
    """The prices without the excess of a cliff that a phase has raised, if there is one.

    Where no listed pair leads from one group of points to another, prices part until mass takes
    some far dearer way. They need only part until the best pair between the groups is as good.
    """
    rises = now.prices - before.prices
    steps = np.diff(levels := np.sort(rises), append=levels[-1])
    excess = (before.lists.repriced(before.prices, now.prices)[0].best - now.lists.best).max()
    if not 0 < excess < 2 * steps.max():
        return None
    return now.prices + (rises <= levels[steps.argmax()]) * min(excess, steps.max())


def _shares(points: int, is_final: bool) -> list[float]:
    last = _LAST_TICK / math.sqrt(points)
    last = min(last if is_final else max(2 * last, _COARSE_TICK), _FIRST_TICK)
    steps = math.ceil(math.log(_FIRST_TICK / last, _SHRINK) - 0.2)
    return [*(_FIRST_TICK * (last / _FIRST_TICK) ** (k / steps) for k in range(steps)), last]


def _spread(now: Standing) -> float:
    n = len(now.lists.best)
    ranges = now.lists.ranges(now.prices, np.arange(0, n, n // 128 + 1))
    return float(np.sort(ranges)[len(ranges) // 2] or ranges.mean())


def finish(scan: Scan, now: Standing, reach: float, enough: float = 0) -> Standing:
    """The optimum, or a plan whose masses times slack add up to less than `enough`.

    Pairs with more slack than `reach` are left aside at first.
    """
    known = None
    for number in range(_MOST_ROUNDS):
        if now.is_optimal or (enough and now.plan.masses @ now.slack < enough):
            return now
        report(f"simplex method, round {number + 1}")
        known = now.lists.joined(known, len(now.prices)) if known else now.lists
        plan, prices = simplex.optimise(known, now.plan, now.costs, now.prices, reach, now.noise)
        lists, is_complete = now.lists.repriced(now.prices, prices)
        if not is_complete or (now := Standing.of(scan.ground, plan, prices, lists)).is_swollen:
            now = survey(scan, plan, prices, reach * 4**number if number < 3 else np.inf)
    raise SolverError(f"the exact solver did not reach the optimum in {_MOST_ROUNDS} rounds")
