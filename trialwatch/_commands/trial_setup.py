"""Finds what trained a stored trial: its launch, the folder of its code, and its study file.

The project may have been moved or edited since, and the study's folder may have been handed on.
Its reader may be another user, to whom the project and some of the study's files are closed.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from trialwatch._commands.shell import short_path
from trialwatch._config.study_file import StudyFile, StudyLocation, is_stored
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._storage import reads
from trialwatch._storage.records import CodeRecord, LaunchRecord, StoredStudy, StoredTrial
from trialwatch._study.code.fingerprint import OBJECTIVE, fingerprint
from trialwatch._study.kept import kept_record, study_file_of_launch
from trialwatch._study.locate import load
from trialwatch._study.results import Results


def launch_of(results: Results, trial: StoredTrial) -> LaunchRecord:
    """The launch that trained a trial. Empty, if trialwatch has launched none."""
    launches = _search_of(results).launches
    if not launches:
        return {}
    # A launch that joined while the trial ran did not train it, unless the trial was resumed.
    was_resumed = trial.system_attrs.get(keys.LEASE, {}).get("attempt", 1) > 1
    moment = trial.ended if was_resumed else trial.started
    if moment is None:
        return launches[-1]
    earlier = [launch for launch in launches if launch["started"] <= str(moment)]
    return earlier[-1] if earlier else launches[0]


def folder_of_code(results: Results, trial: StoredTrial) -> Path:
    """Where a trial's program is to run: in the study file's folder, or else in the kept copy."""
    if isinstance(results.study, StudyFile):
        return Path(os.path.abspath(results.study.folder))
    launch = launch_of(results, trial)
    folders = _folders_of_the_project(results, launch)
    record: CodeRecord | None = _search_of(results).user_attrs.get(keys.CODE)
    kept = kept_file_of(results, launch)
    names = list(record["digests"]) if record else []  # for a program, those of its files
    for folder in folders:
        if any(os.path.exists(folder / name) for name in names or ["."]):
            return folder
    return kept.parent if kept else folders[0]


def kept_file_of(results: Results, launch: LaunchRecord) -> Path | None:
    """The copy of a launch's study file, beside its code, if the study's folder has one."""
    stored = _search_of(results)
    if launch not in stored.launches:
        return None
    return study_file_of_launch(stored, stored.launches.index(launch), results.study.output)


def load_if_possible(file: str | Path, overrides: Sequence[str] = ()) -> StudyFile | None:
    """A study file. None if it is gone, is closed to this user, or needs other overrides."""
    try:
        return load(file, overrides)
    except (InputError, OSError):
        return None


def value_of_stored_key(key: str) -> Any:
    """The value that a key of a launch's `words` names. Storing has turned each key into text."""
    with suppress(ValueError):
        value = json.loads(key)
        if not isinstance(value, (list, dict, str)):  # those were text in the study file too
            return value
    return key


def words_with_a_file(
    results: Results, words: Sequence[str], trial: StoredTrial | None = None
) -> list[str] | None:
    """The words that name a study by a study file, where `words` may name a folder or a database.

    That is the project's own file if it still has the code that trained the trial, or with no trial
    the study. Otherwise it is the copy that the study's folder keeps. None if there is neither.
    """
    if words and not is_stored(Path(words[0])):
        return list(map(str, words))
    launches = _search_of(results).launches
    if not launches:
        return None
    launch = launch_of(results, trial) if trial else launches[-1]
    kept = kept_file_of(results, launch)
    own = _own_study_file(results, launch, kept)
    if own and not (kept and edited_code(results, trial, own[1])):
        return _pointing_at(results.study, own[0])
    return _pointing_at(results.study, kept) if kept else None


def edited_code(results: Results, trial: StoredTrial | None, study: StudyFile) -> list[str]:
    """A sentence for each part of a study's code that is not as it was for a trial.

    An edit that the user has passed with `changed=same` does not count.
    """
    stored = _search_of(results)
    record: CodeRecord | None = stored.user_attrs.get(keys.CODE)
    if record is None:
        return []
    if trial is not None:
        rerun = trial.system_attrs.get(keys.RERUN)
        version = trial.system_attrs.get(keys.CODE, 0)
        if rerun and "code" in rerun:
            return ["the rerun had other code than the search"]
        if not rerun and version != record["version"]:
            kept = kept_file_of(results, launch_of(results, trial))
            is_its_own_copy = kept is not None and kept.parent == study.folder
            return [] if is_its_own_copy else ["the code or a constant has changed"]
    try:
        digests = fingerprint(study).digests
    except OSError:  # the code is closed to this user
        return []
    of_the_copy = kept_record(stored)["digests"]  # which may differ by a masked secret
    return [
        f"{name} has changed"
        for name, digest in digests.items()
        if name != OBJECTIVE
        and digest not in (record["digests"].get(name, digest), *of_the_copy.get(name, ()))
    ]


def _search_of(results: Results) -> StoredStudy:
    """The stored study itself, or for one of reruns the search's, which has the launches."""
    stored = results.stored
    if stored.launches or not stored.name.endswith(keys.RERUNS_SUFFIX):
        return stored
    name = stored.name.removesuffix(keys.RERUNS_SUFFIX)
    return results.database.read(lambda sql: reads.find_study(sql, name)) or stored


def _folders_of_the_project(results: Results, launch: LaunchRecord) -> list[Path]:
    """Where a launch's study file may be: where it would be if moved with the study, or was."""
    old_folder = Path(launch.get("folder", "."))
    old_output = Path(launch["settings"]["output"])
    folders = []
    if old_output.is_relative_to(old_folder):
        within = old_output.relative_to(old_folder).parts
        output = results.study.output.parts
        n_above = len(output) - len(within)
        if output[n_above:] == within:
            folders.append(Path(*output[:n_above]))
    return [*folders, Path(os.path.abspath(old_folder))]


def _own_study_file(
    results: Results, launch: LaunchRecord, kept: Path | None
) -> tuple[Path, StudyFile] | None:
    """The project's study file, which has the name of its kept copy or that of the study."""
    study_name = launch["settings"]["name"]
    names = (
        [kept.name] if kept else [f"{study_name}.{suffix}" for suffix in ("yaml", "yml", "json")]
    )
    for folder, name in product(_folders_of_the_project(results, launch), names):
        if study := load_if_possible(folder / name):
            return folder / name, study
    return None


def _pointing_at(stored: StudyLocation, file: Path) -> list[str] | None:
    """A study file's path, with those overrides that it needs to name this stored study."""
    words = [short_path(file, Path.cwd())]
    wanted = {"name": stored.name, "output": stored.output, "storage": stored.location}
    for key, value in wanted.items():
        study = load_if_possible(file, words[1:])
        if study is None:
            return None
        found = {"name": study.name, "output": study.output, "storage": study.location}
        if found[key] != value:
            words.append(f"{key}={value}")
    return words
