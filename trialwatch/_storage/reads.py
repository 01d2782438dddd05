"""Reads studies and trials."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from sys import intern
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.errors import DatabaseError
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredStudy, StoredTrial

STATES = tuple(TrialState)
NON_FINITE = {"INF_POS": math.inf, "INF_NEG": -math.inf, "NAN": math.nan}
IN_STUDY = "trial_id IN (SELECT trial_id FROM trials WHERE study_id = ?)"
_UNFINISHED = "SELECT trial_id FROM trials WHERE study_id = ? AND state IN ('RUNNING', 'WAITING')"
_TRIALS = "SELECT trial_id, number, state, datetime_start, datetime_complete FROM trials"


def study_id(sql: Sql, name: str) -> int | None:
    found: int | None = sql.value("SELECT study_id FROM studies WHERE study_name = ?", name)
    return found


def study_names(sql: Sql) -> list[str]:
    return [name for (name,) in sql.rows("SELECT study_name FROM studies ORDER BY study_id")]


def former_names(sql: Sql) -> dict[str, str]:
    """For each study that was set aside, the name that it had."""
    query = "SELECT study_name, value_json FROM studies JOIN study_user_attributes USING (study_id)"
    rows = sql.rows(f"{query} WHERE key = ? ORDER BY study_id", keys.SET_ASIDE)
    return {name: json.loads(text) for name, text in rows}


def search_names(sql: Sql) -> list[str]:
    """Of the database's studies, less those that hold another's reruns or were set aside."""
    names = study_names(sql)
    apart = {name for name, former in former_names(sql).items() if former in names}
    apart |= {name + keys.RERUNS_SUFFIX for name in names}
    return [name for name in names if name not in apart]


def check_present(sql: Sql, expected_id: int, name: str) -> None:
    if study_id(sql, name) != expected_id:
        raise DatabaseError(f"The study '{name}' was deleted or renamed while it ran.")


def find_study(sql: Sql, name: str) -> StoredStudy | None:
    return None if (found := study_id(sql, name)) is None else read_study(sql, found)


def read_study(sql: Sql, study_id: int, notes: bool = False) -> StoredStudy:
    """`notes` are the dashboard's, of which most trials have one."""
    name = sql.value("SELECT study_name FROM studies WHERE study_id = ?", study_id)
    if name is None:
        raise KeyError(f"There is no study with the id {study_id}.")
    directions = sql.rows(
        "SELECT direction FROM study_directions WHERE study_id = ? ORDER BY objective", study_id
    )
    attrs, system_attrs = (
        {
            key: json.loads(text)
            for key, text in sql.rows(
                f"SELECT key, value_json FROM study_{kind}_attributes "
                "WHERE study_id = ? AND key NOT LIKE ?",
                *(study_id, "" if notes else "dashboard:%"),
            )
        }
        for kind in ("user", "system")
    )
    return StoredStudy(study_id, name, [row[0] for row in directions], attrs, system_attrs)


def read_trial(sql: Sql, trial_id: int) -> StoredTrial:
    rows = sql.rows(f"{_TRIALS} WHERE trial_id = ?", trial_id)
    if not rows:
        raise KeyError(f"There is no trial with the id {trial_id}.")
    return _filled(sql, rows)[0]


def running_trials(sql: Sql, study_id: int) -> list[StoredTrial]:
    return _filled(sql, sql.rows(f"{_TRIALS} WHERE study_id = ? AND state = 'RUNNING'", study_id))


