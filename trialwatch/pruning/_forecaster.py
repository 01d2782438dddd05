"""Proposes the point that is worth most, and stops a trial that is worth less than a new one.

Each answer follows from what is stored, and from the note that a trial got with its point. So
workers agree, and an interrupted search goes on as it would have.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from optuna.trial import FrozenTrial

from trialwatch._core.ranking import Ranking
from trialwatch._core.text import format_value
from trialwatch._core.unit_cube import Coordinates, size_of
from trialwatch.pruning import _acquisition
from trialwatch.pruning._context import SearchContext
from trialwatch.pruning._curves import Evidence, Trace
from trialwatch.pruning._gaussian_process import Array
from trialwatch.pruning._model import Model

FIRST_POINTS = 6  # are spread evenly, before the model proposes any
MOST_PARAMETERS = 40
FEW_POINTS = 50  # in a space this small, a stopped point has no neighbour to take its place
MARGIN, FINE_MARGIN = 0.7, 0.15  # by which a point should beat the leader; and when refining
REFINE_EVERY = 3  # trials; and all of them as the budget ends
REACH = 2.0  # spreads below its mean, by which some point must be able to meet the target
INSIDE = 0.11  # against a range's ends, which a model that knows little overrates
BAR, PATIENT_BAR = -1.5, -2.5  # the log of a trial's worth over a new point's, at which it stops
# Of the epochs, for trials that reach half their length.
LONG_SHARE, PATIENT_SHARE = 0.3, 0.45
SURE_UNTIL = 0.6  # of its length, for such a trial
REFIT = 1.08  # the settings are fitted again when the trials have grown by this factor

Thing = TypeVar("Thing")
Note = dict[str, Any]


class Proposal(NamedTuple):
    point: Array
    worth: float  # as a log
    target: float


class Forecaster:
    def __init__(self, ranking: Ranking, context: SearchContext) -> None:
        self.evidence, self.context = Evidence(ranking, context.since), context
        self._kept: dict[str, tuple[object, Any]] = {}

    @property
    def coordinates(self) -> Coordinates:
        kinds = sorted({**self.evidence.kinds, **self.context.kinds}.items())
        kinds = [(name, kind) for name, kind in kinds if not kind.single()]
        return self._once("coordinates", kinds, lambda: Coordinates(dict(kinds)))

    @property
    def suits(self) -> bool:
        evidence = self.evidence
        is_curve = evidence.by_best or evidence.by_last
        return is_curve and len(self.coordinates.axes) <= MOST_PARAMETERS

    def propose(
        self, number: int, random: np.random.Generator
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters, of which any may be missing, and the trial's note."""
        evidence, limits, running = self.evidence, self.context, self._running()
        earlier = [t.note for t in evidence.recent + running if t.number < number and t.note]
        latest = max(earlier, key=lambda note: note.get("fitted", 0), default={})
        boldness = min(1.0, max(0.0, limits.trainings_left - 1) / 3) if number % REFINE_EVERY else 0
        first_points = FIRST_POINTS // 2 if limits.earlier else FIRST_POINTS
        note = {
            "sure": self._sure_until(running, is_spread=number < first_points),
            "margin": FINE_MARGIN + (MARGIN - FINE_MARGIN) * boldness,
            "bar": PATIENT_BAR if limits.trials_are_scarce else BAR,
            "thrift": limits.thrift,
            "fitted": latest.get("fitted", 0),
            "settings": latest.get("settings", {}),
        }
        if number < first_points:
            return {}, note
        if (model := self._model(running, note)) is None:
            return self._likeliest_to_rank(random), note
        if evidence.count >= REFIT * note["fitted"] + 1:
            model.process.fit(8)
            note |= {"fitted": evidence.count, "settings": model.settings}
        best = self._score_to_beat(model, running)
        if running:
            count = len(model.traces)
            model.expect(range(count - len(running), count), best)
        point = self._best_new_point(model, best, note, random, rounds=2).point
        edge = 1e-4 * random.random()  # or workers that draw at once could all get a range's end
        point = np.where(self.coordinates.is_choice, point, point.clip(edge, 1 - edge))
        return self.coordinates.params(point), note

    def objection(self, trial: FrozenTrial) -> str | None:
        """Why the trial should stop, if it should."""
        evidence, running = self.evidence, self._running()
        own = Trace(trial, evidence.ranking)
        done, rival = own.done(evidence.usual_length), self._rival(running)
        so_far = own.best if evidence.by_best else own.curve.values[-1][0]
        if rival is None or so_far < rival.best or done < own.note["sure"] or done >= 1:
            return None
        if (model := self._model([*running, own], own.note)) is None:
            return None
        best, at = self._score_to_beat(model, running), len(model.traces) - 1
        random = np.random.default_rng([trial.number, len(own.curve.steps)])
        _, new_points, target = self._best_new_point(model, best, own.note, random, rounds=0)
        mean, spread = model.process.predict(point := model.process.points[[at]], at)
        its = _acquisition.log_improvement(mean, spread, target) + self._adjustment(own.note)(point)
        if its[0] >= new_points + own.note["bar"] + math.log(1 - done):  # the rest of it costs less
            return None
        sign, most = (
            -1 if evidence.ranking.maximize[0] else 1,
            so_far if evidence.by_best else math.inf,
        )
        ends = (model.loss_of(mean[0] + z * spread[0]) for z in (0, -1.28 * sign, 1.28 * sign))
        middle, low, high = (format_value(sign * min(end, most)) for end in ends)
        return (
            f"it has reached {format_value(sign * so_far)}, and its forecast is {middle} "
            f"({low} to {high}). A new point is likelier to beat trial {rival.number}'s "
            f"{format_value(sign * rival.best)}"
        )

    def has_few_points(self) -> bool:
        sizes = [size_of(kind) or math.inf for kind in self.coordinates.kinds.values()]
        return math.prod(sizes) <= FEW_POINTS

    def _likeliest_to_rank(self, random: np.random.Generator) -> dict[str, Any]:
        coordinates = self.coordinates
        chance = coordinates.axes and _acquisition.chance_of_ranking(
            self.evidence.modelled(), coordinates
        )
        if not chance:
            return {}
        points = random.random((100, len(coordinates.axes)))
        return coordinates.params(points[chance(coordinates.as_trained(points, ())).argmax()])

    def _running(self) -> list[Trace]:
        return [Trace(trial, self.evidence.ranking) for trial in self.evidence.running]

    def _rival(self, running: Sequence[Trace]) -> Trace | None:
        """A running trial counts only if it is sure to end as well as it stands."""
        evidence = self.evidence
        sure = running if evidence.by_best and not evidence.constrained else ()
        rivals = [trace for trace in (evidence.leader, *sure) if trace and trace.best < math.inf]
        return min(rivals, key=lambda trace: trace.best, default=None)

    def _sure_until(self, running: Sequence[Trace], is_spread: bool) -> float:
        """Some trials run on whatever their start, or a start that misleads is never found out."""
        evidence, limits = self.evidence, self.context
        if evidence.leader is None and not any(t.note.get("sure") == 1 for t in running):
            return 1.0
        if is_spread:
            return 0.0
        shares = [trace.done(evidence.usual_length) for trace in evidence.recent]
        shares += [max(t.done(evidence.usual_length), t.note.get("sure", 0)) for t in running]
        wanted = PATIENT_SHARE if limits.trials_are_scarce else LONG_SHARE
        too_few = sum(share for share in shares if share >= 0.5) < wanted * sum(shares)
        return SURE_UNTIL if too_few else 0.0

    def _model(self, unfinished: Sequence[Trace], note: Note) -> Model | None:
        traces, coordinates = [*self.evidence.modelled(), *unfinished], self.coordinates
        if not coordinates.axes or not any(trace.best < math.inf for trace in traces):
            return None
        earlier = self.context.earlier
        hints = self._once(
            "hints", coordinates, lambda: _acquisition.hints_from(earlier, coordinates)
        )
        return Model(traces, self.evidence, coordinates, note["settings"], hints)

    def _score_to_beat(self, model: Model, running: Sequence[Trace]) -> float:
        return model.score_of(rival.best) if (rival := self._rival(running)) else 0.0

    def _adjustment(self, note: Note) -> _acquisition.Adjustment:
        coordinates, spent_on = self.coordinates, self.context.spent_on
        traces, usual = self.evidence.modelled(), self.evidence.usual_length

        def fit() -> tuple[_acquisition.Adjustment | None, _acquisition.Adjustment | None]:
            timed = [t for t in traces if spent_on and t.done(usual) and spent_on(t.trial) > 0]
            costs = [spent_on(t.trial) / t.done(usual) for t in timed if spent_on]
            chance = _acquisition.chance_of_ranking(traces, coordinates)
            return chance, _acquisition.cheapness(timed, costs, coordinates)

        chance, cheapness = self._once("adjustment", (coordinates, self.evidence.count), fit)
        return lambda points: (
            (chance(points) if chance else 0)
            + (note["thrift"] * cheapness(points) if cheapness else np.zeros(len(points)))
        )

    def _best_new_point(
        self, model: Model, to_beat: float, note: Note, random: np.random.Generator, rounds: int
    ) -> Proposal:
        coordinates, tried = self.coordinates, model.process.points
        conditions, adjustment = coordinates.conditions(model.tried), self._adjustment(note)
        size, ranges = len(coordinates.axes), ~coordinates.is_choice

        def best_of(*groups: Array) -> tuple[Array, float]:
            points = np.clip(np.concatenate(groups), 0, 1)
            trained = coordinates.as_trained(points, conditions)
            found = _acquisition.log_improvement(
                *model.process.predict(trained), target
            ) + adjustment(trained)
            found += INSIDE * np.log(1 - 3.24 * np.square(trained[:, ranges] - 0.5)).sum(axis=1)
            found[np.isclose(trained[:, None], tried, 0, 1e-9).all(axis=2).any(axis=1)] -= 1e6
            return points[np.argsort(-found)[:4]], float(found.max())

        def around(centres: Array, count: int, reach: float, moved: float) -> Array:
            points = centres[random.integers(len(centres), size=count)]
            steps = random.normal(0, reach, points.shape) * (random.random(points.shape) < moved)
            redrawn = ~ranges & ((random.random(points.shape) < reach) | (points < 0))
            return np.where(redrawn, random.random(points.shape), points + steps * ranges)

        feasible = [i for i, t in enumerate(model.traces) if max([0, *t.excesses.values()]) <= 0]
        leaders = tried[feasible[:5] or slice(5)]
        first = np.r_[random.random((40, size)), around(leaders, 70, 0.2, 1)].clip(0, 1)
        # A target that no point can reach would only favour the most doubtful one.
        mean, spread = model.process.predict(coordinates.as_trained(first, conditions))
        target = float(np.clip(min(mean - REACH * spread), to_beat - note["margin"], to_beat))
        best, found = best_of(first)
        for turn in range(rounds):
            best, found = best_of(best, around(best, 50, 0.12 / (1 + turn), 0.5))
        return Proposal(best[0], found, target)

    def _once(self, name: str, key: object, make: Callable[[], Thing]) -> Thing:
        """What `make` gives, kept until the key changes."""
        if name not in self._kept or self._kept[name][0] != key:
            self._kept[name] = (key, make())
        return self._kept[name][1]  # type: ignore[no-any-return]
