"""A trial's reports as losses, with what the pruner asks of them kept at hand."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.curves import reports_of
from trialwatch._core.ranking import Losses, Ranking, as_losses, is_feasible

Reports = Mapping[int, float | Sequence[float]]


def maximized(study: Study) -> tuple[bool, ...]:
    return Ranking.of(study.directions).maximize


class Curve:
    """It grows a report at a time, so a long trial's epochs cost no more than a short one's."""

    def __init__(self, trial: FrozenTrial, maximize: Sequence[bool]) -> None:
        self.number, self._maximize = trial.number, maximize
        self._start_over()
        self.follow(trial)

    def _start_over(self) -> None:
        self.steps: list[int] = []
        self.values: list[Losses] = []
        self.bests: list[Losses] = []  # so far, each objective on its own
        self.point: Losses = ()  # the report at which the first objective was best
        self.diverged = False  # whether the latest report is NaN or infinite
        self._spikes = [0.0] * len(self._maximize)
        self._count = 0
        self._latest: tuple[int, object] | None = None

    def follow(self, trial: FrozenTrial) -> None:
        reports = reports_of(trial)
        self.planned: int | None = trial.system_attrs.get(keys.LAST_STEP)
        new = sorted(islice(reversed(reports.items()), max(0, len(reports) - self._count)))  # type: ignore[call-overload]
        if self._latest is not None:
            step, value = self._latest
            if (
                len(reports) < self._count
                or reports.get(step) != value
                or (new[:1] and new[0][0] <= step)
            ):
                self._start_over()  # a resumed trial went back, or steps came out of order
                new = sorted(reports.items())
        for step, value in new:
            self._add(step, value)

    def _add(self, step: int, value: float | Sequence[float]) -> None:
        self._count, self._latest = self._count + 1, (step, value)
        point = as_losses(value if isinstance(value, Sequence) else [value], self._maximize)
        self.diverged = not all(map(math.isfinite, point))
        if self.diverged:
            return
        if not self.point or point[0] < self.point[0]:
            self.point = point
        self.bests.append(tuple(map(min, point, self.bests[-1])) if self.bests else point)
        self.steps.append(step)
        self.values.append(point)
        if len(self.values) > 2:
            for objective, (before, middle, after) in enumerate(
                zip(*self.values[-3:], strict=True)
            ):
                self._spikes[objective] += max(0.0, middle - max(before, after))

    @property
    def end(self) -> int:
        """The last step that it planned or reached."""
        return max(self.planned or 0, self.steps[-1])

    def gain_after(self, step: float, objective: int) -> float:
        then = self.bests[max(0, bisect_right(self.steps, step) - 1)]
        return then[objective] - self.bests[-1][objective]

    def slope(self, objective: int) -> float:
        """The gain a step, over the last third of the reports."""
        back = max(1, len(self.steps) // 3)
        gain = self.bests[-1 - back][objective] - self.bests[-1][objective]
        return gain / (self.steps[-1] - self.steps[-1 - back])

    def spikes(self, objective: int) -> float:
        """How far a report is worse than both of its neighbours, on average. A trend adds none."""
        return self._spikes[objective] / max(1, len(self.values) - 2)

    def jitter(self, objective: int) -> float:
        """The largest recent turn for the worse."""
        recent = self.values[-1 - min(16, max(1, len(self.values) // 3)) :]
        return max(0.0, *(b[objective] - a[objective] for a, b in pairwise(recent)))


# What a study's trials have shown. A finished trial is read once, and only some are modelled.

FIRST_LOOK = 0.1  # of a trial's length. Earlier epochs say too little.
RUNGS = (FIRST_LOOK, 0.25, 0.5)  # at which a curve is modelled, beside its end
LOOKS = (*RUNGS, 0.75)  # at which a trial is judged
MOST_BEST, MOST_RECENT = 60, 40

Reading = tuple[float, float]  # a share of the trial's length, and its loss there


class Trace:
    """One trial, with lower being better."""

    def __init__(self, trial: FrozenTrial, ranking: Ranking) -> None:
        self.number, self.params, self.trial = trial.number, trial.params, trial
        self.curve = curve = Curve(trial, ranking.maximize)
        self.complete = trial.state == TrialState.COMPLETE
        self.note: dict[str, Any] = trial.system_attrs.get(keys.FORECAST, {})
        self.best = curve.point[0] if curve.steps else math.inf
        self.best = ranking.losses(trial)[0] if self.complete else self.best
        reason = trial.user_attrs.get("reason")
        self.broke = trial.state == TrialState.FAIL or reason in ("diverged", "timeout")
        self.broke |= not math.isfinite(self.best) if self.complete else curve.diverged
        self.broke |= trial.state == TrialState.PRUNED and not curve.steps and is_feasible(trial)
        self.best = math.inf if self.broke else self.best
        self.ranks = ranking.ranks(trial) and not self.broke
        # A bound on a score says nothing against a trial that was stopped before it could meet it.
        judged = self.complete or not curve.steps or is_feasible(trial)
        self.excesses = trial.constraints if judged else {}

    def length(self, usual: int) -> int:
        """In steps. One that has passed the usual length is taken to have some way to go."""
        reached = self.curve.steps[-1] + 1 if self.curve.steps else 1
        if self.curve.planned is not None:
            return max(self.curve.planned + 1, reached)
        return reached if self.complete else usual if usual > reached else 2 * reached

    def done(self, usual: int) -> float:
        if self.complete or not self.curve.steps:
            return float(self.complete)
        return (self.curve.steps[-1] + 1) / self.length(usual)

    def readings(self, usual: int, by_best: bool) -> list[Reading]:
        """Its latest first."""
        curve, length = self.curve, self.length(usual)
        losses = curve.bests if by_best else curve.values
        rungs = {bisect_left(curve.steps, step_of(rung, length)) for rung in RUNGS}
        earlier = sorted((at for at in rungs if at < len(curve.steps) - 1), reverse=True)
        latest = [(self.done(usual), self.best if self.complete else losses[-1][0])]
        return latest + [((curve.steps[at] + 1) / length, losses[at][0]) for at in earlier]


def step_of(share: float, length: int) -> int:
    return max(0, round(share * length) - 1)


class Evidence:
    def __init__(self, ranking: Ranking, since: int = 0) -> None:
        self.ranking, self._since = ranking, since
        self.leader: Trace | None = None  # of those that rank
        self.usual_length = 0  # of the longest complete trial
        self.constrained = False
        self.by_best = self.by_last = True  # what a trial's value has always been, of its reports
        self.kinds: dict[str, BaseDistribution] = {}
        self.running: list[FrozenTrial] = []
        self.count = 0
        self._by_loss: list[tuple[float, int, Trace]] = []
        self._by_number: list[tuple[int, Trace]] = []
        self._open: set[int] = set()
        self._seen = self._kinds_of = 0

    def update(self, trials: Sequence[FrozenTrial], asking: int = -1) -> None:
        self._open.update(range(self._seen, len(trials)))
        self._seen, self.running = len(trials), []
        for position in sorted(self._open):
            trial = trials[position]
            self.constrained |= keys.CONSTRAINED in trial.system_attrs or bool(trial.constraints)
            if trial.state.is_finished():
                self._open.remove(position)
                # What failed under other code may run now.
                if trial.state != TrialState.FAIL or trial.number >= self._since:
                    self._add(Trace(trial, self.ranking))
            elif trial.params and trial.number != asking:
                self.running.append(trial)

    @property
    def recent(self) -> list[Trace]:
        return [trace for _, trace in self._by_number[-MOST_RECENT:]]

    def modelled(self) -> list[Trace]:
        """The best first, and the latest, which show where not to look again."""
        chosen = {trace.number: trace for _, _, trace in self._by_loss[:MOST_BEST]}
        for trace in [*self.recent, *filter(None, [self.leader])]:
            chosen.setdefault(trace.number, trace)
        return list(chosen.values())

    def _add(self, trace: Trace) -> None:
        if trace.params:
            self.count += 1
            insort(self._by_loss, (trace.best, trace.number, trace))
            insort(self._by_number, (trace.number, trace))
        if self._kinds_of < self._since <= trace.number and not trace.broke:
            self.kinds = {}  # some may have left the space
        self._kinds_of = trace.number if not trace.broke else self._kinds_of
        self.kinds |= trace.trial.distributions
        if trace.ranks and (self.leader is None or trace.best < self.leader.best):
            self.leader = trace
        if trace.complete and not trace.broke and (curve := trace.curve).steps:
            self.usual_length = max(self.usual_length, curve.steps[-1] + 1)
            self.by_best &= math.isclose(trace.best, curve.point[0], rel_tol=1e-4)
            self.by_last &= math.isclose(trace.best, curve.values[-1][0], rel_tol=1e-4)
