"""A function for each command. Each imports what it needs, so that the others start quickly."""

import json
import math
import re
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from trialwatch._errors import SearchError
from trialwatch._text import printable, without_passwords
from trialwatch._tuning.study_file import StudyFile

SHOWN = 5


def run(study: StudyFile, arguments: Namespace) -> int:
    from trialwatch._tuning.launch import launch
    from trialwatch._views.best import best_table
    from trialwatch._views.lines import Lines
    from trialwatch._views.words import command

    view = Lines(study, arguments.verbose)
    outcome = launch(study, view)
    if outcome.signal is not None:
        view.note("Interrupted. Run the same command to go on.")
        return 128 + outcome.signal
    if outcome.error is not None or view.results is None:
        raise SearchError(outcome.error)
    ranked = view.results.ranked()
    print(
        best_table(view.results, ranked[:SHOWN] if len(study.settings.direction) == 1 else ranked)
    )
    print(f"\nTo see them: {command('dashboard', *_same_study(arguments))}")
    return 0 if ranked else 1


def check(study: StudyFile, arguments: Namespace) -> int:
    from trialwatch._tuning.prepare import prepare
    from trialwatch._tuning.resources import gpu_shares

    words, sys.argv = sys.argv, sys.argv[:1]  # as in a worker, should the file parse arguments
    try:
        with redirect_stdout(sys.stderr):
            findings = prepare(study).findings
    finally:
        sys.argv = words
    gpu_shares(study, study.settings.workers)
    if not isinstance(study.location, str) and study.location.exists():
        from trialwatch._storage.database import Database
        from trialwatch._tuning.opening import check_stored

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


def best(study: StudyFile, arguments: Namespace) -> int:
    from trialwatch._views.best import best_table
    from trialwatch._views.results import Results

    results = Results(study)
    trials = results.ranked()[: arguments.n or (SHOWN if len(results.metrics) == 1 else None)]
    if arguments.json:
        _print_json([results.as_json(trial) for trial in trials])
    else:
        print(best_table(results, trials))
    return 0 if trials else 1


def dashboard(study: StudyFile, arguments: Namespace) -> int:
    from trialwatch._views.results import Results

    results = Results(study)
    from trialwatch._views.dashboard import serve

    serve(results, arguments.port)
    return 0


def _same_study(arguments: Namespace) -> list[str]:
    """The file, and the overrides that decide where its study is."""
    where = [w for w in arguments.overrides if w.partition("=")[0] in ("name", "output", "storage")]
    return [arguments.study, *map(without_passwords, where)]


def _as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(k)}: {_as_yaml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    word = isinstance(value, str) and value.lower() not in ("true", "false", "null")
    if word and re.fullmatch(r"[A-Za-z_/][\w./-]*(:\w+)?", value):
        return str(value)
    return printable(json.dumps(value, ensure_ascii=False))


def _print_json(data: Any) -> None:
    def finite(value: Any) -> Any:  # JSON has no NaN or infinity
        if isinstance(value, dict):
            return {key: finite(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [finite(inner) for inner in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(data), indent=2))
