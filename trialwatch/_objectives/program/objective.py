"""Runs a program as a trial: each row that is read from it closes an epoch of an ordinary run."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from trialwatch._config.parameters import Range, values_of
from trialwatch._config.study_file import StudyFile
from trialwatch._core.files import LOG, READINGS, SPOOLS, append_to_log
from trialwatch._core.masking import mask_file, masked
from trialwatch._core.text import did_you_mean
from trialwatch._objectives.objective import Objective
from trialwatch._objectives.program.argument_checks import check_arrival
from trialwatch._objectives.program.attempt import Attempt
from trialwatch._objectives.program.command_line import CommandLine, TrialIdentity
from trialwatch._objectives.program.diagnosis import Diagnosis
from trialwatch._objectives.program.process import RunningProgram
from trialwatch._objectives.program.reading.forms import forms_of
from trialwatch._objectives.program.reading.reader import Shown
from trialwatch._objectives.program.reading.rows import ProgramRow
from trialwatch._run.checkpoint.checkpoints import Checkpoints, make_way
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.distributed import Ranks
from trialwatch._run.logging_observers import Progress
from trialwatch._run.record import Record
from trialwatch._run.run import Run, loop_of
from trialwatch._run.state import Goal

# In a pipe, Python buffers its output, and rich draws no bar and wraps lines at 80 columns.
AS_IN_A_WIDE_TERMINAL = {"PYTHONUNBUFFERED": "1", "TTY_COMPATIBLE": "1", "COLUMNS": "1000"}


class ProgramObjective(Objective):
    def __init__(
        self, study: StudyFile, goal: Goal, observers: Sequence[ObserverLike], best: dict[str, str]
    ) -> None:
        self.line = CommandLine(study)
        self._forms = forms_of(study)
        self._length = _checked_length(study)
        self.line.flags = check_arrival(study, self.line)
        floats = [name for name, value in self.line.defaults().items() if type(value) is float]
        silent = partial(Progress, _discard)  # the log has the program's own lines
        super().__init__(study.space.with_floats(floats), goal, [*observers, silent], best)
        self._diagnosis = Diagnosis(self._forms)
        self._can_resume = bool(study.settings.resume)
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
        length = params.get(self._length) if isinstance(self._length, str) else self._length
        attempt = Attempt(run, self._forms, self._diagnosis, length, self.shown)
        loop_of(run).prepare()
        with (folder / LOG).open("ab", buffering=0) as log:
            trial = TrialIdentity(folder, run.seed, run.uid)
            process = self._start(trial, params, attempt.is_resumed, log)
            try:
                attempt.follow(process)
            finally:
                process.end()
                self.line.remove_secret_config(folder)
                for name in SPOOLS if self._can_resume else ():
                    mask_file(folder / name)

    def _start(
        self, trial: TrialIdentity, params: dict[str, Any], resumed: bool, log: BinaryIO
    ) -> RunningProgram[ProgramRow]:
        folder = trial.directory
        self.line.write_config(params, trial)
        words = self.line.words(params, trial, resumed)
        append_to_log(folder, f"$ {shlex.join(masked(words))}\n")
        environment = self.line.environment(trial) | AS_IN_A_WIDE_TERMINAL
        if os.environ.get("TERM") in ("dumb", "unknown"):  # there rich takes 80 columns regardless
            environment["TERM"] = "xterm"
        keep = _show if self.shown else log.write
        spools = [folder / name for name in SPOOLS if self._can_resume and not self.shown]
        return RunningProgram(words, self.line.folder, environment, keep, bool(self.shown), spools)


def _checked_length(study: StudyFile) -> int | str | None:
    length: int | str | None = study.settings.length
    if not isinstance(length, str):
        return length
    parameter = study.space.parameters.get(length)
    if parameter is None:
        hint = did_you_mean(length, study.space.parameters)
        study.document.refuse(("length",), f"'{length}' is not in the space. {hint}")
    values = [parameter.low] if isinstance(parameter, Range) else values_of(parameter)
    if not all(type(value) is int and value > 0 for value in values):
        study.document.refuse(("length",), f"'{length}' must be a whole number above 0.")
    return length


def _discard(line: str) -> None:
    pass


def _show(piece: bytes) -> None:
    """The program takes the terminal for a very wide one, and may pad its lines to that."""
    sys.stderr.write(re.sub(r" {60,}", "  ", piece.decode(errors="replace")))
    sys.stderr.flush()
