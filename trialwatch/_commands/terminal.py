"""The progress views that redraw one picture in place: on a terminal, or in a notebook's cell.

`scoreboard` keeps what the picture shows up to date, and `picture` lays that out. This module
imports rich, so it is imported only when one of its views is used.
"""

import os
import sys
import time
from abc import abstractmethod
from contextlib import suppress
from typing import Any

from optuna.trial import TrialState
from rich.console import Console
from rich.live import Live
from rich.text import Text

from trialwatch._commands.formatting import trial_label
from trialwatch._commands.phase_trials import PhaseTrials, rerun_of_text
from trialwatch._commands.picture import ASCII, UNICODE, picture
from trialwatch._commands.progress import ProgressView
from trialwatch._commands.scoreboard import Scoreboard
from trialwatch._commands.tables import render_lines
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import failure_cause

# A notebook does not tell its size.
NOTEBOOK_WIDTH = 100
NOTEBOOK_HEIGHT = 40


class LiveProgress(ProgressView):
    """A progress view that keeps a scoreboard. A subclass implements `draw`."""

    states_with_reports = (TrialState.RUNNING,)
    scoreboard: Scoreboard | None = None  # of the phase that is running
    _launch_start: float | None = None

    @abstractmethod
    def draw(self, scoreboard: Scoreboard) -> None:
        """Replace the last picture with one of this scoreboard."""

    def show_start(self, phase: PhaseTrials) -> None:
        if self._launch_start is None:
            self._launch_start = time.monotonic()
        self.scoreboard = Scoreboard(phase, self.study.settings, self._launch_start)
        # The failures of earlier launches are not shown again.
        trials = [trial for trial in phase.trials if trial.state != TrialState.FAIL]
        self.show_changes(phase, trials)

    def show_changes(self, phase: PhaseTrials, changed: list[StoredTrial]) -> None:
        if self.scoreboard is not None:
            self.scoreboard.update(changed)
            self.draw(self.scoreboard)


class TerminalProgress(LiveProgress):
    """Draws the picture at the bottom of a terminal, and erases it when its phase ends.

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
        self._live = self._new_live()

    def _new_live(self) -> Live:
        return Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def starting(self) -> None:
        self.scoreboard = None
        # One that has drawn before would erase as many lines above it as its last picture had.
        self._live = self._new_live()
        with suppress(OSError):
            self._live.update(Text("Importing the objective", "dim"))
            self._live.start(refresh=True)

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._console.print(Text(text), soft_wrap=True)

    def draw(self, scoreboard: Scoreboard) -> None:
        glyphs = UNICODE if self._console.encoding.startswith("utf") else ASCII
        width, height = self._console.size
        with suppress(OSError):
            self._live.update(picture(scoreboard, width, height, glyphs), refresh=True)

    def end(self) -> None:
        """Erase the picture, and leave its failures on the screen as plain lines."""
        try:
            super().end()
        finally:
            with suppress(OSError):
                self._live.stop()
        if self.scoreboard is not None:
            for trial in self.scoreboard.failures:
                name = trial_label(trial)
                if keys.is_rerun(trial):
                    name = f"{trial.uid}, the {rerun_of_text(trial)},"
                self.note(f"Trial {name} failed: {failure_cause(trial)}")


class NotebookProgress(LiveProgress):
    """Draws the picture as plain text, in an output of a notebook's cell for each phase."""

    _display_handle: Any = None

    def starting(self) -> None:
        self._display_handle = None  # so that the last picture of the phase before stays

    def draw(self, scoreboard: Scoreboard) -> None:
        drawn = picture(scoreboard, NOTEBOOK_WIDTH, NOTEBOOK_HEIGHT, UNICODE)
        output = {"text/plain": "\n".join(render_lines(drawn, NOTEBOOK_WIDTH))}
        if self._display_handle is None:
            display = sys.modules["IPython.display"].display  # IPython is no dependency of ours
            self._display_handle = display(output, raw=True, display_id=True)
        else:
            self._display_handle.update(output, raw=True)
