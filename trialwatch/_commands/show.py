"""One trial, in 80 columns."""

import math
import os
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from optuna.trial import TrialState
from rich.cells import cell_len, set_cell_size

from trialwatch._commands.best import no_weights_text
from trialwatch._commands.formatting import state_text, value_text, values_text
from trialwatch._core.files import LOG, last_lines
from trialwatch._core.text import (
    counted,
    format_duration,
    format_size,
    format_value,
    printable,
    thinned,
    without_colours,
)
from trialwatch._run.metrics.history_file import read_history
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, cause_of, with_prefix

WIDTH, HEIGHT, MARGIN = 80, 8, 12
MOST_FILES, MOST_BESTS, LOG_LINES, MOST_ROWS = 10, 8, 8, 200
_DERIVED = ("/min", "/max", "/smooth", "/mean", "samples_per_second", "time/step", "time/eval")


def trial_json(results: Results, trial: StoredTrial) -> dict[str, Any]:
    reason = cause_of(trial) if trial.state == TrialState.FAIL else trial.own_attrs.get("reason")
    more = {
        "reason": reason,
        "detail": trial.own_attrs.get("detail"),
        "history": _rows(results, trial),
    }
    return results.as_json(trial) | more


def trial_text(results: Results, trial: StoredTrial) -> str:
    found, directory = trial_json(results, trial), results.directory(trial)
    took = trial.started and trial.ended and (trial.ended - trial.started).total_seconds()
    length = counted(trial.epochs, "epoch") + (f" in {format_duration(took)}" if took else "")
    bests = [
        f"{key}={format_value(value)} (epoch {trial.own_attrs.get(f'best_epoch/{key}')})"
        for key, value in list(found["best"].items())[:MOST_BESTS]
    ]
    why = dict.fromkeys([found["reason"], found["detail"]])
    facts = {
        "trial": f"{trial.uid} of {results.stored.name}",
        "state": f"{state_text(trial)}, {length}",
        "why": ": ".join(word for word in why if word not in (None, "pruned")),
        "value" if trial.state == TrialState.COMPLETE else "last": values_text(
            results, trial.values
        ),
        "parameters": "  ".join(f"{name}={value_text(v)}" for name, v in trial.params.items()),
        "best": "  ".join(bests),
        "final": "  ".join(
            f"{key}={format_value(v)}" for key, v in with_prefix(trial, "final/").items()
        ),
    }
    if trial.state == TrialState.COMPLETE:
        facts["weights"] = no_weights_text(results, trial) or ""
    lines = [line for title, text in facts.items() if text for line in _fact(title, text)]
    results.read_reports([trial])
    for objective, metric in enumerate(results.metrics):
        points = {step: values[objective] for step, values in trial.curve.items()}
        unit = "step" if results.settings.get("report_every") or not trial.own_attrs else "epoch"
        lines += _curve(metric, unit, points)
    if directory and directory.is_dir():
        lines += ["", *_fact("files", os.path.relpath(directory)), *_files(directory)]
        log = [without_colours(line).expandtabs(4) for line in last_lines(directory / LOG)[-200:]]
        if log := [line for line in log if line.strip()][-LOG_LINES:]:
            lines += ["", f"The end of {LOG}", *(_cut(f"  {line}") for line in log)]
    return "\n".join(lines)


def rows_text(rows: Sequence[Mapping[str, Any]], first: Sequence[str]) -> str:
    """The metrics, and as many of the other logged keys as fit."""
    logged = [key for row in rows for key in row if key != "step" and not key.endswith(_DERIVED)]
    rows = thinned(rows, MOST_ROWS)
    lines, left_out = [""] * (len(rows) + 1), []
    for key in dict.fromkeys(["epoch", *first, *logged]):
        cells = [printable(key), *(format_value(row.get(key, "")) for row in rows)]
        if len(lines[0]) + (width := max(map(len, cells))) > WIDTH:
            left_out.append(key)
        else:
            lines = [f"{line}{cell:{width}}  " for line, cell in zip(lines, cells, strict=False)]
    return "\n".join([*map(str.rstrip, lines), *_fact("also read", ", ".join(left_out))])


def _rows(results: Results, trial: StoredTrial) -> list[dict[str, Any]]:
    with suppress(OSError):
        if directory := results.directory(trial):
            return read_history(directory)
    header, lines = results.history_cells(trial)
    return [dict(zip(header, [int(at), *map(float, cells)], strict=True)) for at, *cells in lines]


def _fact(title: str, text: str) -> list[str]:
    margins = {"initial_indent": title.ljust(MARGIN), "subsequent_indent": " " * MARGIN}
    return textwrap.wrap(printable(text), WIDTH, **margins, break_on_hyphens=False)  # type: ignore[arg-type]


def _cut(line: str) -> str:
    return (
        set_cell_size(line, WIDTH - 3) + "..."
        if cell_len(line := printable(line)) > WIDTH
        else line
    )


def _curve(metric: str, unit: str, points: dict[int, float]) -> list[str]:
    """Each character is two dots high."""
    finite = {step: value / 2 for step, value in points.items() if math.isfinite(value)}
    if len(finite) < 2:
        return []
    steps, values, width = list(finite), np.array(list(finite.values())), WIDTH - MARGIN - 1
    low, high = values.min(), values.max()
    heights = (values - low) / (high - low or 1) * (2 * HEIGHT - 1)
    across = (np.array(steps) - steps[0]) / (steps[-1] - steps[0]) * (width - 1)
    dots = {(x, round(y)) for x, y in enumerate(np.interp(range(width), across, heights))}
    dots |= {(round(x), round(y)) for x, y in zip(across, heights, strict=True)}
    marks = " ▄▀█│" if (sys.stdout.encoding or "utf").lower().startswith("utf") else " .':|"
    labels, lines = (
        {HEIGHT - 1: format_value(float(2 * high)), 0: format_value(float(2 * low))},
        ["", _cut(metric)],
    )
    for row in reversed(range(HEIGHT)):
        cells = [
            marks[((x, 2 * row) in dots) + 2 * ((x, 2 * row + 1) in dots)] for x in range(width)
        ]
        lines.append(f"{labels.get(row, ''):>{MARGIN - 1}} {marks[4]}{''.join(cells)}".rstrip())
    start = f"{' ' * (MARGIN + 1)}{unit} {steps[0]}"
    return [*lines, start + str(steps[-1]).rjust(WIDTH - len(start))]


def _files(directory: Path) -> list[str]:
    found = []
    for inside, _, names in os.walk(directory):
        for path in (Path(inside, name) for name in sorted(names)):
            with suppress(OSError):
                size = format_size(path.lstat().st_size)
                found.append(f"{size:>{MARGIN - 2}}  {path.relative_to(directory)}")
    more = [f"{' ' * MARGIN}and {len(found) - MOST_FILES:,} more"] * (len(found) > MOST_FILES)
    return [*map(_cut, found[:MOST_FILES]), *more]
