"""`trialwatch.search` and `trialwatch.load`: what the commands do, from Python."""

import os
import signal
from collections.abc import Mapping
from typing import Any

import optuna

from trialwatch._commands.terminal import progress_view
from trialwatch._config import imports
from trialwatch._core.errors import SearchError
from trialwatch._launch.launch import launch
from trialwatch._storage.database import Database
from trialwatch._storage.storage import Storage
from trialwatch._study import locate
from trialwatch._study.results import Results


def search(study: str | os.PathLike[str] | Mapping[str, Any], **overrides: Any) -> optuna.Study:
    """Run a study to its total, or go on with it. `study` is a file's path, or its keys.

    Raises `InputError` for bad input, and `SearchError` if failures stop the search.
    """
    imports.stop_if_importing()
    loaded = locate.load(study, overrides)
    result = launch(loaded, progress_view(loaded))
    if result.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if result.signal is not None:
        signal.raise_signal(result.signal)  # now that the trials are safe, as the caller set it
        raise SystemExit(128 + result.signal)
    if result.error is not None:
        raise SearchError(result.error)
    return optuna.load_study(study_name=loaded.name, storage=Storage(Database(loaded.location)))


def load(path: str | os.PathLike[str], **overrides: Any) -> optuna.Study:
    """The study of a folder, a database or a study file. `name` chooses among several."""
    results = Results(locate.locate(path, overrides))
    results.database.close()
    storage = Storage(Database(results.study.location))
    return optuna.load_study(study_name=results.stored.name, storage=storage)
