"""From rough prices to the optimum, in rounds that each look at all pairs and then solve a few."""

import math

import numpy as np

from rectified.errors import SolverError
from rectified.ot.exact import market, simplex
from rectified.ot.exact.detours import with_detours
from rectified.ot.exact.progress import report
from rectified.ot.exact.standing import Scan, Standing, survey

REACH = 10  # times an auction's last tick: pairs with more slack are seldom needed after it

# Ticks are shares of the spread of a typical shortlist's offers.
_FIRST_TICK = 0.1
_LAST_TICK = 2.0  # over the root of the number of points: a pivot takes longer the more there are
_COARSE_TICK = 0.015
_SHRINK = 7.0
_DENSER, _DENSEST = 4, 64
_ATTEMPTS = 6
_MANY, _VERY_MANY = 10_000, 100_000  # rows
_MOST_ROUNDS = 1000


def solve(scan: Scan, start: Standing) -> Standing:
    """The optimum."""
    near, tick = approach(scan, start, len(start.lists.best))
    return finish(scan, near, REACH * tick)


def approach(scan: Scan, now: Standing, finest: int) -> tuple[Standing, float]:
    """Auction with ever smaller ticks, until the simplex method is faster. Returns the last tick.

    A level with fewer rows than the `finest` one only has to give the next a start.
    """
    n, total, spreads = len(now.lists.best), now.plan.masses.sum(), _spreads(now)
    shares, is_careful = _shares(n + len(now.prices), n == finest), finest > _MANY
    for phase, share in enumerate(shares, 1):
        is_last = n == finest and phase == len(shares)
        for attempt in range(_ATTEMPTS):
            if (tick := share * spreads.max()) <= now.noise or now.is_optimal:
                return now, max(tick, now.noise)
            report(f"auction among {n:,} points, phase {phase} of {len(shares)}")
            if is_careful:
                now = now._replace(lists=with_detours(scan.ground, now, phase + 10 * attempt))
            # Less than one layer of points across a round cloud may stay unplaced, to save time.
            spare = 0 if is_careful or is_last else int(total * math.sqrt(share / n))
            ticks = np.maximum(share * spreads, now.noise)
            before, now = now, _run_phase(scan, now, ticks, spare)
            lost = _share_above(now, 10 * ticks)
            is_careful |= lost > 0.3
            spreads = _spreads(now) if lost > 0.3 and phase == 1 else spreads
            if _share_above(now, 3 * ticks) > 0.05:  # the new lists alone would mislead as well
                now = now._replace(lists=now.lists.joined(before.lists, len(now.prices)))
            # Among very many points, a single stray pair costs the simplex method dearly.
            has_strays = is_last and n > _VERY_MANY and now.slack.max() > 100 * tick
            if lost <= 0.5 and not has_strays:
                break
    return now, tick


def _run_phase(scan: Scan, before: Standing, ticks: np.ndarray, spare: int) -> Standing:
    now = survey(scan, *market.run_phase(before, ticks, spare))
    for _ in range(_ATTEMPTS):
        if _share_above(now, 10 * ticks) < 0.05 or (eased := _eased(before, now)) is None:
            break
        now = survey(scan, now.plan, eased)
    return now


def _share_above(now: Standing, slack: np.ndarray) -> float:
    return now.plan.masses @ (now.slack > slack[now.plan.rows]) / now.plan.masses.sum()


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


def _spreads(now: Standing) -> np.ndarray:
    """For each row, the typical range of a shortlist; or its own, where points are far denser."""
    ranges = now.lists.ranges(now.prices)
    few = np.sort(ranges[:: len(ranges) // 256 + 1])
    typical = few[len(few) // 2] or few.mean()
    least = max(_DENSER * few[len(few) // 100], typical / _DENSEST)
    return (_DENSER * ranges).clip(least).clip(max=typical)


def finish(scan: Scan, now: Standing, reach: float, enough: float = 0) -> Standing:
    """The optimum, or a plan whose masses times slack add up to less than `enough`.

    Pairs with more slack than `reach` are left aside at first.
    """
    known = None
    for number in range(_MOST_ROUNDS):
        if now.is_optimal or (enough and now.plan.masses @ now.slack < enough):
            return now
        report(f"simplex method, round {number + 1}")
        lists = with_detours(scan.ground, now, number) if number else now.lists
        known = lists.joined(known, len(now.prices)) if known else lists
        plan, prices = simplex.optimise(known, now.plan, now.costs, now.prices, reach, now.noise)
        lists, is_complete = now.lists.repriced(now.prices, prices)
        if not is_complete or (now := Standing.of(scan.ground, plan, prices, lists)).is_swollen:
            now = survey(scan, plan, prices, reach * 4**number if number < 3 else np.inf)
    raise SolverError(f"the exact solver did not reach the optimum in {_MOST_ROUNDS} rounds")