class TrialFeed:
    """Gives a study's trials as they change. A finished trial is read once."""

    def __init__(self, study_id: int, *, reports: Collection[TrialState] = STATES) -> None:
        """`reports` names the states whose reports are read. With fewer than all, it is brief."""
        self.study_id = study_id
        self._reports = reports
        self._newest = -1  # trials are created under the study's lock, so ids arrive in order
        self._open: dict[int, TrialState] = {}
        self.excluded: frozenset[int] = frozenset()

    def read(self, sql: Sql, skip: Collection[int] = ()) -> list[StoredTrial]:
        query = f"{_TRIALS} WHERE study_id = ? AND trial_id > ?"
        if ids := [trial_id for trial_id in self._open if trial_id not in skip]:
            query += f" UNION ALL {_TRIALS} WHERE trial_id IN ({id_list(ids)})"
        rows = [
            row
            for row in sql.rows(query, self.study_id, self._newest)
            if not TrialState[row[2]] == self._open.get(row[0]) == TrialState.WAITING
        ]
        trials = _filled(sql, rows, self._reports)
        self.excluded = excluded(sql, self.study_id)
        mark_excluded(trials, self.excluded)
        for trial in trials:
            self.saw(trial.id, trial.state)
        return trials

    def saw(self, trial_id: int, state: TrialState) -> None:
        self._newest = max(self._newest, trial_id)
        if not state.is_finished():
            self._open[trial_id] = state
        else:
            self._open.pop(trial_id, None)


def excluded(sql: Sql, study_id: int) -> frozenset[int]:
    query = "SELECT value_json FROM study_user_attributes WHERE study_id = ? AND key = ?"
    text = sql.value(query, study_id, keys.EXCLUDED)
    return frozenset(json.loads(text) if text else ())


def mark_excluded(trials: Iterable[StoredTrial | FrozenTrial], numbers: Collection[int]) -> None:
    for trial in trials:
        trial.system_attrs.pop(keys.EXCLUDED, None)
        if trial.number in numbers:
            trial.system_attrs[keys.EXCLUDED] = True


def is_told_to_stop(sql: Sql, trial_id: int) -> bool:
    query = "SELECT 1 FROM trial_system_attributes WHERE trial_id = ? AND key = ?"
    return bool(sql.value(query, trial_id, keys.STOP))


def id_list(ids: Iterable[int]) -> str:
    return ",".join(map(str, ids))


def _filled(
    sql: Sql, rows: Iterable[Any], reports: Collection[TrialState] = STATES
) -> list[StoredTrial]:
    """The states are read before the rest, so a trial that is seen as finished is whole."""
    trials = [
        StoredTrial(trial_id, number, TrialState[state], _time(started), _time(ended))
        for trial_id, number, state, started, ended in sorted(rows, key=lambda row: row[0])
    ]
    for start in range(0, len(trials), 500):
        by_id = {trial.id: trial for trial in trials[start : start + 500]}
        among = f"WHERE trial_id IN ({id_list(by_id)})"
        for trial_id, name, value, distribution in sql.rows(
            "SELECT trial_id, param_name, param_value, distribution_json "
            f"FROM trial_params {among} ORDER BY param_id"
        ):
            value = math.nan if value is None else value
            by_id[trial_id].drawn[intern(name)] = (value, intern(distribution))
        for trial_id, value, kind in sql.rows(
            f"SELECT trial_id, value, value_type FROM trial_values {among} ORDER BY objective"
        ):
            by_id[trial_id].values.append(
                NON_FINITE.get(kind, math.nan) if value is None else value
            )
        read_reports(sql, [trial for trial in by_id.values() if trial.state in reports])
        query = "SELECT trial_id, key, value_json FROM trial_{}_attributes " + among
        for trial_id, key, value in _parsed(sql.rows(query.format("user"))):
            by_id[trial_id].user_attrs[key] = value
        if reports == STATES:
            system_attrs = sql.rows(query.format("system"))
        else:  # a view needs only ours, and of the leases only those that are held
            held = id_list([-1, *(t.id for t in by_id.values() if t.state == TrialState.RUNNING)])
            brief = f"AND (key LIKE ? OR key LIKE ?) AND (key != ? OR trial_id IN ({held}))"
            brief += " AND key != ?"
            wanted = ("trialwatch:%", f"{keys.CONSTRAINTS}%", keys.LEASE, keys.FORECAST)
            system_attrs = sql.rows(f"{query.format('system')} {brief}", *wanted)
        for trial_id, key, value in _parsed(system_attrs):
            by_id[trial_id].system_attrs[key] = value
    return trials


