"""The numbers behind the report's plots, as plain data for `plots.js`."""

import math
from typing import Any

from optuna.trial import TrialState

from trialwatch._commands.formatting import finite, value_text
from trialwatch._commands.report.importances import importances
from trialwatch._core.ranking import is_feasible
from trialwatch._core.text import printable
from trialwatch._storage.records import StoredTrial, parse_distribution
from trialwatch._study.results import Results

MOST_TRIALS, MOST_POINTS, MOST_NUMBERS = 1000, 200, 300_000


def drawn_trials(results: Results, leaders: list[StoredTrial]) -> list[StoredTrial]:
    """The leaders, and an even sample of the other complete and pruned trials."""
    finished = results.complete_and_pruned
    sample = finished[:: math.ceil(len(finished) / MOST_TRIALS) or 1]
    return sorted({trial.number: trial for trial in sample + leaders}.values(), key=lambda t: t.id)


def plot_data(
    results: Results, trials: list[StoredTrial], leaders: list[StoredTrial]
) -> dict[str, Any]:
    ranks = {trial.number: rank for rank, trial in enumerate(leaders)}
    names = dict.fromkeys(name for trial in trials for name in trial.drawn)
    share = MOST_NUMBERS // (len(trials) or 1)
    return {
        "metrics": list(map(printable, results.metrics)),
        "progress": finite(_progress(results)),
        "importances": [
            shares and {printable(name): share for name, share in shares.items()}
            for shares in importances(results, trials)
        ],
        "parameters": finite([_parameter(name, trials) for name in names]),
        "trials": [
            {
                "uid": printable(trial.uid),
                "pruned": trial.state == TrialState.PRUNED,
                "infeasible": not is_feasible(trial),
                "detail": printable(trial.own_attrs.get("detail", "")),
                "rank": ranks.get(trial.number),
                "values": finite(results.reached(trial)),
                "curves": _curves(results, trial, share),
            }
            for trial in trials
        ],
    }


def _progress(results: Results) -> list[list[list[float]]]:
    """For each objective, the epochs spent and the best complete value by then."""
    lines: list[list[list[float]]] = [[] for _ in results.metrics]
    spent = 0.0
    for trial in sorted(results.trials, key=lambda trial: (not trial.ended, str(trial.ended))):
        spent += results.trained(trial)
        values = trial.values if results.ranking.ranks(trial) else []
        for line, value, up in zip(lines, values, results.maximize, strict=False):
            if not line or (value > line[-1][1] if up else value < line[-1][1]):
                line.append([spent, value])
    return [[*line, [spent, line[-1][1]]] if line else [] for line in lines]


def _parameter(name: str, trials: list[StoredTrial]) -> dict[str, Any]:
    latest = next(trial for trial in reversed(trials) if name in trial.drawn)
    form = parse_distribution(latest.drawn[name][1])[1]
    show = value_text if "choices" in form else float
    choices = form.get("choices", [])
    numeric = all(type(choice) in (int, float) for choice in choices)
    return {
        "name": printable(name),
        "order": list(map(value_text, sorted(choices))) if choices and numeric else None,
        "scale": "category" if "choices" in form else "log" if form.get("log") else "linear",
        "values": [show(t.params[name]) if name in t.drawn else None for t in trials],
    }


def _curves(results: Results, trial: StoredTrial, most: int) -> dict[str, list[float | None]]:
    header, rows = results.history_cells(trial)
    if "epoch" not in header:  # only reports by step
        return {}
    kept = {k: i for i, k in enumerate(header) if not k.endswith(("/min", "/max")) and k != "step"}
    points = max(2, min(MOST_POINTS, most // (len(kept) or 1)))
    # Of a long history, prefer the rows with the most cells: evaluation may be in only a few.
    stride = math.ceil(len(rows) / points) or 1
    groups = [rows[start : start + stride][::-1] for start in range(0, len(rows), stride)]
    rows = [min(group, key=lambda row: row.count("")) for group in groups]
    return {printable(key): [_number(row, i) for row in rows] for key, i in kept.items()}


def _number(row: list[Any], column: int) -> float | None:
    try:
        return value if math.isfinite(value := float(row[column])) else None
    except (ValueError, IndexError):
        return None
