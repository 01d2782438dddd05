"""A run's record on a worker's storage: written an epoch at a time, and able to go back."""

from typing import Any

import optuna
from optuna.trial import FrozenTrial

from trialwatch._run.record import Record
from trialwatch._storage import keys
from trialwatch._storage.worker_storage import WorkerStorage

_PER_EPOCH = (keys.RUNG, keys.CURVE, keys.LAST_STEP, keys.ARTIFACT)  # system attributes to undo
_OURS = ("best/", "best_epoch/", "at_best/", "final/")


class LeasedRecord(Record):
    resumable = True

    def __init__(self, trial: optuna.Trial, held: FrozenTrial, storage: WorkerStorage) -> None:
        super().__init__(trial)
        self._held, self._storage = held, storage
        self.resumed = held.system_attrs[keys.LEASE]["attempt"] > 1
        self.announced = self.resumed and keys.PARAMS in held.system_attrs

    def remove(self, key: str) -> None:
        self._written.pop(key, None)
        self._storage.remove(attrs=[key])

    def set_pace(self, planned: int | None, samples_per_second: float | None) -> None:
        self.set_hidden(keys.PACE, [planned, samples_per_second])

    def commit(self, *, now: bool = False) -> None:
        self._storage.commit(now=now)

    def guard(self) -> None:
        self._storage.guard()

    def snapshot(self) -> dict[str, Any]:
        hidden = self._held.system_attrs
        return {
            "attrs": self._held.user_attrs,
            "hidden": {key: value for key, value in hidden.items() if key.startswith(_PER_EPOCH)},
            "reports": list(self._held.intermediate_values.items()),
        }

    def rewind(self, snapshot: dict[str, Any]) -> None:
        attrs, hidden, now = snapshot.get("attrs", {}), snapshot.get("hidden", {}), self.snapshot()
        # The user's own attributes stay: some were set by hooks that are not called again.
        ours = [k for k in now["attrs"] if k.startswith(_OURS) or k in ("epochs", "reason")]
        self._storage.remove(
            attrs=[key for key in ours if key not in attrs],
            hidden=[key for key in now["hidden"] if key not in hidden],
        )
        self._storage.replace_reports(dict(snapshot.get("reports", ())))
        self._written.clear()
        for key, value in attrs.items():
            self.set(key, value)
        for key, value in hidden.items():
            self.set_hidden(key, value)
