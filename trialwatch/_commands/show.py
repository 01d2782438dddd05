"""`trialwatch show`: one trial, in 80 columns.

It prints labelled facts, a plot of each metric, the trial's files, and the end of its log.
"""

import math
import os
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from optuna.trial import TrialState
from rich.cells import cell_len, set_cell_size

from trialwatch._commands.formatting import (
    LABEL_WIDTH,
    PAGE_WIDTH,
    json_text,
    labelled_lines,
    metrics_text,
    no_weights_text,
    state_text,
    study_words,
    value_text,
)
from trialwatch._commands.show_recipe import print_command, print_config
from trialwatch._core.errors import InputError
from trialwatch._core.files import LOG, last_lines
from trialwatch._core.text import (
    counted,
    format_duration,
    format_size,
    format_value,
    printable,
    without_colours,
)
from trialwatch._run.metrics.history_file import read_history
from trialwatch._storage.records import StoredTrial
from trialwatch._study.locate import locate
from trialwatch._study.results import Results, attrs_under, failure_cause

# These keep a trial to about one screen.
MAX_BESTS = 8
MAX_FILES = 10
MAX_LOG_LINES = 8
PLOT_HEIGHT = 8  # lines, each two dots high

PLOT_WIDTH = PAGE_WIDTH - LABEL_WIDTH - 1  # what the labels and the axis leave
LOG_LINES_SEARCHED = 200  # for the last few that are not blank


class PlotCharacters(NamedTuple):
    """What is drawn for a character's lower dot, its upper dot, and both; and for the y axis."""

    lower: str
    upper: str
    both: str
    axis: str

    def for_dots(self, has_lower: bool, has_upper: bool) -> str:
        if has_lower:
            return self.both if has_upper else self.lower
        return self.upper if has_upper else " "


UNICODE_PLOT = PlotCharacters("▄", "▀", "█", "│")
ASCII_PLOT = PlotCharacters(".", "'", ":", "|")


def show(arguments: Namespace) -> int:
    forms = [f"--{name}" for name in ("json", "command", "config") if getattr(arguments, name)]
    if len(forms) > 1:
        raise InputError(f"{' and '.join(forms)} each print the trial in another form. Give one.")
    results = Results(locate(arguments.study, arguments.overrides))
    trial = results.find_trial(arguments.trials[0])
    if arguments.command:
        print_command(results, trial, study_words(arguments))
    elif arguments.config:
        print_config(results, trial)
    elif arguments.json:
        print(json_text(_trial_json(results, trial)))
    else:
        print(_trial_text(results, trial))
    return 0


def _trial_json(results: Results, trial: StoredTrial) -> dict[str, Any]:
    return results.as_json(trial) | {
        "reason": _reason(trial),
        "detail": trial.own_attrs.get("detail"),
        "history": _history(results, trial),
    }


def _reason(trial: StoredTrial) -> str | None:
    """Why a trial ended before its last epoch, if it did."""
    return failure_cause(trial) if trial.state == TrialState.FAIL else trial.own_attrs.get("reason")


def _history(results: Results, trial: StoredTrial) -> list[dict[str, Any]]:
    """The rows of a trial's `history.csv`. If that is not here, a row for each of its reports."""
    directory = results.directory(trial)
    if directory:
        with suppress(OSError):
            return read_history(directory)
    reports = results.history_cells(trial)
    return [
        dict(zip(reports.columns, [int(step), *map(float, values)], strict=True))
        for step, *values in reports.rows
    ]


def _trial_text(results: Results, trial: StoredTrial) -> str:
    results.read_reports([trial])  # for the plots, and to count the epochs of plain Optuna's
    lines = []
    for label, text in _facts(results, trial).items():
        lines += labelled_lines(label, text)

    # What plain Optuna's trials count is not known.
    unit = "step" if results.reports_by_step or not trial.own_attrs else "epoch"
    for objective, metric in enumerate(results.metrics):
        curve = {step: values[objective] for step, values in trial.curve.items()}
        lines += _plot_lines(metric, unit, curve)

    directory = results.directory(trial)
    if directory and directory.is_dir():
        lines += _file_lines(directory)
        lines += _log_lines(directory)
    return "\n".join(lines)


