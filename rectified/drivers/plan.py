"""From the arguments of `reflow` to the objects that its loop works with."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from rectified import keys
from rectified.couplings.coupling import Coupling, Given
from rectified.couplings.minibatch import Minibatch
from rectified.couplings.renewal import Generated, Renewal
from rectified.couplings.semidiscrete import Semidiscrete
from rectified.couplings.smoothing import is_small, smoothed
from rectified.data.distributions import Empirical, Normal, is_table
from rectified.data.points import listed
from rectified.drivers.ends import Ends
from rectified.drivers.gaussian import GaussianSolution
from rectified.errors import InputError
from rectified.evidence.evaluation import evaluate_floor, evaluate_flow, evaluate_map
from rectified.flows.flow import Flow
from rectified.flows.frame import Frame
from rectified.flows.framing import frame_of
from rectified.flows.paths import linear
from rectified.memory import digest
from rectified.nets.conditioning import expect_origins
from rectified.nets.foreign import as_module, is_model
from rectified.nets.mlp import MLP
from rectified.nets.potential import GradientField
from rectified.options import Later, Pairing, Schedule, require_known
from rectified.ot.costs import Cost, as_cost
from rectified.ot.matchers import Exact, Matcher, Sinkhorn
from rectified.pairs import Pairs, take
from rectified.runs.fingerprints import describe
from rectified.training.recipe import Recipe
from rectified.training.stopping import KeepBest

_SMOOTH, _PAIRS, _FIT = range(3)
_DECAY_ROWS = 300  # the weight decay is this over the rows of the smaller end


@dataclass(frozen=True)
class Parts:
    """The objects that `reflow` takes as keywords, besides the fields of `Schedule` and `Recipe`.

    Attributes:
        model: An NNX, Linen or Equinox module, which is left unchanged, or a class like `MLP` to
            build one from. By default a `GradientField` between two tables that are paired by OT
            under the squared distance, and otherwise an `MLP`.
        network: Keywords for that class, such as `width`.
        coupling: Makes the first fit's pairs: a function `(source, target) -> Coupling`, which is
            given the training points, and `cost` if it takes one. A `Coupling` or `Pairs` will do,
            but may hold the held-out points too, unless there are `validation` points.
        matcher: The short way to give a `Minibatch` with this matcher as the `coupling`.
        block_size: The points in each of its blocks.
        cost: An ott `CostFn` or a `Cost`, for the first fit and for re-pairing.
        frame: The coordinates that the network works in.
        renewal: How each reflow round gets its pairs.
        teacher: A flow or velocity that replaces the first fit.
        later: The fields of `Recipe` that differ in reflow rounds. Unless `times` is among them,
            flow matching trains a quarter of the pairs at `t = 0` there, on straight paths.
    """

    model: Any = None
    network: Mapping[str, Any] | None = None
    coupling: Callable[..., Coupling] | Coupling | Pairs | None = None
    matcher: Matcher | Semidiscrete = Exact()
    block_size: int | None = None
    cost: Any = None
    frame: Frame | None = None
    renewal: Renewal = Renewal()
    teacher: Any = None
    later: Mapping[str, Any] | None = None


class Plan:
    """All that decides a run. Whatever cannot work is refused here, before anything is written."""

    def __init__(self, ends: Ends, **options: Any) -> None:
        require_known(options, Parts, Schedule, Recipe)
        parts, schedule, recipe = (
            {entry.name: options[entry.name] for entry in fields(kind) if entry.name in options}
            for kind in (Parts, Schedule, Recipe)
        )
        self.ends, self.parts, self.schedule = ends, _resolved(Parts(**parts)), Schedule(**schedule)
        self.rounds = range(self.parts.teacher is not None, self.schedule.rounds + 1)
        if not self.rounds:
            raise InputError("a teacher needs a round: rounds must be at least 1")
        self._is_regularised = self.schedule.regularize and is_table(ends.target)
        self._recipes = self._first_and_later(recipe)
        self._counted = "steps" in recipe, "steps" in {**recipe, **(self.parts.later or {})}
        self.frame = self._frame()
        self.cost = self._cost()
        self.untrained = self._untrained()
        self.teacher = self._teacher()
        self.coupling = None if self.teacher else self._coupling()

    def pairs(self, round: int, flow: Flow, old: Any) -> Generated:
        """Those of a reflow round, from the `flow` and the `old` pairs of the round before."""
        flow = (self.teacher if round == 1 else None) or flow
        renewal = (
            self.parts.renewal if flow.has_velocity else replace(self.parts.renewal, backward=0)
        )
        key = keys.derive(self.schedule.seed, _PAIRS, round)
        return Generated(key, flow, *self._smoothed, renewal, self.cost, round, old)

    def recipe(self, round: int) -> dict[str, Any]:
        """The keywords of a round's `fit`."""
        seed = int(keys.derive(self.schedule.seed, _FIT, round)[0])
        return {"seed": seed, "frame": self.frame, **vars(self._recipes[round > 0])}

    def objective(self, round: int) -> Any:
        """What a round minimises."""
        return self._recipes[round > 0].minimised

    def keep_best(self, round: int, flow: Flow) -> KeepBest:
        """The hook that decides a round's result, for a fit that starts from `flow`."""
        # These depart from the data on purpose, so being close to it says nothing.
        departs = self._is_unbalanced or (round > 0 and self.parts.renewal.guidance != 1)
        watches = not self._counted[round > 0] and not departs
        follows = round > self.rounds[0] and not departs
        is_gaussian = self._starts_gaussian and all(m.get("kept_step") == 0 for m in flow.metrics)
        return KeepBest(
            flow,
            self.objective(round),
            self.ends.held_out,
            1 if round else None,
            competes=follows or (watches and is_gaussian),
            is_favoured=watches and is_gaussian and self._gaussian_suffices,
            watches=watches,
        )

    def evaluate(self, flow: Flow) -> dict[str, Any]:
        """A round's measures, beside those of the baselines."""
        return evaluate_flow(flow, self.ends.held_out) | self._baselines

    @property
    def fingerprint(self) -> dict[str, Any]:
        """The settings as JSON. A run resumes only under the same ones."""
        parts, (x0, _), (_, cond) = self.parts, *self.ends.held_out[:2]
        # A teacher of any kind is known by its answers.
        answers = self.teacher and digest(self.teacher.transport(x0, cond=cond))
        chosen = {
            name: getattr(parts, name) for name in ("matcher", "block_size", "cost", "renewal")
        }
        chosen |= {"coupling": parts.coupling, "frame": parts.frame and digest(parts.frame)}
        chosen |= {"first": self._recipes[0], "later": self._recipes[1], "teacher": answers}
        chosen |= {"model": self._model, "steps_given": self._counted}
        chosen |= {"standardize": self.frame.standardized, "regularize": self.schedule.regularize}
        return self.ends.fingerprint | describe({"seed": self.schedule.seed, **chosen})

    def _first_and_later(self, options: dict[str, Any]) -> tuple[Recipe, Recipe]:
        given = Recipe(**{"steps": self.schedule.max_steps, **options})
        changes: dict[str, Any] = {"steps": math.ceil(given.steps * self.schedule.reflow_share)}
        require_known(later := dict(self.parts.later or {}), Recipe)
        if later.get("objective", given.objective) is None:
            changes |= {"times": Later.times, "path": linear}
        else:
            changes |= {name: getattr(Recipe, name) for name in ("times", "loss", "path")}
        recipes = given, replace(given, **changes | later)
        if any(hasattr(r.minimised, "steps") for r in recipes[self.rounds[0] : self.rounds[-1]]):
            raise InputError("a distilled flow cannot teach: distil in a last round of its own")
        small = [
            len(end) for end in self.ends.training if isinstance(end, Empirical) and is_small(end)
        ]
        if self._is_regularised and small and isinstance(given.optimizer, str):
            decay = min(_DECAY_ROWS / min(small), 3.0)
            given = given if given.weight_decay is not None else replace(given, weight_decay=decay)
        return given, recipes[1]

    @property
    def _is_unbalanced(self) -> bool:
        matchers = self.parts.matcher, self.parts.renewal.repair
        return any(
            isinstance(m, Sinkhorn) and min(m.tau_source, m.tau_target) < 1 for m in matchers
        )

    @property
    def _seeks_monge(self) -> bool:
        """Whether the first fit learns straight OT pairs, whose flow the Gaussian map resembles."""
        parts, first = self.parts, self._recipes[0]
        by_ot = isinstance(parts.coupling, Semidiscrete) or (
            parts.coupling is None and isinstance(parts.matcher, Exact | Sinkhorn)
        )
        is_plain = first.objective is None and first.path is linear and parts.teacher is None
        return (
            by_ot
            and is_plain
            and as_cost(parts.cost).is_squared_distance
            and not self._is_unbalanced
        )

    @property
    def _has_noise(self) -> bool:
        return sum(isinstance(end, Normal) for end in self.ends.training) == 1

    def _frame(self) -> Frame:
        parts, wish = self.parts, self.schedule.standardize
        # A student that starts from its teacher's weights must share the teacher's coordinates.
        inherits = isinstance(parts.teacher, Flow) and parts.teacher.model is parts.model
        if frame := parts.frame or (parts.teacher.frame if inherits else None):
            if wish not in (None, frame.standardized):
                raise InputError("standardize has no effect on a frame that is given or inherited")
            return frame
        if wish and not is_table(self.ends.target):
            raise InputError("standardize has no effect on images, which keep one scale")
        if wish is None and isinstance(parts.teacher, Flow):
            wish = parts.teacher.frame.standardized
        elif wish is None:
            is_free = parts.teacher is None and as_cost(parts.cost).is_squared_distance
            wish = self._has_noise and is_free
        return frame_of(*self.ends.training, wish)

    def _cost(self) -> Cost:
        cost, (source, target) = as_cost(self.parts.cost), self.frame[:2]
        if not self.frame.standardized:
            return cost
        if not self.frame.is_warped:  # one map for both ends, so that a cost can tell their offset
            source = target
        return replace(cost, coordinates=(source.inward, target.inward))

    @cached_property
    def _model(self) -> Any:
        parts, (x1, cond), seed = self.parts, self.ends.held_out.target, self.schedule.seed
        if is_model(parts.model):
            if parts.network:
                raise InputError("network has no effect on a model that is already built")
            return as_module(parts.model, x1[:2], take(cond, np.arange(len(x1[:2]))), seed)
        is_map = self._seeks_monge and is_table(self.ends.target) and not self._has_noise
        build = parts.model or (GradientField if is_map else MLP)
        conditions = Flow.between(None, *self.ends.training, self.frame).conditions
        try:
            inspect.signature(build).bind(x1.shape[1:], cond=conditions, seed=seed)
        except TypeError:
            raise InputError(
                "the model must be a module, or a class that is built as (shape, cond=, seed=): "
                "pass an instance, as in model=MyNet()"
            ) from None
        return as_module(build(x1.shape[1:], cond=conditions, seed=seed, **parts.network or {}))

    @cached_property
    def _starts_gaussian(self) -> bool:
        is_blank = isinstance(self._model, MLP) and self._model.is_untrained
        return self._is_regularised and self._seeks_monge and is_blank

    @cached_property
    def _gaussian(self) -> GaussianSolution:
        model = as_module(self._model)
        expect_origins(model, self.frame.origins)
        return GaussianSolution(*self.ends.training, self.frame, model.encodings)  # type: ignore[attr-defined]

    @cached_property
    def _gaussian_suffices(self) -> bool:
        return self._gaussian.suffices()

    def _untrained(self) -> Flow:
        model = (
            self._gaussian.begun(self._model) if self._starts_gaussian else as_module(self._model)
        )
        expect_origins(model, self.frame.origins)
        model.eval()
        flow = Flow.between(model, *self.ends.training, self.frame)
        return replace(flow, class_names=self.ends.class_names, steps=1)

    def _teacher(self) -> Flow | None:
        teacher, student, guidance = self.parts.teacher, self.untrained, self.parts.renewal.guidance
        if teacher is not None and not isinstance(teacher, Flow):
            teacher = replace(student, model=teacher, frame=Frame(), steps=Flow.steps)
        for name in ("columns", "class_names") if teacher else ():
            theirs, ours = getattr(teacher, name), getattr(student, name)
            if theirs and ours and theirs != ours:
                raise InputError(f"the teacher's {name} are {listed(theirs)}, not {listed(ours)}")
        if guidance != 1:  # fails now, rather than after the first fit
            (x0, _), (_, cond) = take(self.ends.held_out[:2], np.arange(1))
            (teacher or student).guided(guidance).solve(x0, cond=cond)
        return teacher

    @cached_property
    def _smoothed(self) -> list[Any]:
        """The two ends as training draws them."""
        end_keys = keys.split(keys.derive(self.schedule.seed, _SMOOTH))
        ends = zip(end_keys, self.ends.training, self.frame[:2], strict=True)
        return [smoothed(key, end, scaling, self._is_regularised) for key, end, scaling in ends]

    def _coupling(self) -> Any:
        coupling, matcher, size = self.parts.coupling, self.parts.matcher, self.parts.block_size
        if coupling is None:
            size = Pairing.block_size if size is None else size
            return Minibatch(*self._smoothed, matcher=matcher, block_size=size, cost=self.cost)
        if not self._builds_coupling:
            return Given(coupling) if isinstance(coupling, Pairs) else coupling
        takes_cost = "cost" in inspect.signature(coupling).parameters
        return coupling(*self.ends.training, **({"cost": self.cost} if takes_cost else {}))

    @property
    def _builds_coupling(self) -> bool:
        coupling = self.parts.coupling
        return isinstance(coupling, type) or not (
            hasattr(coupling, "blocks") or isinstance(coupling, Pairs)
        )

    @cached_property
    def _baselines(self) -> dict[str, Any]:
        held_out, gaussian = (
            self.ends.held_out,
            GaussianSolution.plain(*self.ends.training, self.frame),
        )
        samples = gaussian(held_out.source.x, held_out.target.cond)
        rows = {"gaussian": evaluate_map(samples, held_out, self.untrained.columns)}
        if self.teacher:
            rows["teacher"] = evaluate_flow(
                replace(self.teacher, columns=self.untrained.columns), held_out
            )
        is_seen = not self._builds_coupling and self.ends.is_split
        return evaluate_floor(held_out) | rows | ({"seen_by_coupling": True} if is_seen else {})


def _resolved(parts: Parts) -> Parts:
    """Refuse parts that exclude each other."""
    if isinstance(parts.matcher, Semidiscrete) and parts.coupling is None:
        parts = replace(parts, coupling=parts.matcher, matcher=Exact())
    is_minibatch = parts.matcher != Exact() or parts.block_size is not None
    if parts.teacher is not None and (is_minibatch or parts.coupling is not None):
        raise InputError(
            "coupling, matcher and block_size have no effect: a teacher replaces the first fit"
        )
    if parts.coupling is not None and is_minibatch:
        raise InputError("matcher and block_size have no effect on this coupling: set them there")
    if not (
        parts.coupling is None
        or callable(parts.coupling)
        or hasattr(parts.coupling, "blocks")
        or isinstance(parts.coupling, Pairs)
    ):
        raise InputError(
            "a coupling has `blocks`, or is a function (source, target) that gives one"
        )
    return parts
