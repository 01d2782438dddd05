"""The progress views that redraw one picture in place: on a terminal, or in a notebook's cell.

The picture has a progress bar, the counts of trials, and tables of the running trials, the leaders
and the latest failures. `Scoreboard` keeps what it shows up to date, and `_picture` lays that out.
This module imports rich, so it is imported only when one of its views is used.
"""

import math
import os
import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from optuna.trial import TrialState
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from trialwatch._commands.formatting import counts_text, params_text, trial_epochs_text
from trialwatch._commands.progress import ProgressView
from trialwatch._commands.tables import live_table, render_lines, single_line
from trialwatch._config.settings import Settings
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.text import format_duration, format_value, thinned
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, failure_cause
from trialwatch._study.scheduling.scheduler import Plan

# With these sizes the picture fits a terminal of 80 by 24.
BAR_WIDTH = 24
SPARKLINE_WIDTH = 24
EPOCH_WIDTH = 7
VALUE_WIDTH = 9
MAX_METRIC_WIDTH = 18
MAX_LEADERS = 3
MAX_FAILURES = 3

# The lines that are not free for running trials: the two at the top, the blank line and header of
# their table, "and 3 more", and one for the cursor.
RESERVED_LINES = 6
LINES_ABOVE_A_TABLE = 2  # a blank line and the header

# A notebook does not tell its size.
NOTEBOOK_WIDTH = 100
NOTEBOOK_HEIGHT = 40

# The time left follows the pace of this many milestones. More would be steadier, but slower to
# follow a search that prunes more as it goes.
RECENT_MILESTONES = 20


class Glyphs(NamedTuple):
    """The characters of the progress bar, and a sparkline's from lowest to highest."""

    bar_done: str
    bar_left: str
    levels: str


UNICODE = Glyphs("━", "─", "▁▂▃▄▅▆▇█")
ASCII = Glyphs("#", ".", "_.-~^")


class Milestone(NamedTuple):
    """A moment at which the number of done trials had grown."""

    time: float
    n_done: int


class Scoreboard:
    """What the picture shows. It is updated from the trials that changed, and not from all."""

    def __init__(self, results: Results, total: int | None, settings: Settings) -> None:
        self.results = results
        self.total = total
        self.leaders: list[StoredTrial] = []  # with several objectives, the whole front
        self.failures: deque[StoredTrial] = deque(maxlen=MAX_FAILURES)  # of this launch
        self.seconds_elapsed = 0.0
        self.seconds_left: float | None = None
        self._settings = settings
        self._running: dict[int, StoredTrial] = {}
        self._excluded = results.excluded
        self._start_time = time.monotonic()
        self._budget_spent_at_start = results.budget_spent()
        self._milestones = deque(
            [Milestone(self._start_time, results.n_done)], maxlen=RECENT_MILESTONES
        )

    @property
    def running(self) -> list[StoredTrial]:
        return [self._running[number] for number in sorted(self._running)]

    def update(self, changed: list[StoredTrial]) -> None:
        for trial in changed:
            if trial.state == TrialState.RUNNING:
                self._running[trial.number] = trial
            else:
                self._running.pop(trial.number, None)
            if trial.state == TrialState.FAIL:
                self.failures.append(trial)
        self._update_leaders(changed)

        now = time.monotonic()
        if self.results.n_done > self._milestones[-1].n_done:
            self._milestones.append(Milestone(now, self.results.n_done))
        self.seconds_elapsed = now - self._start_time
        self.seconds_left = self._estimate_seconds_left(now)

    def _update_leaders(self, changed: list[StoredTrial]) -> None:
        results = self.results
        if results.excluded == self._excluded:
            leaders = results.ranking.winners(self.leaders + changed)
        else:  # an exclusion, or its undoing, can bring any trial to the top
            self._excluded = results.excluded
            leaders = results.ranked()
        self.leaders = leaders if results.is_multi_objective else leaders[:MAX_LEADERS]

    def _estimate_seconds_left(self, now: float) -> float | None:
        """The time until the first of the study's limits is reached, if that can be told yet."""
        if self.results.n_done == self.total:
            return None
        estimates = [self._seconds_to_total(now), self._seconds_to_budget(now)]
        if self._settings.timeout:
            estimates.append(self._start_time + self._settings.timeout - now)
        return min((seconds for seconds in estimates if seconds is not None), default=None)

    def _seconds_to_total(self, now: float) -> float | None:
        oldest = self._milestones[0]
        latest = self._milestones[-1]
        n_recent = latest.n_done - oldest.n_done
        if not self.total or n_recent < self._settings.workers:  # too few to show the pace
            return None
        seconds_per_trial = (latest.time - oldest.time) / n_recent
        spent_on_next_trial = min(seconds_per_trial, now - latest.time)
        return seconds_per_trial * (self.total - self.results.n_done) - spent_on_next_trial

    def _seconds_to_budget(self, now: float) -> float | None:
        budget = self.results.budget
        has_finished_a_trial = len(self._milestones) > 1
        if not budget or not has_finished_a_trial:
            return None
        spent = self.results.budget_spent()
        spent_in_this_launch = spent - self._budget_spent_at_start
        if spent_in_this_launch <= 0:
            return None
        seconds_per_unit = (now - self._start_time) / spent_in_this_launch
        return seconds_per_unit * (budget.amount - spent)