def _parsed(rows: Sequence[Any]) -> Iterable[tuple[int, str, Any]]:
    ids, names, texts = zip(*rows, strict=True) if rows else ((), (), ())
    values = json.loads(f"[{','.join(texts)}]")  # one parse, not many
    return zip(ids, map(intern, names), values, strict=True)


def read_reports(sql: Sql, trials: Iterable[StoredTrial]) -> None:
    if by_id := {trial.id: trial for trial in trials}:
        for trial_id, step, value, kind in sql.rows(
            "SELECT trial_id, step, intermediate_value, intermediate_value_type "
            f"FROM trial_intermediate_values WHERE trial_id IN ({id_list(by_id)}) ORDER BY 1, 2"
        ):
            by_id[trial_id].intermediate_values[step] = NON_FINITE[kind] if value is None else value


def last_steps(sql: Sql, trial_ids: Collection[int]) -> dict[int, int]:
    """The step of each trial's last report, by its id; 0 for one that has none."""
    rows = sql.rows(
        "SELECT trial_id, max(step) FROM trial_intermediate_values "
        f"WHERE trial_id IN ({id_list(trial_ids)}) GROUP BY trial_id"
    )
    return dict.fromkeys(trial_ids, 0) | dict(map(tuple, rows))


def numbers_in(sql: Sql, study_id: int, *states: TrialState) -> list[int]:
    names = ",".join(f"'{state.name}'" for state in states)
    query = f"SELECT number FROM trials WHERE study_id = ? AND state IN ({names})"
    return [number for (number,) in sql.rows(query, study_id)]


def first_number_since(sql: Sql, study_id: int, moment: str) -> int:
    """The number from which on every trial began after this moment."""
    query = "SELECT max(number) FROM trials WHERE study_id = ? AND datetime_start < ?"
    return 0 if (last := sql.value(query, study_id, moment)) is None else int(last) + 1


def have_reported(sql: Sql, study_id: int) -> bool:
    """Whether any unfinished trial has begun a curve."""
    among = f"trial_id IN ({_UNFINISHED})"
    query = f"SELECT 1 FROM trial_intermediate_values WHERE {among} UNION ALL "
    query += f"SELECT 1 FROM trial_system_attributes WHERE {among} AND key LIKE ? LIMIT 1"
    return bool(sql.value(query, study_id, study_id, f"{keys.CURVE}%"))


def distributions(sql: Sql, study_id: int) -> Sequence[tuple[str, str]]:
    """Each parameter's name with each distribution, as JSON, that it was drawn from."""
    query = f"SELECT DISTINCT param_name, distribution_json FROM trial_params WHERE {IN_STUDY}"
    return sql.rows(query, study_id)


def indexes_tried(sql: Sql, study_id: int, name: str, distribution: str) -> list[int]:
    query = "SELECT DISTINCT param_value FROM trial_params WHERE param_name = ? AND "
    rows = sql.rows(f"{query} distribution_json = ? AND {IN_STUDY}", name, distribution, study_id)
    return [int(index) for (index,) in rows]


def system_attr(sql: Sql, study_id: int, key: str) -> dict[int, Any]:
    """By the id of each trial that has it."""
    query = f"SELECT trial_id, value_json FROM trial_system_attributes WHERE key = ? AND {IN_STUDY}"
    return {trial_id: json.loads(text) for trial_id, text in sql.rows(query, key, study_id)}


def queued_points(sql: Sql, study_id: int) -> list[tuple[int, Any]]:
    """The number and the fixed parameters of each trial that was enqueued."""
    query = "SELECT number, value_json FROM trial_system_attributes JOIN trials USING (trial_id)"
    rows = sql.rows(f"{query} WHERE key = ? AND study_id = ?", keys.FIXED_PARAMS, study_id)
    return [(number, json.loads(text)) for number, text in rows]


def _time(stored: datetime | str | None) -> datetime | None:
    return datetime.fromisoformat(stored) if isinstance(stored, str) else stored
