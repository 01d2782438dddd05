"""Counts the training that trials have spent, and what is left of a study's budget.

The scheduler and every view count with `TrainingCounter`, so they give the same figures. It reads
only what is stored, so an epoch that is trained again after a kill counts once.
"""

import math
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import Generic, TypeVar

from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.settings import Budget
from trialwatch._core import keys
from trialwatch._core.repeats import ended_repeats, planned_repeats
from trialwatch._storage.cache import TrialCache
from trialwatch._storage.records import StoredTrial

# The latest complete trials that say what is usual. An odd number, so that the median is one's own.
RECENT_TRIALS = 9

Trial = TypeVar("Trial", FrozenTrial, StoredTrial)


def seconds_trained(trial: FrozenTrial | StoredTrial) -> float:
    """A trial's time of training, over all its attempts. For plain Optuna's, its duration."""
    if keys.SECONDS in trial.system_attrs:
        return float(trial.system_attrs[keys.SECONDS])
    return trial.duration.total_seconds() if trial.duration else 0.0


def _last_reported_step(trial: FrozenTrial | StoredTrial) -> int:
    return max(trial.intermediate_values, default=0)


class TrainingCounter(Generic[Trial]):
    """Counts the epochs that a trial has trained, and what it takes from a budget.

    Under `report_every` (`reports_by_step`), a trial may be pruned part of the way through an
    epoch, and that part is estimated from its last report. A view, which does not load the
    reports, gives its own `last_step_of`.
    """

    def __init__(
        self, reports_by_step: bool, last_step_of: Callable[[Trial], int] = _last_reported_step
    ) -> None:
        self._reports_by_step = reports_by_step
        self._last_step_of: Callable[[Trial], int] = last_step_of
        self._steps_per_epoch: deque[float] = deque(maxlen=RECENT_TRIALS)

    def observe_complete(self, trial: Trial) -> None:
        """Learn how many steps an epoch has, for trials that are pruned within their first."""
        if not self._reports_by_step:
            return
        ended = ended_repeats(trial)  # of which only the first has reported
        epochs = ended[0]["user_attrs"]["epochs"] if ended else keys.closed_epochs(trial)
        if epochs:
            self._steps_per_epoch.append(self._last_step_of(trial) / epochs)

    def epochs(self, trial: Trial) -> float:
        """The epochs that a trial has closed, and the part of one in which it was pruned."""
        closed = keys.closed_epochs(trial)
        if not self._reports_by_step or trial.state != TrialState.PRUNED:
            return closed
        if ended_repeats(trial):  # so the pruner has not cut an epoch short
            return closed
        steps_per_epoch = self._steps_per_epoch_of(trial)
        if not steps_per_epoch:
            return closed
        reached = self._last_step_of(trial) / steps_per_epoch
        return float(min(max(closed, reached), closed + 1))

    def cost(self, trial: Trial, budget: Budget) -> float:
        """What a trial takes from a budget, in that budget's unit."""
        if budget.in_seconds:
            return seconds_trained(trial)
        epochs = self.epochs(trial)
        if not epochs and trial.state == TrialState.PRUNED:
            return 1.0  # or a study whose trials all end before their first epoch would never end
        return epochs

    def _steps_per_epoch_of(self, trial: Trial) -> float:
        planned_steps = trial.system_attrs.get(keys.LAST_STEP)
        planned_epochs = keys.planned_epochs(trial)
        if planned_steps and planned_epochs:
            return float(planned_steps * planned_repeats(trial) / planned_epochs)
        return median(self._steps_per_epoch) if self._steps_per_epoch else 0.0


class BudgetTracker:
    """Tells a worker's scheduler what is left of the budget. It counts a finished trial once."""

    def __init__(self, budget: Budget, cache: TrialCache, reports_by_step: bool) -> None:
        self.budget = budget
        self._cache = cache
        self._counter = TrainingCounter[FrozenTrial](reports_by_step)
        self._n_counted = 0
        self._spent_by_finished = 0.0
        self._complete_costs: deque[float] = deque(maxlen=RECENT_TRIALS)

    def cost(self, trial: FrozenTrial) -> float:
        """What a trial has taken from the budget so far."""
        return self._counter.cost(trial, self.budget)

    def left(self) -> float:
        """The budget, less what all trials have spent so far."""
        for trial in self._cache.finished[self._n_counted :]:
            if trial.state == TrialState.COMPLETE:
                self._counter.observe_complete(trial)
                self._complete_costs.append(self.cost(trial))
            self._spent_by_finished += self.cost(trial)
        self._n_counted = len(self._cache.finished)
        spent_by_unfinished = sum(map(self.cost, self._cache.unfinished.values()))
        return self.budget.amount - self._spent_by_finished - spent_by_unfinished

    def uncommitted(self, besides: FrozenTrial | None = None) -> float:
        """What will be left if every running trial, `besides` one, goes on to its end."""
        left = self.left()
        committed = 0.0
        for trial in self._cache.select([TrialState.RUNNING]):
            if trial is not besides and keys.LEASE in trial.system_attrs:
                committed += max(0.0, self._cost_of_a_training - self.cost(trial))
        return left - committed

    def trainings_left(self, starting: FrozenTrial) -> float:
        """How many whole trainings still fit, counting the trial that is starting."""
        left = self.uncommitted(besides=starting) + self.cost(starting)
        return left / self._cost_of_a_training if self._cost_of_a_training else math.inf

    @property
    def _cost_of_a_training(self) -> float:
        """That of a complete trial, with all its repeats. 0 until a trial has completed."""
        return median(self._complete_costs) if self._complete_costs else 0.0
