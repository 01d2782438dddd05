"""What a launch needs of whatever runs its trials. A new back end is one file that has this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from optuna.trial import TrialState

from trialwatch._config.study_file import Definition
from trialwatch._core.errors import SearchError, is_out_of_memory
from trialwatch._core.files import LOG, log_excerpt
from trialwatch._core.text import counted
from trialwatch._launch.messages import Ending
from trialwatch._run.outcome import Outcome
from trialwatch._storage.database import Database
from trialwatch._study.scheduling.scheduler import Plan

BACKING_OFF = 5  # more failures in a row, while the search steers away from a want of memory


class Backend(Protocol):
    def start(self) -> Definition | None:
        """Import the objective where it will run. None, if the launch is interrupted first."""

    def run(self, plan: Plan, database: Database) -> Ending | None:
        """Until the work is done, the time is up, or the launch is interrupted."""

    def stop(self) -> None:
        """End whatever was started, and leave its trials ready to go on."""


class Listener(Protocol):
    def note(self, text: str) -> None: ...
    def printed(self, text: str) -> None: ...
    def tick(self) -> None: ...


@dataclass
class LaunchMonitor:
    """The launch, as its workers see it."""

    listener: Listener
    interrupted: Callable[[], bool]
    max_failures: int
    _failures: int = 0
    _noted: set[str] = field(default_factory=set)

    def note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.listener.note(text)

    def count(self, plan: Plan, uid: str, outcome: Outcome) -> None:
        """Raise when too many trials have failed in a row."""
        if outcome.state.is_finished():
            self._failures = self._failures + 1 if outcome.state == TrialState.FAIL else 0
        if self._failures >= self.max_failures + BACKING_OFF * is_out_of_memory(outcome.reason):
            raise SearchError(
                f"Stopped after {counted(self._failures, 'failed trial')} in a row. The last: "
                f"{outcome.reason}\nFrom {plan.trial_folder(uid) / LOG}:\n"
                f"{log_excerpt(plan.trial_folder(uid))}"
            )
