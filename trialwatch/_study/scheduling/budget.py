"""A study's total of training, and what has been spent of it."""

import math
from collections import deque
from statistics import median

from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.settings import Budget
from trialwatch._core import keys
from trialwatch._storage.cache import TrialCache


class Ledger:
    """It reads only what is stored, so epochs that are trained again count once."""

    def __init__(self, budget: Budget, cache: TrialCache) -> None:
        self._budget, self._cache = budget, cache
        self._finished, self._counted = 0.0, 0
        self._whole: deque[float] = deque(maxlen=9)  # what the latest complete trials cost
        self._steps_an_epoch = 1.0

    def spent_on(self, trial: FrozenTrial) -> float:
        if self._budget.in_seconds:
            started, ended = trial.datetime_start, trial.datetime_complete
            elsewhere = (ended - started).total_seconds() if started and ended else 0.0
            return float(trial.system_attrs.get(keys.SECONDS, elsewhere))
        reports = trial.intermediate_values
        if keys.LEASE not in trial.system_attrs:  # plain Optuna ran it
            return len(reports)
        closed = trial.user_attrs.get("epochs", 0)
        if self._steps_an_epoch > 1 and reports and trial.state == TrialState.PRUNED:
            return float(min(max(closed, max(reports) / self._steps_an_epoch), closed + 1))
        # Else a study whose trials all end before their first epoch would go on for ever.
        return float(max(closed, trial.state == TrialState.PRUNED))

    def left(self) -> float:
        for trial in self._cache.finished[self._counted :]:
            if trial.state == TrialState.COMPLETE:
                self._whole.append(self.spent_on(trial))
                last, epochs = (
                    max(trial.intermediate_values, default=0),
                    trial.user_attrs.get("epochs"),
                )
                if keys.LAST_STEP in trial.system_attrs and epochs:
                    self._steps_an_epoch = last / epochs
            self._finished += self.spent_on(trial)
        self._counted = len(self._cache.finished)
        unfinished = sum(map(self.spent_on, self._cache.unfinished.values()))
        return self._budget.amount - self._finished - unfinished

    def unpromised(self, besides: FrozenTrial | None = None) -> float:
        """What is left if every running trial goes on to its end."""
        left, running = self.left(), self._cache.select([TrialState.RUNNING])
        ours = [t for t in running if t is not besides and keys.LEASE in t.system_attrs]
        return left - sum(max(0.0, self._a_training - self.spent_on(trial)) for trial in ours)

    def trainings_left(self, starting: FrozenTrial) -> float:
        left = self.unpromised(starting) + self.spent_on(starting)
        return left / self._a_training if self._a_training else math.inf

    @property
    def _a_training(self) -> float:
        return median(self._whole) if self._whole else 0.0
