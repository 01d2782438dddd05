"""Where a run's results are kept: an Optuna trial on any storage, or nowhere."""

import math
from typing import Any

import optuna

from trialwatch._storage import optuna_private


class Record:
    """Writes at once. A worker's record overrides the last methods, to write once an epoch."""

    resumable = False  # whether checkpoints are of use
    resumed = False  # whether an earlier attempt began this trial
    announced = False  # whether that attempt got through `on_new_trial`

    def __init__(self, trial: optuna.Trial | None = None) -> None:
        self.trial = trial
        self._written: dict[str, Any] = {}

    def set(self, key: str, value: float | str) -> None:
        if self.trial is not None and self._written.get(key) != value:
            self._written[key] = value
            self.trial.set_user_attr(key, value)

    def set_hidden(self, key: str, value: Any) -> None:
        if self.trial is not None:
            optuna_private.set_system_attr(self.trial, key, value)

    def remove(self, key: str) -> None:
        self.set(key, math.nan)  # Optuna's storages cannot delete an attribute

    def set_pace(self, planned: int | None, samples_per_second: float | None) -> None:
        """For the live view."""

    def commit(self, *, now: bool = False) -> None:
        """What has been set belongs together, and is due in the database."""

    def guard(self) -> None:
        """Raise if the trial's folder may be another worker's by now."""

    def snapshot(self) -> dict[str, Any]:
        """What `rewind` needs to put the database back as it is now."""
        return {}

    def rewind(self, snapshot: dict[str, Any]) -> None:
        pass
