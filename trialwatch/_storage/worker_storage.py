"""A worker's storage: it claims a trial, and sends Optuna's writes to it through `HeldTrial`."""

import copy
import threading
import time
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import Any

from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core.errors import DatabaseError, LeaseLost
from trialwatch._core.ranking import is_excluded
from trialwatch._storage import leases, reads, writes
from trialwatch._storage import leases_claims as claims
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.mirror import Mirror
from trialwatch._storage.storage import Storage
from trialwatch._storage.worker_storage_held_trial import SHARED_COMMIT, HeldTrial


class WorkerStorage(Storage):
    def __init__(self, database: Database, study_id: int, owner: leases.Owner) -> None:
        super().__init__(database)
        self.mirror = self._mirrors[study_id] = Mirror(study_id)
        self._study_id, self._owner = study_id, owner
        self._name = self.get_study_name_from_id(study_id)
        self._held: HeldTrial | None = None
        self._refreshed, self._closed = 0.0, threading.Event()
        self._asked = 0.0
        threading.Thread(target=self._write_late_changes, daemon=True).start()

    def claim(self, decide: claims.Decide) -> HeldTrial | claims.Next:
        """Take the next trial, in the transaction in which `decide` checks the budget."""

        def transaction(sql: Sql) -> FrozenTrial | claims.Next:
            writes.lock_study(sql, self._study_id)
            reads.check_present(sql, self._study_id, self._name)
            return claims.claim(sql, self._study_id, self.mirror, self._owner, decide)

        with self.database.lock:
            self._let_go()
            if not self.mirror.trials:  # the long first read, without holding anyone up
                self.database.read(self.mirror.refresh)
            found = self.database.write(transaction, durable=False)
            if isinstance(found, claims.Next):
                return found
            self.mirror.put(found)
            self._held = HeldTrial(self.database, self._study_id, found)
            self._refreshed = time.monotonic()
            return self._held

    def settle(self, held: HeldTrial, decide: Callable[[], None]) -> None:
        """Let `decide` see every other trial's parameters, and store ours before others look."""

        def look(sql: Sql) -> None:
            writes.lock_study(sql, self._study_id)
            self.mirror.refresh(sql, skip=[held.id])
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
        if (earlier := self.mirror.distributions.get(param_name)) is not None:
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
        held.set_attr(key, value)

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        if (held := self._holding(trial_id)) is None:
            return super().set_trial_system_attr(trial_id, key, value)
        held.set_hidden(key, value)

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
        if not self.mirror.excluded:
            return trials
        seen = [_blank(trial) if is_excluded(trial) else trial for trial in trials]
        return [trial for trial in seen if states is None or trial.state in states]

    @property
    def excluded(self) -> frozenset[int]:
        return self.mirror.excluded

    def is_told_to_stop(self, held: HeldTrial) -> bool:
        """It hears of exclusions too. A server is asked at most ten times a second."""
        if self.database.file is None and time.monotonic() - self._asked < 0.1:
            return False
        self._asked = time.monotonic()

        def ask(sql: Sql) -> bool:
            self.mirror.exclude(reads.excluded(sql, self._study_id))
            return reads.is_told_to_stop(sql, held.id)

        return self.database.read(ask)

    def _fresh_mirror(self, study_id: int) -> Mirror:
        if (held := self._held) is None or study_id != self._study_id:
            return super()._fresh_mirror(study_id)
        held.check()
        if time.monotonic() - self._refreshed > SHARED_COMMIT:
            self.database.read(lambda sql: self.mirror.refresh(sql, skip=[held.id]))
            self._refreshed = time.monotonic()
        return self.mirror

    def _holding(self, trial_id: int) -> HeldTrial | None:
        return held if (held := self._held) is not None and held.id == trial_id else None

    def _let_go(self) -> None:
        if (held := self._held) is not None:
            held.lost, self._held = True, None
            if held.trial.state != TrialState.RUNNING:
                self.mirror.put(held.trial)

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
