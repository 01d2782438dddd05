"""Creates the study or joins it, in one transaction, and puts the launch on record."""

import json
import os
import platform
import secrets
import socket
import subprocess
from contextlib import suppress
from importlib import metadata
from typing import Any

from trialwatch import __version__
from trialwatch._config.study_file import StudyFile
from trialwatch._storage import keys, reads, schema, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study.compatibility import Edits
from trialwatch._worker.messages import Plan


def check_stored(study: StudyFile, findings: dict[str, Any], database: Database) -> list[str]:
    """Refuse a study that the stored one does not allow, and return warnings. Writes nothing."""

    def check(sql: Sql) -> list[str]:
        stored = reads.find_study(sql, study.name)
        return Edits(sql, study, stored, findings).warnings if stored else []

    for key, path in (
        ("output", study.trials_folder),
        ("storage", database.file and database.file.parent),
    ):
        nearest = path and next(folder for folder in (path, *path.parents) if folder.exists())
        if nearest and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            study.document.refuse((key,), f"{nearest} is not a folder that can be written to.")
    return database.read(check) if schema.exists(database) else []


def open_study(
    study: StudyFile, findings: dict[str, Any], database: Database
) -> tuple[Plan, list[str]]:
    warnings = check_stored(study, findings, database)
    if warning := schema.ensure(database):
        warnings.append(warning)
    record, drawn_seed = _launch_record(study, findings), secrets.randbits(31)
    directions = [word.upper() for word in study.settings.direction]

    def transaction(sql: Sql) -> Plan:
        writes.insert_study(sql, study.name, directions)
        study_id = sql.value("SELECT study_id FROM studies WHERE study_name = ?", study.name)
        writes.lock_study(sql, study_id)
        stored = reads.read_study(sql, study_id)
        Edits(sql, study, stored, findings).apply()
        seed = study.settings.seed
        seed = stored.attrs.get(keys.SEED, drawn_seed) if seed is None else seed
        attrs = {keys.FORMAT: keys.FORMAT_VERSION, keys.SEED: seed}
        writes.set_study_attrs(
            sql, study_id, "user", attrs | {f"{keys.LAUNCH}{len(stored.launches)}": record}
        )
        if findings["metrics"] or (stored.metrics and stored.launches):
            names = findings["metrics"] or None
            writes.set_study_attrs(sql, study_id, "system", {keys.METRIC_NAMES: names})
        _enqueue(sql, study_id, findings["queue"])
        failed = sql.rows(
            "SELECT number FROM trials WHERE study_id = ? AND state = 'FAIL'", study_id
        )
        numbers = frozenset(row[0] for row in failed)
        total, metrics = study.settings.trials, tuple(findings["metrics"] or ["value"])
        return Plan(study_id, study.name, seed, total, study.trials_folder, metrics, numbers)

    return make_folders(database.write(transaction)), warnings


def make_folders(plan: Plan) -> Plan:
    for folder in (plan.folder, plan.artifacts):
        folder.mkdir(parents=True, exist_ok=True)
    return plan


def _enqueue(sql: Sql, study_id: int, queue: list[dict[str, Any]]) -> None:
    rows = sql.rows(
        "SELECT value_json FROM trials JOIN trial_system_attributes USING (trial_id) "
        "WHERE study_id = ? AND key = ?",
        *(study_id, keys.FIXED_PARAMS),
    )
    known = {json.dumps(json.loads(row[0]), sort_keys=True) for row in rows}
    for params in queue:
        if (text := json.dumps(params, sort_keys=True)) not in known:
            known.add(text)
            trial_id = writes.insert_trial(sql, study_id, "WAITING")
            writes.apply(sql, trial_id, Changes(hidden={keys.FIXED_PARAMS: to_json(params)}))


def _launch_record(study: StudyFile, findings: dict[str, Any]) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "trialwatch": __version__}
    for package in ("optuna", "torch", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    record = {
        "started": writes.now(),
        "host": socket.gethostname(),
        "settings": {k: v for k, v in study.as_understood().items() if k != "space"},
        "space": findings["space"],
        "source": findings["source"],
        "versions": versions,
    }
    with suppress(OSError, subprocess.SubprocessError):
        record["git_commit"] = subprocess.run(
            ["git", "rev-parse", "HEAD"],
            cwd=study.folder,
            capture_output=True,
            text=True,
            check=True,
            timeout=10,
        ).stdout.strip()
    return record
