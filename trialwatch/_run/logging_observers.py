from __future__ import annotations

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialwatch._core import keys
from trialwatch._core.errors import Notice
from trialwatch._core.files import PARAMS, atomic_write
from trialwatch._core.names import nested
from trialwatch._core.ownership import SET_ASIDE, SetAside, is_ours, path_to_read, path_to_write
from trialwatch._core.serialization import as_stored, as_text
from trialwatch._core.text import format_duration, format_value, printable
from trialwatch._run.metrics.history_file import HistoryFile, read_history
from trialwatch._run.metrics.meters import SMOOTHING, Meter
from trialwatch._run.observer import BuiltIn

if TYPE_CHECKING:
    from trialwatch._run.run import Run
if TYPE_CHECKING:
    from optuna.trial import TrialState

    from trialwatch._run.run import Run


class History(BuiltIn):
    """Writes a row an epoch to `<filename>.csv` in the run's folder.

    With `append`, the rows that the file already has are kept.
    """

    priority = -30

    def __init__(
        self, filename: str | os.PathLike[str] = "history", append: bool = False, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.filename, self.append = filename, append

    def begin_run(self, task: Run) -> None:
        self._file: HistoryFile | None = None
        self._path: Path | None = None
        name = Path(f"{os.fspath(self.filename).removesuffix('.csv')}.csv")
        if task.directory is not None or name.is_absolute():
            self._path = (task.directory or Path()) / name
            if name.parent.name:
                self._path.parent.mkdir(parents=True, exist_ok=True)
        elif self.filename != "history":
            advice = "Give the run a directory, or History an absolute path."
            warnings.warn(f"{name} is not written. {advice}", Notice, stacklevel=2)
        # In a resumed trial's own folder, what the file has is this trial's, and may be undone.
        resumed_rows = self._run_state.resumed_rows
        self._keeps = self.append and (name.is_absolute() or resumed_rows is None)
        if resumed_rows is not None:
            self._rewind(resumed_rows)

    def _rewind(self, rows: list[Any]) -> None:
        """Start the file with these rows: those of the checkpoint, if there is one."""
        if self._path is None:
            return
        if self._keeps:
            rows = read_history(self._path) if self._path.exists() else []
            self._file = HistoryFile(self._path, rows)
            return
        if every := self.frequency_new_epoch:
            rows = rows[every - 1 :: every]
        if self._file is None and not self._run_state.record.resumed:
            self._set_aside_an_earlier_runs(self._path)
        self._file = HistoryFile(path_to_write(self._path), rows)

    def _set_aside_an_earlier_runs(self, path: Path) -> None:
        state = self._run_state
        if is_ours(earlier := path_to_read(path)):
            is_in_the_folder = path.parent == state.directory
            aside = state.aside if is_in_the_folder else SetAside(path.parent / SET_ASIDE)
            aside.move(earlier)

    def rewound(self, task: Run) -> None:
        self._rewind(self._run_state.history)

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        self._run_state.record.guard()
        if self._file is None or (self._keeps and not self._file.is_as_we_left_it()):
            self._rewind([])  # with `append`, other runs may be adding rows too
        if self._file is not None:
            self._file.append(context)

    def on_end_train(self, task: Run, step: int) -> None:
        if self._file is not None and (not self._keeps or self._file.is_as_we_left_it()):
            self._file.flush()


class Parameters(BuiltIn):
    """Records a trial's parameters and uid, in the database and in `params.json`."""

    priority = 100

    def begin_run(self, task: Run) -> None:
        self._names: set[str] | None = None
        self._given = as_stored(self._run_state.params)  # the function may change its own

    def on_new_trial(self, task: Run, step: int, parameters: dict[str, Any], uid: str) -> None:
        self._names = set(parameters)
        groups = self._run_state.groups
        outer = {path[0] for path in groups.values()}
        parameters = {n: v for n, v in parameters.items() if n not in outer} | self._given
        shown = nested(parameters, groups)
        number = task.trial.number if task.trial else 0
        text = as_text({"uid": uid, "number": number, "params": shown, "seed": task.seed})
        record = self._run_state.record
        record.set_user_attr("uid", uid)
        record.set_system_attr(keys.PARAMS, as_stored(parameters))
        if groups:
            record.set_system_attr(keys.GROUPS, {name: list(path) for name, path in groups.items()})
        if task.directory is not None:
            with atomic_write(
                task.directory / PARAMS, guard=record.guard, choose=path_to_write
            ) as file:
                file.write(f"{text}\n".encode(errors="backslashreplace"))

    def on_end_trial(self, task: Run, state: TrialState, value: Any) -> None:
        # suggest_* may have drawn more since.
        if self.frequency_new_trial == 1 and (parameters := task.params).keys() != self._names:
            Parameters.on_new_trial(self, task, task.step, parameters, task.uid)


class Progress(BuiltIn):
    """Writes one line an epoch: to `logger.info`, to a function, or else to standard error."""

    priority = -40

    def __init__(
        self, logger: logging.Logger | Callable[[str], object] | None = None, **settings: Any
    ) -> None:
        super().__init__(**settings)
        if not (logger is None or callable(getattr(logger, "info", logger))):
            raise TypeError("Progress takes a logging.Logger, or a function that takes a line.")
        self.logger = logger

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state = self._run_state
        rates = state.stateful.rate_keys() if state.stateful.optimizers else []
        shown = dict.fromkeys(state.closing.logged + rates)
        parts = [
            f"epoch {epoch}",
            _pairs({key: context[key] for key in shown if key in context}),
            _times(context),
            state.best and f"best {_pairs(state.best)}",
        ]
        line = printable(" | ".join([part for part in parts if part]))
        if self.logger is None:
            sys.stderr.write(f"{line}\n")
        else:
            write: Any = getattr(self.logger, "info", self.logger)
            write(line)


def _pairs(values: dict[str, float]) -> str:
    return "  ".join([f"{key} {value:.4g}" for key, value in values.items()])


def _times(row: dict[str, Any]) -> str:
    get = dict.get
    parts = []
    if (seconds := get(row, "time/epoch")) is not None:
        parts.append(format_duration(seconds))
    if seconds := get(row, "time/step"):
        parts.append(f"{format_duration(seconds)}/step")
    if (rate := get(row, "samples_per_second")) and (mean := get(row, "samples_per_second/mean")):
        parts.append(f"{format_value(rate)} samples/s (mean {format_value(mean)})")
    if seconds := get(row, "time/eval"):
        parts.append(f"eval {format_duration(seconds)}")
    return "  ".join(parts)


class Throughput(BuiltIn):
    """Adds times, samples a second, learning rates and the smoothed loss to each row."""

    priority = 50

    def begin_run(self, task: Run) -> None:
        self._samples = self._seconds = 0.0
        self._loss = Meter()

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state = self._run_state
        closing, found = state.closing, {}
        if (loss := closing.meters.by_key.get("train/loss")) and loss.count:
            if not math.isfinite(self._loss.recent):
                self._loss = Meter()  # one overflow must not spoil every later epoch
            self._loss.merge(loss)
            found["train/loss/smooth"] = (
                self._loss.recent * (1 - SMOOTHING) / (1 - SMOOTHING**self._loss.count)
            )
        if state.stateful.optimizers:
            rates = zip(
                state.stateful.rate_keys(), closing.rates or state.stateful.rates(), strict=False
            )
            found |= {key: float(rate) for key, rate in rates if rate is not None}
        found["time/epoch"] = seconds = closing.seconds or 0.0
        if closing.eval_seconds:
            found["time/eval"] = closing.eval_seconds
        if closing.steps and (training := seconds - closing.eval_seconds) > 0:
            samples = float(closing.samples)
            self._samples += samples
            self._seconds += training
            found["time/step"] = training / closing.steps
            found["samples_per_second"] = samples / training
            found["samples_per_second/mean"] = self._samples / self._seconds
        for key, value in found.items():
            context.setdefault(key, value)
        state.record.set_pace(state.planned_end(), found.get("samples_per_second"))

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self._samples, "seconds": self._seconds, "loss": self._loss.sums()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._samples, self._seconds = state["samples"], state["seconds"]
        self._loss = Meter.of(*state["loss"])
