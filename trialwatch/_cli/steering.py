"""The commands that change a stored study, and need none of its code."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trialwatch._config.study_file import Place, StudyFile
from trialwatch._errors import InputError
from trialwatch._study import steering
from trialwatch._study.cleaning import weights_in
from trialwatch._study.retention import keepers
from trialwatch._text import count, printable, size
from trialwatch._views.results import Results

KEEP_BEST = 3  # for a study that has stored none


def stop(study: Place, arguments: Namespace) -> int:
    return _change(Results(study), arguments, steering.stop)


def retry(study: Place, arguments: Namespace) -> int:
    results = Results(study)
    return _change(results, arguments, steering.retry, results.trials)


def exclude(study: Place, arguments: Namespace) -> int:
    _change(results := Results(study), arguments, steering.exclude, arguments.undo)
    results.refresh()
    if len(results.metrics) == 1 and (ranked := results.ranked()):
        print(f"The best is now {printable(ranked[0].uid)}.")
    return 0


def clean(study: Place, arguments: Namespace) -> int:
    results, files, freed = Results(study), 0, 0
    if results.folder.is_symlink():
        raise InputError(f"{results.folder} is a link, and clean follows none.")
    keep = results.settings.get("keep_best", KEEP_BEST)
    if isinstance(study, StudyFile) and "keep_best" in study.document.data:
        # One that the file has raised since must not lose its weights.
        least = 0 if study.document.is_overridden(("keep_best",)) else keep
        keep = max(least, study.settings.keep_best)
    kept = keepers(results.ranking, results.trials, keep)
    for trial in results.trials:
        folder = results.directory(trial)
        if folder and trial.state.is_finished() and trial.number not in kept:
            for weights in weights_in(folder, delete=arguments.yes):
                print(printable(f"{size(weights.size):>8}  {_shown(weights.path)}"))
                files, freed = files + 1, freed + weights.size * (not weights.is_shared)
    what, best = f"{size(freed)} in {count(files, 'file')}", count(len(kept), "best trial")
    print(f"Freed {what}." if arguments.yes else f"--yes would free {what}.", f"Kept: {best}.")
    return 0


def _change(
    results: Results, arguments: Namespace, change: Callable[..., list[str]], *more: Any
) -> int:
    trials = list({trial.number: trial for trial in map(results.named, arguments.trials)}.values())
    results.database.hurry = False  # a busy search must not make it fail
    for line in results.database.write(lambda sql: change(sql, results.stored.id, trials, *more)):
        print(printable(line))
    return 0


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
