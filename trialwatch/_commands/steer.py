"""The commands that change a stored study, and need none of its code."""

from argparse import Namespace
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from trialwatch._commands.best import amount_text, kept_by_clean, no_weights_text, spare_weights
from trialwatch._config.study_file import StudyLocation
from trialwatch._core.errors import InputError
from trialwatch._core.ownership import SET_ASIDE, weights_in
from trialwatch._core.text import counted, format_size, printable
from trialwatch._storage import reads
from trialwatch._study import steering
from trialwatch._study.results import Results
from trialwatch._study.scheduling import starting_points


def stop(study: StudyLocation, arguments: Namespace) -> int:
    return _change(Results(study), arguments, steering.stop)


def retry(study: StudyLocation, arguments: Namespace) -> int:
    results = Results(study)
    return _change(results, arguments, starting_points.retry, results.trials)


def exclude(study: StudyLocation, arguments: Namespace) -> int:
    _change(results := Results(study), arguments, steering.exclude, arguments.undo)
    results.refresh()
    if len(results.metrics) == 1 and (ranked := results.ranked()):
        print(f"The best is now {printable(ranked[0].uid)}.")
        if missing := no_weights_text(results, ranked[0]):
            print(printable(missing))
    return 0


def clean(study: StudyLocation | Path, arguments: Namespace) -> int:
    """A `Path` is the folder of a `Run` with no study, where only what was set aside goes."""
    if isinstance(study, Path):
        folders = sorted((study / SET_ASIDE).iterdir())
        spare = chain.from_iterable(weights_in(folder, arguments.yes) for folder in folders)
        kept = "the latest run"
    else:
        results = Results(study)
        if results.folder.is_symlink():
            raise InputError(f"{results.folder} is a link, and clean follows none.")
        numbers = kept_by_clean(results)
        spare = chain(spare_weights(results, numbers, arguments.yes))
        kept = counted(len(numbers), "best trial")
        for name, former in results.database.read(reads.former_names).items():
            if former == study.name:
                kept += printable(f"; the earlier study, which name={name} cleans")
    files = []
    for weights in spare:
        print(printable(f"{format_size(weights.size):>8}  {_shown(weights.path)}"))
        files.append(weights)
    what = amount_text(files)
    print(f"Freed {what}." if arguments.yes else f"--yes would free {what}.", f"Kept: {kept}.")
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
