"""Reads the earlier studies that `warm_start` names. Nothing in them is changed."""

from contextlib import closing, suppress
from pathlib import Path

from optuna.trial import TrialState

from trialwatch._config.study_file import StudyFile, is_stored
from trialwatch._core import keys
from trialwatch._core.errors import DatabaseError, InputError
from trialwatch._core.ranking import Ranking, is_excluded
from trialwatch._core.text import thinned
from trialwatch._storage import database_schema as schema
from trialwatch._storage import reads
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.mirror import freeze
from trialwatch._storage.records import StoredStudy
from trialwatch._study.locate import is_set_aside, locate
from trialwatch.pruning._context import Earlier

MOST_BEST, MOST_OTHERS = 40, 60


def earlier_studies(study: StudyFile) -> tuple[Earlier, ...]:
    found = []
    for position, written in enumerate(study.settings.warm_start):
        try:
            found.append(_read(study.source_path(written), study))
        except (InputError, DatabaseError) as error:
            said = str(error).replace("Choose with name=…", "Name the study file of one")
            study.document.refuse(("warm_start", position), said)
    return tuple(found)


def study_set_aside(sql: Sql, stored: StoredStudy, study: StudyFile) -> tuple[Earlier, ...]:
    """The study that made way for this one, if it is still there and has something to teach."""
    name = stored.user_attrs.get(keys.WARM_FROM)
    if name and (earlier := reads.find_study(sql, name)):
        with suppress(InputError):
            return (_learnt_from(sql, earlier, study, name),)
    return ()


def _read(path: Path, study: StudyFile) -> Earlier:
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

    def read(sql: Sql) -> Earlier:
        if (stored := reads.find_study(sql, name)) is None:
            raise InputError(missing)
        if stored.name == study.name and str(location) in _spellings(study.location):
            raise InputError("that is this study. Give the new one another `name`.")
        return _learnt_from(sql, stored, study, str(path))

    with closing(Database(location)) as database:
        if not schema.exists(database):
            raise InputError(missing)
        return database.read(read)


def _learnt_from(sql: Sql, stored: StoredStudy, study: StudyFile, where: str) -> Earlier:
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
    return Earlier(ranking, list(map(freeze, chosen)))


def _spellings(location: Path | str) -> set[str]:
    return {str(location), str(location.resolve() if isinstance(location, Path) else location)}
