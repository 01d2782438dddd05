"""An Optuna storage on the stock schema, which plain Optuna reads and carries on."""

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
from trialwatch._core.ranking import Ranking, is_excluded
from trialwatch._storage import reads, writes
from trialwatch._storage.cache import TrialCache, freeze
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.records import StoredStudy
from trialwatch._storage.writes import Changes, checked_key, to_json


class Storage(BaseStorage):
    """Each call is one transaction. The database must have its schema (`schema.ensure`)."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._caches: dict[int, TrialCache] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.database,)

    def create_new_study(
        self, directions: Sequence[StudyDirection], study_name: str | None = None
    ) -> int:
        name = f"no-name-{uuid.uuid4()}" if study_name is None else study_name
        words = [direction.name for direction in directions]
        study_id = self.database.write(lambda sql: writes.insert_study(sql, name, words))
        if study_id is None:
            raise DuplicatedStudyError(f"There is already a study named '{name}'.")
        return study_id

    def delete_study(self, study_id: int) -> None:
        self._study(study_id)
        self.database.write(lambda sql: writes.delete_study(sql, study_id))
        self._caches.pop(study_id, None)

    def set_study_user_attr(self, study_id: int, key: str, value: Any) -> None:
        self._set_study_attr(study_id, "user", key, masked(value, key))

    def set_study_system_attr(self, study_id: int, key: str, value: Any) -> None:
        self._set_study_attr(study_id, "system", key, value)

    def get_study_id_from_name(self, study_name: str) -> int:
        study = self.database.read(lambda sql: reads.find_study(sql, study_name))
        if study is None:
            raise KeyError(f"There is no study named '{study_name}'.")
        return study.id

    def get_study_name_from_id(self, study_id: int) -> str:
        return self._study(study_id).name

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        return _directions(self._study(study_id))

    def get_study_user_attrs(self, study_id: int) -> dict[str, Any]:
        return self._study(study_id).user_attrs

    def get_study_system_attrs(self, study_id: int) -> dict[str, Any]:
        return self._study(study_id, notes=True).system_attrs

    def get_all_studies(self) -> list[optuna_private.FrozenStudy]:
        ids = self.database.read(lambda sql: sql.rows("SELECT study_id FROM studies ORDER BY 1"))
        return [
            optuna_private.FrozenStudy(
                s.name, None, s.user_attrs, s.system_attrs, s.id, directions=_directions(s)
            )
            for s in (self._study(row[0], notes=True) for row in ids)
        ]

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        def create(sql: Sql) -> int:
            writes.lock_study(sql, study_id)
            reads.read_study(sql, study_id)
            if (trial := template_trial) is None:
                return writes.insert_trial(sql, study_id, TrialState.RUNNING, writes.now())
            times = map(writes.timestamp, (trial.datetime_start, trial.datetime_complete))
            trial_id = writes.insert_trial(sql, study_id, trial.state, next(times), next(times))
            for name, distribution in trial.distributions.items():
                _check_distribution(sql, trial_id, name, distribution)
            writes.apply(sql, trial_id, _as_changes(trial))
            return trial_id

        return self.database.write(create)

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        drawn = {
            checked_key(param_name): (param_value_internal, distribution_to_json(distribution))
        }

        def change(sql: Sql) -> None:
            _lock_unfinished(sql, trial_id)
            _check_distribution(sql, trial_id, param_name, distribution)
            writes.apply(sql, trial_id, Changes(drawn=dict(drawn)))

        self.database.write(change)

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        def change(sql: Sql) -> bool:
            old = _lock_unfinished(sql, trial_id)
            if state == TrialState.RUNNING and old != TrialState.WAITING:
                return False
            writes.apply(sql, trial_id, Changes(values=values or ()))
            return writes.move(sql, trial_id, old, state)

        return self.database.write(change)

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        self._change(trial_id, Changes(reports={step: intermediate_value}))

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._change(trial_id, Changes(user_attrs={checked_key(key): to_json(masked(value, key))}))

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._change(trial_id, Changes(system_attrs={checked_key(key): to_json(value)}))

    def get_trial(self, trial_id: int) -> FrozenTrial:
        return freeze(self.database.read(lambda sql: reads.read_trial(sql, trial_id)))

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        with self.database.lock:
            trials = self._fresh_cache(study_id).select(states)
        return copy.deepcopy(trials) if deepcopy else trials

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        best = super().get_best_trial(study_id)
        if not is_excluded(best):
            return best
        trials = self.get_all_trials(study_id, deepcopy=False)
        if not (ranked := Ranking.of(self.get_study_directions(study_id)).best_first(trials)):
            raise ValueError("Every complete trial is excluded or infeasible.")
        return ranked[0]

    def _fresh_cache(self, study_id: int) -> TrialCache:
        if study_id not in self._caches:
            self._study(study_id)
            self._caches[study_id] = TrialCache(study_id)
        cache = self._caches[study_id]
        self.database.read(cache.refresh)
        return cache

    def _study(self, study_id: int, notes: bool = False) -> StoredStudy:
        return self.database.read(lambda sql: reads.read_study(sql, study_id, notes))

    def _set_study_attr(self, study_id: int, kind: str, key: str, value: Any) -> None:
        self._study(study_id)
        attrs = {checked_key(key): value}
        self.database.write(lambda sql: writes.set_study_attrs(sql, study_id, kind, attrs))

    def _change(self, trial_id: int, changes: Changes) -> None:
        def change(sql: Sql) -> None:
            _lock_unfinished(sql, trial_id)
            writes.apply(sql, trial_id, changes)

        self.database.write(change)
        for cache in self._caches.values():
            cache.expect_change(trial_id)


def _directions(study: StoredStudy) -> list[StudyDirection]:
    return [StudyDirection[word] for word in study.directions]


def _lock_unfinished(sql: Sql, trial_id: int) -> TrialState:
    lock = " FOR UPDATE" if sql.postgres else ""
    state: str | None = sql.value(f"SELECT state FROM trials WHERE trial_id = ?{lock}", trial_id)
    if state is None:
        raise KeyError(f"There is no trial with the id {trial_id}.")
    if TrialState[state].is_finished():
        raise UpdateFinishedTrialError(f"The trial with the id {trial_id} has already finished.")
    return TrialState[state]


def _check_distribution(sql: Sql, trial_id: int, name: str, new: BaseDistribution) -> None:
    earlier = sql.value(
        "SELECT distribution_json FROM trial_params JOIN trials USING (trial_id) WHERE param_name "
        "= ? AND study_id = (SELECT study_id FROM trials WHERE trial_id = ?) LIMIT 1",
        *(name, trial_id),
    )
    if earlier is not None:
        check_distribution_compatibility(json_to_distribution(earlier), new)


def _as_changes(trial: FrozenTrial) -> Changes:
    return Changes(
        drawn={
            name: (kind.to_internal_repr(trial.params[name]), distribution_to_json(kind))
            for name, kind in trial.distributions.items()
        },
        reports=dict(trial.intermediate_values),
        user_attrs={key: to_json(value) for key, value in trial.user_attrs.items()},
        system_attrs={key: to_json(value) for key, value in trial.system_attrs.items()},
        values=trial.values or (),
    )