def _facts(results: Results, trial: StoredTrial) -> dict[str, str]:
    """What is known of a trial, by label. A fact that does not apply is empty."""
    is_complete = trial.state == TrialState.COMPLETE
    state = f"{state_text(trial)}, {counted(trial.epochs, 'epoch')}"
    if trial.duration:
        state += f" in {format_duration(trial.duration.total_seconds())}"
    # The detail may repeat the reason, and the state already says "pruned".
    causes = dict.fromkeys([_reason(trial), trial.own_attrs.get("detail")])
    why = [cause for cause in causes if cause is not None and cause != "pruned"]
    params = [f"{name}={value_text(value)}" for name, value in trial.params.items()]
    bests = [
        f"{key}={format_value(value)} (epoch {trial.own_attrs.get(f'best_epoch/{key}')})"
        for key, value in attrs_under(trial, "best/").items()
    ]
    finals = [f"{key}={format_value(value)}" for key, value in attrs_under(trial, "final/").items()]
    value_label = "value" if is_complete else "last"
    facts = {
        "trial": f"{trial.uid} of {results.stored.name}",
        "state": state,
        "why": ": ".join(why),
        value_label: metrics_text(results, trial.values),
        "parameters": "  ".join(params),
        "best": "  ".join(bests[:MAX_BESTS]),
        "final": "  ".join(finals),
    }
    if is_complete:
        facts["weights"] = no_weights_text(results, trial) or ""
    return facts


def _plot_lines(metric: str, unit: str, curve: dict[int, float]) -> list[str]:
    """A plot of a curve, in characters. There is none for fewer than two finite values."""
    curve = {step: value for step, value in curve.items() if math.isfinite(value)}
    if len(curve) < 2:
        return []
    dots = _plot_dots(curve)
    is_unicode = (sys.stdout.encoding or "utf").lower().startswith("utf")
    characters = UNICODE_PLOT if is_unicode else ASCII_PLOT
    labels = {
        PLOT_HEIGHT - 1: format_value(float(max(curve.values()))),
        0: format_value(float(min(curve.values()))),
    }

    lines = ["", _cut_to_page(metric)]
    for row in reversed(range(PLOT_HEIGHT)):
        drawn = "".join(
            characters.for_dots((x, 2 * row) in dots, (x, 2 * row + 1) in dots)
            for x in range(PLOT_WIDTH)
        )
        label = labels.get(row, "").rjust(LABEL_WIDTH - 1)
        lines.append(f"{label} {characters.axis}{drawn}".rstrip())
    first_step, *_, last_step = curve
    x_axis = f"{' ' * (LABEL_WIDTH + 1)}{unit} {first_step}"
    lines.append(x_axis + str(last_step).rjust(PAGE_WIDTH - len(x_axis)))
    return lines


def _plot_dots(curve: dict[int, float]) -> set[tuple[int, int]]:
    """The (x, y) of each dot: the curve's own points, and the straight lines between them."""
    steps = np.array(list(curve))
    halves = np.array(list(curve.values())) / 2  # so that no difference of two can overflow
    span = halves.max() - halves.min()
    xs = (steps - steps[0]) / (steps[-1] - steps[0]) * (PLOT_WIDTH - 1)
    ys = (halves - halves.min()) / (span or 1) * (2 * PLOT_HEIGHT - 1)
    points = {(round(x), round(y)) for x, y in zip(xs, ys, strict=True)}
    interpolated = np.interp(range(PLOT_WIDTH), xs, ys)
    return points | {(x, round(y)) for x, y in enumerate(interpolated)}


def _file_lines(directory: Path) -> list[str]:
    """The path of a trial's folder, and its first few files with their sizes."""
    files = []
    for parent, _, names in os.walk(directory):
        for name in sorted(names):
            path = Path(parent, name)
            with suppress(OSError):  # a running trial may have removed it
                size = format_size(path.lstat().st_size).rjust(LABEL_WIDTH - 2)
                files.append(f"{size}  {path.relative_to(directory)}")
    lines = ["", *labelled_lines("files", os.path.relpath(directory))]
    lines += map(_cut_to_page, files[:MAX_FILES])
    if len(files) > MAX_FILES:
        lines.append(f"{' ' * LABEL_WIDTH}and {len(files) - MAX_FILES:,} more")
    return lines


def _log_lines(directory: Path) -> list[str]:
    """The last lines of a trial's log that are not blank, under a heading."""
    lines = []
    for raw_line in last_lines(directory / LOG)[-LOG_LINES_SEARCHED:]:
        line = without_colours(raw_line).expandtabs(4)
        if line.strip():
            lines.append(f"  {line}")
    if not lines:
        return []
    return ["", f"The end of {LOG}", *map(_cut_to_page, lines[-MAX_LOG_LINES:])]


def _cut_to_page(text: str) -> str:
    """Text as one printable line, which ends in `...` if it would be wider than the page."""
    line = printable(text)
    if cell_len(line) <= PAGE_WIDTH:
        return line
    return set_cell_size(line, PAGE_WIDTH - 3) + "..."
