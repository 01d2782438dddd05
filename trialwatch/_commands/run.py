"""`trialwatch run`: runs a search, or goes on with it.

The work is done in `_launch`. This module chooses how its progress is shown, and prints the result.
"""

import os
import sys
from argparse import Namespace
from typing import NamedTuple

from trialwatch._commands.best import best_text, best_trials
from trialwatch._commands.formatting import (
    command_text,
    study_words,
)
from trialwatch._commands.progress import LineProgress, ProgressView
from trialwatch._commands.steer import cleanable_weights, disk_usage_text
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import SearchError
from trialwatch._launch.launch import LaunchPhase, launch
from trialwatch._study.locate import load
from trialwatch._study.open import open_study
from trialwatch._study.results import Results
from trialwatch._study.scheduling.scheduler import Plan


class Finished(NamedTuple):
    """A launch that ran to its end."""

    results: Results
    plan: Plan


class Signalled(NamedTuple):
    """A launch that SIGINT or SIGTERM ended."""

    exit_status: int


def run(arguments: Namespace) -> int:
    study = load(arguments.study, arguments.overrides)
    ended = launch_with_progress(study, open_study, arguments.verbose)
    if isinstance(ended, Signalled):
        return ended.exit_status

    trials = best_trials(ended.results)
    print(best_text(ended.results, trials))
    print(f"\nTo see them: {command_text('dashboard', *study_words(arguments))}")
    if weights := cleanable_weights(ended.results):
        clean = command_text("clean", *study_words(arguments), "--yes")
        print(f"To free {disk_usage_text(weights)} of weights that did not win: {clean}")
    return 0 if trials else 1


def launch_with_progress(
    study: StudyFile, phase: LaunchPhase, verbose: bool
) -> Finished | Signalled:
    """Run one phase of a launch, and show its progress. Raises `SearchError` if it fails."""
    view = choose_progress_view(study, verbose)
    result = launch(study, view, [phase])
    if result.signal is not None:
        view.note("Interrupted. Run the same command to go on.")
        return Signalled(exit_status=128 + result.signal)
    if result.error is not None or view.results is None:
        raise SearchError(result.error)
    return Finished(view.results, result.plans[-1])


def choose_progress_view(study: StudyFile, verbose: bool = False) -> ProgressView:
    """A view that redraws in place in a notebook or on a terminal, and else one of plain lines."""
    if not _in_notebook() and not _on_terminal():
        return LineProgress(study, verbose)

    from trialwatch._commands import terminal  # it imports rich, which plain lines do not need

    if _in_notebook():
        return terminal.NotebookProgress(study, verbose)
    return terminal.TerminalProgress(study, verbose)


def _on_terminal() -> bool:
    """Whether standard error is a terminal that can move its cursor."""
    return sys.stderr.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")


def _in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. It imports nothing to find out."""
    if "ipykernel" not in sys.modules or "IPython.display" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")
