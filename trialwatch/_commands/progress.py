"""Shows a running launch on standard error.

`ProgressView` is the interface that every view implements, and does what they all share.
`LineProgress` is the view for a pipe or a log. Those that redraw in place are in `terminal`, and
`run.choose_progress_view` picks one.

A view learns of trials by polling the database, so it also shows those that other launches run.
"""

import os
import sys
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from optuna.trial import TrialState

from trialwatch._commands.formatting import (
    STATE_NAMES,
    counts_text,
    params_text,
    repeats_text,
    trial_label,
    trial_values_text,
)
from trialwatch._commands.phase_trials import PhaseTrials, rerun_of_text
from trialwatch._commands.status import stale_leader_warning
from trialwatch._commands.verdict import gain_text
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.errors import DatabaseError
from trialwatch._core.files import LOG
from trialwatch._core.ranking import is_feasible
from trialwatch._core.repeats import is_between_repeats
from trialwatch._core.text import counted, printable, printable_lines
from trialwatch._launch.launch import View
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, failure_cause
from trialwatch._study.scheduling.scheduler import Plan
from trialwatch._study.standing import gains_over, has_value

REFRESH_SECONDS = 0.25  # a shorter time would look livelier, and query the database more
LOG_CHUNK_BYTES = 1 << 16  # a log is read in chunks, as it may be far larger than the memory

# The look for a stale leader goes through all trials, so it ends this many trials after a change.
STALE_LEADER_TRIALS = 100


class ProgressView(View):
    """The interface of a progress view. A subclass implements `show_start` and `show_changes`.

    For each of its phases, the launch makes these calls in this order:

    1. `starting`, before the workers import the objective.
    2. `begin`, once the study is open. It calls `show_start`.
    3. `tick`, many times while trials run. A few times a second, it calls `show_changes`.
    4. `end`, always, even if the launch failed before `begin`.

    `note` and `printed` may come at any time. With `verbose`, a view also copies what the trials
    print from their logs.
    """

    states_with_reports: tuple[TrialState, ...] = ()  # of the trials whose curves the view shows

    def __init__(self, study: StudyFile, verbose: bool = False) -> None:
        self.study = study
        self.results: Results | None = None  # of the latest phase
        self._phase: PhaseTrials | None = None  # from its `begin` to its `end`
        self._stream = sys.stderr  # kept, because a trial in this process redirects `sys.stderr`
        self._logs = _LogFollower() if verbose else None
        self._last_refresh = 0.0
        self._first_new_trial = 0  # since a change of the space or code; 0 when not watching

    @abstractmethod
    def show_start(self, phase: PhaseTrials) -> None:
        """Show the study as the phase has found it."""

    @abstractmethod
    def show_changes(self, phase: PhaseTrials, changed: list[StoredTrial]) -> None:
        """Show the trials that are unfinished, or have finished since the last call."""

    def write(self, text: str) -> None:
        """Write lines that are already printable, and that stay on the screen."""
        with suppress(OSError):  # a closed terminal must not end the search
            print(text, file=self._stream, flush=True)

    def note(self, text: str) -> None:
        """Show a message or a warning of the launch's."""
        self.write(printable_lines(text))

    def printed(self, text: str) -> None:
        """Show what a worker printed outside any trial."""
        self.note(text.removesuffix("\n"))

    def starting(self) -> None:
        """Show that the workers are about to import the objective. By default, do nothing."""

    def begin(self, plan: Plan) -> None:
        self._first_new_trial = plan.first_trial_since_change
        self.results = Results(
            self.study,
            name=plan.study_name,
            folder=plan.folder,
            states_with_reports=self.states_with_reports,
        )
        if self._logs is not None:
            self._logs.skip_earlier_output(self.results)
        self._phase = PhaseTrials(self.results, plan)
        self.show_start(self._phase)

    def tick(self) -> None:
        if time.monotonic() - self._last_refresh >= REFRESH_SECONDS:
            self._refresh()

    def end(self) -> None:
        self._refresh()
        self._phase = None
        if self.results is not None:
            self.results.database.close()

    def _refresh(self) -> None:
        self._last_refresh = time.monotonic()
        phase = self._phase
        if phase is None:
            return
        with suppress(DatabaseError):  # the workers report an outage, if it lasts
            changed = phase.among(phase.results.refresh())
            self._copy_logs(phase.results, changed)
            self.show_changes(phase, changed)
            if self._first_new_trial and any(trial.state.is_finished() for trial in changed):
                self._warn_of_a_stale_leader(phase.results)

    def _copy_logs(self, results: Results, trials: list[StoredTrial]) -> None:
        if self._logs is None:
            return
        for trial in trials:
            for lines in self._logs.new_lines(results, trial):
                self.write("\n".join(f"{trial.number} | {printable(line)}" for line in lines))

    def _warn_of_a_stale_leader(self, results: Results) -> None:
        """Warn, at most once, if a leader from before a change prunes most of the new trials."""
        warning = stale_leader_warning(results, self._first_new_trial)
        if warning or len(results.by_number) > self._first_new_trial + STALE_LEADER_TRIALS:
            self._first_new_trial = 0
        if warning:
            self.note(warning)


