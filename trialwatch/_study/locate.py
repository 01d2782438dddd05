"""Finds a study from its file, its folder or its database."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialwatch._config import study_file
from trialwatch._config.document import Document
from trialwatch._config.study_file import Place, StudyFile, read_location
from trialwatch._core import keys
from trialwatch._core.errors import DatabaseError, InputError
from trialwatch._core.text import did_you_mean
from trialwatch._storage import database_schema as schema
from trialwatch._storage import reads
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.records import StoredStudy

_WHERE = ("name", "storage", "output")


def load(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> StudyFile:
    """A study file. Its `name` may be that of reruns, or of a study that was set aside."""
    study = study_file.load(source, overrides)
    family = _family_name(study.name)
    if family == study.name or study.settings.output is not None:
        return study
    output = study.folder / "runs" / family
    location = study.location if study.settings.storage else output / "study.db"
    if not output.is_dir() or (not study.settings.storage and Path(study.location).exists()):
        return study
    with suppress(DatabaseError), closing(Database(location)) as database:
        if schema.exists(database) and database.read(lambda sql: _is_apart(sql, study.name)):
            return replace(study, output=output, location=location)
    return study


def is_set_aside(path: Path) -> bool:
    """Whether it may be such a name as `runs/digits.1`, whose trials are in `runs/digits`."""
    family = _family_name(path.name)
    return family != path.name and not path.exists() and path.with_name(family).is_dir()


def _family_name(name: str) -> str:
    return re.sub(rf"(?<=.)(\.\d+)?({re.escape(keys.RERUNS_SUFFIX)})?$", "", name)


def _is_apart(sql: Sql, name: str) -> bool:
    return reads.study_id(sql, name) is not None and name not in reads.search_names(sql)


def locate(
    written: str | os.PathLike[str], overrides: Sequence[str] | Mapping[str, Any] = ()
) -> Place:
    path, name = Path(written), None
    if is_set_aside(path):
        path, name = path.with_name(_family_name(path.name)), path.name
        written = path
    if not study_file.is_stored(path):
        return load(path, overrides)
    pairs = (
        overrides.items()
        if isinstance(overrides, Mapping)
        else (w.partition("=")[::2] for w in overrides)
    )
    given = {key: str(value) for key, value in pairs}
    for key in given.keys() - set(_WHERE):
        raise InputError(
            f"{key}: with no study file, only name=, storage= and output= can be given."
        )
    storage = given.get("storage") or os.fspath(path / "study.db" if path.is_dir() else written)
    location = read_location(storage, Path.cwd(), Document({}, "")) or path
    with closing(Database(location)) as database:
        if not schema.exists(database):
            elsewhere = " If its database is elsewhere, add storage=…." * (path / "trials").is_dir()
            raise InputError(f"There is no study in {written}.{elsewhere}")
        stored = database.read(lambda sql: _chosen(sql, given.get("name", name), database.name))
    output = given.get("output") or (path if path.is_dir() else _output_of(stored, location))
    return Place(stored.name, Path(os.path.abspath(output)), location)


def _chosen(sql: Sql, name: str | None, where: str) -> StoredStudy:
    if not (names := reads.search_names(sql)):
        raise InputError(f"There is no study in {where}.")
    if name is None and len(names) > 1:
        raise InputError(f"{where} holds several studies: {', '.join(names)}. Choose with name=….")
    if (stored := reads.find_study(sql, name or names[0])) is None:
        hint = did_you_mean(name, reads.study_names(sql))
        raise InputError(f"There is no study '{name}' in {where}. {hint}")
    return stored


def _output_of(stored: StoredStudy, location: Path | str) -> Path:
    """A project that was moved or copied has its folder near its database."""
    output, storage = stored.settings.get("output"), stored.settings.get("storage")
    if output and storage != f"{output}/study.db":
        parts = Path(output).parts[1:]
        above = list(location.parents)[:2] if isinstance(location, Path) else []
        near = (Path(folder, *parts[-n:]) for folder in above for n in (2, 1))
        if isinstance(location, Path) and not os.path.isabs(str(storage)):
            return next((path for path in near if (path / "trials").is_dir()), Path(output))
        return Path(output)
    return location.parent if isinstance(location, Path) else Path.cwd()
