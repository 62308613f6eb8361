"""One reflow run, round after round, from wherever it last stopped."""

import math
import shutil
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rectified import hosts, keys
from rectified.couplings.coupling import Coupling
from rectified.couplings.pool import Pool
from rectified.couplings.renewal import Renewal
from rectified.data.distributions import Distribution
from rectified.flows.flow import Flow
from rectified.memory import require_room
from rectified.training.evaluation import HeldOut, evaluate_flow
from rectified.training.fit import Callback, fit
from rectified.training.recipe import Recipe
from rectified.training.resume import Progress, finish_round
from rectified.training.run import Run

SPLIT, _PAIRS, _FIT = range(3)


@dataclass(frozen=True)
class Rounds:
    """All that decides a run. Generated pairs are kept in `folder`, which is the `run`'s if any."""

    untrained: Flow
    teacher: Flow | None
    target: Distribution
    held_out: HeldOut
    couple: Callable[[Run | None], Coupling]
    first: Recipe
    following: Recipe
    renewal: Renewal
    cost: Any
    seed: int
    callback: Callback | None
    folder: Path
    run: Run | None = None

    def train(self, rounds: int) -> Flow:
        """The flow of round `rounds`."""
        run = self.run
        done = [k for k in hosts.once(lambda: run.rounds) if k <= rounds] if run else []
        flow = self._stored(done[-1]) if done else self.untrained
        numbers = range(done[-1] + 1 if done else self.teacher is not None, rounds + 1)
        if numbers and rounds:
            hosts.once(partial(self._require_disk, rounds))
        for number in numbers:
            began = time.perf_counter()
            coupling = self._filled_pool(number, flow) if number else self.couple(run)
            with Progress(run, number) if run else nullcontext() as progress:
                flow = self._finish(number, self._fit(number, flow, coupling, progress), began)
        self._pool(rounds).remove()
        return flow

    def _stored(self, number: int) -> Flow:
        assert self.run
        stored = self.run.flow(number, self.untrained.model)
        return replace(stored, source=self.untrained.source)

    def _require_disk(self, rounds: int) -> None:
        pairs = self.renewal.size(self.untrained.source, self.target) * min(rounds, 2)
        written = sum(path.stat().st_size for path in self.folder.glob("pairs/*/*"))
        require_room(
            8 * pairs * math.prod(self.untrained.shape),
            f"the generated pairs in {self.folder}",
            "ask for fewer pairs, or put the run on a larger disk",
            shutil.disk_usage(self.folder).free + written,
        )

    def _pool(self, number: int) -> Pool:
        ends, folder = (self.untrained.source, self.target), self.folder / "pairs" / str(number)
        return Pool(*ends, folder, self.renewal.shards(*ends), shared=self.run is not None)

    def _filled_pool(self, number: int, before: Flow | None = None) -> Pool:
        """The pool of a round, from the flow `before` it. Shards on disk are not made again."""
        pool, key = self._pool(number), keys.derive(self.seed, _PAIRS, number)
        if missing := pool.missing():
            builds_on_last = number > 1 and self.renewal.repair is not None
            old = self._filled_pool(number - 1) if builds_on_last else None
            teacher = (self.teacher if number == 1 else None) or before or self._stored(number - 1)
            for shard in missing:
                self.renewal.renew(key, teacher, pool, shard, old, number, self.cost)
        self._pool(number - 1).remove()
        return pool

    def _fit(self, number: int, flow: Flow, coupling: Coupling, progress: Progress | None) -> Flow:
        fitted = fit(
            flow.model,
            coupling,
            seed=int(keys.derive(self.seed, _FIT, number)[0]),
            frame=flow.frame,
            callback=partial(self._report, "step", number),
            checkpoints=progress,
            **vars(self.following if number else self.first),
        )
        steps = fitted.steps if fitted.distilled or number == 0 else 1
        return replace(flow, model=fitted.model, steps=steps, distilled=fitted.distilled)

    def _finish(self, number: int, flow: Flow, began: float) -> Flow:
        measured = evaluate_flow(flow, self.held_out) | {"seconds": time.perf_counter() - began}
        record = hosts.once(partial(self._report, "round", number, measured))
        if self.run:
            finish_round(self.run, number, flow)
        return replace(flow, metrics=(*flow.metrics, record))

    def _report(self, kind: str, number: int, values: dict[str, Any]) -> dict[str, Any]:
        record = {"kind": kind, "round": number, **values}
        if self.run:
            self.run.log(record)
        if self.callback:
            self.callback(record)
        return record
