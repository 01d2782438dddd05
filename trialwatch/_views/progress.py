"""Chooses how a launch shows its progress."""

import os
import sys

from trialwatch._tuning.study_file import StudyFile
from trialwatch._views.lines import Lines


def progress_view(study: StudyFile, verbose: bool = False) -> Lines:
    on_terminal = sys.stderr.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")
    if on_terminal or "ipykernel" in sys.modules:
        from trialwatch._views import live

        if live.in_notebook():
            return live.Notebook(study, verbose)
        if on_terminal:
            return live.Terminal(study, verbose)
    return Lines(study, verbose)
