"""What a study's trials have shown. A finished trial is read once, and only some are modelled."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.ranking import Ranking, is_feasible
from trialwatch.pruning._curves import Curve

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
