"""Chooses how a launch shows its progress."""

import os
import sys

from trialwatch._commands.progress import Lines
from trialwatch._config.study_file import StudyFile


def progress_view(study: StudyFile, verbose: bool = False) -> Lines:
    on_terminal = sys.stderr.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")
    if on_terminal or "ipykernel" in sys.modules:
        from trialwatch._commands import terminal as in_place

        if in_place.in_notebook():
            return in_place.Notebook(study, verbose)
        if on_terminal:
            return in_place.Terminal(study, verbose)
    return Lines(study, verbose)
