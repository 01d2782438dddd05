"""Writes the report, by filling in the template `page.html`.

A function named `…_html` returns markup. Every text of the user's passes through `_escape` on its
way in, or goes in as JSON.
"""

import html
import json
import shlex
from argparse import Namespace
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from trialwatch._commands.best import MAX_OTHER_KEYS, edge_hints, other_best_keys
from trialwatch._commands.formatting import (
    command_text,
    counts_text,
    epoch_totals_text,
    no_weights_text,
    no_winner_text,
    params_text,
    state_text,
    study_words,
    value_text,
)
from trialwatch._commands.report.plots import plot_data, trials_to_plot
from trialwatch._config.study_file import is_stored
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.files import BEST, atomic_write, log_excerpt
from trialwatch._core.masking import masked
from trialwatch._core.ownership import path_to_read
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import counted, format_value, printable, printable_lines
from trialwatch._storage.records import StoredTrial
from trialwatch._study.locate import locate
from trialwatch._study.results import Results, attrs_under, searched_params

# These keep the page of a large study short enough to read.
MAX_LEADERS = 10
MAX_FRONT = 100
MAX_CAUSES = 20
MAX_STOPPED = 200
MAX_LOG_CHARACTERS = 3000

# A report is known by the end of its title, which `page.html` has within its first bytes.
SIGNATURE = " · trialwatch</title>".encode()
SIGNATURE_WITHIN_BYTES = 4000


def report(arguments: Namespace) -> int:
    results = Results(locate(arguments.study, arguments.overrides))
    file = _choose_file(results, arguments.output)
    # The commands that the page suggests need a study file, which this one may not have named.
    words = ["study.yaml"] if is_stored(Path(arguments.study)) else study_words(arguments)
    page = page_html(results, words)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as stream:
            stream.write(page.encode())
    except OSError as error:
        raise InputError(f"{file} cannot be written ({error.strerror}). Use -o FILE.") from None
    print(printable(file))
    return 0


def _choose_file(results: Results, requested: Path | None) -> Path:
    """Where the report goes. Raises `InputError` if it would replace a file that it should not."""
    file = requested or _default_file(results)
    if not requested and file.is_file() and not _is_a_report(file):
        raise InputError(f"{file} exists, and trialwatch did not write it. Use -o FILE.")
    if file.suffix.lower() not in (".html", ".htm") and file.exists():
        raise InputError(f"{file} exists, and is not a page. Name a file that ends in .html.")
    return file


def _default_file(results: Results) -> Path:
    """`report.html` in the study's folder, or `report.1.html` for the set-aside `<name>.1`."""
    study = results.study
    if keys.SET_ASIDE in results.stored.user_attrs:
        number = study.name.rpartition(".")[2]
        return study.output / f"report.{number}.html"
    return study.output / "report.html"


def _is_a_report(file: Path) -> bool:
    with file.open("rb") as page:
        return SIGNATURE in page.read(SIGNATURE_WITHIN_BYTES)


def page_html(results: Results, words: Sequence[str]) -> str:
    """The whole page. `words` name the study in the commands that the page suggests."""
    limit = MAX_FRONT if results.is_multi_objective else MAX_LEADERS
    leaders = results.ranked()[:limit]
    plotted = trials_to_plot(results, leaders)
    summary = _summary_html(results)
    data = json.dumps(plot_data(results, plotted, leaders), separators=(",", ":"))
    package = resources.files(__package__)
    template = Template(package.joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        name=_escape(results.stored.name),
        summary=summary,
        leaders_title="The Pareto front" if results.is_multi_objective else "Best trials",
        leaders=_leaders_html(results, leaders),
        sample=_sample_html(results, len(plotted)),
        marks=_legend_html(results),
        stopped=_stopped_html(plotted),
        failures=_failures_html(results),
        reproduce=_reproduce_html(results, leaders[0], words) if leaders else "",
        data=data.replace("<", "\\u003c"),  # so that no text can close the script element
        plotly=resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
        script=package.joinpath("plots.js").read_text("utf-8"),
    )


def _summary_html(results: Results) -> str:
    pairs = zip(results.directions, results.metrics, strict=True)
    goal = ", ".join(f"{direction} {metric}" for direction, metric in pairs)
    parts = [goal, counts_text(results), epoch_totals_text(results.epoch_totals())]
    return " · ".join(map(_escape, parts))


def _leaders_html(results: Results, leaders: list[StoredTrial]) -> str:
    """The table of the leaders, and the hints about the winner's ranges."""
    if not leaders:
        return _paragraph_html(no_winner_text(results))
    winner = leaders[0]
    attr_titles = {f"best/{key}": f"best {key}" for key in other_best_keys(results, winner)}
    for key in list(attrs_under(winner, "final/"))[:MAX_OTHER_KEYS]:
        attr_titles[f"final/{key}"] = f"final {key}"
    param_names: dict[str, Any] = {}
    for trial in leaders:
        param_names |= searched_params(trial)

    rows = []
    for trial in leaders:
        params = trial.params
        row = [trial.uid, *map(format_value, trial.values)]
        row += [format_value(trial.own_attrs.get(attr, "")) for attr in attr_titles]
        row += [value_text(params[name]) if name in params else "" for name in param_names]
        rows.append(row)
    header = ["trial", *results.metrics, *attr_titles.values(), *param_names]
    hints = [] if results.is_multi_objective else edge_hints(results.space, winner)
    paragraphs = "".join(map(_paragraph_html, hints))
    return f"<div class=wide>{_table_html(header, rows)}</div>{paragraphs}"


