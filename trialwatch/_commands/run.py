"""`trialwatch run`, which runs a search, and `trialwatch try`, which runs one trial of it.

The work is done in `_launch`. This module chooses how its progress is shown, and prints the result.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optuna.trial import TrialState

from trialwatch._commands.best import best_text, best_trials
from trialwatch._commands.formatting import (
    PAGE_WIDTH,
    STATE_NAMES,
    command_text,
    labelled_lines,
    pairs_text,
    study_words,
)
from trialwatch._commands.progress import LineProgress, ProgressView
from trialwatch._commands.steer import cleanable_weights, disk_usage_text
from trialwatch._commands.tables import GAP, column_width, plain_table
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import SearchError, users_traceback
from trialwatch._core.serialization import as_stored
from trialwatch._core.text import format_value, printable, printable_lines, thinned
from trialwatch._launch.launch import LaunchPhase, launch
from trialwatch._run.outcome import Outcome
from trialwatch._storage.records import StoredTrial
from trialwatch._study.locate import load
from trialwatch._study.open import open_study
from trialwatch._study.results import Results
from trialwatch._study.scheduling.scheduler import Plan

MAX_ROWS = 200  # `try` shows an even sample of a longer history
MAX_QUOTED_CHARACTERS = 60  # of a program's line, beside what was read from it

# `try` leaves out the keys that trialwatch adds, so that those that the user logged have room.
DERIVED_KEY_SUFFIXES = (
    "/min",
    "/max",
    "/smooth",
    "/mean",
    "samples_per_second",
    "time/step",
    "time/eval",
)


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


def try_(arguments: Namespace) -> int:
    """Run one trial in this process: a new draw, or a stored trial again. Nothing is stored."""
    # Imported here, because `run` leaves these imports to its workers.
    from trialwatch._launch.foreground import train_in_foreground

    study = load(arguments.study, arguments.overrides)
    original = Results(study).find_trial(arguments.trial) if arguments.trial else None
    if study.settings.ranks > 1:
        _note("This runs on one rank, so its numbers differ from those of a search.")

    def note_start(params: dict[str, Any], seed: int) -> None:
        which = f"trial {original.uid}" if original else "a draw"
        _note(f"Trying {which}, with the seed {seed}: {pairs_text(as_stored(params))}")

    outcome = train_in_foreground(study.for_single_trials(), original, note_start, _note_reading)
    error = outcome.error
    if isinstance(error, KeyboardInterrupt):
        raise error
    if outcome.rows:
        print(_history_text(outcome.rows, study.settings.metric))
    if isinstance(error, SearchError):
        raise error

    has_failed = outcome.state == TrialState.FAIL
    if has_failed and error:
        traceback = users_traceback(error)
        if traceback:
            print(printable_lines(traceback.rstrip()), file=sys.stderr)
    print(_outcome_text(outcome, original))
    return 1 if has_failed else 0


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _note_reading(line: str, values: dict[str, float]) -> None:
    """Tell what was read from a program, and from which line if it was a printed one."""
    text = f"  read {pairs_text(values)}"
    if line:
        text += f"  from: {line.strip()[:MAX_QUOTED_CHARACTERS]}"
    _note(text)


def _history_text(rows: Sequence[Mapping[str, Any]], metrics: Sequence[str]) -> str:
    """A table of the metrics and of the other logged keys that fit, then the rest of the keys."""
    logged_keys = dict.fromkeys(["epoch", *metrics])
    for row in rows:
        for key in row:
            if key != "step" and not key.endswith(DERIVED_KEY_SUFFIXES):
                logged_keys[key] = None

    shown_rows = thinned(rows, MAX_ROWS)
    columns = []
    left_out = []
    room = PAGE_WIDTH
    for key in logged_keys:
        column = [key, *(format_value(row.get(key, "")) for row in shown_rows)]
        width = column_width(column)
        if width <= room:
            columns.append(column)
            room -= width + GAP
        else:
            left_out.append(key)
    table = plain_table(list(zip(*columns, strict=True)))
    return "\n".join([table, *labelled_lines("also read", ", ".join(left_out))])


def _outcome_text(outcome: Outcome, original: StoredTrial | None) -> str:
    """The last line of `try`. Values have all their digits, to compare with the search's."""
    values = ", ".join(map(repr, outcome.values or ()))
    parts = [values, outcome.reason, outcome.detail]
    if not outcome.detail:
        parts += [f"infeasible: {breach}" for breach in outcome.breaches.values()]
    if original and original.state == TrialState.COMPLETE:
        parts.append(f"in the search it had {', '.join(map(repr, original.values))}")
    details = "; ".join(part for part in parts if part)
    return printable(f"{STATE_NAMES[outcome.state]}: {details}")
