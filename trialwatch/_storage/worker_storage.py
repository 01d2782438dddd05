"""A worker's storage: it claims a trial, and sends Optuna's writes to it through `HeldTrial`."""

import copy
import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    check_distribution_compatibility,
    distribution_to_json,
)
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import DatabaseError, LeaseLost
from trialwatch._core.masking import masked
from trialwatch._core.ranking import is_excluded
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.cache import TrialCache, freeze
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.storage import Storage
from trialwatch._storage.writes import Changes, checked_key, checked_step, to_json

# A trial under its lease: changed in memory, and written many changes at a time.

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

    def set_user_attr(self, key: str, value: Any) -> None:
        with self._lock:
            self._pending().user_attrs[checked_key(key)] = _quick_json(masked(value, key))
            self.trial.user_attrs[key] = value

    def set_system_attr(self, key: str, value: Any) -> None:
        with self._lock:
            self._pending().system_attrs[checked_key(key)] = _quick_json(value)
            self.trial.system_attrs[key] = value

    def remove(self, *, user_attrs: Sequence[str] = (), system_attrs: Sequence[str] = ()) -> None:
        with self._lock:
            for key in user_attrs:
                self._pending().user_attrs[key] = None
                self.trial.user_attrs.pop(key, None)
            for key in system_attrs:
                self._pending().system_attrs[key] = None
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


class WorkerStorage(Storage):
    def __init__(self, database: Database, study_id: int, owner: leases.Owner) -> None:
        super().__init__(database)
        self.cache = self._caches[study_id] = TrialCache(study_id)
        self._study_id, self._owner = study_id, owner
        self._name = self.get_study_name_from_id(study_id)
        self._held: HeldTrial | None = None
        self._refreshed, self._closed = 0.0, threading.Event()
        self._asked = 0.0
        threading.Thread(target=self._write_late_changes, daemon=True).start()

    def claim(self, decide: leases.Decide) -> HeldTrial | leases.Next:
        """Take the next trial, in the transaction in which `decide` checks the budget."""

        def transaction(sql: Sql) -> FrozenTrial | leases.Next:
            writes.lock_study(sql, self._study_id)
            reads.check_present(sql, self._study_id, self._name)
            return leases.claim(sql, self._study_id, self.cache, self._owner, decide)

        with self.database.lock:
            self._let_go()
            if not self.cache.trials:  # the long first read, without holding anyone up
                self.database.read(self.cache.refresh)
            found = self.database.write(transaction, durable=False)
            if isinstance(found, leases.Next):
                return found
            self.cache.put(found)
            self._held = HeldTrial(self.database, self._study_id, found)
            self._refreshed = time.monotonic()
            return self._held

    def decide_under_lock(self, held: HeldTrial, decide: Callable[[], None]) -> None:
        """Let `decide` see every other trial's parameters, and store ours before others look."""

        def look(sql: Sql) -> None:
            writes.lock_study(sql, self._study_id)
            self.cache.refresh(sql, skip=[held.id])
            decide()

        held.write(first=look)

    def close(self) -> None:
        with self.database.lock:
            self._closed.set()
            self._let_go()
            self.database.close()

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        if (held := self._holding(trial_id)) is None:
            return super().set_trial_param(trial_id, param_name, param_value_internal, distribution)
        if (earlier := self.cache.distributions.get(param_name)) is not None:
            check_distribution_compatibility(earlier, distribution)
        held.set_param(param_name, param_value_internal, distribution)

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        if (held := self._holding(trial_id)) is None:
            return super().set_trial_intermediate_value(trial_id, step, intermediate_value)
        held.set_report(step, intermediate_value)

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        if (held := self._holding(trial_id)) is None:
            return super().set_trial_user_attr(trial_id, key, value)
        held.set_user_attr(key, value)

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        if (held := self._holding(trial_id)) is None:
            return super().set_trial_system_attr(trial_id, key, value)
        held.set_system_attr(key, value)

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        if (held := self._holding(trial_id)) is None:
            return super().set_trial_state_values(trial_id, state, values)
        if state != TrialState.RUNNING:
            held.end(state, values)
        return state != TrialState.RUNNING

    def get_trial(self, trial_id: int) -> FrozenTrial:
        return held.trial if (held := self._holding(trial_id)) else super().get_trial(trial_id)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        """To any sampler or pruner, an excluded trial is one that failed before it was drawn."""
        trials = super().get_all_trials(study_id, deepcopy, states)
        if not self.cache.excluded:
            return trials
        seen = [_blank(trial) if is_excluded(trial) else trial for trial in trials]
        return [trial for trial in seen if states is None or trial.state in states]

    @property
    def excluded(self) -> frozenset[int]:
        return self.cache.excluded

    def is_told_to_stop(self, held: HeldTrial) -> bool:
        """It hears of exclusions too. A server is asked at most ten times a second."""
        if self.database.file is None and time.monotonic() - self._asked < 0.1:
            return False
        self._asked = time.monotonic()

        def ask(sql: Sql) -> bool:
            self.cache.exclude(reads.excluded(sql, self._study_id))
            return reads.is_told_to_stop(sql, held.id)

        return self.database.read(ask)

    def _fresh_cache(self, study_id: int) -> TrialCache:
        if (held := self._held) is None or study_id != self._study_id:
            return super()._fresh_cache(study_id)
        held.check()
        if time.monotonic() - self._refreshed > SHARED_COMMIT:
            self.database.read(lambda sql: self.cache.refresh(sql, skip=[held.id]))
            self._refreshed = time.monotonic()
        return self.cache

    def _holding(self, trial_id: int) -> HeldTrial | None:
        return held if (held := self._held) is not None and held.id == trial_id else None

    def _let_go(self) -> None:
        if (held := self._held) is not None:
            held.lost, self._held = True, None
            if held.trial.state != TrialState.RUNNING:
                self.cache.put(held.trial)

    def _write_late_changes(self) -> None:
        while not self._closed.wait(0.1):
            with suppress(LeaseLost, DatabaseError):  # the main thread meets both again
                if (held := self._held) is not None:
                    held.write_if_late()


def _blank(trial: FrozenTrial) -> FrozenTrial:
    blank = copy.copy(trial)
    blank.state, blank.values, blank.params, blank.distributions = TrialState.FAIL, None, {}, {}
    blank.intermediate_values, blank.system_attrs = {}, {}
    return blank
