"""The HTML in which a notebook shows `trialwatch.results`: the verdict, the leaders and the curves.

It has no script, style sheet or link, so it looks the same wherever the notebook is opened. Text
and axes take the notebook's own colour, and so suit a light theme and a dark one.
"""

from collections.abc import Sequence
from html import escape

from trialwatch._commands.notebook_chart import Line, Stroke, chart_svg, stroke_svg
from trialwatch._commands.tables import Rows
from trialwatch._core import keys
from trialwatch._core.text import counted, printable, thinned
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results

# More of them would make the notebook's file larger, and the chart no clearer.
MAX_OTHER_CURVES = 30

# Each can be told from white and from near black, and most from each other with colour blindness.
LEADER_COLOURS = ("#2b8ad6", "#d9730d", "#12a072", "#c765a3", "#8f7be8")
BASELINE_STROKE = Stroke("currentColor", width=2, is_dashed=True)
OTHER_STROKE = Stroke("#888888", width=1, opacity=0.6)

# Without these classes, a notebook typesets as mathematics whatever stands between two $.
NO_MATHJAX = "tex2jax_ignore mathjax_ignore"
TEXT_STYLE = "margin:0.3em 0;white-space:pre-wrap;overflow-wrap:anywhere"
CELL_STYLE = "text-align:left;vertical-align:top;padding:0.2em 0.6em"


def results_html(
    results: Results, verdict: list[str], heading: str, trials: list[StoredTrial], rows: Rows
) -> str:
    """The whole output. `rows` are a header, and then a row of text for each of the `trials`."""
    strokes = _strokes(trials)
    parts = [_verdict_html(verdict), _paragraph(heading)]
    if trials:
        parts.append(_table_html(rows, strokes))
    parts.append(_curves_html(results, trials, strokes))
    return f'<div class="{NO_MATHJAX}">{"".join(parts)}</div>'


def _strokes(trials: list[StoredTrial]) -> list[Stroke]:
    """How each trial of the table is drawn. Colours repeat only on a long Pareto front."""
    strokes = []
    for position, trial in enumerate(trials):
        colour = LEADER_COLOURS[position % len(LEADER_COLOURS)]
        leader_stroke = Stroke(colour, width=2.5 if position == 0 else 1.5)
        strokes.append(BASELINE_STROKE if keys.is_baseline(trial) else leader_stroke)
    return strokes


def _verdict_html(lines: list[str]) -> str:
    if not lines:
        return ""
    headline, *details = lines
    html = _paragraph(headline, "font-weight:bold")
    for line in details:
        html += _paragraph(line.lstrip(), "font-family:monospace;margin-left:1.5em")
    return f'<div style="margin-bottom:1em">{html}</div>'


def _paragraph(text: str, style: str = "") -> str:
    # Not <p>, in which a notebook justifies the text.
    return f'<div style="{TEXT_STYLE};{style}">{escape(text)}</div>'


def _table_html(rows: Rows, strokes: Sequence[Stroke]) -> str:
    """The table, which is also the chart's legend: each row starts with a piece of its line."""
    header, *body = rows
    lines = [
        _row_html("td", stroke_svg(stroke), row) for stroke, row in zip(strokes, body, strict=True)
    ]
    return (
        '<table style="margin:0.3em 0;table-layout:auto">'
        f"<thead>{_row_html('th', '', header)}</thead><tbody>{''.join(lines)}</tbody></table>"
    )


def _row_html(tag: str, legend: str, texts: Sequence[str]) -> str:
    *short, parameters = [escape(printable(text)) for text in texts]
    cells = [
        f'<{tag} style="{CELL_STYLE};white-space:nowrap">{cell}</{tag}>'
        for cell in [legend, *short]
    ]
    cells.append(f'<{tag} style="{CELL_STYLE};overflow-wrap:anywhere">{parameters}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>"


def _curves_html(results: Results, leaders: list[StoredTrial], strokes: list[Stroke]) -> str:
    """A chart for each objective, with the table's trials in front of a sample of the others."""
    in_table = {trial.number for trial in leaders}
    others = [trial for trial in results.complete_and_pruned if trial.number not in in_table]
    sample = thinned(others, MAX_OTHER_CURVES)
    results.read_reports([*leaders, *sample])

    x_title = "step" if results.reports_by_step else "epoch"
    charts = []
    for objective, metric in enumerate(results.metrics):
        front = [
            _line(trial, objective, stroke) for trial, stroke in zip(leaders, strokes, strict=True)
        ]
        back = [_line(trial, objective, OTHER_STROKE) for trial in sample]
        charts.append(chart_svg(front, back, x_title, printable(metric)))
    html = "".join(charts)
    if html and sample:
        which = counted(len(others), "other trial")
        if len(sample) < len(others):
            which = f"{len(sample)} of {which}"
        html += _paragraph(f"In grey: {which}.", "opacity:0.75")
    return html


def _line(trial: StoredTrial, objective: int, stroke: Stroke) -> Line:
    points = [(step, values[objective]) for step, values in trial.curve.items()]
    return Line(f"Trial {trial.number}", points, stroke)
