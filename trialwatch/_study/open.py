"""Creates the study or joins it, in one transaction, and puts the launch on record."""

import json
import math
import os
import platform
import secrets
import socket
import subprocess
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any

from optuna.trial import TrialState

from trialwatch._config import sources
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
from trialwatch._study.warm_start import earlier_studies
from trialwatch._text import count
from trialwatch._version import __version__


def check_stored(study: StudyFile, definition: Definition, database: Database) -> list[str]:
    """Refuse a study that the stored one does not allow, and return warnings. Writes nothing."""

    def check(sql: Sql) -> list[str]:
        stored = reads.find_study(sql, study.name)
        if stored is None:
            return _of_stray_folders(study)
        warnings = Compatibility(sql, study, stored, definition).warnings
        if stored.launches and not study.trials_folder.exists():
            warnings.append(
                f"{study.trials_folder} is missing, so earlier trials have no logs, histories or "
                "weights here. If it was moved, set `output`."
            )
        return warnings

    for key, path in (
        ("output", study.trials_folder),
        ("storage", database.file and database.file.parent),
    ):
        nearest = path and next(folder for folder in (path, *path.parents) if folder.exists())
        if nearest and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            study.document.refuse((key,), f"{nearest} is not a folder that can be written to.")
    return database.read(check) if schema.exists(database) else _of_stray_folders(study)


def _of_stray_folders(study: StudyFile) -> list[str]:
    found = len(list(study.trials_folder.glob("[0-9]*-*")))
    said = (
        f"{study.trials_folder} holds {count(found, 'folder')} of a study that is not in the "
        "database, so this is a new one. If the database was moved, put it back or set `storage`."
    )
    return [said] if found else []


def open_study(
    study: StudyFile, definition: Definition, database: Database
) -> tuple[Plan, list[str]]:
    warnings = definition.remarks + check_stored(study, definition, database)
    earlier = earlier_studies(study)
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
        stored = reads.read_study(sql, study_id)
        plan = replace(
            new_plan(Search, study, stored, study.trials_folder),
            failed_before=frozenset(reads.numbers_in(sql, study_id, TrialState.FAIL)),
            budget=study.settings.budget,
            earlier=earlier,
            since=first_of_today(sql, stored),
            former_names=frozenset(n for launch in stored.launches[-2:-1] for n in launch["space"]),
        )
        _enqueue(sql, plan, definition.queue)
        return plan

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


def first_of_today(sql: Sql, stored: StoredStudy) -> int:
    def meaning(launch: dict[str, Any]) -> tuple[Any, ...]:
        return (
            launch["space"],
            launch["source"],
            launch.get("code"),
            launch["settings"].get("objective"),
            launch["settings"].get("command"),
        )

    launches = stored.launches[::-1]
    alike = list(takewhile(lambda launch: meaning(launch) == meaning(launches[0]), launches))
    return reads.first_number_since(sql, stored.id, alike[-1]["started"])


def _enqueue(sql: Sql, plan: Plan, queue: list[dict[str, Any]]) -> None:
    """A point that failed is tried again, but only once until the code or the space changes."""
    tried = defaultdict(list)
    for number, params in reads.queued_points(sql, plan.study_id) if queue else ():
        tried[json.dumps(params, sort_keys=True)].append(number)
    spent = len(reads.numbers_in(sql, plan.study_id, *set(TrialState) - {TrialState.FAIL}))
    for text, params in {json.dumps(params, sort_keys=True): params for params in queue}.items():
        numbers = tried[text]
        again = plan.failed_before.issuperset(numbers) and spent < (plan.total or math.inf)
        if not numbers or (again and sum(number >= plan.since for number in numbers) < 2):
            trial_id = writes.insert_trial(sql, plan.study_id, TrialState.WAITING)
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
        "code": zlib.crc32(b"".join(sorted(sources.pack(study).files.values()))),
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
