"""The interface between a launch and whatever runs its workers.

The launch calls a `Backend`, and the backend reports back through a `LaunchMonitor`. There are
three backends: `Supervisor`, `DaskDriver` and `InProcess`.
"""

from collections.abc import Callable
from typing import Protocol

from optuna.trial import TrialState

from trialwatch._config.study_file import Definition
from trialwatch._core.errors import SearchError, is_out_of_memory
from trialwatch._core.files import LOG, log_excerpt
from trialwatch._core.text import counted
from trialwatch._launch.messages import StopReason
from trialwatch._run.outcome import Outcome
from trialwatch._storage.database import Database
from trialwatch._study.scheduling.scheduler import Plan

# Allowed beyond `max_failures`, since the search needs a few trials to find points that fit.
EXTRA_OUT_OF_MEMORY_FAILURES = 5


class Backend(Protocol):
    """Runs the workers of one phase of a launch.

    The launch makes a new backend for each phase, and calls each method at most once, in order:

        definition = backend.start()
        plan = ...                      # the phase opens the study, which needs the definition
        backend.run(plan, database, deadline)
        backend.stop()                  # always, even if an earlier step has raised

    Ctrl-C raises nothing during these calls. So `start` and `run` must ask
    `LaunchMonitor.is_interrupted` several times a second, and return when it is true.
    """

    def start(self) -> Definition | None:
        """Import the objective where it will run, and return what was learnt of it.

        Return None if the launch is interrupted first. Raise `InputError` if the study file does
        not fit the objective. Nothing may be written to the database yet.
        """

    def run(self, plan: Plan, database: Database, deadline: float) -> StopReason | None:
        """Let the workers train the plan's trials, and return why they have stopped.

        Return `StopReason.TIMEOUT` when `time.monotonic()` reaches `deadline`, and None if the
        launch is interrupted. Raise `SearchError` if the search cannot go on. Trials may still be
        running when this returns.
        """

    def stop(self) -> None:
        """End every process that was started, and leave unfinished trials ready to resume."""


class Listener(Protocol):
    """Shows the user what a backend has to tell."""

    def note(self, text: str, /) -> None:
        """Show a message of trialwatch's own."""

    def printed(self, text: str, /) -> None:
        """Show whole lines that a worker has printed outside any trial, as during its imports."""

    def tick(self) -> None:
        """Refresh the display if that is due. `Backend.run` calls this several times a second."""


class LaunchMonitor:
    """A backend's handle on its launch: it takes messages and results, and tells when to stop."""

    def __init__(
        self, listener: Listener, is_interrupted: Callable[[], bool], max_failures: int
    ) -> None:
        self.listener = listener
        self.is_interrupted = is_interrupted
        self._max_failures = max_failures
        self._failures_in_a_row = 0
        self._noted: set[str] = set()

    def note_once(self, text: str) -> None:
        """Show a message unless it has been shown already, as each worker may send the same."""
        if text not in self._noted:
            self._noted.add(text)
            self.listener.note(text)

    def count_outcome(self, plan: Plan, uid: str, outcome: Outcome) -> None:
        """Count how a trial has ended, and raise `SearchError` after too many failures in a row."""
        if not outcome.state.is_finished():  # it will resume
            return
        if outcome.state != TrialState.FAIL:
            self._failures_in_a_row = 0
            return

        self._failures_in_a_row += 1
        limit = self._max_failures
        if is_out_of_memory(outcome.reason):
            limit += EXTRA_OUT_OF_MEMORY_FAILURES
        if self._failures_in_a_row >= limit:
            folder = plan.trial_folder(uid)
            raise SearchError(
                f"Stopped after {counted(self._failures_in_a_row, 'failed trial')} in a row. "
                f"The last: {outcome.reason}\nFrom {folder / LOG}:\n{log_excerpt(folder)}"
            )
