"""Reads the earlier studies that `warm_start` names. Nothing in them is changed."""

from contextlib import closing
from pathlib import Path

from optuna.trial import TrialState

from trialwatch._config import study_file
from trialwatch._config.study_file import StudyFile
from trialwatch._errors import DatabaseError, InputError
from trialwatch._ranking import Ranking
from trialwatch._storage import reads, schema
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.mirror import freeze
from trialwatch._text import thinned
from trialwatch.pruning._forecast.circumstances import Earlier

MOST_BEST, MOST_OTHERS = 40, 60


def earlier_studies(study: StudyFile) -> tuple[Earlier, ...]:
    found = []
    for position, written in enumerate(study.settings.warm_start):
        try:
            found.append(_read(study.source_path(written), study))
        except (InputError, DatabaseError) as error:
            study.document.refuse(("warm_start", position), str(error))
    return tuple(found)


def _read(path: Path, study: StudyFile) -> Earlier:
    location: Path | str = path / "study.db" if path.is_dir() else path
    name = None
    if path.suffix.lower() in (".yaml", ".yml", ".json") and not path.is_dir():
        other = study_file.load(path)
        location, name = other.location, other.name

    def read(sql: Sql) -> Earlier:
        names = [name] if name else reads.search_names(sql)
        if len(names) > 1:
            raise InputError(f"{path} holds {', '.join(names)}. Name the study file of one.")
        if not names or (stored := reads.find_study(sql, names[0])) is None:
            raise InputError(missing)
        if stored.name == study.name and str(location) in _spellings(study.location):
            raise InputError("that is this study. Give the new one another `name`.")
        stored.check_format()
        ranking = Ranking.of(stored.directions)
        trials = reads.TrialFeed(stored.id, reports=()).read(sql)
        if not (best := ranking.best_first(trials)[:MOST_BEST]):
            raise InputError(f"{path} has no complete and feasible trial to learn from.")
        tried = [t for t in trials if t.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        chosen = list({t.number: t for t in (*best, *thinned(tried, MOST_OTHERS))}.values())
        if study.space.searched and not study.space.searched.keys() & best[0].drawn.keys():
            raise InputError(f"{path} has none of this study's parameters.")
        reads.read_reports(sql, chosen)
        return Earlier(ranking, list(map(freeze, chosen)))

    missing = f"there is no study at {path}. Name the folder or the file of one that has run."
    with closing(Database(location)) as database:
        if not schema.exists(database):
            raise InputError(missing)
        return database.read(read)


def _spellings(location: Path | str) -> set[str]:
    return {str(location), str(location.resolve() if isinstance(location, Path) else location)}
