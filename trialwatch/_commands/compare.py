"""Studies side by side."""

import shutil
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from trialwatch._commands.best import best_trials
from trialwatch._commands.formatting import STATES, counts_text, value_text
from trialwatch._core import keys
from trialwatch._core.masking import masked
from trialwatch._core.text import format_duration, format_value, printable
from trialwatch._study.results import Results
from trialwatch._study.scheduling.budget import seconds_trained

_SHOWN_OTHERWISE = ("name", "output", "storage", "metric", "direction", "changed")
NARROWEST = 12


def comparison(results: Results) -> dict[str, Any]:
    return {
        "name": results.stored.name,
        "best": [results.as_json(trial) for trial in best_trials(results)],
        "counts": {word: results.counts[state] for state, word in STATES.items()},
        "epochs_spent": results.epochs_spent_and_saved()[0],
    }


def mismatch(studies: Sequence[Results]) -> str | None:
    if len(goals := dict.fromkeys(_goal(results) for results in studies)) == 1:
        return None
    return f"The metrics differ ({'; '.join(goals)}), so the values cannot be compared."


def comparison_text(studies: Sequence[Results]) -> str:
    results, winners = zip(*map(_result, studies), strict=True)
    rows = _rows(results) + _under("best parameters", _rows(winners))
    differing = [row for row in _rows([_setup(s) for s in studies]) if len(set(row[1:])) > 1]
    return _wrapped(rows + _under("what differs", differing))


def _goal(results: Results) -> str:
    pairs = zip(results.directions, results.metrics, strict=True)
    return ", ".join(f"{direction} {metric.removesuffix('/mean')}" for direction, metric in pairs)


def _result(results: Results) -> tuple[dict[str, str], dict[str, str]]:
    best = next(iter(results.ranked()), None)
    found = {
        "study": results.stored.name,
        "goal": _goal(results),
        "best value": ", ".join(map(format_value, best.values)) if best else "-",
        "best trial": best.uid if best else "-",
        "trials": counts_text(results),
        "epochs": f"{results.epochs_spent_and_saved()[0]:,}",
        "time": format_duration(sum(map(seconds_trained, results.trials))),
    }
    return found, {n: value_text(v) for n, v in results.searched(best).items()} if best else {}


def _setup(results: Results) -> dict[str, str]:
    launch = masked((results.stored.launches or [{}])[-1])
    found = {
        k: value_text(v) for k, v in launch.get("settings", {}).items() if k not in _SHOWN_OTHERWISE
    }
    found |= {f"space.{name}": _form(form) for name, form in launch.get("space", {}).items()}
    digests = results.stored.user_attrs.get(keys.CODE, {}).get("digests")
    code = dict(digests or {"source": launch.get("source"), "with imports": launch.get("code")})
    code |= {"git commit": launch.get("git_commit")} | launch.get("versions", {})
    return found | {title: str(value)[:10] for title, value in code.items() if value}


def _form(form: dict[str, Any]) -> str:
    def exact(value: Any) -> str:
        return repr(value) if isinstance(value, float) else value_text(value)

    if "low" in form:
        text = f"{form['low']} to {form['high']}{', log' * form.get('log', False)}"
    else:
        text = exact(form.get("choices", form.get("value")))
    return text + "".join(f", {key} {exact(form[key])}" for key in ("step", "when") if key in form)


def _rows(columns: Sequence[dict[str, str]]) -> list[list[str]]:
    titles = dict.fromkeys(title for column in columns for title in column)
    return [[title, *(column.get(title, "-") for column in columns)] for title in titles]


def _under(heading: str, rows: list[list[str]]) -> list[list[str]]:
    return [[""], [heading], *([f"  {title}", *cells] for title, *cells in rows)] if rows else []


def _wrapped(rows: list[list[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    first, *widths = [max(map(len, column)) + 2 for column in zip_longest(*rows, fillvalue="")]
    room = max(NARROWEST, (shutil.get_terminal_size().columns - first) // len(widths))
    widths, lines = [first, *(min(width, room) for width in widths)], []
    for row in rows:
        cells = [textwrap.wrap(cell, w - 2) or [""] for cell, w in zip(row, widths, strict=False)]
        lines += [
            "".join(map(str.ljust, line, widths)) for line in zip_longest(*cells, fillvalue="")
        ]
    return "\n".join(map(str.rstrip, lines))
