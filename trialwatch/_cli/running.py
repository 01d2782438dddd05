"""The commands that import the objective."""

import json
import re
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from trialwatch._cli.reading import as_json, same_study
from trialwatch._errors import InputError, SearchError
from trialwatch._text import printable
from trialwatch._tuning.cluster.connection import checked_cluster
from trialwatch._tuning.launch import Opener, launch
from trialwatch._tuning.opening import check_stored, open_study
from trialwatch._tuning.study_file import StudyFile
from trialwatch._views import words
from trialwatch._views.best import best_text, best_trials
from trialwatch._views.progress import progress_view
from trialwatch._views.results import Results


def run(study: StudyFile, arguments: Namespace) -> int:
    if isinstance(results := _launch(study, arguments, open_study), int):
        return results
    trials = best_trials(results)
    print(best_text(results, trials))
    print(f"\nTo see them: {words.command('dashboard', *same_study(arguments))}")
    return 0 if trials else 1


def rerun(study: StudyFile, arguments: Namespace) -> int:
    from trialwatch._tuning.rerun import open_reruns
    from trialwatch._views.reruns import gather, reruns_text

    search = Results(study)
    if not (originals := search.ranked()[: arguments.n]):
        raise InputError("No trial is complete, so there is none to run again.")
    opener = partial(open_reruns, originals, arguments.seeds)
    if isinstance(reruns := _launch(study, arguments, opener), int):
        return reruns
    ranked = gather(reruns, originals, arguments.seeds)
    listed = [repeats.as_json() for repeats in ranked]
    print(as_json(listed) if arguments.json else reruns_text(search, ranked))
    return 0 if any(ranked[0].values) else 1


def _launch(study: StudyFile, arguments: Namespace, opener: Opener) -> Results | int:
    """The results, or else the exit status."""
    view = progress_view(study, arguments.verbose)
    outcome = launch(study, view, opener)
    if outcome.signal is not None:
        view.note("Interrupted. Run the same command to go on.")
        return 128 + outcome.signal
    if outcome.error is not None or view.results is None:
        raise SearchError(outcome.error)
    return view.results


def check(study: StudyFile, arguments: Namespace) -> int:
    from trialwatch._tuning.prepare import prepare
    from trialwatch._tuning.resources import gpu_shares

    typed, sys.argv = sys.argv, sys.argv[:1]  # as in a worker, should the file parse arguments
    try:
        with redirect_stdout(sys.stderr):
            findings = prepare(study).findings
    finally:
        sys.argv = typed
    if study.settings.cluster:
        checked_cluster(study)
    else:
        gpu_shares(study, study.settings.workers)
    if not isinstance(study.location, str) and study.location.exists():
        from trialwatch._storage.database import Database

        database = Database(study.location)
        for warning in check_stored(study, findings, database):
            print(printable(warning), file=sys.stderr)
        database.close()
    for key, value in (study.as_understood() | {"space": findings["space"]}).items():
        nested = key == "space" and value
        print(f"{key}:" if nested else f"{key}: {_as_yaml(value)}")
        for name, form in value.items() if nested else ():
            print(f"  {_as_yaml(name)}: {_as_yaml(form)}")
    return 0


def _as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(k)}: {_as_yaml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    word = isinstance(value, str) and value.lower() not in ("true", "false", "null")
    if word and re.fullmatch(r"[A-Za-z_/][\w./-]*(:\w+)?", value):
        return str(value)
    return printable(json.dumps(value, ensure_ascii=False))
