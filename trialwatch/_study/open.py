"""Creates the study or joins it, in one transaction, and puts the launch on record."""

import os
import platform
import secrets
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from optuna.trial import TrialState

from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._core.ranking import Ranking
from trialwatch._core.text import counted
from trialwatch._core.version import __version__
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.database import Database, Sql, ensure_schema, has_schema, is_for_one_host
from trialwatch._storage.records import StoredStudy
from trialwatch._study import changes
from trialwatch._study.changes import (
    CurrentSetup,
    free_study_name,
    refuse_while_running,
    set_study_aside,
)
from trialwatch._study.code.source_file import Edits
from trialwatch._study.compatibility import Compatibility, Incompatible
from trialwatch._study.locate import earlier_studies, study_set_aside
from trialwatch._study.scheduling import starting_points
from trialwatch._study.scheduling.scheduler import Plan, Scheduler
from trialwatch._study.scheduling.search import SearchScheduler


def check_stored(today: CurrentSetup, database: Database) -> list[str]:
    """Refuse a study that the stored one does not allow, and return warnings. Writes nothing."""
    study = today.study

    def check(sql: Sql) -> list[str]:
        stored = reads.find_study(sql, study.name)
        if stored is None:
            return _of_stray_folders(study)
        if _must_make_way(sql, stored, today):
            refuse_while_running(sql, stored)
            aside = free_study_name(sql, study)
            return [
                f"changed=fresh: the earlier trials become the study '{aside}'. "
                f"To see them, add name={aside} to any command."
            ]
        if stored.launches and not study.trials_folder.exists():
            return [
                f"{study.trials_folder} is missing, so earlier trials have no logs, histories or "
                "weights here. If it was moved, set `output`."
            ]
        return []

    check_places(study, database)
    return database.read(check) if has_schema(database) else _of_stray_folders(study)


def check_places(study: StudyFile, database: Database) -> None:
    """Refuse a folder that cannot be written to, and a SQLite file that another host is using."""
    for key, path in (
        ("output", study.trials_folder),
        ("storage", database.file and database.file.parent),
    ):
        nearest = path and next(folder for folder in (path, *path.parents) if folder.exists())
        if nearest and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            study.document.refuse((key,), f"{nearest} is not a folder that can be written to.")
    is_at_risk = is_for_one_host(database) and has_schema(database)
    if is_at_risk and (said := leases.clash_of_hosts(database.read(leases.live_in_any_study))):
        study.document.refuse(("storage",), said)


def _must_make_way(sql: Sql, stored: StoredStudy, today: CurrentSetup) -> bool:
    """Whether the stored study is to be set aside. A change that nobody has allowed is refused."""
    study, answer = today.study, today.study.settings.changed
    stored.check_format()
    found = changes.Differences(stored, today).all + changes.doubted_trials(sql, stored.id)
    if found and answer == "fresh" and reads.numbers_in(sql, stored.id, *TrialState):
        return True
    try:
        Compatibility(sql, study, stored, today.definition)
    except Incompatible:
        if answer == "fresh":
            return True
        raise
    if found and answer == "ask" and changes.has_results_to_keep_apart(sql, stored.id):
        changes.refuse(found, changes.what_fresh_does(study.name, free_study_name(sql, study)))
    return False


def refuse_edits(study: StudyFile, database: Database, plan: Plan) -> NoReturn:
    """Say why a launch has stopped: its code was edited while it ran."""
    edited = [f"{file.name} has changed" for file in Edits(plan.code).files()]
    edited = edited or ["its code was edited while it ran"]
    if plan.reruns:
        changes.refuse(edited, changes.FRESH_RERUNS)
    if not database.read(lambda sql: changes.has_results_to_keep_apart(sql, plan.study_id)):
        raise InputError(f"The launch has stopped, as {edited[0]}. Run the same command to go on.")
    edited += database.read(lambda sql: changes.doubted_trials(sql, plan.study_id))
    aside = database.read(lambda sql: free_study_name(sql, study))
    changes.refuse(edited, changes.what_fresh_does(study.name, aside))


def _of_stray_folders(study: StudyFile) -> list[str]:
    found = len(list(study.trials_folder.glob("[0-9]*-*")))
    said = (
        f"{study.trials_folder} holds {counted(found, 'folder')} of a study that is not in the "
        "database, so this is a new one. If the database was moved, put it back or set `storage`."
    )
    return [said] if found else []


