"""Fills `page.html`. Every text of the user's passes through `_escaped`, or goes in as JSON."""

import json
import shlex
from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path
from string import Template

from trialwatch._commands.best import edge_hints, no_weights_text
from trialwatch._commands.formatting import (
    command,
    counts_text,
    epochs_text,
    no_winner_text,
    params_text,
    state_text,
    value_text,
)
from trialwatch._commands.report.plots import drawn_trials, plot_data
from trialwatch._core import keys
from trialwatch._core.files import BEST, log_excerpt
from trialwatch._core.masking import masked
from trialwatch._core.ownership import path_to_read
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import counted, format_value, printable_lines
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, with_prefix

MOST_LEADERS, MOST_FRONT, MOST_CAUSES, MOST_STOPPED = 10, 100, 20, 200


def report(results: Results, study_words: Sequence[str]) -> str:
    """`study_words` name the study on a command line."""
    several = len(results.metrics) > 1
    leaders = results.ranked()[: MOST_FRONT if several else MOST_LEADERS]
    trials = drawn_trials(results, leaders)
    pairs = zip(results.metrics, results.directions, strict=True)
    summary = [
        ", ".join(f"{direction} {metric}" for metric, direction in pairs),
        counts_text(results),
        epochs_text(*results.epochs_spent_and_saved()),
    ]
    sample = f"The plots below show {len(trials):,} of {results.done:,} trials, evenly sampled."
    hints = edge_hints(results.space, leaders[0]) if leaders and not several else []
    data = json.dumps(plot_data(results, trials, leaders), separators=(",", ":"))
    stars = "Stars are the front." if several else "The star is the winner."
    here = resources.files(__package__)
    return Template(here.joinpath("page.html").read_text("utf-8")).substitute(
        name=_escaped(results.stored.name),
        summary=" · ".join(map(_escaped, summary)),
        leaders_title="The Pareto front" if several else "Best trials",
        leaders=_leaders(results, leaders) + "".join(map(_paragraph, hints)),
        sample=_paragraph(sample) if len(trials) < results.done else "",
        failures=_failures(results),
        reproduce=_reproduce(results, leaders[0], study_words) if leaders else "",
        stopped=_stopped(results, trials),
        marks=f"{stars}{' Crosses break a constraint.' * bool(results.infeasible)}",
        data=data.replace("<", "\\u003c"),
        plotly=resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
        script=here.joinpath("plots.js").read_text("utf-8"),
    )


def _leaders(results: Results, leaders: list[StoredTrial]) -> str:
    if not leaders:
        return _paragraph(no_winner_text(results))
    names = list(dict.fromkeys(name for trial in leaders for name in results.searched(trial)))
    bests = [key for key in with_prefix(leaders[0], "best/") if key not in results.metrics]
    extras = {f"best/{key}": f"best {key}" for key in bests[:3]}
    extras |= {f"final/{k}": f"final {k}" for k in list(with_prefix(leaders[0], "final/"))[:3]}
    rows = [
        [
            trial.uid,
            *map(format_value, trial.values),
            *(format_value(trial.own_attrs.get(k, "")) for k in extras),
        ]
        + [value_text(trial.params[name]) if name in trial.params else "" for name in names]
        for trial in leaders
    ]
    head = _cells("th", ["trial", *results.metrics, *extras.values(), *names])
    return f"<div class=wide><table>{head}{''.join(_cells('td', r) for r in rows)}</table></div>"


def _stopped(results: Results, trials: list[StoredTrial]) -> str:
    stopped = [trial for trial in trials if "detail" in trial.own_attrs]
    rows = [
        [t.uid, state_text(t), params_text(results, t), t.own_attrs["detail"]]
        for t in stopped[-MOST_STOPPED:]
    ]
    table = _cells("th", ["trial", "", "parameters", "why"]) + "".join(
        _cells("td", r) for r in rows
    )
    title = f"Why {counted(len(rows), 'trial')} did not rank" + " (the latest)" * (
        len(rows) < len(stopped)
    )
    section = f"<h2>Stopped trials</h2><details id=stopped><summary>{title}</summary>"
    return f"{section}<div class=scrolls><table>{table}</table></div></details>" if rows else ""


def _failures(results: Results) -> str:
    causes, parts = results.failures_by_cause(), []
    for cause, trials in list(causes.items())[:MOST_CAUSES]:
        directory = results.directory(latest := trials[-1])
        log = log_excerpt(directory, 3000) if directory else ""
        title = _escaped(f"{counted(len(trials), 'trial')}: {cause}")
        about = _paragraph(f"The latest is {latest.uid}: {params_text(results, latest)}")
        trace = f"<pre>{_escaped(log)}</pre>" if log else ""
        parts.append(f"<details><summary>{title}</summary>{about}{trace}</details>")
    if len(causes) > MOST_CAUSES:
        parts.append(_paragraph(f"… and {len(causes) - MOST_CAUSES:,} more causes."))
    return "".join(parts) or "<p>No trial failed.</p>"


def _reproduce(results: Results, winner: StoredTrial, study_words: Sequence[str]) -> str:
    launches = [x for x in results.stored.launches if x["started"] <= str(winner.ended)]
    launch = launches[-1] if launches else {}
    facts = {
        "trial": winner.uid,
        "parameters": json.dumps(winner.nested_params, ensure_ascii=False),
        "run.seed": winner.system_attrs.get(keys.RUN_SEED),
        "objective": launch.get("settings", {}).get("objective"),
        "command": shlex.join(masked(launch.get("settings", {}).get("command", ()))),
        "git commit": launch.get("git_commit"),
        "versions": ", ".join(f"{name} {v}" for name, v in launch.get("versions", {}).items()),
        "weights": _weights(results, winner),
    }
    rows = [f"<tr><th>{k}<td>{_escaped(v)}" for k, v in facts.items() if v not in (None, False, "")]
    which = "the winner" if len(results.metrics) == 1 else "the front's first trial"
    return (
        f"<h2>Reproducing {which}</h2><table class=facts>{''.join(rows)}</table>"
        "<p>To repeat it exactly; and to see whether its result holds under other seeds:</p>"
        f"<pre>{_escaped(command('try', *study_words, '--trial', winner.number))}\n"
        f"{_escaped(command('rerun', *study_words))}</pre>"
    )


def _weights(results: Results, winner: StoredTrial) -> str | None:
    directory = results.directory(winner)
    if directory and (best := path_to_read(directory / BEST)).exists():
        return f"{results.folder.name}/{winner.uid}/{best.name}"
    return no_weights_text(results, winner)


def is_a_report(file: Path) -> bool:
    with file.open("rb") as page:
        return " · trialwatch</title>".encode() in page.read(4000)


def _cells(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_escaped(cell)}</{tag}>' for cell in cells)}</tr>"


def _paragraph(text: str) -> str:
    return f"<p>{_escaped(text)}</p>"


def _escaped(text: object) -> str:
    return escape(printable_lines(without_secrets(str(text))))