class LiveProgress(ProgressView):
    """A progress view that keeps a scoreboard. A subclass implements `draw`."""

    states_with_reports = (TrialState.RUNNING,)
    scoreboard: Scoreboard | None = None

    @abstractmethod
    def draw(self, scoreboard: Scoreboard) -> None:
        """Replace the last picture with one of this scoreboard."""

    def show_start(self, results: Results, plan: Plan) -> None:
        self.scoreboard = Scoreboard(results, plan.total, self.study.settings)
        # The failures of earlier launches are not shown again.
        trials = [trial for trial in results.trials if trial.state != TrialState.FAIL]
        self.show_changes(results, trials)

    def show_changes(self, results: Results, changed: list[StoredTrial]) -> None:
        if self.scoreboard is not None:
            self.scoreboard.update(changed)
            self.draw(self.scoreboard)


class TerminalProgress(LiveProgress):
    """Draws the picture at the bottom of a terminal, and erases it when the launch ends.

    Errors in writing are ignored, because a closed terminal must not end the search.
    """

    def __init__(self, study: StudyFile, verbose: bool = False) -> None:
        super().__init__(study, verbose)
        # rich's own reading of NO_COLOR would leave bold and dim text.
        self._console = Console(
            file=self._stream,
            no_color=False,
            color_system=None if os.environ.get("NO_COLOR") else "auto",
        )
        self._live = Live(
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
        with suppress(OSError):
            self._console.print(Text(text), soft_wrap=True)

    def draw(self, scoreboard: Scoreboard) -> None:
        glyphs = UNICODE if self._console.encoding.startswith("utf") else ASCII
        with suppress(OSError):
            self._live.update(_picture(scoreboard, self._console.height, glyphs), refresh=True)

    def end(self) -> None:
        """Erase the picture, and leave its failures on the screen as plain lines."""
        try:
            super().end()
        finally:
            with suppress(OSError):
                self._live.stop()
        if self.scoreboard is not None:
            for trial in self.scoreboard.failures:
                self.note(f"Trial {trial.uid} failed: {failure_cause(trial)}")


class NotebookProgress(LiveProgress):
    """Draws the picture as plain text, in one output of a notebook's cell."""

    _display_handle: Any = None

    def draw(self, scoreboard: Scoreboard) -> None:
        lines = render_lines(_picture(scoreboard, NOTEBOOK_HEIGHT, UNICODE), NOTEBOOK_WIDTH)
        output = {"text/plain": "\n".join(lines)}
        if self._display_handle is None:
            display = sys.modules["IPython.display"].display  # IPython is no dependency of ours
            self._display_handle = display(output, raw=True, display_id=True)
        else:
            self._display_handle.update(output, raw=True)


def _picture(scoreboard: Scoreboard, height: int, glyphs: Glyphs) -> RenderableType:
    """The whole picture. It lists only as many running trials as fit in `height` lines."""
    results = scoreboard.results
    running = scoreboard.running
    leaders = scoreboard.leaders[:MAX_LEADERS]
    failures = list(scoreboard.failures)
    other_lines = sum(LINES_ABOVE_A_TABLE + len(rows) for rows in (leaders, failures) if rows)
    max_running = max(1, height - RESERVED_LINES - other_lines)

    parts: list[RenderableType] = [
        _headline(scoreboard, glyphs),
        single_line(f"{results.stored.name}: {counts_text(results)}", "dim"),
    ]
    if running:
        parts += ["", _running_table(results, running[:max_running], glyphs)]
    if len(running) > max_running:
        parts.append(single_line(f"and {len(running) - max_running} more", "dim"))
    if leaders:
        parts += ["", _leaders_table(results, leaders)]
    if failures:
        rows = [[str(trial.number), failure_cause(trial)] for trial in failures]
        parts += ["", live_table([["Failed", "cause"], *rows], "red")]
    return Group(*parts)


def _headline(scoreboard: Scoreboard, glyphs: Glyphs) -> Text:
    """The progress bar, the trials that are done, the budget that is spent, and the times."""
    results = scoreboard.results
    budget = results.budget
    spent = results.budget_spent()
    shares_of_limits = []
    if scoreboard.total:
        shares_of_limits.append(results.n_done / scoreboard.total)
    if budget:
        shares_of_limits.append(spent / budget.amount)

    line = single_line("")
    if shares_of_limits:
        filled = round(BAR_WIDTH * min(1, max(shares_of_limits)))
        line.append(glyphs.bar_done * filled, "cyan")
        line.append(glyphs.bar_left * (BAR_WIDTH - filled) + "  ", "dim")
    out_of = f"/{scoreboard.total:,}" if scoreboard.total else ""
    line.append(f"{results.n_done:,}{out_of} trials", "bold")
    if budget:
        line.append(f", {budget.progress(spent)}")
    line.append(f"  {_whole_seconds_text(scoreboard.seconds_elapsed)} elapsed")
    if scoreboard.seconds_left is not None:
        line.append(f", about {_whole_seconds_text(scoreboard.seconds_left)} left")
    return line


def _whole_seconds_text(seconds: float) -> str:
    return format_duration(max(1, round(seconds)))


def _running_table(results: Results, trials: list[StoredTrial], glyphs: Glyphs) -> Table:
    """The running trials. Cells are padded, so that the columns stay put between redraws."""
    rows = [["Running", "epoch", results.metrics[0][-MAX_METRIC_WIDTH:], "", "samples/s"]]
    for trial in trials:
        curve = [values[0] for values in trial.curve.values()]
        latest_value = format_value(curve[-1]) if curve else ""
        rows.append(
            [
                str(trial.number),
                trial_epochs_text(trial).ljust(EPOCH_WIDTH),
                latest_value.ljust(VALUE_WIDTH),
                _sparkline(curve, glyphs.levels).ljust(SPARKLINE_WIDTH),
                _throughput_text(trial),
            ]
        )
    return live_table(rows, "cyan")


def _throughput_text(trial: StoredTrial) -> str:
    _, samples_per_second = trial.system_attrs.get(keys.PACE, (None, None))
    if not samples_per_second:
        return ""
    decimals = 0 if samples_per_second >= 100 else 2
    return f"{samples_per_second:,.{decimals}f}"


def _leaders_table(results: Results, leaders: list[StoredTrial]) -> Table:
    title = "Front" if results.is_multi_objective else "Best"
    rows = [[title, "  ".join(results.metrics), "parameters"]]
    for trial in leaders:
        values = "  ".join(map(format_value, trial.values))
        rows.append([str(trial.number), values, params_text(trial)])
    return live_table(rows, "green")


def _sparkline(curve: Sequence[float], levels: str) -> str:
    """A curve as one line of characters, with `!` for a value that is not finite."""
    # Halved, so that no difference of two can overflow.
    halves = [value / 2 for value in thinned(curve, SPARKLINE_WIDTH)]
    finite = [half for half in halves if math.isfinite(half)]
    low = min(finite, default=0)
    span = max(finite, default=0) - low
    characters = []
    for half in halves:
        if math.isfinite(half):
            height = (half - low) / (span or 1)
            characters.append(levels[round(height * (len(levels) - 1))])
        else:
            characters.append("!")
    return "".join(characters)
