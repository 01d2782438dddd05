"""A worker's storage: it claims a trial, holds it in memory, and writes it an epoch at a time."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    check_distribution_compatibility,
    distribution_to_json,
)
from optuna.trial import FrozenTrial, TrialState

from trialwatch._errors import DatabaseError, LeaseLost
from trialwatch._storage import claims, keys, leases, optuna_private, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.mirror import Mirror
from trialwatch._storage.storage import Storage
from trialwatch._storage.writes import Changes, checked_key, to_json

SHARED_COMMIT = 0.25  # seconds: epochs that are shorter share a transaction
LATEST_WRITE = 0.5  # seconds that a write waits in memory, at most
_as_json = lru_cache(maxsize=1024)(lambda distribution, _: distribution_to_json(distribution))


@dataclass
class _Held:
    id: int
    trial: FrozenTrial
    changes: Changes = field(default_factory=Changes)
    synced: float = field(default_factory=time.monotonic)
    refreshed: float = field(default_factory=time.monotonic)
    renewed: float = field(default_factory=time.time)  # the wall clock counts a suspension too
    dirty_since: float | None = None
    lost: bool = False


class WorkerStorage(Storage):
    def __init__(self, database: Database, study_id: int, owner: leases.Owner) -> None:
        super().__init__(database)
        self.mirror = self._mirrors[study_id] = Mirror(study_id)
        self._study_id, self._owner = study_id, owner
        self._held: _Held | None = None
        self._lock = database.lock
        threading.Thread(target=self._write_late_changes, daemon=True).start()

    def claim(self, total: int | None, may_create: Callable[[], bool]) -> FrozenTrial | claims.Idle:
        """Take the next trial, in the transaction that checks the budget."""
        with self._lock:
            self.let_go()
            if not self.mirror.trials:  # the long first read, without holding anyone up
                self.database.read(self.mirror.refresh)
            found = self.database.write(
                lambda sql: claims.claim(
                    sql, self._study_id, self.mirror, self._owner, total, may_create
                ),
                durable=False,
            )
            if isinstance(found, FrozenTrial):
                self.mirror.put(found)
                self._held = _Held(optuna_private.trial_id(found), found)
            return found

    def let_go(self) -> None:
        with self._lock:
            self._held = None

    def commit(self, *, now: bool = False) -> None:
        with self._lock:
            held = self._holding()
            if held.changes and (now or time.monotonic() - held.synced > SHARED_COMMIT):
                self._sync(held)

    def guard(self) -> None:
        """Raise LeaseLost unless the lease is certain to be ours for a while yet."""
        held = self._holding()
        if time.time() - held.renewed > self._owner.seconds / 3:
            with self._lock:
                self._sync(held)

    def settle(self, decide: Callable[[], None]) -> None:
        """Let `decide` see every other trial's parameters, and store ours before others look."""
        with self._lock:
            self._sync(self._holding(), decide=decide)

    def set_drawn(self, params: dict[str, Any], kinds: dict[str, BaseDistribution]) -> None:
        """Replace the held trial's parameters, which must not have been written yet."""
        with self._lock:
            held = self._holding()
            for mapping in (held.trial.params, held.trial.distributions, held.changes.drawn):
                mapping.clear()
            for name, value in params.items():
                self.set_trial_param(
                    held.id, name, kinds[name].to_internal_repr(value), kinds[name]
                )

    def remove(self, *, attrs: Sequence[str] = (), hidden: Sequence[str] = ()) -> None:
        with self._lock:
            held = self._dirty()
            for key in attrs:
                held.changes.attrs[key] = None
                held.trial.user_attrs.pop(key, None)
            for key in hidden:
                held.changes.hidden[key] = None
                held.trial.system_attrs.pop(key, None)

    def replace_reports(self, reports: dict[int, float]) -> None:
        with self._lock:
            held = self._dirty()
            stored = held.trial.intermediate_values
            held.changes.reports |= dict.fromkeys(stored.keys() - reports.keys())
            held.changes.reports |= {s: v for s, v in reports.items() if stored.get(s) != v}
            stored.clear()
            stored.update(reports)

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        if not self._holds(trial_id):
            return super().set_trial_param(trial_id, param_name, param_value_internal, distribution)
        with self._lock:
            if (earlier := self.mirror.distributions.get(checked_key(param_name))) is not None:
                check_distribution_compatibility(earlier, distribution)
            # The repr tells apart choices that are equal in Python, such as 1 and True.
            text = _as_json(distribution, repr(getattr(distribution, "choices", None)))
            held = self._dirty()
            held.changes.drawn[param_name] = (float(param_value_internal), text)
            held.trial.params[param_name] = distribution.to_external_repr(param_value_internal)
            held.trial.distributions[param_name] = distribution

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        if not self._holds(trial_id):
            return super().set_trial_intermediate_value(trial_id, step, intermediate_value)
        with self._lock:
            held = self._dirty()
            held.changes.reports[step] = held.trial.intermediate_values[step] = intermediate_value

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        if not self._holds(trial_id):
            return super().set_trial_user_attr(trial_id, key, value)
        with self._lock:
            held = self._dirty()
            held.changes.attrs[checked_key(key)] = _quick_json(value)
            held.trial.user_attrs[key] = value

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        if not self._holds(trial_id):
            return super().set_trial_system_attr(trial_id, key, value)
        with self._lock:
            held = self._dirty()
            held.changes.hidden[checked_key(key)] = _quick_json(value)
            held.trial.system_attrs[key] = value

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        if not self._holds(trial_id):
            return super().set_trial_state_values(trial_id, state, values)
        if state == TrialState.RUNNING:
            return False
        with self._lock:
            held = self._holding()
            held.changes.values = values or ()
            self._sync(held, state)
            held.trial.state, held.trial.values = state, list(values) if values else None
            held.trial.datetime_complete = datetime.now() if state.is_finished() else None
            self.mirror.put(held.trial)
            self._held = None
        return True

    def get_trial(self, trial_id: int) -> FrozenTrial:
        if (held := self._held) is not None and held.id == trial_id:
            return held.trial
        return super().get_trial(trial_id)

    def _fresh_mirror(self, study_id: int) -> Mirror:
        if self._held is None or study_id != self._study_id:
            return super()._fresh_mirror(study_id)
        held = self._holding()
        if time.monotonic() - held.refreshed > SHARED_COMMIT:
            self.database.read(lambda sql: self.mirror.refresh(sql, skip=[held.id]))
            held.refreshed = time.monotonic()
        return self.mirror

    def _holds(self, trial_id: int) -> bool:
        return self._held is not None and self._held.id == trial_id

    def _holding(self) -> _Held:
        if self._held is None or self._held.lost:
            raise LeaseLost
        return self._held

    def _dirty(self) -> _Held:
        held = self._holding()
        held.dirty_since = held.dirty_since or time.monotonic()
        return held

    def _sync(
        self,
        held: _Held,
        state: TrialState = TrialState.RUNNING,
        decide: Callable[[], None] | None = None,
    ) -> None:
        lease = held.trial.system_attrs[keys.LEASE]
        beating = time.time() - held.renewed > self._owner.seconds / 12
        asked = time.time()

        def write(sql: Sql) -> bool:
            nonlocal asked
            asked = time.time()
            if decide is not None:
                writes.lock_study(sql, self._study_id)
                self.mirror.refresh(sql, skip=[held.id])
                decide()
            if not leases.move_if_held(sql, held.id, lease, state.name):
                return False
            writes.apply(sql, held.id, held.changes)
            if beating:
                leases.beat(sql, [held.id])
            return True

        if not self.database.write(write, durable=state.is_finished()):
            held.lost = True
            raise LeaseLost
        held.changes, held.dirty_since, held.synced = Changes(), None, time.monotonic()
        if beating:
            held.renewed = asked

    def _write_late_changes(self) -> None:
        while True:
            time.sleep(0.1)
            with self._lock, suppress(LeaseLost, DatabaseError):  # the main thread meets both again
                held = self._holding()
                late = held.dirty_since and time.monotonic() - held.dirty_since > LATEST_WRITE
                if late or time.time() - held.renewed > self._owner.seconds / 6:
                    self._sync(held)


def _quick_json(value: Any) -> str:
    finite_number = type(value) is int or (type(value) is float and value - value == 0)
    return repr(value) if finite_number else to_json(value)
