"""Writes to Optuna's tables. Each function runs inside the caller's transaction."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.secrets import without_secrets
from trialwatch._storage import reads
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredStudy

LONGEST_KEY, LAST_STEP = 512, 2**31 - 1  # PostgreSQL's columns; SQLite would take more
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_UPDATE_JSON = "DO UPDATE SET value_json = excluded.value_json"


@dataclass
class Changes:
    """What is to be written of one trial. None deletes."""

    drawn: dict[str, tuple[float, str] | None] = field(default_factory=dict)
    reports: dict[int, float | None] = field(default_factory=dict)
    user_attrs: dict[str, str | None] = field(default_factory=dict)  # as JSON
    system_attrs: dict[str, str | None] = field(default_factory=dict)
    values: Sequence[float] = ()

    def __bool__(self) -> bool:
        return bool(
            self.drawn or self.reports or self.user_attrs or self.system_attrs or self.values
        )


def plain(value: Any) -> Any:
    """For `json`: NumPy's and torch's values as Python's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be stored as an attribute.")


to_json = json.JSONEncoder(default=plain).encode


def checked_key(key: str) -> str:
    if not isinstance(key, str) or len(key) > LONGEST_KEY or _UNSTORABLE.search(key):
        raise ValueError(
            f"{str(key)[:40]!r} cannot be a key: use text of at most {LONGEST_KEY} characters, "
            "which UTF-8 can carry, with no NUL."
        )
    return without_secrets(key)


def checked_step(step: int, postgres: bool) -> int:
    if step > (last := LAST_STEP if postgres else 2**63 - 1):
        raise ValueError(f"This database stores steps up to {last:,}, not {step:,}. Count fewer.")
    return step


def timestamp(moment: datetime | None) -> str | None:
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S.%f") if moment else None


def now() -> str | None:
    return timestamp(datetime.now(UTC))


def lock_study(sql: Sql, study_id: int) -> None:
    """Wait for whoever else is creating or claiming trials. SQLite's transaction already has."""
    if sql.postgres:
        sql.rows("SELECT 1 FROM studies WHERE study_id = ? FOR UPDATE", study_id)


def insert_study(sql: Sql, name: str, directions: Sequence[str]) -> int | None:
    """The new study's id, or None if the name is taken."""
    insert = "INSERT INTO studies (study_name) VALUES (?) ON CONFLICT DO NOTHING"
    study_id = sql.new_id(insert, "study_id", name)
    if study_id is not None:
        rows = [(study_id, index, direction) for index, direction in enumerate(directions)]
        sql.insert("study_directions (study_id, objective, direction)", rows)
    return study_id


def open_study(sql: Sql, name: str, directions: Sequence[str]) -> StoredStudy:
    """The study, created if need be, and locked."""
    while True:
        if study_id := insert_study(sql, name, directions) or reads.study_id(sql, name):
            lock_study(sql, study_id)
            stored = reads.read_study(sql, study_id)
            if stored.name == name:  # else another launch set it aside while we waited
                return stored


def rename_study(sql: Sql, study_id: int, name: str) -> None:
    sql.run("UPDATE studies SET study_name = ? WHERE study_id = ?", name, study_id)


def set_study_attrs(sql: Sql, study_id: int, kind: str, attrs: Mapping[str, Any]) -> None:
    sql.insert(
        f"study_{kind}_attributes (study_id, key, value_json)",
        [(study_id, key, to_json(value)) for key, value in attrs.items()],
        f"ON CONFLICT (study_id, key) {_UPDATE_JSON}",
    )


def delete_study(sql: Sql, study_id: int) -> None:
    for part in ("params", "values", "intermediate_values", "heartbeats"):
        sql.run(f"DELETE FROM trial_{part} WHERE {reads.IN_STUDY}", study_id)
    for kind in ("user", "system"):
        sql.run(f"DELETE FROM trial_{kind}_attributes WHERE {reads.IN_STUDY}", study_id)
        sql.run(f"DELETE FROM study_{kind}_attributes WHERE study_id = ?", study_id)
    for table in ("trials", "study_directions", "studies"):
        sql.run(f"DELETE FROM {table} WHERE study_id = ?", study_id)


