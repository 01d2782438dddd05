"""Runs a program as a trial: each reading of the metric closes an epoch of an ordinary run."""

import os
import shlex
import signal
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from trialwatch._config.study_file import StudyFile
from trialwatch._errors import Killed, Notice, ProgramFailed, SearchError, StartOver
from trialwatch._files import LOG, READINGS, SPOOLS, append_to_log
from trialwatch._metrics.rows import Row
from trialwatch._objectives.objective import Objective
from trialwatch._objectives.program.command_line import CommandLine
from trialwatch._objectives.program.diagnosis import Diagnosis
from trialwatch._objectives.program.lines import Line
from trialwatch._objectives.program.process import Process
from trialwatch._objectives.program.reader import Forms, Reader, Shown
from trialwatch._objectives.program.readings import Journal, Reading
from trialwatch._objectives.program.spool import lines_left
from trialwatch._ranks import Ranks
from trialwatch._run import limits
from trialwatch._run.built_in.progress import Progress
from trialwatch._run.checkpoint.checkpoints import Checkpoints
from trialwatch._run.checkpoint.starting_over import make_way
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.goal import Goal
from trialwatch._run.record import Record
from trialwatch._run.run import Run, loop_of
from trialwatch._secrets.data import masked
from trialwatch._secrets.logs import mask_file
from trialwatch._storage import keys


class ProgramObjective(Objective):
    def __init__(
        self, study: StudyFile, goal: Goal, observers: Sequence[ObserverLike], best: dict[str, str]
    ) -> None:
        quiet = partial(Progress, len)  # the log has the program's own lines
        self.line, self._forms = CommandLine(study), Forms(study)
        floats = [name for name, value in self.line.defaults().items() if type(value) is float]
        super().__init__(study.space.with_floats(floats), goal, [*observers, quiet], best)
        self._diagnosis, self._can_resume = Diagnosis(self._forms), bool(study.settings.resume)
        self.shown: Shown | None = None  # set for a trial in the foreground

    def checkpoints(
        self, usual: Checkpoints, record: Record, ranks: Ranks, start_over: str | None
    ) -> None:
        """The program keeps its own. One that starts over must not find them."""
        folder = usual.directory
        can_go_on = self._can_resume and (folder / READINGS).exists() and not start_over
        if record.resumed and not can_go_on:
            record.rewind({})
            record.guard()
            self.line.remove_configs(folder)
            make_way(folder, start_over, everything=True)

    def reads_at_once(self, file: Path, modules: Sequence[ModuleType]) -> bool:
        return file.resolve() in self.line.files_read_at_once()

    def train(self, run: Run, params: dict[str, Any]) -> None:
        folder = run.directory or Path()
        resumed = (folder / READINGS).exists()
        journal, reader = (
            Journal(folder / READINGS, resumed),
            Reader(self._forms, folder, self.shown),
        )
        if resumed:
            self._catch_up(journal, reader, folder)
        reader.gatherer.open, epochs = Reading(), _Epochs(run, journal, resumed)
        self._diagnosis.begin()

        def digest(lines: list[Line]) -> list[Reading]:
            readings = journal.add([*reader.in_lines(lines), *reader.in_files()])
            self._diagnosis.saw(lines, bool(readings))
            return readings

        loop_of(run).prepare()
        with (folder / LOG).open("ab", buffering=0) as log:
            process = self._start(run, params, resumed, log)
            try:
                if not all(map(epochs.close, process.digested(digest))):
                    return
                status = process.status or 0
            finally:
                process.end()
                self.line.remove_secret_config(folder)
                for name in SPOOLS if self._can_resume else ():
                    mask_file(folder / name)
        if epochs.close(journal.add(list(reader.in_files(now=True, last=not status)))):
            self._conclude(status, epochs, reader, run)

    def _catch_up(self, journal: Journal, reader: Reader, folder: Path) -> None:
        for is_error, name in zip((False, True), SPOOLS, strict=True):
            printed = Reader(self._forms, folder).in_lines(lines_left(folder / name, is_error))
            journal.catch_up(reading for reading in printed if reading.place)
        journal.catch_up(reader.in_files(now=True))

    def _start(self, run: Run, params: dict[str, Any], resumed: bool, log: BinaryIO) -> Process:
        folder = run.directory or Path()
        self.line.write_config(params, folder)
        words = self.line.words(params, folder, run.seed, run.uid, resumed)
        append_to_log(folder, f"$ {shlex.join(masked(words))}\n")
        own = {"DIRECTORY": folder, "SEED": run.seed, "UID": run.uid}
        environment = dict(os.environ, PYTHONUNBUFFERED="1", PATH=self.line.path)
        environment |= {f"TRIALWATCH_{name}": str(value) for name, value in own.items()}
        environment |= {"PWD": str(self.line.folder)}
        keep = _show if self.shown else log.write
        spools = [folder / name for name in SPOOLS if self._can_resume and not self.shown]
        return Process(words, self.line.folder, environment, keep, bool(self.shown), spools)

    def _conclude(self, status: int, epochs: "_Epochs", reader: Reader, run: Run) -> None:
        if -status in (signal.SIGKILL, signal.SIGTERM) and loop_of(run).state.record.resumable:
            raise Killed(-status)
        if status and epochs.is_behind:
            raise StartOver(f"its program did not resume ({self._diagnosis.failure(status)})")
        epochs.catch_up()
        if status:
            raise ProgramFailed(self._diagnosis.failure(status))
        if not run.epoch:
            others = run.trial.study.get_trials(deepcopy=False) if run.trial else ()
            has_worked = any(other.values for other in others)
            raise (ProgramFailed if has_worked else SearchError)(
                self._diagnosis.of_no_metric(reader)
            )
        self._diagnosis.check_order(run.history, reader.gatherer.open.meters)
        loop_of(run).state.open.meters.by_key |= reader.gatherer.open.meters


