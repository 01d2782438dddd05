"""Optuna's storage interface on our own connection, for code that holds no lease.

    study = optuna.load_study(study_name="digits", storage=Storage(Database(location)))

The methods mean what `optuna.storages.BaseStorage` says, and pass Optuna's own tests of a storage.
Beyond that, secrets in user attributes are masked, and an excluded trial is never the best.
"""

import copy
import uuid
from collections.abc import Container, Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    check_distribution_compatibility,
    distribution_to_json,
    json_to_distribution,
)
from optuna.exceptions import DuplicatedStudyError, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import optuna_private
from trialwatch._core.masking import masked
from trialwatch._core.ranking import Ranking
from trialwatch._storage import reads, writes
from trialwatch._storage.cache import TrialCache, freeze
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.reads import AttrTable
from trialwatch._storage.records import StoredStudy
from trialwatch._storage.writes import Changes, storable_key, to_json


class Storage(BaseStorage):
    """A storage in which each write is one transaction. Call `ensure_schema` before using it."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._caches: dict[int, TrialCache] = {}  # by the study's id

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.database,)

    def create_new_study(
        self, directions: Sequence[StudyDirection], study_name: str | None = None
    ) -> int:
        name = f"no-name-{uuid.uuid4()}" if study_name is None else study_name
        direction_names = [direction.name for direction in directions]
        study_id = self.database.write(lambda sql: writes.insert_study(sql, name, direction_names))
        if study_id is None:
            raise DuplicatedStudyError(f"There is already a study named '{name}'.")
        return study_id

    def delete_study(self, study_id: int) -> None:
        self._check_study_exists(study_id)
        self.database.write(lambda sql: writes.delete_study(sql, study_id))
        self._caches.pop(study_id, None)

    def set_study_user_attr(self, study_id: int, key: str, value: Any) -> None:
        self._set_study_attr(study_id, "user", key, masked(value, key))

    def set_study_system_attr(self, study_id: int, key: str, value: Any) -> None:
        self._set_study_attr(study_id, "system", key, value)

    def get_study_id_from_name(self, study_name: str) -> int:
        study_id = self.database.read(lambda sql: reads.find_study_id(sql, study_name))
        if study_id is None:
            raise KeyError(f"There is no study named '{study_name}'.")
        return study_id

    def get_study_name_from_id(self, study_id: int) -> str:
        return self._read_study(study_id).name

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        return _directions_of(self._read_study(study_id))

    def get_study_user_attrs(self, study_id: int) -> dict[str, Any]:
        return self._read_study(study_id).user_attrs

    def get_study_system_attrs(self, study_id: int) -> dict[str, Any]:
        return self._read_study(study_id, with_notes=True).system_attrs

    def get_all_studies(self) -> list[optuna_private.FrozenStudy]:
        rows = self.database.read(lambda sql: sql.rows("SELECT study_id FROM studies ORDER BY 1"))
        return [_freeze_study(self._read_study(study_id, with_notes=True)) for (study_id,) in rows]

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        def transaction(sql: Sql) -> int:
            writes.lock_study(sql, study_id)
            reads.read_study(sql, study_id)  # raises KeyError if there is no such study
            if template_trial is None:
                return writes.insert_trial(sql, study_id, TrialState.RUNNING, writes.now())
            return _insert_copy(sql, study_id, template_trial)

        return self.database.write(transaction)

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        name = storable_key(param_name)
        changes = Changes(drawn={name: (param_value_internal, distribution_to_json(distribution))})

        def transaction(sql: Sql) -> None:
            _lock_unfinished_trial(sql, trial_id)
            _check_distribution(sql, trial_id, param_name, distribution)
            writes.apply(sql, trial_id, changes)

        self.database.write(transaction)

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        def transaction(sql: Sql) -> bool:
            old_state = _lock_unfinished_trial(sql, trial_id)
            if state == TrialState.RUNNING and old_state != TrialState.WAITING:
                return False  # someone else has taken it from the queue
            writes.apply(sql, trial_id, Changes(values=values or ()))
            return writes.change_state(sql, trial_id, old_state, state)

        return self.database.write(transaction)

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        self._update_trial(trial_id, Changes(reports={step: intermediate_value}))

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        changes = Changes(user_attrs={storable_key(key): to_json(masked(value, key))})
        self._update_trial(trial_id, changes)

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._update_trial(trial_id, Changes(system_attrs={storable_key(key): to_json(value)}))

    def get_trial(self, trial_id: int) -> FrozenTrial:
        return freeze(self.database.read(lambda sql: reads.read_trial(sql, trial_id)))

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        with self.database.lock:
            trials = self._refreshed_cache(study_id).select(states)
        return copy.deepcopy(trials) if deepcopy else trials

    def get_trial_id_from_study_id_trial_number(self, study_id: int, trial_number: int) -> int:
        """Optuna's own goes by the position, which is another once a trial has been deleted."""
        query = "SELECT trial_id FROM trials WHERE study_id = ? AND number = ?"
        found: int | None = self.database.read(lambda sql: sql.value(query, study_id, trial_number))
        if found is None:
            raise KeyError(f"The study with the id {study_id} has no trial {trial_number}.")
        return found

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        """Optuna's best trial; or, if that is excluded or infeasible, the best by our ranking.

        Optuna's `Study` would replace an infeasible one by itself, but maybe by an excluded one.
        """
        best = super().get_best_trial(study_id)
        ranking = Ranking.of(self.get_study_directions(study_id))
        if ranking.ranks(best):
            return best
        ranked = ranking.best_first(self.get_all_trials(study_id, deepcopy=False))
        if not ranked:
            raise ValueError("Every complete trial is excluded or infeasible.")
        return ranked[0]

    def forget_trials(self, study_id: int) -> None:
        """Have a study's trials read anew, the finished ones too."""
        with self.database.lock:
            self._caches.pop(study_id, None)

    def _refreshed_cache(self, study_id: int) -> TrialCache:
        if study_id not in self._caches:
            self._check_study_exists(study_id)
            self._caches[study_id] = TrialCache(study_id)
        cache = self._caches[study_id]
        self.database.read(cache.refresh)
        return cache

    def _read_study(self, study_id: int, with_notes: bool = False) -> StoredStudy:
        return self.database.read(lambda sql: reads.read_study(sql, study_id, with_notes))

    def _check_study_exists(self, study_id: int) -> None:
        """Raise the KeyError that Optuna expects for an unknown study."""
        self._read_study(study_id)

    def _set_study_attr(self, study_id: int, table: AttrTable, key: str, value: Any) -> None:
        self._check_study_exists(study_id)
        attrs = {storable_key(key): value}
        self.database.write(lambda sql: writes.set_study_attrs(sql, study_id, table, attrs))

    def _update_trial(self, trial_id: int, changes: Changes) -> None:
        """Write changes to an unfinished trial, and have the caches read it again."""

        def transaction(sql: Sql) -> None:
            _lock_unfinished_trial(sql, trial_id)
            writes.apply(sql, trial_id, changes)

        self.database.write(transaction)
        for cache in self._caches.values():
            cache.invalidate(trial_id)


