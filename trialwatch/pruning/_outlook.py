"""Stops a trial when even a hopeful outlook would not beat the best so far."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.pruners import BasePruner
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._core.ranking import Losses, Ranking, as_losses, weakly_dominates
from trialwatch._core.text import format_value
from trialwatch._core.unit_cube import to_unit
from trialwatch.pruning._curves import Curve
from trialwatch.pruning._hindsight import Hindsight, InformedSampler

# The trials that a running trial has to beat. Each finished trial is looked at once.

MOST_FOLDS = 20  # the mean of more reports is more likely the area under a learning curve


class Rivals:
    def __init__(self, ranking: Ranking) -> None:
        self.ranking, self.maximize = ranking, ranking.maximize
        self.front: list[Curve] = []  # of complete trials: with one objective, the best alone
        self.scored_by_best = True  # whether a trial's value is its best report
        self.reports_are_folds = False  # whether it is their mean, as in a cross-validation
        self._values: dict[int, Losses] = {}  # of the trials that reached the front
        self.longest = 0  # the last step of the longest complete trial
        self.running: dict[int, Curve] = {}
        self.constrained = False
        self._open: set[int] = set()
        self._seen = 0

    def update(self, trials: Sequence[FrozenTrial], asking: FrozenTrial) -> Curve:
        """Take in the study's trials. Return the curve of the one that is asking."""
        self._open.update(range(self._seen, len(trials)))
        self._seen = len(trials)
        for position in sorted(self._open):
            trial = trials[position]
            self.constrained |= keys.CONSTRAINED in trial.system_attrs or bool(trial.constraints)
            if trial.number == asking.number:
                continue
            if trial.state == TrialState.RUNNING:
                self._followed(trial)
                continue
            self.running.pop(trial.number, None)
            if trial.state.is_finished():
                self._open.remove(position)
            if self.ranking.ranks(trial):
                self._complete(Curve(trial, self.maximize), self.ranking.losses(trial))
        return self._followed(asking)

    def _followed(self, trial: FrozenTrial) -> Curve:
        if trial.number in self.running:
            self.running[trial.number].follow(trial)
        else:
            self.running[trial.number] = Curve(trial, self.maximize)
        return self.running[trial.number]

    def _complete(self, curve: Curve, value: Losses) -> None:
        if not curve.steps:
            return
        self.longest = max(self.longest, curve.steps[-1])
        self.scored_by_best &= math.isclose(value[0], curve.point[0], rel_tol=1e-6)
        if not self.scored_by_best and len(curve.values) <= MOST_FOLDS:
            mean = fmean(point[0] for point in curve.values)
            self.reports_are_folds |= math.isclose(value[0], mean, rel_tol=1e-6)
        # A function may return worse than its best report, such as its last, or a mean over folds.
        curve.point = tuple(map(max, value, curve.point))
        if not any(weakly_dominates(self._values[rival.number], value) for rival in self.front):
            self._values[curve.number] = value
            self.front = [
                r for r in self.front if not weakly_dominates(value, self._values[r.number])
            ]
            self.front.append(curve)


EARLIEST = 0.03  # of a trial's steps, and two reports, before it is judged
OF_ITS_SLOPE = 0.22
OF_THE_LEADERS_GAIN = 1.02  # over 1, so that a flat start, as in a warm-up, decides nothing
OF_ITS_JITTER = 0.5
OF_THE_LEADERS_SPIKES = 4.5  # on noisy curves, each step that is left may be a lucky one


class OutlookPruner(BasePruner):
    """Stops a trial whose outlook cannot beat the study's leader. It has no settings."""

    def __init__(self) -> None:
        self._rivals: WeakKeyDictionary[Study, tuple[object, Rivals]] = WeakKeyDictionary()
        self._lock = threading.Lock()  # for study.optimize(n_jobs=…)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rivals": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        OutlookPruner.__init__(self)

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        return self.explain(study, trial) is not None

    def explain(self, study: Study, trial: FrozenTrial) -> str | None:
        """Why the trial should stop, in one line; `None` if it should go on."""
        with self._lock:
            trials, identity = (
                study.get_trials(deepcopy=False),
                optuna_private.study_identity(study),
            )
            if study not in self._rivals or self._rivals[study][0] != identity:
                self._rivals[study] = identity, Rivals(Ranking.of(study.directions))
            rivals = self._rivals[study][1]
            curve = rivals.update(trials, trial)
            # A poor first fold says little of the mean, and no later fold improves on it.
            are_folds = rivals.reports_are_folds or keys.FOLDS in trial.system_attrs
            return None if are_folds and not curve.diverged else _decision(curve, rivals)


def _decision(curve: Curve, rivals: Rivals) -> str | None:
    def shown(point: Losses) -> str:
        return ", ".join(map(format_value, as_losses(point, rivals.maximize)))

    if curve.diverged:
        return "its latest report is not finite"
    if len(curve.steps) < 2:
        return None
    step = curve.steps[-1]
    for rival, guide in _to_beat(curve, rivals):
        end = max(curve.planned or rivals.longest, guide.end)
        if step == end or step + 1 < EARLIEST * (end + 1):
            continue
        hope = _outlook(curve, guide, end if step < end else 2 * step)
        if weakly_dominates(rival.point, hope):
            return (
                f"its best is {shown(curve.bests[-1])} and its outlook {shown(hope)}, which does "
                f"not beat trial {rival.number}'s {shown(rival.point)}"
            )
    return None


