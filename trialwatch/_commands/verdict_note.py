"""Copies a study's verdict into its note in the dashboard, after whatever may have changed it."""

from collections.abc import Sequence

from trialwatch._commands.verdict import verdict_lines
from trialwatch._study.notes import set_verdict_note
from trialwatch._study.results import Results


def note_verdict(results: Results, words: Sequence[str]) -> None:
    """Store the lines that `status` would print. `words` name the study in their commands."""
    lines = verdict_lines(results, words)
    results.database.hurry = False  # wait for a busy search, instead of failing
    results.database.write(lambda sql: set_verdict_note(sql, results.stored.id, lines))
