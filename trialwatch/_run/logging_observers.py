"""The built-in observers that record a run, and decide nothing about it.

In the order in which they are called:

- `Parameters` stores what the trial was given.
- `Throughput` adds times and learning rates to each row, before a user's observer sees it.
- `History` writes the finished row to `history.csv`.
- `Progress` writes a line about it for people to read.
"""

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
from trialwatch._core.ownership import (
    SET_ASIDE_FOLDER,
    SetAside,
    is_ours,
    path_to_read,
    path_to_write,
)
from trialwatch._core.serialization import as_stored, as_text
from trialwatch._core.text import format_duration, format_value, printable
from trialwatch._run.metrics.history_file import HistoryFile, read_history
from trialwatch._run.metrics.meters import Meter
from trialwatch._run.observer import BuiltIn

if TYPE_CHECKING:
    from optuna.trial import TrialState

    from trialwatch._run.run import Run

_DEFAULT_FILENAME = "history"


class Parameters(BuiltIn):
    """Records a trial's parameters and uid, in the database and in `params.json`."""

    priority = 100

    def begin_run(self, task: Run) -> None:
        self._recorded_names: set[str] | None = None
        self._from_the_space = as_stored(self._run_state.params)  # the function may change its own

    def on_new_trial(self, task: Run, step: int, parameters: dict[str, Any], uid: str) -> None:
        self._record(task, parameters, uid)

    def on_end_trial(self, task: Run, state: TrialState, value: Any) -> None:
        """Record the parameters again, if more were drawn with `run.trial.suggest_*`."""
        if self.frequency_new_trial != 1:
            return
        parameters = task.params
        if parameters.keys() != self._recorded_names:
            self._record(task, parameters, task.uid)

    def _record(self, task: Run, parameters: dict[str, Any], uid: str) -> None:
        """The database gets each parameter under its own name, and the file has them nested."""
        self._recorded_names = set(parameters)
        record = self._run_state.record
        groups = self._run_state.groups
        group_names = {path[0] for path in groups.values()}
        flat = {name: value for name, value in parameters.items() if name not in group_names}
        flat |= self._from_the_space

        number = task.trial.number if task.trial else 0
        text = as_text(
            {"uid": uid, "number": number, "params": nested(flat, groups), "seed": task.seed}
        )
        record.set_user_attr("uid", uid)
        record.set_system_attr(keys.PARAMS, as_stored(flat))
        if groups:
            record.set_system_attr(keys.GROUPS, {name: list(path) for name, path in groups.items()})
        if task.directory is not None:
            path = task.directory / PARAMS
            with atomic_write(path, guard=record.guard, choose=path_to_write) as file:
                file.write(f"{text}\n".encode(errors="backslashreplace"))