class LineProgress(ProgressView):
    """Shows one plain line for each finished trial."""

    def __init__(self, study: StudyFile, verbose: bool = False) -> None:
        super().__init__(study, verbose)
        self._n_done = 0

    def show_start(self, phase: PhaseTrials) -> None:
        results = phase.results
        self._n_done = phase.n_done
        if phase.are_reruns:
            parts = [phase.reruns_text(), f"{phase.n_done} of {phase.total} done so far"]
        else:
            parts = [f"{results.stored.name}: {counts_text(results)} so far"]
        if results.budget:
            parts.append(results.budget.progress(results.budget_spent()))
        parts.append(counted(self.study.settings.workers, "worker"))
        self.note("; ".join(parts))

    def show_changes(self, phase: PhaseTrials, changed: list[StoredTrial]) -> None:
        finished = [trial for trial in changed if trial.state.is_finished()]
        if not finished:
            return
        baseline = phase.results.baseline  # a study of reruns has none
        lines = []
        for trial in sorted(finished, key=lambda trial: str(trial.ended)):
            if phase.is_done(trial):
                self._n_done += 1
            count = f"{self._n_done}/{phase.total}" if phase.total else str(self._n_done)
            lines.append(f"[{count}] {_finished_trial_text(phase.results, trial, baseline)}")
        self.write("\n".join(lines))


def _finished_trial_text(results: Results, trial: StoredTrial, baseline: StoredTrial | None) -> str:
    """A trial's name, state, values, epochs and parameters, and anything unusual in its end."""
    parts = [
        f"{trial.uid}  {rerun_of_text(trial)}" if keys.is_rerun(trial) else trial_label(trial),
        f"{STATE_NAMES[trial.state]:8}",
        trial_values_text(results, trial),
        repeats_text(trial),
        counted(trial.epochs, "epoch"),
        params_text(trial),
    ]
    reason = trial.own_attrs.get("reason")
    if trial.state == TrialState.FAIL:
        reason = failure_cause(trial)
    elif not is_feasible(trial):
        detail = trial.own_attrs.get("detail")
        reason = f"infeasible: {detail}" if detail else "infeasible"
    elif reason == "pruned" and is_between_repeats(trial):  # its mean so far may look the best
        reason = "behind the leader on the same repeats"
    if reason not in (None, "pruned"):
        parts.append(f"({reason})")
    if baseline is not None:
        parts.append(_lead_text(results, trial, baseline))
    return printable("  ".join(part for part in parts if part))


def _lead_text(results: Results, trial: StoredTrial, baseline: StoredTrial) -> str:
    """A trial's gain over the baseline, or "" unless it is better, and in no objective worse."""
    if not results.ranking.ranks(trial) or not has_value(baseline):
        return ""
    gains = gains_over(baseline, trial, results.ranking)
    if min(gains) < 0 or max(gains) == 0:
        return ""
    return f"(leads the baseline: {', '.join(map(gain_text, gains))}; unconfirmed)"


class _LogFollower:
    """Reads what trials add to their logs, as `tail -f` does."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}  # the bytes already read, by the trial's number

    def skip_earlier_output(self, results: Results) -> None:
        """Pass over what the unfinished trials printed in an earlier launch."""
        self._offsets.clear()  # an earlier phase's trials had the same numbers
        for trial in results.trials:
            if not trial.state.is_finished():
                with suppress(OSError):
                    self._offsets[trial.number] = _log_path(results, trial).stat().st_size

    def new_lines(self, results: Results, trial: StoredTrial) -> Iterator[list[str]]:
        """Yield the lines that a trial has added, a chunk at a time.

        A line with no end yet waits for the next call, unless it fills a chunk or the trial ended.
        """
        with suppress(OSError), _log_path(results, trial).open("rb") as log:
            size = os.fstat(log.fileno()).st_size
            offset = self._offsets.get(trial.number, 0)
            while offset < size:
                chunk = os.pread(log.fileno(), LOG_CHUNK_BYTES, offset)
                length = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                if not length and (len(chunk) == LOG_CHUNK_BYTES or trial.state.is_finished()):
                    length = len(chunk)
                if not length:
                    return
                offset += length
                self._offsets[trial.number] = offset
                yield chunk[:length].decode(errors="replace").splitlines()


def _log_path(results: Results, trial: StoredTrial) -> Path:
    return results.folder / trial.uid / LOG
