"""Tells the user how to train more, when a study has reached its `trials` or its `budget`."""

import math
import shlex

from optuna.trial import TrialState

from trialwatch._config.settings import Budget
from trialwatch._core import keys
from trialwatch._core.text import counted
from trialwatch._study.results import Results

# A suggested extension is this share of what was spent, and at least this many trials.
EXTENSION_SHARE = 0.5
MIN_MORE_TRIALS = 5


def overrides_to_go_on(results: Results, n_more_trials: int | None = None) -> list[str]:
    """The overrides that raise each limit which the study has reached. There may be none."""
    overrides = []
    if results.total and results.n_done >= results.total:
        usual = max(MIN_MORE_TRIALS, round(EXTENSION_SHARE * results.n_done))
        overrides.append(f"trials={results.n_done + (n_more_trials or usual)}")
    budget = results.budget
    spent = results.budget_spent()
    if budget and spent >= budget.amount:
        larger = Budget(math.ceil((1 + EXTENSION_SHARE) * spent), budget.in_seconds)
        overrides.append(f"budget={larger}")
    return overrides


def waiting_text(results: Results) -> str | None:
    """That a limit keeps some waiting trials from being trained, if one does."""
    waiting = [
        trial
        for trial in results.in_state(TrialState.WAITING)
        if keys.RETRY not in trial.system_attrs and not keys.is_baseline(trial)
    ]
    overrides = overrides_to_go_on(results, len(waiting)) if waiting else []
    if not overrides:
        return None
    return (
        f"The study has reached its limit, with {counted(len(waiting), 'trial')} still waiting. "
        f"To go on, add {shlex.join(overrides)}"
    )
