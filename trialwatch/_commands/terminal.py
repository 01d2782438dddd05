"""A launch's progress in place: on a terminal, or in a notebook's cell."""

import io
import os
import sys
import time
from collections import deque
from contextlib import suppress
from typing import Any

import rich.live
from optuna.trial import TrialState
from rich.console import Console, RenderableType
from rich.text import Text

from trialwatch._commands.progress import Lines
from trialwatch._commands.terminal_layout import FAILURES, LEADERS, Standing, live_layout
from trialwatch._config.study_file import StudyFile
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, cause_of
from trialwatch._study.scheduling.scheduler import Plan


class InPlace(Lines):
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
