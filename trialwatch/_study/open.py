"""Creates the study or joins it, in one transaction, and puts the launch on record."""

import json
import os
import platform
import secrets
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from optuna.trial import TrialState

from trialwatch._config.definition import Definition
from trialwatch._config.study_file import StudyFile
from trialwatch._ranking import Ranking
from trialwatch._scheduling.scheduler import Plan, Scheduler
from trialwatch._scheduling.search import Search
from trialwatch._storage import keys, reads, schema, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.records import StoredStudy
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study.compatibility import Compatibility
from trialwatch._version import __version__


def check_stored(study: StudyFile, definition: Definition, database: Database) -> list[str]:
    """Refuse a study that the stored one does not allow, and return warnings. Writes nothing."""

    def check(sql: Sql) -> list[str]:
        stored = reads.find_study(sql, study.name)
        return Compatibility(sql, study, stored, definition).warnings if stored else []

    for key, path in (
        ("output", study.trials_folder),
        ("storage", database.file and database.file.parent),
    ):
        nearest = path and next(folder for folder in (path, *path.parents) if folder.exists())
        if nearest and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            study.document.refuse((key,), f"{nearest} is not a folder that can be written to.")
    return database.read(check) if schema.exists(database) else []


def open_study(
    study: StudyFile, definition: Definition, database: Database
) -> tuple[Plan, list[str]]:
    warnings = check_stored(study, definition, database)
    if warning := schema.ensure(database):
        warnings.append(warning)
    record, drawn_seed = _launch_record(study, definition), secrets.randbits(31)
    directions = [word.upper() for word in study.settings.direction]

    def transaction(sql: Sql) -> Plan:
        stored = writes.open_study(sql, study.name, directions)
        study_id = stored.id
        Compatibility(sql, study, stored, definition).apply()
        seed = study.settings.seed
        seed = stored.user_attrs.get(keys.SEED, drawn_seed) if seed is None else seed
        attrs = {keys.FORMAT: keys.FORMAT_VERSION, keys.SEED: seed}
        writes.set_study_attrs(
            sql, study_id, "user", attrs | {f"{keys.LAUNCH}{len(stored.launches)}": record}
        )
        if definition.metrics or (stored.metrics and stored.launches):
            names = definition.metrics or None
            writes.set_study_attrs(sql, study_id, "system", {keys.METRIC_NAMES: names})
        _enqueue(sql, study_id, definition.queue)
        failed = frozenset(reads.numbers_in(sql, study_id, TrialState.FAIL))
        plan = new_plan(Search, study, reads.read_study(sql, study_id), study.trials_folder)
        return replace(plan, failed_before=failed)

    return make_folders(database.write(transaction)), warnings


def new_plan(
    scheduler: type[Scheduler], study: StudyFile, stored: StoredStudy, folder: Path
) -> Plan:
    return Plan(
        scheduler,
        stored.id,
        stored.name,
        stored.user_attrs.get(keys.SEED, 0),
        study.settings.trials,
        folder,
        tuple(stored.metrics or ["value"]),
        Ranking.of(stored.directions),
        study.settings.keep_best,
    )


def make_folders(plan: Plan) -> Plan:
    for folder in (plan.folder, plan.artifacts):
        folder.mkdir(parents=True, exist_ok=True)
    return plan


def _enqueue(sql: Sql, study_id: int, queue: list[dict[str, Any]]) -> None:
    queued = reads.system_attr(sql, study_id, keys.FIXED_PARAMS).values()
    known = {json.dumps(params, sort_keys=True) for params in queued}
    for params in queue:
        if (text := json.dumps(params, sort_keys=True)) not in known:
            known.add(text)
            trial_id = writes.insert_trial(sql, study_id, TrialState.WAITING)
            writes.apply(sql, trial_id, Changes(hidden={keys.FIXED_PARAMS: to_json(params)}))


def _launch_record(study: StudyFile, definition: Definition) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "trialwatch": __version__}
    for package in ("optuna", "torch", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    record = {
        "started": writes.now(),
        "host": socket.gethostname(),
        "settings": {k: v for k, v in study.as_understood().items() if k != "space"},
        "space": definition.space,
        "source": definition.source,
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