class _Epochs:
    """Earlier attempts' rows wait for the first new one, which tells how many of them stand."""

    def __init__(self, run: Run, journal: Journal, resumed: bool) -> None:
        self._run, self._state, self._journal = run, loop_of(run).state, journal
        self.is_behind = resumed

    def close(self, readings: Iterable[Reading]) -> bool:
        """Return whether the program goes on."""
        for reading in readings:
            if self.is_behind:
                self._check_the_join(reading)
            self.catch_up()
            if self._run.should_stop:
                break
            self._close(reading)
        return not self._run.should_stop

    def _check_the_join(self, first: Reading) -> None:
        if gap := self._journal.gap_before(first):
            raise StartOver(f"a row {gap} was lost with the kill, and may have been its best")
        if not first.place:
            said = "no `epoch` or `step` is read, so an epoch that is trained again counts twice."
            warnings.warn(f"Trial {self._run.uid}: {said}", Notice, stacklevel=2)

    def catch_up(self) -> None:
        state, earlier = self._state, self._journal.earlier
        if self.is_behind:
            state.record.rewind({"hidden": {keys.SECONDS: sum(r.seconds for r in earlier)}})
            judge, state.judge, self.is_behind = state.judge, None, False  # they have been judged
            self.close(earlier)
            state.judge = judge

    def _close(self, reading: Reading) -> None:
        state = self._state
        state.open.meters.by_key |= reading.meters
        state.open.seconds = reading.seconds
        with suppress(KeyError, ValueError, OverflowError):
            state.step = int(reading.place["step"])
        self._run.end_epoch()
        if state.epoch == 2 and state.goal.limits:  # only now is it known what is a constant
            first, second = state.history
            verdict = limits.of_constants(
                state, Row({k: first[k] for k in first if k not in second})
            )
            state.verdict |= verdict
            verdict.obey()


def _show(piece: bytes) -> None:
    sys.stderr.write(piece.decode(errors="replace"))
    sys.stderr.flush()
