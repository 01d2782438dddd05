"""Trials in words, the same in every view."""

import json
import math
import shlex
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from optuna.trial import TrialState

from trialwatch._core.keys import planned_epochs
from trialwatch._core.masking import masked
from trialwatch._core.ranking import is_excluded, is_feasible, nearest_to_feasible
from trialwatch._core.text import counted, format_value, printable
from trialwatch._run.outcome import breaches
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, cause_of

STATES = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
    TrialState.RUNNING: "running",
    TrialState.WAITING: "waiting",
}


def value_text(value: Any) -> str:
    if isinstance(value, (float, str)):
        return format_value(value)
    return printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def params_text(results: Results, trial: StoredTrial) -> str:
    return pairs_text(results.searched(trial))


def pairs_text(values: Mapping[str, Any]) -> str:
    return " ".join(
        f"{printable(name)}={value_text(value)}" for name, value in masked(dict(values)).items()
    )


def values_text(results: Results, values: Sequence[float]) -> str:
    pairs = zip(results.metrics, values, strict=False)
    return "  ".join(f"{printable(metric)} {format_value(value)}" for metric, value in pairs)


def counts_text(results: Results) -> str:
    parts = [f"{n:,} {word}" for state, word in STATES.items() if (n := results.counts[state])]
    broken = f"; {len(results.infeasible):,} infeasible" if results.infeasible else ""
    excluded = f"; {len(results.excluded):,} excluded" if results.excluded else ""
    return (", ".join(parts) or "no trials") + broken + excluded


def state_text(trial: StoredTrial) -> str:
    broken = trial.state != TrialState.FAIL and not is_feasible(trial)
    return "excluded" if is_excluded(trial) else "infeasible" if broken else STATES[trial.state]


def no_winner_text(results: Results) -> str:
    if not (infeasible := results.infeasible):
        return f"No trial is complete{', but for excluded ones' * bool(results.excluded)}."
    nearest = nearest_to_feasible(infeasible)
    why = nearest.own_attrs.get("detail") or "; ".join(breaches(nearest.constraints, {}))
    return printable(
        f"No complete trial is feasible. The nearest is {nearest.uid} "
        f"({params_text(results, nearest)}): {why}."
    )


def epochs_text(spent: int, saved: int) -> str:
    pruning = f"; pruning saved {saved:,} ({saved / (spent + saved):.0%})" if saved else ""
    return f"{counted(spent, 'epoch')} trained{pruning}"


def progress(trial: StoredTrial) -> str:
    return f"{trial.epochs}/{planned}" if (planned := planned_epochs(trial)) else str(trial.epochs)


def finished_line(results: Results, trial: StoredTrial) -> str:
    reason, epochs = trial.own_attrs.get("reason"), trial.epochs
    if trial.state == TrialState.FAIL:
        reason = cause_of(trial)
    elif not is_feasible(trial):
        reason = f"infeasible: {trial.own_attrs.get('detail', '')}".removesuffix(": ")
    parts = [trial.uid, f"{STATES[trial.state]:8}", values_text(results, trial.values)]
    parts += [counted(epochs, "epoch"), params_text(results, trial)]
    parts += [f"({reason})"] if reason not in (None, "pruned") else []
    return printable("  ".join(part for part in parts if part))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns, which read the same in a terminal and in a log."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    room, start = shutil.get_terminal_size().columns, sum(widths[:-1]) + 2 * (len(widths) - 1)
    if not sys.stdout.isatty() or max(map(len, lines)) <= room:
        return "\n".join(lines)
    # Too wide for the terminal: the last column goes on lines of its own.
    below = partial(textwrap.wrap, width=room, initial_indent="  ", subsequent_indent="  ")
    parts = [[line[:start].rstrip(), *below(line[start:])] for line in lines[1:]]
    return "\n".join([lines[0][:start].rstrip(), *(line for part in parts for line in part)])


def finite(value: Any) -> Any:
    """For JSON, which has no NaN or infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(inner) for key, inner in value.items()}
    return list(map(finite, value)) if isinstance(value, list) else value


def command(*words: object) -> str:
    return printable(shlex.join(["trialwatch", *map(str, words)]))
