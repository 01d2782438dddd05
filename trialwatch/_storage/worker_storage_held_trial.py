"""A trial under its lease: changed in memory, and written many changes at a time."""

import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any

from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import LeaseLost
from trialwatch._core.masking import masked
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.mirror import freeze
from trialwatch._storage.writes import Changes, checked_key, checked_step, to_json

SHARED_COMMIT = 0.25  # seconds: epochs that are shorter share a transaction
LATEST_WRITE = 0.5  # seconds that a write waits in memory, at most


class HeldTrial:
    """Every write checks the lease, and raises `LeaseLost` once it is another's."""

    def __init__(self, database: Database, study_id: int, trial: FrozenTrial) -> None:
        self.trial, self.id = trial, optuna_private.trial_id(trial)
        self.uid: str = trial.user_attrs["uid"]
        self.lease: leases.Lease = trial.system_attrs[keys.LEASE]
        self.lost = False
        self._database, self._study_id, self._lock = database, study_id, database.lock
        self._changes, self._dirty_since = Changes(), 0.0
        self._synced = time.monotonic()
        self._renewed = time.time()  # the wall clock counts a suspension too

    @classmethod
    def of_worker(cls, database: Database, study_id: int, worker: str) -> "HeldTrial | None":
        """For a supervisor: the trial that its dead worker held."""
        for stored in database.read(lambda sql: reads.running_trials(sql, study_id)):
            if stored.system_attrs.get(keys.LEASE, {}).get("worker") == worker:
                return cls(database, study_id, freeze(stored))
        return None

    def set_attr(self, key: str, value: Any) -> None:
        with self._lock:
            self._pending().attrs[checked_key(key)] = _quick_json(masked(value, key))
            self.trial.user_attrs[key] = value

    def set_hidden(self, key: str, value: Any) -> None:
        with self._lock:
            self._pending().hidden[checked_key(key)] = _quick_json(value)
            self.trial.system_attrs[key] = value

    def remove(self, *, attrs: Sequence[str] = (), hidden: Sequence[str] = ()) -> None:
        with self._lock:
            for key in attrs:
                self._pending().attrs[key] = None
                self.trial.user_attrs.pop(key, None)
            for key in hidden:
                self._pending().hidden[key] = None
                self.trial.system_attrs.pop(key, None)

    def set_report(self, step: int, value: float) -> None:
        checked_step(step, postgres=self._database.file is None)
        with self._lock:
            self._pending().reports[step] = self.trial.intermediate_values[step] = value

    def replace_reports(self, reports: dict[int, float]) -> None:
        with self._lock:
            stored, changes = self.trial.intermediate_values, self._pending()
            changes.reports |= dict.fromkeys(stored.keys() - reports.keys())
            changes.reports |= {s: v for s, v in reports.items() if stored.get(s) != v}
            stored.clear()
            stored.update(reports)

    def set_param(self, name: str, internal: float, distribution: BaseDistribution) -> None:
        text = distribution_to_json(distribution)
        with self._lock:
            self._pending().drawn[checked_key(name)] = (float(internal), text)
            self.trial.params[name] = distribution.to_external_repr(internal)
            self.trial.distributions[name] = distribution

    def remove_params(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._pending().drawn[name] = None  # a slow draw may have been written already
                del self.trial.params[name], self.trial.distributions[name]

    def replace_params(self, params: dict[str, Any], kinds: dict[str, BaseDistribution]) -> None:
        with self._lock:
            self.remove_params(list(self.trial.params))
            for name, value in params.items():
                self.set_param(name, kinds[name].to_internal_repr(value), kinds[name])

    def commit(self, *, now: bool = False) -> None:
        with self._lock:
            self.check()
            if self._changes and (now or time.monotonic() - self._synced > SHARED_COMMIT):
                self.write()

    def check(self) -> None:
        if self.lost:
            raise LeaseLost

    def guard(self) -> None:
        """Raise unless the lease is certain to be ours for a while yet."""
        self.check()
        if self._lease_age() > 1 / 3:
            self.write()

    def write_if_late(self) -> None:
        with self._lock:
            late = self._dirty_since and time.monotonic() - self._dirty_since > LATEST_WRITE
            if late or self._lease_age() > 1 / 6:
                self.write()

    def end(self, state: TrialState, values: Sequence[float] | None, note: str = "") -> None:
        with self._lock:
            self._pending().values = values or ()
            self.write(state, note=note)
            self.trial.state, self.trial.values = state, list(values) if values else None
            self.trial.datetime_complete = datetime.now() if state.is_finished() else None
            self.lost = True

    def write(
        self,
        state: TrialState = TrialState.RUNNING,
        first: Callable[[Sql], None] | None = None,
        note: str = "",
    ) -> None:
        """One transaction, which begins with `first`."""
        beating, asked = self._lease_age() > 1 / 12, time.time()

        def transaction(sql: Sql) -> bool:
            nonlocal asked
            asked = time.time()
            if first is not None:
                first(sql)
            if not leases.move_if_held(sql, self.id, self.lease, state):
                return False
            writes.apply(sql, self.id, self._changes)
            if note:
                writes.add_note(sql, self._study_id, self.id, note)
            if beating:
                leases.beat(sql, [self.id])
            return True

        with self._lock:
            self.check()
            self.lost = not self._database.write(transaction, durable=state.is_finished())
            self.check()
            self._changes, self._dirty_since, self._synced = Changes(), 0.0, time.monotonic()
            self._renewed = asked if beating else self._renewed

    def _lease_age(self) -> float:
        return float((time.time() - self._renewed) / self.lease["seconds"])

    def _pending(self) -> Changes:
        self.check()
        self._dirty_since = self._dirty_since or time.monotonic()
        return self._changes


def _quick_json(value: Any) -> str:
    finite_number = type(value) is int or (type(value) is float and value - value == 0)
    return repr(value) if finite_number else to_json(value)