def _directions_of(study: StoredStudy) -> list[StudyDirection]:
    return [StudyDirection[name] for name in study.directions]


def _freeze_study(study: StoredStudy) -> optuna_private.FrozenStudy:
    return optuna_private.FrozenStudy(
        study_name=study.name,
        direction=None,
        user_attrs=study.user_attrs,
        system_attrs=study.system_attrs,
        study_id=study.id,
        directions=_directions_of(study),
    )


def _lock_unfinished_trial(sql: Sql, trial_id: int) -> TrialState:
    """Lock a trial's row and return its state. Raises if the trial is missing or has finished."""
    query = "SELECT state FROM trials WHERE trial_id = ?"
    if sql.postgres:
        query += " FOR UPDATE"
    state_name: str | None = sql.value(query, trial_id)
    if state_name is None:
        raise KeyError(f"There is no trial with the id {trial_id}.")
    state = TrialState[state_name]
    if state.is_finished():
        raise UpdateFinishedTrialError(f"The trial with the id {trial_id} has already finished.")
    return state


def _check_distribution(sql: Sql, trial_id: int, name: str, new: BaseDistribution) -> None:
    """Raise if the study has drawn this parameter from an incompatible distribution.

    As in Optuna, only one of the earlier rows is compared.
    """
    query = (
        "SELECT distribution_json FROM trial_params JOIN trials USING (trial_id) "
        "WHERE param_name = ? AND study_id = (SELECT study_id FROM trials WHERE trial_id = ?) "
        "LIMIT 1"
    )
    earlier = sql.value(query, name, trial_id)
    if earlier is not None:
        check_distribution_compatibility(json_to_distribution(earlier), new)


def _insert_copy(sql: Sql, study_id: int, trial: FrozenTrial) -> int:
    """Add a copy of a trial to a locked study, and return the copy's id."""
    started = writes.timestamp(trial.datetime_start) if trial.datetime_start else None
    ended = writes.timestamp(trial.datetime_complete) if trial.datetime_complete else None
    trial_id = writes.insert_trial(sql, study_id, trial.state, started, ended)
    changes = Changes(
        reports=dict(trial.intermediate_values),
        user_attrs={key: to_json(value) for key, value in trial.user_attrs.items()},
        system_attrs={key: to_json(value) for key, value in trial.system_attrs.items()},
        values=trial.values or (),
    )
    for name, distribution in trial.distributions.items():
        _check_distribution(sql, trial_id, name, distribution)
        internal = distribution.to_internal_repr(trial.params[name])
        changes.drawn[name] = (internal, distribution_to_json(distribution))
    writes.apply(sql, trial_id, changes)
    return trial_id
