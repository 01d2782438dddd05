"""`trialwatch try`: trains one trial in the foreground, and prints its rows and its value."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.trial import TrialState

from trialwatch._commands.formatting import (
    PAGE_WIDTH,
    STATE_NAMES,
    labelled_lines,
    pairs_text,
)
from trialwatch._commands.tables import GAP, column_width, plain_table
from trialwatch._core.errors import SearchError, users_traceback
from trialwatch._core.serialization import as_stored
from trialwatch._core.text import format_value, printable, printable_lines, thinned
from trialwatch._launch.foreground import train_in_foreground
from trialwatch._run.outcome import Outcome
from trialwatch._storage.records import StoredTrial
from trialwatch._study.locate import load
from trialwatch._study.results import Results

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


def try_(arguments: Namespace) -> int:
    """Run one trial in this process: a new draw, or a stored trial again. Nothing is stored."""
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