def _sample_html(results: Results, n_plotted: int) -> str:
    """A remark that the plots leave some trials out, if they do."""
    if n_plotted >= results.n_done:
        return ""
    return _paragraph_html(
        f"The plots below show {n_plotted:,} of {results.n_done:,} trials, evenly sampled."
    )


def _legend_html(results: Results) -> str:
    legend = "Stars are the front." if results.is_multi_objective else "The star is the winner."
    if results.infeasible:
        legend += " Crosses break a constraint."
    return legend


def _stopped_html(trials: list[StoredTrial]) -> str:
    """The section that tells why trials were pruned or are infeasible, if any of them say."""
    stopped = [trial for trial in trials if "detail" in trial.own_attrs]
    if not stopped:
        return ""
    rows = [
        [trial.uid, state_text(trial), params_text(trial), trial.own_attrs["detail"]]
        for trial in stopped[-MAX_STOPPED:]
    ]
    title = f"Why {counted(len(rows), 'trial')} did not rank"
    if len(rows) < len(stopped):
        title += " (the latest)"
    table = _table_html(["trial", "", "parameters", "why"], rows)
    return (
        f"<h2>Stopped trials</h2><details id=stopped><summary>{title}</summary>"
        f"<div class=scrolls>{table}</div></details>"
    )


def _failures_html(results: Results) -> str:
    by_cause = results.failures_by_cause()
    if not by_cause:
        return "<p>No trial failed.</p>"
    commonest = list(by_cause.items())[:MAX_CAUSES]
    parts = [_cause_html(results, cause, trials) for cause, trials in commonest]
    if len(by_cause) > MAX_CAUSES:
        parts.append(_paragraph_html(f"… and {len(by_cause) - MAX_CAUSES:,} more causes."))
    return "".join(parts)


def _cause_html(results: Results, cause: str, trials: list[StoredTrial]) -> str:
    """One cause of failure, which unfolds to the log of the latest trial that it ended."""
    latest = trials[-1]
    title = _escape(f"{counted(len(trials), 'trial')}: {cause}")
    body = _paragraph_html(f"The latest is {latest.uid}: {params_text(latest)}")
    directory = results.directory(latest)
    log = log_excerpt(directory, MAX_LOG_CHARACTERS) if directory else ""
    if log:
        body += f"<pre>{_escape(log)}</pre>"
    return f"<details><summary>{title}</summary>{body}</details>"


def _reproduce_html(results: Results, winner: StoredTrial, words: Sequence[str]) -> str:
    """The section with what trained the winner, and the commands that train it again."""
    launch = _launch_that_finished(results, winner)
    settings = launch.get("settings", {})
    versions = [f"{package} {version}" for package, version in launch.get("versions", {}).items()]
    facts = {
        "trial": winner.uid,
        "parameters": json.dumps(winner.nested_params, ensure_ascii=False),
        "run.seed": winner.system_attrs.get(keys.RUN_SEED),
        "objective": settings.get("objective"),
        "command": shlex.join(masked(settings.get("command", ()))),
        "git commit": launch.get("git_commit"),
        "versions": ", ".join(versions),
        "weights": _weights_text(results, winner),
    }
    rows = "".join(f"<tr><th>{label}<td>{_escape(fact)}" for label, fact in facts.items() if fact)
    which = "the front's first trial" if results.is_multi_objective else "the winner"
    try_command = command_text("try", *words, "--trial", winner.number)
    rerun_command = command_text("rerun", *words)
    return (
        f"<h2>Reproducing {which}</h2><table class=facts>{rows}</table>"
        "<p>To repeat it exactly; and to see whether its result holds under other seeds:</p>"
        f"<pre>{_escape(try_command)}\n{_escape(rerun_command)}</pre>"
    )


def _launch_that_finished(results: Results, trial: StoredTrial) -> Mapping[str, Any]:
    """The record of the last launch that started before a trial ended. Empty, if there is none."""
    earlier = [
        launch for launch in results.stored.launches if launch["started"] <= str(trial.ended)
    ]
    return earlier[-1] if earlier else {}


def _weights_text(results: Results, trial: StoredTrial) -> str | None:
    """The path of a trial's `best.pt` within the study's folder, or why it has no weights."""
    directory = results.directory(trial)
    if directory:
        file = path_to_read(directory / BEST)
        if file.exists():
            return f"{results.folder.name}/{trial.uid}/{file.name}"
    return no_weights_text(results, trial)


def _table_html(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    body = "".join(_row_html("td", row) for row in rows)
    return f"<table>{_row_html('th', header)}{body}</table>"


def _row_html(cell_tag: str, cells: Sequence[str]) -> str:
    content = "".join(f"<{cell_tag}>{_escape(cell)}</{cell_tag}>" for cell in cells)
    return f"<tr>{content}</tr>"


def _paragraph_html(text: str) -> str:
    return f"<p>{_escape(text)}</p>"


def _escape(text: object) -> str:
    """Text as HTML that shows it as it is, but with secrets masked and control characters spelt."""
    return html.escape(printable_lines(without_secrets(str(text))))