def _to_beat(curve: Curve, rivals: Rivals) -> Iterator[tuple[Curve, Curve]]:
    """Each rival, with the curve that shows how much may yet be gained."""
    if len(rivals.maximize) > 1 or not rivals.scored_by_best:
        yield from ((rival, rival) for rival in rivals.front)
        return
    running = [other for other in rivals.running.values() if other.steps and not other.diverged]
    running = [curve] if rivals.constrained else running  # another may yet prove infeasible
    leader = min(rivals.front + sorted(running, key=lambda c: c.number), key=lambda c: c.point)
    if leader is curve:
        return
    if rivals.front:
        yield leader, rivals.front[0]
    elif leader.planned and leader.steps[-1] >= leader.planned / 3:  # else it shows too little
        yield leader, leader


def _outlook(curve: Curve, guide: Curve, end: int) -> Losses:
    step = curve.steps[-1]
    same_point = (step + 1) * min(1, (guide.end + 1) / (end + 1)) - 1  # in a shorter training
    return tuple(
        best
        - max(
            OF_ITS_SLOPE * curve.slope(objective) * (end - step),
            OF_THE_LEADERS_GAIN * guide.gain_after(same_point, objective),
        )
        - OF_ITS_JITTER * curve.jitter(objective)
        - OF_THE_LEADERS_SPIKES * guide.spikes(objective) * (end - step) / (end + 1)
        for objective, best in enumerate(curve.bests[-1])
    )


# The sampler that goes with `OutlookPruner`: TPE, kept from closing in on one spot.

NEAR = 0.7  # of the distance that a random point has from its nearest trial
PROBES = 8
PROPOSALS = 2
LARGE_STUDY = 1000  # trials, from which one proposal costs more than a short trial
REFINE_EVERY = 4  # these trials are plain TPE, so that the best spot is still refined
REFINE_FOR = 8  # and so are this many, after refining has given a new best

Space = dict[str, BaseDistribution]


class OutlookSampler(InformedSampler):
    """TPE that sees pruned trials by their best value, and avoids the spots already tried.

    `options` are those of `optuna.samplers.TPESampler`.
    """

    def __init__(self, *, seed: int | None = None, **options: Any) -> None:
        super().__init__(TPESampler(seed=seed, **options), Hindsight(pruned_by_best=True))
        self._random = RandomSampler(None if seed is None else (seed + 1) % 2**32)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Space
    ) -> dict[str, Any]:
        proposal = super().sample_relative(study, trial, search_space)
        # Exploring is cheap only where bad trials are stopped early.
        if not proposal or trial.number % REFINE_EVERY == 0 or not self.hindsight.saw_pruning:
            return proposal
        space = {name: search_space[name] for name in proposal}
        tried = [
            other
            for other in self._seen(study, trial).get_trials(deepcopy=False)
            if all(other.distributions.get(name) == kind for name, kind in space.items())
        ]
        if not tried:
            return proposal
        probes = [
            {n: self._random.sample_independent(study, trial, n, kind) for n, kind in space.items()}
            for _ in range(PROBES)
        ]
        places = _Places([other.params for other in tried], space)
        around = [places.distances(probe) for probe in probes]
        near = NEAR * np.mean([distances.min() for distances in around])
        if (best := _recent_best(study, tried, trial)) and (
            places.distances(tried[best].params)[:best].min() < near
        ):
            return proposal
        for attempt in range(PROPOSALS if len(tried) < LARGE_STUDY else 1):
            if attempt:
                proposal = super().sample_relative(study, trial, search_space)
            if places.distances(proposal).min() >= near:
                return proposal
        for probe, distances in zip(probes, around, strict=True):
            if not any(self.hindsight.is_failure(tried[i]) for i in distances.argsort()[:2]):
                return probe
        return proposal

    def reseed_rng(self) -> None:
        super().reseed_rng()
        self._random.reseed_rng()


def _recent_best(study: Study, tried: list[FrozenTrial], trial: FrozenTrial) -> int | None:
    """Its place in `tried`, if the best trial is one of the last few."""
    ranking = Ranking.of(study.directions)
    ranked = [i for i, other in enumerate(tried) if ranking.ranks(other)]
    best = min(ranked, key=lambda i: ranking.losses(tried[i])[0], default=None)
    return best if best and trial.number - tried[best].number <= REFINE_FOR else None


class _Places:
    """Parameter sets as points of the unit cube. Two choices are 0 or 1 apart."""

    def __init__(self, tried: Sequence[Mapping[str, Any]], space: Space) -> None:
        self._space = space
        self._is_choice = [isinstance(kind, CategoricalDistribution) for kind in space.values()]
        self._points = self._in_cube(tried)

    def distances(self, params: Mapping[str, Any]) -> np.ndarray:
        gaps = self._points - self._in_cube([params])
        return np.asarray(np.sqrt(np.where(self._is_choice, gaps != 0, gaps**2).sum(axis=1)))

    def _in_cube(self, sets: Sequence[Mapping[str, Any]]) -> np.ndarray:
        return np.column_stack([to_unit([s[n] for s in sets], k) for n, k in self._space.items()])