def insert_trial(
    sql: Sql,
    study_id: int,
    state: TrialState,
    started: str | None = None,
    ended: str | None = None,
    number: int | None = None,
) -> int:
    """The study must be locked."""
    if number is None:
        number = sql.value("SELECT count(*) FROM trials WHERE study_id = ?", study_id)
    trial_id = sql.new_id(
        "INSERT INTO trials (study_id, number, state, datetime_start, datetime_complete) "
        "VALUES (?, ?, ?, ?, ?)",
        "trial_id",
        *(study_id, number, state.name, started, ended),
    )
    assert trial_id is not None
    return trial_id


def move(sql: Sql, trial_id: int, old: TrialState, new: TrialState) -> bool:
    """Change a trial's state if it is still `old`, and hold its row until the commit."""
    started = "datetime_start = coalesce(datetime_start, ?)"
    time = started if new == TrialState.RUNNING else "datetime_complete = ?"
    moment = None if new == TrialState.WAITING else now()
    update = f"UPDATE trials SET state = ?, {time} WHERE trial_id = ? AND state = ?"
    return sql.run(update, new.name, moment, trial_id, old.name) == 1


def add_note(sql: Sql, study_id: int, trial_id: int, text: str) -> None:
    """The trial's note in the dashboard, unless someone has written one."""
    version, body = (key.format(trial_id) for key in keys.NOTE)
    query = "SELECT 1 FROM study_system_attributes WHERE study_id = ? AND key = ?"
    if not sql.value(query, study_id, version):
        set_study_attrs(sql, study_id, "system", {version: 1, body: text})


def move_choices(
    sql: Sql, study_id: int, name: str, old: str, new: str, moves: Mapping[int, int]
) -> None:
    """Give a parameter's rows a new distribution, and each stored index its new place."""
    cases = " ".join(f"WHEN {before} THEN {after}" for before, after in moves.items())
    sql.run(
        f"UPDATE trial_params SET distribution_json = ?, param_value = CASE param_value "
        f"{cases} END WHERE param_name = ? AND distribution_json = ? AND {reads.IN_STUDY}",
        *(new, name, old, study_id),
    )


def apply(sql: Sql, trial_id: int, changes: Changes) -> None:
    sql.insert(
        "trial_params (trial_id, param_name, param_value, distribution_json)",
        [(trial_id, name, *drawn) for name, drawn in changes.drawn.items() if drawn],
        "ON CONFLICT (trial_id, param_name) DO UPDATE "
        "SET param_value = excluded.param_value, distribution_json = excluded.distribution_json",
    )
    sql.insert(
        "trial_values (trial_id, objective, value, value_type)",
        [(trial_id, index, *_typed(value, "FINITE")) for index, value in enumerate(changes.values)],
        "ON CONFLICT (trial_id, objective) DO UPDATE "
        "SET value = excluded.value, value_type = excluded.value_type",
    )
    sql.insert(
        "trial_intermediate_values (trial_id, step, intermediate_value, intermediate_value_type)",
        [
            (trial_id, step, *_typed(value, "NAN"))
            for step, value in changes.reports.items()
            if value is not None
        ],
        "ON CONFLICT (trial_id, step) DO UPDATE SET "
        "intermediate_value = excluded.intermediate_value, "
        "intermediate_value_type = excluded.intermediate_value_type",
    )
    _delete(sql, "trial_params", "param_name", trial_id, changes.drawn)
    _delete(sql, "trial_intermediate_values", "step", trial_id, changes.reports)
    for kind, attrs in (("user", changes.user_attrs), ("system", changes.system_attrs)):
        sql.insert(
            f"trial_{kind}_attributes (trial_id, key, value_json)",
            [(trial_id, key, text) for key, text in attrs.items() if text is not None],
            f"ON CONFLICT (trial_id, key) {_UPDATE_JSON}",
        )
        _delete(sql, f"trial_{kind}_attributes", "key", trial_id, attrs)


def _delete(sql: Sql, table: str, column: str, trial_id: int, entries: Mapping[Any, Any]) -> None:
    for key in [key for key, value in entries.items() if value is None]:
        sql.run(f"DELETE FROM {table} WHERE trial_id = ? AND {column} = ?", trial_id, key)


def _typed(value: float, nan_type: str) -> tuple[float | None, str]:
    if math.isnan(value):
        return (None if nan_type == "NAN" else value), nan_type
    if math.isinf(value):
        return None, "INF_POS" if value > 0 else "INF_NEG"
    return float(value), "FINITE"