class Throughput(BuiltIn):
    """Adds times, samples a second, learning rates and the smoothed loss to each row.

    Where the user has logged a key of the same name, theirs stays.
    """

    priority = 50

    def begin_run(self, task: Run) -> None:
        # All three are over the whole run.
        self._samples = 0.0
        self._training_seconds = 0.0
        self._loss = Meter()

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state = self._run_state
        added = self._smoothed_loss() | self._learning_rates() | self._times_and_speeds()
        for key, value in added.items():
            context.setdefault(key, value)
        state.record.set_pace(state.planned_end(), added.get("samples_per_second"))

    def _smoothed_loss(self) -> dict[str, float]:
        """Count the closing epoch's training losses, and return their moving average."""
        loss = self._run_state.closing_epoch.meters.by_key.get("train/loss")
        if loss is None or not loss.count:
            return {}
        if not math.isfinite(self._loss.decayed_total):
            self._loss = Meter()  # one overflow must not spoil every later epoch
        self._loss.merge(loss)
        return {"train/loss/smooth": self._loss.moving_average}

    def _learning_rates(self) -> dict[str, float]:
        """As they were in the epoch's last train batch; or as they are, if it metered none."""
        stateful = self._run_state.stateful
        if not stateful.optimizers:
            return {}
        rates = self._run_state.closing_epoch.learning_rates or stateful.rates()
        by_key = zip(stateful.rate_keys(), rates, strict=False)
        return {key: float(rate) for key, rate in by_key if rate is not None}

    def _times_and_speeds(self) -> dict[str, float]:
        """Count the closing epoch's samples, and return its times. Speeds leave evaluation out."""
        closing = self._run_state.closing_epoch
        seconds = closing.seconds or 0.0
        values = {"time/epoch": seconds}
        if closing.eval_seconds:
            values["time/eval"] = closing.eval_seconds
        training_seconds = seconds - closing.eval_seconds
        if closing.steps and training_seconds > 0:
            samples = float(closing.samples)
            self._samples += samples
            self._training_seconds += training_seconds
            values["time/step"] = training_seconds / closing.steps
            values["samples_per_second"] = samples / training_seconds
            values["samples_per_second/mean"] = self._samples / self._training_seconds
        return values

    def state_dict(self) -> dict[str, Any]:
        return {
            "samples": self._samples,
            "seconds": self._training_seconds,
            "loss": tuple(self._loss.sums()),  # a checkpoint loads safely only with plain tuples
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._samples = state["samples"]
        self._training_seconds = state["seconds"]
        self._loss = Meter.of(*state["loss"])


class History(BuiltIn):
    """Writes a row an epoch to `<filename>.csv` in the run's folder, or at an absolute path.

    With `append`, the rows that the file already has are kept. Without it, the file of an earlier
    run is set aside.
    """

    priority = -30

    def __init__(
        self,
        filename: str | os.PathLike[str] = _DEFAULT_FILENAME,
        append: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.filename = filename
        self.append = append

    def begin_run(self, task: Run) -> None:
        name = Path(f"{os.fspath(self.filename).removesuffix('.csv')}.csv")
        self._file: HistoryFile | None = None
        self._path = self._prepare_path(name, task.directory)
        resumed_rows = self._run_state.resumed_rows
        # In a resumed trial's own folder, what the file has is this trial's, and may be undone.
        is_this_trials_file = resumed_rows is not None and not name.is_absolute()
        self._keeps_existing_rows = self.append and not is_this_trials_file
        if resumed_rows is not None:
            self._start_file(resumed_rows)

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        self._run_state.record.guard()
        if self._file is None or self._has_another_run_appended():
            self._start_file([])
        if self._file is not None:
            self._file.append(context)

    def on_rewind(self, task: Run) -> None:
        self._start_file(self._run_state.history)

    def on_end_train(self, task: Run, step: int) -> None:
        if self._file is not None and not self._has_another_run_appended():
            self._file.flush()

    def _prepare_path(self, name: Path, directory: Path | None) -> Path | None:
        """Make the file's folder and return its path; or None, if it has nowhere to go."""
        if directory is None and not name.is_absolute():
            if self.filename != _DEFAULT_FILENAME:  # so the user expects a file
                advice = "Give the run a directory, or History an absolute path."
                warnings.warn(f"{name} is not written. {advice}", Notice, stacklevel=2)
            return None
        path = (directory or Path()) / name
        if name.parent.name:
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _has_another_run_appended(self) -> bool:
        """With `append`, several runs may be adding rows to one file."""
        assert self._file is not None
        return self._keeps_existing_rows and not self._file.is_as_we_left_it()

    def _start_file(self, history: list[Any]) -> None:
        """Begin the file with this run's `history` so far; or with `append`, with its own rows."""
        if self._path is None:
            return
        if self._keeps_existing_rows:
            existing = read_history(self._path) if self._path.exists() else []
            self._file = HistoryFile(self._path, existing)
            return
        every = self.frequency_new_epoch
        rows = history[every - 1 :: every] if every else history
        if self._file is None and not self._run_state.record.resumed:
            self._set_aside_an_earlier_file(self._path)
        self._file = HistoryFile(path_to_write(self._path), rows)

    def _set_aside_an_earlier_file(self, path: Path) -> None:
        state = self._run_state
        earlier = path_to_read(path)
        if is_ours(earlier):
            is_in_the_runs_folder = path.parent == state.directory
            aside = (
                state.set_aside
                if is_in_the_runs_folder
                else SetAside(path.parent / SET_ASIDE_FOLDER)
            )
            aside.move(earlier)


class Progress(BuiltIn):
    """Writes one line an epoch: to `logger.info`, to a function, or else to standard error.

    The line is like `epoch 3 | train/loss 0.41  val/loss 0.47 | 2.1s | best val/loss 0.45`.
    """

    priority = -40

    def __init__(
        self, logger: logging.Logger | Callable[[str], object] | None = None, **settings: Any
    ) -> None:
        super().__init__(**settings)
        if logger is not None and not callable(_write_function_of(logger)):
            raise TypeError("Progress takes a logging.Logger, or a function that takes a line.")
        self.logger = logger

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        line = printable(self._line(epoch, context))
        if self.logger is None:
            sys.stderr.write(f"{line}\n")
        else:
            _write_function_of(self.logger)(line)

    def _line(self, epoch: int, row: dict[str, Any]) -> str:
        state = self._run_state
        rate_keys = state.stateful.rate_keys() if state.stateful.optimizers else []
        values = {key: row[key] for key in state.closing_epoch.logged + rate_keys if key in row}
        parts = [f"epoch {epoch}", _format_values(values), _format_times(row)]
        if state.best:
            parts.append(f"best {_format_values(state.best)}")
        return " | ".join([part for part in parts if part])


def _write_function_of(logger: object) -> Any:
    """A logger's `info`, or else the object itself."""
    return getattr(logger, "info", logger)


def _format_values(values: dict[str, float]) -> str:
    return "  ".join([f"{key} {value:.4g}" for key, value in values.items()])


def _format_times(row: dict[str, Any]) -> str:
    """What `Throughput` has added to the row, as far as it is there."""
    # Not `row.get`: a `Row` would give `samples_per_second` for a missing mean of it.
    epoch_seconds = dict.get(row, "time/epoch")
    step_seconds = dict.get(row, "time/step")
    eval_seconds = dict.get(row, "time/eval")
    speed = dict.get(row, "samples_per_second")
    mean_speed = dict.get(row, "samples_per_second/mean")

    parts = []
    if epoch_seconds is not None:
        parts.append(format_duration(epoch_seconds))
    if step_seconds:
        parts.append(f"{format_duration(step_seconds)}/step")
    if speed and mean_speed:
        parts.append(f"{format_value(speed)} samples/s (mean {format_value(mean_speed)})")
    if eval_seconds:
        parts.append(f"eval {format_duration(eval_seconds)}")
    return "  ".join(parts)
