"""A run's record on a held trial: written an epoch at a time, and able to go back."""

from time import perf_counter
from typing import Any

import optuna

from trialwatch._core import keys
from trialwatch._core.masking import masked
from trialwatch._core.serialization import as_stored, respelt
from trialwatch._run.record import Record
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch._storage.worker_storage_held_trial import HeldTrial

# What going back undoes.
_PER_EPOCH = (keys.RUNG, keys.CURVE, keys.LAST_STEP, keys.ARTIFACT, keys.CONSTRAINTS, keys.SECONDS)


class LeasedRecord(Record):
    resumable = True

    def __init__(
        self, trial: optuna.Trial, held: HeldTrial, storage: WorkerStorage, params: dict[str, Any]
    ) -> None:
        super().__init__(trial)
        self._held, self._storage = held, storage
        self._started = perf_counter()
        self.resumed = held.lease["attempt"] > 1
        stored = held.trial.system_attrs.get(keys.PARAMS)
        self.announced = (
            self.resumed
            and stored is not None
            and stored.keys() <= params.keys() | trial.params.keys()
            and as_stored(params).items() <= respelt(stored).items()
        )

    def set(self, key: str, value: Any) -> None:
        self._held.set_attr(key, value)

    def remove(self, key: str) -> None:
        self._held.remove(attrs=[key])

    def set_pace(self, planned: int | None, samples_per_second: float | None) -> None:
        self._held.set_hidden(keys.PACE, [planned, samples_per_second])

    def commit(self, *, now: bool = False) -> None:
        self.note_the_time()
        self._held.commit(now=now)

    def note_the_time(self) -> None:
        self._held.set_hidden(keys.SECONDS, perf_counter() - self._started)

    def is_told_to_stop(self) -> bool:
        return self._storage.is_told_to_stop(self._held)

    def guard(self) -> None:
        self._held.guard()

    def snapshot(self) -> dict[str, Any]:
        trial = self._held.trial
        return {
            "attrs": masked(trial.user_attrs),
            "hidden": {k: v for k, v in trial.system_attrs.items() if k.startswith(_PER_EPOCH)},
            "reports": list(trial.intermediate_values.items()),
        }

    def rewind(self, snapshot: dict[str, Any]) -> None:
        attrs, hidden, now = snapshot.get("attrs", {}), snapshot.get("hidden", {}), self.snapshot()
        # The user's own attributes stay: some were set by hooks that are not called again.
        ours = [k for k in now["attrs"] if keys.is_reserved(k) and k != "uid"]
        self._held.remove(
            attrs=[key for key in ours if key not in attrs],
            hidden=[key for key in now["hidden"] if key not in hidden],
        )
        self._held.replace_reports(dict(snapshot.get("reports", ())))
        for key, value in attrs.items():
            self.set(key, value)
        for key, value in hidden.items():
            self.set_hidden(key, value)
        self._started = perf_counter() - hidden.get(keys.SECONDS, 0)
