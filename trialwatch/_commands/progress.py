"""A launch's progress as plain lines on standard error: for a pipe, a log or a notebook."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from optuna.trial import TrialState

from trialwatch._commands.formatting import counts_text, finished_line
from trialwatch._commands.status import stale_leader
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import DatabaseError
from trialwatch._core.files import LOG
from trialwatch._core.text import counted, printable, printable_lines
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results
from trialwatch._study.scheduling.scheduler import Plan

REFRESH = 0.25
PIECE = 1 << 16  # bytes


class LineProgress:
    """One line for each finished trial. With `verbose`, also what the trials print."""

    with_reports: tuple[TrialState, ...] = ()  # the states of the trials whose curves it shows

    def __init__(self, study: StudyFile, verbose: bool = False) -> None:
        self.study, self.verbose = study, verbose
        self.results: Results | None = None
        self.total: int | None = None
        self._stream = sys.stderr  # as it is now: a trial in this process redirects it
        self._refreshed = 0.0
        self._done = 0
        self._shown: dict[int, int] = {}  # how much of each running trial's log

    def write(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal must not end the search
            print(text, file=self._stream, flush=True)

    def note(self, text: str) -> None:
        self.write(printable_lines(text))

    def printed(self, text: str) -> None:
        self.note(text.removesuffix("\n"))

    def starting(self) -> None:
        """The workers are about to import the objective."""

    def begin(self, plan: Plan) -> None:
        results, workers = self.open(plan), counted(self.study.settings.workers, "worker")
        budget = f"{results.budget.progress(results.spent())}; " if results.budget else ""
        self.note(f"{plan.study_name}: {counts_text(results)} so far; {budget}{workers}")

    def open(self, plan: Plan) -> Results:
        self.plan, self.total, self._since = plan, plan.total, plan.first_trial_since_change
        results = self.results = Results(
            self.study, name=plan.study_name, folder=plan.folder, reports=self.with_reports
        )
        self._done = results.done
        for trial in results.trials if self.verbose else ():
            if not trial.state.is_finished():
                with suppress(OSError):  # an earlier launch's is not shown
                    self._shown[trial.number] = (results.folder / trial.uid / LOG).stat().st_size
        return results

    def tick(self) -> None:
        if time.monotonic() - self._refreshed >= REFRESH:
            self._refresh()

    def end(self) -> None:
        self._refresh()
        if self.results is not None:
            self.results.database.close()

    def show(self, results: Results, changed: list[StoredTrial]) -> None:
        lines = []
        finished = [trial for trial in changed if trial.state.is_finished()]
        for trial in sorted(finished, key=lambda trial: str(trial.ended)):
            self._done += trial.state != TrialState.FAIL
            place = f"{self._done}/{self.total}" if self.total else self._done
            lines.append(f"[{place}] {finished_line(results, trial)}")
        if lines:
            self.write("\n".join(lines))

    def _refresh(self) -> None:
        self._refreshed = time.monotonic()
        if (results := self.results) is None:
            return
        with suppress(DatabaseError):  # the workers report it, if it lasts
            changed = results.refresh()
            for trial in changed if self.verbose else ():
                for lines in self._new_output(results, trial):
                    self.write("\n".join(f"{trial.number} | {printable(line)}" for line in lines))
            self.show(results, changed)
            if self._since and any(trial.state.is_finished() for trial in changed):
                self._warn_of_a_stale_leader(results)

    def _warn_of_a_stale_leader(self, results: Results) -> None:
        said = stale_leader(results, self._since)
        if said or len(results.by_number) > self._since + 100:
            self._since = 0
        if said:
            self.note(said)

    def _new_output(self, results: Results, trial: StoredTrial) -> Iterator[list[str]]:
        """A piece at a time, as a log may be far larger than the memory."""
        with suppress(OSError), (results.folder / trial.uid / LOG).open("rb") as log:
            size = os.fstat(log.fileno()).st_size
            while (start := self._shown.get(trial.number, 0)) < size:
                text = os.pread(log.fileno(), PIECE, start)
                end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
                if not end and (len(text) == PIECE or trial.state.is_finished()):
                    end = len(text)
                if not end:
                    return
                self._shown[trial.number] = start + end
                yield text[:end].decode(errors="replace").splitlines()
