"""`trialwatch check`. It imports the objective, and no database driver unless there is a study."""

import json
import re
import sys
from argparse import Namespace
from contextlib import closing, redirect_stderr, redirect_stdout
from typing import Any

from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core.errors import DatabaseError
from trialwatch._core.masking import MaskedStream
from trialwatch._core.text import printable
from trialwatch._launch.dask.cluster import checked_cluster
from trialwatch._launch.resources import gpu_shares
from trialwatch._objectives.prepare import prepare


def check(study: StudyFile, arguments: Namespace) -> int:
    typed, sys.argv = sys.argv, sys.argv[:1]  # as in a worker, should the file parse arguments
    stream = MaskedStream(sys.stderr)
    try:
        with redirect_stdout(stream), redirect_stderr(stream):
            definition = prepare(study).definition
    finally:
        sys.argv = typed
    if study.settings.cluster:
        checked_cluster(study)
    else:
        gpu_shares(study, study.settings.workers)
    if study.settings.warm_start:
        from trialwatch._study.locate import earlier_studies

        earlier_studies(study)
    stored = isinstance(study.location, str) or study.location.exists()
    for warning in definition.remarks + (_compared(study, definition) if stored else []):
        print(printable(warning), file=sys.stderr)
    for key, value in (study.as_understood() | {"space": definition.space}).items():
        nested = key == "space" and value
        print(f"{key}:" if nested else f"{key}: {_as_yaml(value)}")
        for name, form in value.items() if nested else ():
            print(f"  {_as_yaml(name)}: {_as_yaml(form)}")
    if definition.example:
        print(f"# For example: {printable(definition.example)}")
    return 0


def _compared(study: StudyFile, definition: Definition) -> list[str]:
    from trialwatch._storage.database import Database
    from trialwatch._study.changes import CurrentSetup
    from trialwatch._study.code.fingerprint import fingerprint
    from trialwatch._study.open import check_stored

    try:
        with closing(Database(study.location)) as database:
            return check_stored(CurrentSetup(study, definition, fingerprint(study)), database)
    except DatabaseError as error:  # a file is often checked where the server is out of reach
        return [f"The file is not compared with the stored study. {error}"]


def _as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(k)}: {_as_yaml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    word = isinstance(value, str) and value.lower() not in ("true", "false", "null")
    if word and re.fullmatch(r"[A-Za-z_/][\w./-]*(:\w+)?", value):
        return str(value)
    return printable(json.dumps(value, ensure_ascii=False))
