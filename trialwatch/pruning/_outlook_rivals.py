"""The trials that a running trial has to beat. Each finished trial is looked at once."""

import math
from collections.abc import Sequence
from statistics import fmean

from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.ranking import Losses, Ranking, covers
from trialwatch.pruning._curves import Curve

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
        if not any(covers(self._values[rival.number], value) for rival in self.front):
            self._values[curve.number] = value
            self.front = [r for r in self.front if not covers(value, self._values[r.number])]
            self.front.append(curve)
