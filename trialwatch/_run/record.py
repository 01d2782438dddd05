"""Where a run's results are kept: an Optuna trial on any storage, or nowhere."""

import math
import warnings
from functools import partial
from typing import Any

import optuna

from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import Notice


class Record:
    """Writes at once. A worker's record overrides the last methods, to write once an epoch."""

    resumable = False  # whether checkpoints are of use
    resumed = False  # whether an earlier attempt began this trial
    changed: str | None = None  # what has changed since, so that the trial must start over
    announced = False  # whether that attempt got through `on_new_trial`

    def __init__(self, trial: optuna.Trial | None = None) -> None:
        self.trial = trial
        self._written: dict[str, Any] = {}
        if trial is not None:
            optuna_private.override(trial, "set_user_attr", partial(_set_theirs, trial))

    def set_user_attr(self, key: str, value: Any) -> None:
        if self.trial is not None and self._written.get(key) != value:
            self._written[key] = value
            optuna.Trial.set_user_attr(self.trial, key, value)

    def set_system_attr(self, key: str, value: Any) -> None:
        if self.trial is not None:
            optuna_private.set_system_attr(self.trial, key, value)

    def remove_user_attr(self, key: str) -> None:
        self.set_user_attr(key, math.nan)  # Optuna's storages cannot delete an attribute

    def set_pace(self, planned: int | None, samples_per_second: float | None) -> None:
        """For the live view."""

    def commit(self, *, now: bool = False) -> None:
        """What has been set belongs together, and is due in the database."""

    def is_told_to_stop(self) -> bool:
        return False

    def guard(self) -> None:
        """Raise if the trial's folder may be another worker's by now."""

    def snapshot(self) -> dict[str, Any]:
        """What `rewind` needs to put the database back as it is now."""
        return {}

    def rewind(self, snapshot: dict[str, Any]) -> None:
        pass


def _set_theirs(trial: optuna.Trial, key: str, value: Any) -> None:
    if keys.is_reserved(key):
        moved = keys.USERS_PREFIX + key
        said = f"The attribute '{key}' is trialwatch's, so yours is stored as '{moved}'."
        warnings.warn(said, Notice, stacklevel=3)
        key = moved
    optuna.Trial.set_user_attr(trial, key, _plain(value))


def _plain(value: Any) -> Any:
    """Optuna's own storages cannot take a NumPy or torch value as an attribute."""
    if type(value) is dict:
        return {key: _plain(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
