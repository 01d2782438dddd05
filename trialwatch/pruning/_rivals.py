"""The trials that a running trial has to beat. Each finished trial is looked at once."""

from collections.abc import Sequence

from optuna.trial import FrozenTrial, TrialState

from trialwatch._ranking import covers
from trialwatch.pruning._curve import Curve


class Rivals:
    def __init__(self, maximize: Sequence[bool]) -> None:
        self.maximize = maximize
        self.front: list[Curve] = []  # of complete trials: with one objective, the best alone
        self.longest = 0  # the last step of the longest complete trial
        self.running: dict[int, Curve] = {}
        self._open: set[int] = set()
        self._seen = 0

    def update(self, trials: Sequence[FrozenTrial], asking: FrozenTrial) -> Curve:
        """Take in the study's trials. Return the curve of the one that is asking."""
        self._open.update(range(self._seen, len(trials)))
        self._seen = len(trials)
        for position in sorted(self._open):
            trial = trials[position]
            if trial.number == asking.number:
                continue
            if trial.state == TrialState.RUNNING:
                self._followed(trial)
                continue
            self.running.pop(trial.number, None)
            if trial.state.is_finished():
                self._open.remove(position)
            # A pruned or failed trial is never ranked, so it sets no bar.
            if trial.state == TrialState.COMPLETE:
                self._complete(Curve(trial, self.maximize))
        return self._followed(asking)

    def _followed(self, trial: FrozenTrial) -> Curve:
        if trial.number in self.running:
            self.running[trial.number].follow(trial)
        else:
            self.running[trial.number] = Curve(trial, self.maximize)
        return self.running[trial.number]

    def _complete(self, curve: Curve) -> None:
        if not curve.steps:
            return
        self.longest = max(self.longest, curve.steps[-1])
        if not any(covers(rival.point, curve.point) for rival in self.front):
            self.front = [r for r in self.front if not covers(curve.point, r.point)] + [curve]
