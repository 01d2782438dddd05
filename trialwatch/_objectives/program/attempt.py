"""Follows one run of a program to its end, or ends it, and gives the trial its result."""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import optuna
import psutil

from trialwatch._core.errors import Killed, ProgramFailed, SearchError, StartOver
from trialwatch._core.files import READINGS, SPOOLS
from trialwatch._objectives.program.diagnosis import Diagnosis
from trialwatch._objectives.program.epochs import Epochs, Journal
from trialwatch._objectives.program.process import RunningProgram, lines_left
from trialwatch._objectives.program.reading.forms import Forms
from trialwatch._objectives.program.reading.parsing import Line
from trialwatch._objectives.program.reading.reader import Reader, Shown
from trialwatch._objectives.program.reading.readings import UnreadableRecord
from trialwatch._objectives.program.reading.rows import ProgramRow
from trialwatch._run.run import Run, loop_of

# Tells whether a program is saving, so that a trial which completes early keeps a whole model.
#
# A program is saving while it has a file open for writing that it opened in its latest epoch or
# since. A log is told apart by its name, or by having been open for longer.

BETWEEN_LOOKS = 0.05  # seconds, at least
SHARE_OF_LOOKING = 0.05  # of the time, at most
STALLED = 60.0  # seconds after which a file that no longer grows is not being saved

_A_LOG = re.compile(
    r"(\.(log|out|err|csv|tsv|jsonl|wandb)|tfevents[^/]*|(?<![a-z])logs?[^/]*\.txt)$"
)
_TEXT = re.compile(r"\.(txt|json)$")


@dataclass
class _OpenFile:
    size: int
    opened: float  # when it was first seen
    grew: float


class Saving:
    def __init__(self, members: Callable[[], Iterable[psutil.Process]]) -> None:
        self._members = members
        self._files: dict[tuple[str, int], _OpenFile] = {}  # by path and inode
        self._next_look = 0.0
        self.counts_text = True  # a model may be text, but so may a file that is written all along

    def keep_watch(self) -> None:
        """Call this often while the program runs, to learn which files stay open."""
        if time.monotonic() >= self._next_look:
            self._look()

    def is_saving(self, since: float) -> bool:
        """Whether it is writing a file that was first seen after that moment."""
        self._look()
        now = time.monotonic()
        return any(
            file.opened >= since and now - file.grew < STALLED for file in self._files.values()
        )

    def freeze_unless_saving(self, since: float) -> bool:
        """Stop the processes, so that no save can begin before they are signalled."""
        members = list(self._members())
        for member in members:
            with suppress(psutil.Error):
                member.suspend()
        if not self.is_saving(since):
            return True
        for member in members:
            with suppress(psutil.Error):
                member.resume()
        return False

    def _look(self) -> None:
        started, files = time.monotonic(), {}
        for path in self._open_for_writing():
            with suppress(OSError):
                status = os.stat(path)
                file = self._files.get((path, status.st_ino))
                if file is None or status.st_size < file.size:  # a smaller one is being saved anew
                    file = _OpenFile(status.st_size, started, started)
                elif status.st_size > file.size:
                    file = _OpenFile(status.st_size, file.opened, started)
                files[path, status.st_ino] = file
        self._files = files
        took = time.monotonic() - started
        self._next_look = started + max(BETWEEN_LOOKS, took / SHARE_OF_LOOKING)

    def _open_for_writing(self) -> set[str]:
        paths: set[str] = set()
        for member in self._members():
            with suppress(psutil.Error, OSError):
                # Only Linux tells the mode.
                paths |= {f.path for f in member.open_files() if getattr(f, "mode", "w") != "r"}
        paths = {path for path in paths if not _A_LOG.search(path)}
        if not self.counts_text:
            paths = {path for path in paths if not _TEXT.search(path)}
        return {path for path in paths if not path.startswith("/dev/shm/")}  # a loader's batches


# A save may begin some time after the line that announces its epoch, and have pauses between its
# files. So the program must have been quiet for a share of an epoch, within these seconds.
QUIET_SHARE = 0.25
SHORTEST_QUIET, LONGEST_QUIET = 0.05, 30.0


