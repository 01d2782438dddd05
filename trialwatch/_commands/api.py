"""`trialwatch.search` and `trialwatch.load`, which run and open a study from Python.

Each returns an ordinary `optuna.Study`.
"""

import os
import signal
from collections.abc import Mapping
from typing import Any, NoReturn

import optuna

from trialwatch._commands.run import choose_progress_view
from trialwatch._config import imports
from trialwatch._config.study_file import StudyLocation
from trialwatch._core.errors import SearchError
from trialwatch._launch.launch import launch
from trialwatch._storage.database import Database
from trialwatch._storage.storage import Storage
from trialwatch._study import locate
from trialwatch._study.results import Results


def search(study: str | os.PathLike[str] | Mapping[str, Any], **overrides: Any) -> optuna.Study:
    """Run a study to its end, or go on with it, as `trialwatch study.yaml` does.

    `study` is the path of a study file, or a mapping with the same keys. `overrides` replace some
    of those keys. Raises `InputError` for bad input, and `SearchError` if failures stop the search.
    """
    imports.stop_if_importing()
    study_file = locate.load(study, overrides)
    result = launch(study_file, choose_progress_view(study_file))
    if result.signal is not None:
        _pass_on(result.signal)
    if result.error is not None:
        raise SearchError(result.error)
    return _as_optuna_study(study_file)


def load(path: str | os.PathLike[str], **overrides: Any) -> optuna.Study:
    """Open a stored study, given its folder, its database or its study file.

    `name=` chooses among several studies. Raises `InputError` if there is no such study.
    """
    study = locate.locate(path, overrides)
    Results(study).database.close()  # refuses a study that is missing, or is in a newer format
    return _as_optuna_study(study)


def _pass_on(signal_number: int) -> NoReturn:
    """Give the caller the signal that the launch held back until its trials were safe."""
    if signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    signal.raise_signal(signal_number)
    raise SystemExit(128 + signal_number)  # the caller's handler has returned


def _as_optuna_study(study: StudyLocation) -> optuna.Study:
    return optuna.load_study(study_name=study.name, storage=Storage(Database(study.location)))
