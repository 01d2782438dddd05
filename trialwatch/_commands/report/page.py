"""Writes the report as one HTML page, by filling in the template `page.html`.

A function named `…_html` returns markup. Every text passes through `_escape` on its way in, or
goes in as JSON.
"""

import html
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from optuna.trial import TrialState

from trialwatch._commands.report.blocks import (
    Block,
    Code,
    Facts,
    Fold,
    Headline,
    Paragraph,
    Plot,
    Section,
    Table,
)
from trialwatch._commands.report.contents import contents_of
from trialwatch._commands.report.plots import plot_data, trials_to_plot
from trialwatch._commands.report.source import Source
from trialwatch._commands.report.trials import failures_section, stopped_section
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import counted, printable_lines
from trialwatch._study.results import Results

# A page is known by the end of its title, which `page.html` has within its first bytes.
SIGNATURE = " · trialwatch</title>".encode()
SIGNATURE_WITHIN_BYTES = 4000

# In characters. A longer cell is wrapped, and a shorter one is kept on one line.
MAX_UNWRAPPED_CELL = 26


def page_html(source: Source) -> str:
    """The whole page: what the search found, its plots, and then how it was made."""
    results = source.results
    contents = contents_of(source)
    plotted = trials_to_plot(source)
    data = json.dumps(plot_data(source, plotted), separators=(",", ":"))
    package = resources.files(__package__)
    template = Template(package.joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        name=_escape(contents.name),
        findings=_sections_html(contents.verdict, contents.reruns, contents.leaders),
        recipe=_sections_html(contents.recipe),
        sample=_sample_html(results, len(plotted)),
        marks=_legend_html(source),
        unranked=_sections_html(stopped_section(source), failures_section(results)),
        method=_sections_html(
            contents.space, contents.budget, contents.selection, contents.versions
        ),
        data=data.replace("<", "\\u003c"),  # so that no text can close the script element
        plotly=resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
        script=package.joinpath("plots.js").read_text("utf-8"),
    )


def is_a_page(file: Path) -> bool:
    """Whether `page_html` made what is in a file."""
    with file.open("rb") as page:
        return SIGNATURE in page.read(SIGNATURE_WITHIN_BYTES)


def _sample_html(results: Results, n_plotted: int) -> str:
    """A remark on the complete and pruned trials that the plots leave out, if they leave any."""
    n_counting = len(results.complete_and_pruned)
    n_excluded = results.n_done - n_counting
    remarks = []
    if n_plotted < n_counting:
        remarks.append(f"The plots show {n_plotted:,} of {n_counting:,} trials, evenly sampled.")
    if n_plotted and n_excluded:
        remarks.append(f"The plots leave out {counted(n_excluded, 'excluded trial')}.")
    return _block_html(Paragraph(" ".join(remarks))) if remarks else ""


def _legend_html(source: Source) -> str:
    """What the marks in the scatter plots mean. Only those that are there are named."""
    results = source.results
    plottable = results.complete_and_pruned
    marks = ["Blue trials are complete."]
    if any(trial.state == TrialState.PRUNED for trial in plottable):
        marks.append(f"Grey ones were pruned, and stand at {_value_of_pruned_text(results)}.")
    if source.leaders:
        is_front = results.is_multi_objective
        marks.append("Stars are the front." if is_front else "The star is the winner.")
    if results.infeasible:
        marks.append("Crosses break a constraint.")
    if results.baseline in plottable:
        marks.append("The diamond is the baseline.")
    return " ".join(marks)


def _value_of_pruned_text(results: Results) -> str:
    if results.repeats > 1 and results.winners():
        return "the winner's value, plus their difference from it on the repeats that they trained"
    is_of_plain_optuna = not results.stored.launches  # which stores a pruned trial's last report
    if is_of_plain_optuna or results.settings.get("value", "best") != "best":
        return "the value that they had then"
    return "the best value that they had reached"


def _sections_html(*sections: Section) -> str:
    return "\n".join(
        f'<section id="{section.element_id}"><h2>{_escape(section.title)}</h2>'
        f"{_blocks_html(section.blocks)}</section>"
        for section in sections
        if section.blocks
    )


def _blocks_html(blocks: Sequence[Block]) -> str:
    return "\n".join(map(_block_html, blocks))


def _block_html(block: Block) -> str:
    match block:
        case Paragraph():
            return f"<p>{_escape(block.text)}</p>"
        case Headline():
            return f'<p class="headline">{_escape(block.text)}</p>'
        case Code():
            lines = _escape(block.text).splitlines(keepends=True)
            return "<pre>" + "".join(f"<span>{line}</span>" for line in lines) + "</pre>"
        case Facts():
            facts = block.known.items()
            items = [f"<dt>{_escape(label)}</dt><dd>{_escape(text)}</dd>" for label, text in facts]
            return f'<dl class="facts">{"".join(items)}</dl>'
        case Table():
            return _table_html(block)
        case Fold():
            tag = "<details open>" if block.is_open else "<details>"
            summary = f"<summary>{_escape(block.summary)}</summary>"
            return f"{tag}{summary}{_blocks_html(block.blocks)}</details>"
        case Plot():
            return f'<div id="{block.element_id}"></div>'


def _table_html(table: Table) -> str:
    """A table whose cells carry their titles, since a narrow screen shows each row as a card."""
    titles = [_escape(title) for title in table.header]
    header = "".join(f"<th>{title}</th>" for title in titles)
    rows = ["".join(map(_cell_html, titles, row)) for row in table.rows]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'<div class="table"><table><thead><tr>{header}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _cell_html(escaped_title: str, text: str) -> str:
    style = ' class="long"' if len(text) > MAX_UNWRAPPED_CELL else ""
    return f'<td data-title="{escaped_title}"{style}>{_escape(text)}</td>'


def _escape(text: str) -> str:
    """Text as HTML that shows it as it is, but with secrets masked and control characters spelt."""
    return html.escape(printable_lines(without_secrets(text)))
