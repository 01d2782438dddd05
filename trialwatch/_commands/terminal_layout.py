"""One picture of a running search, at most as wide and as tall as it is allowed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from trialwatch._commands.formatting import counts_text, params_text, progress
from trialwatch._core import keys
from trialwatch._core.text import duration, printable, short, thinned
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, cause_of

BAR, SPARK = 24, 24
LEADERS, FAILURES = 3, 3


@dataclass
class Standing:
    """What the picture shows, kept up to date as trials finish."""

    total: int | None
    elapsed: float = 0.0
    left: float | None = None
    running: list[StoredTrial] = field(default_factory=list)
    leaders: list[StoredTrial] = field(default_factory=list)
    failures: list[StoredTrial] = field(default_factory=list)


def live_layout(results: Results, standing: Standing, height: int, plain: bool) -> RenderableType:
    """`plain` is for a terminal that can show only ASCII."""
    parts: list[RenderableType] = [_headline(results, standing, plain)]
    parts.append(_line(f"{printable(results.stored.name)}: {counts_text(results)}", "dim"))
    leaders, failures = standing.leaders[:LEADERS], standing.failures[-FAILURES:]
    room = max(1, height - 6 - sum(len(rows) + 2 for rows in (leaders, failures) if rows))
    if standing.running:
        parts += ["", _running(results, standing.running[:room], plain)]
    if len(standing.running) > room:
        parts.append(_line(f"and {len(standing.running) - room} more", "dim"))
    if leaders:
        rows = [
            [str(t.number), "  ".join(map(short, t.values)), params_text(results, t)]
            for t in leaders
        ]
        title = "Best" if len(results.metrics) == 1 else "Front"
        parts += ["", _table([title, "  ".join(results.metrics), "parameters"], rows, "green")]
    if failures:
        rows = [[str(t.number), cause_of(t)] for t in failures]
        parts += ["", _table(["Failed", "cause"], rows, "red")]
    return Group(*parts)


def sparkline(values: Sequence[float], plain: bool = False) -> str:
    marks = "_.-~^" if plain else "▁▂▃▄▅▆▇█"
    shown = thinned(values, SPARK)
    finite = [value / 2 for value in shown if math.isfinite(value)]
    low, span = min(finite, default=0), max(finite, default=0) - min(finite, default=0)
    return "".join(
        marks[round((value / 2 - low) / (span or 1) * (len(marks) - 1))]
        if math.isfinite(value)
        else "!"
        for value in shown
    )


def _headline(results: Results, standing: Standing, plain: bool) -> Text:
    line = _line("")
    budget, spent = results.budget, results.spent() if results.budget else 0
    if standing.total or budget:
        shares = results.done / (standing.total or math.inf), spent / budget.amount if budget else 0
        filled = round(BAR * min(1, max(shares)))
        line.append(("#" if plain else "━") * filled, "cyan")
        line.append(("." if plain else "─") * (BAR - filled) + "  ", "dim")
    line.append(
        f"{results.done:,}{f'/{standing.total:,}' if standing.total else ''} trials", "bold"
    )
    line.append(f", {budget.progress(spent)}" if budget else "")
    line.append(f"  {duration(max(1, round(standing.elapsed)))} elapsed")
    if standing.left is not None:
        line.append(f", about {duration(max(1, round(standing.left)))} left")
    return line


def _running(results: Results, trials: list[StoredTrial], plain: bool) -> Table:
    rows = []
    for trial in trials:
        curve = [values[0] for values in trial.curve.values()]
        rate = trial.system_attrs.get(keys.PACE, [None, None])[1]
        rows.append(
            [
                str(trial.number),
                progress(trial).ljust(7),
                (short(curve[-1]) if curve else "").ljust(9),
                sparkline(curve, plain).ljust(SPARK),
                f"{rate:,.{0 if rate >= 100 else 2}f}" if rate else "",
            ]
        )
    return _table(["Running", "epoch", results.metrics[0][-18:], "", "samples/s"], rows, "cyan")


def _table(header: list[str], rows: list[list[str]], colour: str) -> Table:
    table = Table(box=None, pad_edge=False, expand=True, header_style="bold")
    for index, title in enumerate(header):
        last = index == len(header) - 1
        width = {"ratio": 1} if last else {"min_width": 7, "max_width": 30}
        table.add_column(_line(printable(title)), no_wrap=True, **width)  # type: ignore[arg-type]
    for first, *rest in rows:
        table.add_row(_line(first, colour), *(_line(printable(cell)) for cell in rest))
    return table


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")  # a Text is never read as markup
