"""Trials in words, the same in every view."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from trialwatch._storage.reads import StoredTrial
from trialwatch._text import count, printable, short
from trialwatch._views.results import Results

STATES = {
    "COMPLETE": "complete",
    "PRUNED": "pruned",
    "FAIL": "failed",
    "RUNNING": "running",
    "WAITING": "waiting",
}


def value_text(value: Any) -> str:
    if isinstance(value, (float, str)):
        return short(value)
    return printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def params_text(results: Results, trial: StoredTrial) -> str:
    pairs = results.searched(trial).items()
    return " ".join(f"{printable(name)}={value_text(value)}" for name, value in pairs)


def values_text(results: Results, values: Sequence[float]) -> str:
    pairs = zip(results.metrics, values, strict=False)
    return "  ".join(f"{printable(metric)} {short(value)}" for metric, value in pairs)


def counts_text(results: Results) -> str:
    parts = [f"{n:,} {word}" for state, word in STATES.items() if (n := results.counts[state])]
    return ", ".join(parts) or "no trials"


def finished_line(results: Results, trial: StoredTrial) -> str:
    reason, epochs = trial.attrs.get("reason"), trial.attrs.get("epochs", 0)
    parts = [trial.uid, f"{STATES[trial.state]:8}", values_text(results, trial.values)]
    parts += [count(epochs, "epoch"), params_text(results, trial)]
    parts += [f"({reason})"] if reason not in (None, "pruned") else []
    return printable("  ".join(part for part in parts if part))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns, which read the same in a terminal and in a log."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def command(*words: object) -> str:
    return printable(shlex.join(["trialwatch", *map(str, words)]))