class Attempt:
    def __init__(
        self, run: Run, forms: Forms, diagnosis: Diagnosis, length: int | None, shown: Shown | None
    ) -> None:
        self._run, self._forms, self._diagnosis = run, forms, diagnosis
        self._state = loop_of(run).state
        self._folder = run.directory or Path()
        self.is_resumed = (self._folder / READINGS).exists()
        self._journal = Journal(self._folder / READINGS, self.is_resumed)
        self._reader = Reader(forms, self._folder, shown)
        if self.is_resumed:
            self._read_what_was_left()
        self._epochs = Epochs(run, self._journal, self.is_resumed, length)
        self._latest: ProgramRow | None = None
        self._epoch_began = 0.0  # when the row before the latest was read
        diagnosis.begin()

    def follow(self, process: RunningProgram[ProgramRow]) -> None:
        """Return when the trial completes. The caller must end the process, whatever happens."""
        try:
            self._epochs.watch_for_the_end(lambda: process.status is not None)
            process.listen(self._digest)
            if self._until_it_ends(process):
                status = process.status or 0
                process.end()
                self._conclude(status)
            else:
                self._rows_at_the_break(process)  # they may show a conflict; they do not count
            self._reader.check_order()
        except optuna.TrialPruned:
            process.end()
            self._epochs.count_unclosed(self._rows_at_the_break(process))
            raise
        except UnreadableRecord as error:
            if self.is_resumed:  # the kill may have left half a record
                raise StartOver(str(error)) from None
            raise

    def _read_what_was_left(self) -> None:
        """The earlier attempt may have been killed with lines and records unread."""
        try:
            for is_error, name in zip((False, True), SPOOLS, strict=True):
                rows = self._printed_rows(self._folder / name, is_error)
                self._journal.catch_up(row for row in rows if row.place)
            self._journal.catch_up(self._reader.left_in_files())
        except SearchError as error:
            raise StartOver(f"what it had written gives no curve. {error}") from None
        if self._journal.lacks_a_count:
            raise StartOver("no `epoch` or `step` is read, to tell which rows are trained again")
        self._reader.begin(is_resumed=True)

    def _printed_rows(self, spool: Path, is_error: bool) -> list[ProgramRow]:
        reader = Reader(self._forms.without_files(), self._folder)
        reader.begin(is_resumed=True)
        rows = [row for line in lines_left(spool, is_error) for row in reader.read([line])]
        return rows + reader.break_off()

    def _digest(self, lines: list[Line]) -> list[ProgramRow]:
        rows = self._journal.add(self._reader.read(lines))
        self._diagnosis.saw(lines, len(rows))
        return rows

    def _close_new_rows(self, process: RunningProgram[ProgramRow], wait: float) -> bool:
        rows = process.take(wait)
        self._epochs.close(rows, has_ended=process.status is not None)
        if rows:
            self._epoch_began = self._latest.read_at if self._latest else 0.0
            self._latest = rows[-1]
        return bool(rows)

    def _until_it_ends(self, process: RunningProgram[ProgramRow]) -> bool:
        """Return whether it has ended by itself, and not because the trial completes early."""
        saving, goal = Saving(process.members), self._state.goal
        while not process.is_heard_out:
            self._close_new_rows(process, BETWEEN_LOOKS)
            if self._epochs.stop.stops and self._end_when_saved(process, saving):
                return False
            if goal.patience or goal.time_per_trial:
                saving.keep_watch()
        return True

    def _end_when_saved(self, process: RunningProgram[ProgramRow], saving: Saving) -> bool:
        """End the program between two saves. Return False if it has ended by itself first."""
        assert self._latest is not None
        quiet = min(max(QUIET_SHARE * self._latest.seconds, SHORTEST_QUIET), LONGEST_QUIET)
        quiet_since = time.monotonic()
        while not process.is_heard_out:
            if self._close_new_rows(process, min(quiet / 2, BETWEEN_LOOKS)):
                quiet /= 2  # there was no such pause in that epoch
                saving.counts_text = False
            since = self._epoch_began
            is_left_to_exit = self._epochs.is_at_its_length or process.status is not None
            if is_left_to_exit or saving.is_saving(since):
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since >= quiet and saving.freeze_unless_saving(since):
                process.end(needs_longer=partial(saving.is_saving, since))
                return True
        return False

    def _rows_at_the_break(self, process: RunningProgram[ProgramRow]) -> list[ProgramRow]:
        return process.take(0) + self._journal.add(self._reader.break_off())

    def _conclude(self, status: int) -> None:
        """The program has ended by itself, with this exit status."""
        diagnosis, epochs = self._diagnosis, self._epochs
        # A program that has trained to its end may well have sent SIGTERM to a helper of its own.
        is_whole = not status and epochs.is_at_its_length
        interruption = None if is_whole else diagnosis.signal_from_outside(status)
        has_ended_well = not status and not interruption
        rows = self._reader.finish() if has_ended_well else self._reader.break_off()
        epochs.close(self._journal.add(rows), has_ended=True)
        if interruption and self._state.record.resumable:
            raise Killed(interruption)
        if status and epochs.is_behind:
            raise StartOver(f"its program did not resume ({diagnosis.failure(status)})")
        epochs.catch_up()
        if not has_ended_well:
            raise ProgramFailed(diagnosis.failure(status))
        if not self._run.epoch:
            self._refuse_no_metric()
        closing = self._journal.repeat_of_the_last
        self._state.open.meters.by_key |= (closing.meters if closing else {}) | self._reader.final

    def _refuse_no_metric(self) -> None:
        """Where other trials have had the metric, it is this one's failure, and not the study's."""
        trial = self._run.trial
        others = trial.study.get_trials(deepcopy=False) if trial else ()
        has_worked = any(other.values for other in others)
        error = ProgramFailed if has_worked else SearchError
        raise error(self._diagnosis.of_no_metric(self._reader))
