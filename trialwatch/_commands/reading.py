"""The commands that only read. Each imports what it needs, so that the others start quickly."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from trialwatch._commands.formatting import finite
from trialwatch._config.study_file import StudyLocation, is_stored
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.files import atomic_write
from trialwatch._core.masking import masked
from trialwatch._core.text import escaped, printable
from trialwatch._study.results import Results


def status(study: StudyLocation, arguments: Namespace) -> int:
    from trialwatch._commands import status

    results = Results(study)
    print(as_json(status.status(results)) if arguments.json else status.status_text(results))
    return 0


def best(study: StudyLocation, arguments: Namespace) -> int:
    from trialwatch._commands.best import best_text, best_trials

    results = Results(study)
    trials = best_trials(results, arguments.n)
    listed = [results.as_json(trial) for trial in trials]
    print(as_json(listed) if arguments.json else best_text(results, trials))
    if arguments.json and not trials:
        print(best_text(results, trials), file=sys.stderr)
    return 0 if trials else 1


def show(study: StudyLocation, arguments: Namespace) -> int:
    from trialwatch._commands.show import trial_json, trial_text

    results = Results(study)
    trial = results.named(arguments.trials[0])
    print(as_json(trial_json(results, trial)) if arguments.json else trial_text(results, trial))
    return 0


def compare(studies: list[StudyLocation], arguments: Namespace) -> int:
    from trialwatch._commands.compare import comparison, comparison_text, mismatch

    every = [Results(study) for study in studies]
    if warning := mismatch(every):
        print(printable(f"warning: {warning}"), file=sys.stderr)
    print(as_json(list(map(comparison, every))) if arguments.json else comparison_text(every))
    return 0


def export(study: StudyLocation, arguments: Namespace) -> int:
    from trialwatch._commands.export import epochs_csv, trials_csv

    results = Results(study)
    parts = epochs_csv(results) if arguments.epochs else [trials_csv(results)]
    sys.stdout.writelines(escaped(part, keep="\n") for part in parts)
    return 0


def dashboard(study: StudyLocation, arguments: Namespace) -> int:
    results = Results(study)
    from trialwatch._commands.dashboard import serve

    serve(results, arguments.port)
    return 0


def report(study: StudyLocation, arguments: Namespace) -> int:
    from trialwatch._commands.report.html import is_a_report, report

    results = Results(study)
    is_set_aside = keys.SET_ASIDE in results.stored.user_attrs
    number = f".{study.name.rpartition('.')[2]}" if is_set_aside else ""
    file: Path = arguments.output or study.output / f"report{number}.html"
    if not arguments.output and file.is_file() and not is_a_report(file):
        raise InputError(f"{file} exists, and trialwatch did not write it. Use -o FILE.")
    if file.suffix.lower() not in (".html", ".htm") and file.exists():
        raise InputError(f"{file} exists, and is not a page. Name a file that ends in .html.")
    page = report(
        results,
        ["study.yaml"] if is_stored(Path(arguments.study)) else same_study(arguments),
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as opened:
            opened.write(page.encode())
    except OSError as error:
        raise InputError(f"{file} cannot be written ({error.strerror}). Use -o FILE.") from None
    print(printable(file))
    return 0


def replay(study: StudyLocation, arguments: Namespace) -> int:
    results = Results(study)
    from trialwatch._commands.replay import replay, replay_text, replayed_trials

    found = replay(results, replayed_trials(results, arguments.n))
    print(as_json(found) if arguments.json else replay_text(results, found))
    return 0


def same_study(arguments: Namespace) -> list[str]:
    """The file, and the overrides that decide where its study is."""
    where = [w for w in arguments.overrides if w.partition("=")[0] in ("name", "output", "storage")]
    return [arguments.study, *masked(where)]


def as_json(data: Any) -> str:
    return json.dumps(finite(masked(data)), indent=2)