def open_study(today: CurrentSetup, database: Database) -> tuple[Plan, list[str]]:
    """Create the study or join it. Return the launch's plan, and warnings."""
    study, definition = today.study, today.definition
    earlier = earlier_studies(study)
    warnings = definition.remarks + check_stored(today, database)
    if warning := ensure_schema(database):
        warnings.append(warning)
    record, drawn_seed = _launch_record(today), secrets.randbits(31)

    def transaction(sql: Sql) -> Plan:
        stored = _joined_or_replaced(sql, today)
        study_id = stored.id
        Compatibility(sql, study, stored, definition).apply()
        seed = study.settings.seed
        seed = stored.user_attrs.get(keys.SEED, drawn_seed) if seed is None else seed
        changed = changes.Differences(stored, today)
        if study.settings.changed == "same":
            changes.forget_doubts(sql, study_id)
        attrs = {
            keys.FORMAT: keys.FORMAT_VERSION,
            keys.SEED: seed,
            keys.CODE: changed.record(changed.version),
            f"{keys.LAUNCH}{len(stored.launches)}": record | {"same_code": not changed.of_code},
        }
        writes.set_study_attrs(sql, study_id, "user", attrs)
        if definition.metrics or (stored.metrics and stored.launches):
            names = definition.metrics or None
            writes.set_study_attrs(sql, study_id, "system", {keys.METRIC_NAMES: names})
        stored = reads.read_study(sql, study_id)
        plan = replace(
            new_plan(SearchScheduler, today, stored, study.trials_folder),
            failed_before=frozenset(reads.numbers_in(sql, study_id, TrialState.FAIL)),
            budget=study.settings.budget,
            reports_by_step=bool(study.settings.report_every),
            earlier=(*study_set_aside(sql, stored, study), *earlier),
            first_trial_since_change=first_trial_since_change(sql, stored),
            former_names=frozenset(n for launch in stored.launches[-2:-1] for n in launch["space"]),
            code_version=changed.version,
        )
        starting_points.enqueue(sql, plan, definition.queue)
        return plan

    return make_folders(database.write(transaction)), warnings


def _joined_or_replaced(sql: Sql, today: CurrentSetup) -> StoredStudy:
    """The stored study, locked; or a new one, where `changed: fresh` has set that aside."""
    study = today.study
    directions = [word.upper() for word in study.settings.direction]
    old = writes.open_study(sql, study.name, directions)
    if not _must_make_way(sql, old, today):
        return old
    aside = free_study_name(sql, study)
    set_study_aside(sql, old, aside)
    new = writes.open_study(sql, study.name, directions)
    if old.directions == directions:  # else its best trials may be today's worst
        writes.set_study_attrs(sql, new.id, "user", {keys.WARM_FROM: aside})
    return new


def new_plan(
    scheduler: type[Scheduler], today: CurrentSetup, stored: StoredStudy, folder: Path
) -> Plan:
    study = today.study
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
        code=today.code.files,
    )


def make_folders(plan: Plan) -> Plan:
    for folder in (plan.folder, plan.artifacts):
        folder.mkdir(parents=True, exist_ok=True)
    return plan


def first_trial_since_change(sql: Sql, stored: StoredStudy) -> int:
    """The number of the first trial since the space or the code last changed."""
    launches = stored.launches
    changed = [later for earlier, later in pairwise(launches) if not _trains_alike(earlier, later)]
    return reads.first_number_since(sql, stored.id, [launches[0], *changed][-1]["started"])


def _trains_alike(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    if "same_code" in later:
        same_ranges = earlier.get("ranges", later["ranges"]) == later["ranges"]
        same_code = later["same_code"] and same_ranges
    else:  # both are from an earlier release
        same_code = all(earlier.get(key) == later.get(key) for key in ("source", "code"))
    return bool(same_code and masked(earlier["space"]) == masked(later["space"]))


def _launch_record(today: CurrentSetup) -> dict[str, Any]:
    study, definition = today.study, today.definition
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
        "digest": today.digest,
        "ranges": today.code.ranges,
        "folder": str(study.folder),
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
