"""Finds a study from its file, its folder or its database."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from optuna.trial import TrialState

from trialwatch._config import study_file
from trialwatch._config.document import Document
from trialwatch._config.study_file import StudyFile, StudyLocation, is_stored, read_location
from trialwatch._core import keys
from trialwatch._core.errors import DatabaseError, InputError
from trialwatch._core.ranking import Ranking, is_excluded
from trialwatch._core.text import did_you_mean, thinned
from trialwatch._storage import reads
from trialwatch._storage.cache import freeze
from trialwatch._storage.database import Database, Sql, has_schema
from trialwatch._storage.records import StoredStudy
from trialwatch.pruning._context import EarlierStudy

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
        if has_schema(database) and database.read(lambda sql: _is_apart(sql, study.name)):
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
) -> StudyLocation:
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
        if not has_schema(database):
            elsewhere = " If its database is elsewhere, add storage=…." * (path / "trials").is_dir()
            raise InputError(f"There is no study in {written}.{elsewhere}")
        stored = database.read(lambda sql: _chosen(sql, given.get("name", name), database.name))
    output = given.get("output") or (path if path.is_dir() else _output_of(stored, location))
    return StudyLocation(stored.name, Path(os.path.abspath(output)), location)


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


# Reads the earlier studies that `warm_start` names. Nothing in them is changed.

MOST_BEST, MOST_OTHERS = 40, 60


def earlier_studies(study: StudyFile) -> tuple[EarlierStudy, ...]:
    found = []
    for position, written in enumerate(study.settings.warm_start):
        try:
            found.append(_read(study.source_path(written), study))
        except (InputError, DatabaseError) as error:
            said = str(error).replace("Choose with name=…", "Name the study file of one")
            study.document.refuse(("warm_start", position), said)
    return tuple(found)


def study_set_aside(sql: Sql, stored: StoredStudy, study: StudyFile) -> tuple[EarlierStudy, ...]:
    """The study that made way for this one, if it is still there and has something to teach."""
    name = stored.user_attrs.get(keys.WARM_FROM)
    if name and (earlier := reads.find_study(sql, name)):
        with suppress(InputError):
            return (_learnt_from(sql, earlier, study, name),)
    return ()


def _read(path: Path, study: StudyFile) -> EarlierStudy:
    missing = f"there is no study at {path}. Name the folder or the file of one that has run."
    if not path.exists() and not is_set_aside(path):
        raise InputError(missing)
    if (
        path.is_file()
        and path.suffix.lower() not in (".yaml", ".yml", ".json")
        and not is_stored(path)
    ):
        raise InputError(f"{path} is not a database, a folder or a study file.")
    location, name = (place := locate(path)).location, place.name

    def read(sql: Sql) -> EarlierStudy:
        if (stored := reads.find_study(sql, name)) is None:
            raise InputError(missing)
        if stored.name == study.name and str(location) in _spellings(study.location):
            raise InputError("that is this study. Give the new one another `name`.")
        return _learnt_from(sql, stored, study, str(path))

    with closing(Database(location)) as database:
        if not has_schema(database):
            raise InputError(missing)
        return database.read(read)


def _learnt_from(sql: Sql, stored: StoredStudy, study: StudyFile, where: str) -> EarlierStudy:
    stored.check_format()
    ranking = Ranking.of(stored.directions)
    trials = reads.TrialFeed(stored.id, reports=()).read(sql)
    trials = [trial for trial in trials if not is_excluded(trial)]
    if not (best := ranking.best_first(trials)[:MOST_BEST]):
        raise InputError(f"{where} has no complete and feasible trial to learn from.")
    tried = [t for t in trials if t.state in (TrialState.COMPLETE, TrialState.PRUNED)]
    chosen = list({t.number: t for t in (*best, *thinned(tried, MOST_OTHERS))}.values())
    if study.space.searched and not study.space.searched.keys() & best[0].drawn.keys():
        raise InputError(f"{where} has none of this study's parameters.")
    reads.read_reports(sql, chosen)
    return EarlierStudy(ranking, list(map(freeze, chosen)))


def _spellings(location: Path | str) -> set[str]:
    return {str(location), str(location.resolve() if isinstance(location, Path) else location)}
