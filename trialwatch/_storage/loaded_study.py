"""The `optuna.Study` that `trialwatch.search` and `trialwatch.load` return."""

import copy
from typing import Any, cast

import optuna
from optuna.trial import FrozenTrial

from trialwatch._core import keys, optuna_private
from trialwatch._core.ranking import is_excluded

# System attributes that have another key for each trial, or for each step of a curve.
_LEFT_OUT_OF_FRAMES = (keys.ARTIFACT, keys.CURVE)


class LoadedStudy(optuna.Study):
    """An ordinary study, but no excluded trial is among its best, and its frame stays narrow."""

    @property
    def best_trials(self) -> list[FrozenTrial]:
        """The Pareto front of the trials that are feasible and not excluded."""
        view = cast(LoadedStudy, optuna_private.study_view(self, _without_excluded))
        return super(LoadedStudy, view).best_trials

    def trials_dataframe(self, *args: Any, **kwargs: Any) -> Any:
        """As Optuna's, without a column for each artifact and each report of several objectives."""
        view = optuna_private.study_view(self, _without_many_keys)
        return optuna.Study.trials_dataframe(view, *args, **kwargs)


def _without_excluded(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    return [trial for trial in trials if not is_excluded(trial)]


def _without_many_keys(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    copies = [copy.copy(trial) for trial in trials]
    for trial in copies:
        trial.system_attrs = {
            key: value
            for key, value in trial.system_attrs.items()
            if not key.startswith(_LEFT_OUT_OF_FRAMES)
        }
    return copies
