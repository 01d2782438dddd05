"""A launch's progress in place: on a terminal, or in a notebook's cell."""

import io
import math
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import rich.live
from optuna.trial import TrialState
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from trialwatch._commands.formatting import counts_text, params_text, progress
from trialwatch._commands.progress import LineProgress
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.text import format_duration, format_value, printable, thinned
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, cause_of
from trialwatch._study.scheduling.scheduler import Plan

# One picture of a running search, at most as wide and as tall as it is allowed.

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
            [str(t.number), "  ".join(map(format_value, t.values)), params_text(results, t)]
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
    line.append(f"  {format_duration(max(1, round(standing.elapsed)))} elapsed")
    if standing.left is not None:
        line.append(f", about {format_duration(max(1, round(standing.left)))} left")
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
                (format_value(curve[-1]) if curve else "").ljust(9),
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


class InPlace(LineProgress):
    with_reports = (TrialState.RUNNING,)

    def begin(self, plan: Plan) -> None:
        results = self.open(plan)
        self.standing, self._started = Standing(plan.total), time.monotonic()
        self._running: dict[int, StoredTrial] = {}
        self._excluded = results.excluded
        self._spent_before = results.spent() if results.budget else 0
        self._marks = deque([(self._started, results.done)], maxlen=20)  # the recent pace counts
        self.show(results, [trial for trial in results.trials if trial.state != TrialState.FAIL])

    def show(self, results: Results, changed: list[StoredTrial]) -> None:
        standing, now = self.standing, time.monotonic()
        self._running |= {trial.number: trial for trial in changed}
        self._running = {n: t for n, t in self._running.items() if t.state == TrialState.RUNNING}
        standing.running = [self._running[number] for number in sorted(self._running)]
        same, self._excluded = self._excluded == results.excluded, results.excluded
        leaders = results.ranking.winners(standing.leaders + changed) if same else results.ranked()
        standing.leaders = leaders[: LEADERS if len(results.metrics) == 1 else None]
        standing.failures += [trial for trial in changed if trial.state == TrialState.FAIL]
        del standing.failures[:-FAILURES]
        if results.done > self._marks[-1][1]:
            self._marks.append((now, results.done))
        standing.elapsed, standing.left = now - self._started, self._left(results, now)
        self.draw(results)

    def _left(self, results: Results, now: float) -> float | None:
        (since, done_then), (latest, done) = self._marks[0], self._marks[-1]
        ends = []
        if results.done == self.total:
            return None
        if self.total and done - done_then >= self.study.settings.workers:
            each = (latest - since) / (done - done_then)
            ends.append(each * (self.total - results.done) - min(each, now - latest))
        if results.budget and done > done_then and (spent := results.spent()) > self._spent_before:
            pace = (now - self._started) / (spent - self._spent_before)
            ends.append(pace * (results.budget.amount - spent))
        if timeout := self.study.settings.timeout:
            ends.append(self._started + timeout - now)
        return min(ends, default=None)

    def draw(self, results: Results) -> None:
        raise NotImplementedError


class Terminal(InPlace):
    def __init__(self, study: StudyFile, verbose: bool = False) -> None:
        super().__init__(study, verbose)
        self._console = Console(file=self._stream, no_color=False, color_system=_colours())
        self._live = rich.live.Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def starting(self) -> None:
        with suppress(OSError):
            self._live.update(Text("Importing the objective", "dim"))
            self._live.start(refresh=True)

    def write(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal must not end the search
            self._console.print(Text(text), soft_wrap=True)

    def draw(self, results: Results) -> None:
        plain = not self._console.encoding.startswith("utf")
        with suppress(OSError):
            picture = live_layout(results, self.standing, self._console.height, plain)
            self._live.update(picture, refresh=True)

    def end(self) -> None:
        try:
            super().end()
        finally:
            with suppress(OSError):
                self._live.stop()
        for trial in self.standing.failures if self.results else ():
            self.note(f"Trial {trial.uid} failed: {cause_of(trial)}")


class Notebook(InPlace):
    _cell: Any = None

    def draw(self, results: Results) -> None:
        text = {"text/plain": _as_text(live_layout(results, self.standing, 40, plain=False))}
        if self._cell is None:
            self._cell = sys.modules["IPython.display"].display(text, raw=True, display_id=True)
        else:
            self._cell.update(text, raw=True)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return "IPython.display" in sys.modules and hasattr(ipython and ipython.get_ipython(), "kernel")


def _colours() -> Any:
    return None if os.environ.get("NO_COLOR") else "auto"


def _as_text(picture: RenderableType) -> str:
    page = io.StringIO()
    Console(file=page, width=100, color_system=None, force_jupyter=False).print(picture)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


# Chooses how a launch shows its progress.


def progress_view(study: StudyFile, verbose: bool = False) -> LineProgress:
    on_terminal = sys.stderr.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")
    if on_terminal or "ipykernel" in sys.modules:
        if in_notebook():
            return Notebook(study, verbose)
        if on_terminal:
            return Terminal(study, verbose)
    return LineProgress(study, verbose)
