"""Takes one trial from its claim to its stored result.

A *trial* is a point of the search space, with a row in the database. A *run* is one training of
that point. This module has the trial's side, and `run_executor` has the run's:

    The trial has                                A run has
    a uid, a lease and its parameters            a folder, for its history and its checkpoints
    `output.log`                                 a seed
    a state and a value, stored by `finish`      a `Record`, to which it writes each epoch

`TrialRunner._train` is where the two meet. A trial has one run, which gets the trial's own folder
and seed and a `LeasedRecord` on the trial's row, and whose outcome is the trial's.
"""

import os
import shutil
import stat
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from trialwatch._config import packing
from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import SearchError, describe_error, outage_cause
from trialwatch._core.files import LOG, atomic_write
from trialwatch._core.masking import masked
from trialwatch._core.ownership import is_our_partial
from trialwatch._core.serialization import as_stored, normalize_stored
from trialwatch._launch.run_executor import RunExecutor, RunRequest
from trialwatch._run.outcome import Outcome
from trialwatch._run.record import Record, Snapshot
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._study.code.source_file import Edits
from trialwatch._study.finish import final_values, finish
from trialwatch._study.scheduling.scheduler import Scheduler, TrialStart

# The prefixes of the system attributes that change as a run trains. `rewind` puts them back.
_PER_EPOCH = (keys.RUNG, keys.CURVE, keys.LAST_STEP, keys.ARTIFACT, keys.CONSTRAINTS, keys.SECONDS)


class TrialRunner:
    """Runs the trials that a worker claims. Only rank 0 has one."""

    def __init__(self, executor: RunExecutor, scheduler: Scheduler, storage: WorkerStorage) -> None:
        self._executor = executor
        self._plan = executor.plan
        self._storage = storage
        self._scheduler = scheduler
        self._scheduler.pausing_the_timer = executor.pausing_the_timer
        self._edits = Edits(
            replace(file, path=packing.local_path(file.path)) for file in self._plan.code
        )

    def is_code_edited(self) -> bool:
        """Whether any of the study's source files has been edited since the launch began."""
        return bool(self._edits.files())

    def run(self, held: HeldTrial) -> Outcome:
        """Give a claimed trial its parameters, train it, and store how it has ended."""
        folder = self._prepare_folder(held)
        n_modules_before = len(sys.modules)
        with self._executor.logging_to(folder):
            outcome = self._sample_and_train(held)

        for file in self._edits.files():
            if self._may_have_read_edit(file.path, outcome, n_modules_before):
                held.set_system_attr(keys.EDITED_WHILE_STARTING, file.name)
        # The objective may remove its own folder. But if it then fails, that is the likely cause.
        _check_folder_exists(folder if outcome.state == TrialState.FAIL else self._plan.folder)
        finish(held, outcome, self._plan, self._complete_trials)
        return outcome.without_rows_and_error()

    def _prepare_folder(self, held: HeldTrial) -> Path:
        """Make the trial's folder, or take it over from an earlier attempt, and return it."""
        _check_folder_exists(self._plan.folder)
        folder = self._plan.trial_folder(held.uid)
        folder.mkdir(exist_ok=True)
        self._plan.artifacts.mkdir(exist_ok=True)
        if _is_resumed(held):
            _take_over_folder(folder)
        return folder

    def _sample_and_train(self, held: HeldTrial) -> Outcome:
        """Train the trial between the sampler's two calls. An error in either fails the trial."""
        try:
            start = self._scheduler.start(held)
        except Exception as error:
            return _sampler_failure(error)
        outcome = self._train(held, start)
        try:
            optuna_private.after_trial(
                start.trial, outcome.state, final_values(held.trial, outcome)
            )
        except Exception as error:  # as in a `constraints_func`, without which it cannot be ranked
            if outcome.state != TrialState.FAIL:
                return _sampler_failure(error)
        return outcome

    def _train(self, held: HeldTrial, start: TrialStart) -> Outcome:
        """Give the trial's one run its folder, seed and record, and return that run's outcome."""
        request = RunRequest(held.uid, start.params, folder=held.uid, seed=start.seed)
        record = LeasedRecord(start, held, self._storage)
        outcome = self._executor.execute(request, record, self._scheduler.judge)
        record.store_seconds()
        return outcome

    def _may_have_read_edit(self, edited: Path, outcome: Outcome, n_modules_before: int) -> bool:
        """Whether a trial may have trained with an edit that was made while it ran.

        A training is taken to have imported what it needs by the end of its first epoch.
        `n_modules_before` is the number of modules that this process had when the trial began.
        """
        modules_before = list(sys.modules.values())[:n_modules_before]
        if self._executor.objective.is_read_before_training(edited, modules_before):
            return False
        later_rows = (outcome.rows or ())[1:]
        end_of_first_epoch = time.time() - sum(row.get("time/epoch", 0.0) for row in later_rows)
        try:
            return edited.stat().st_ctime < end_of_first_epoch
        except OSError:
            return True

    def _complete_trials(self) -> list[FrozenTrial]:
        return self._storage.cache.select([TrialState.COMPLETE])


class LeasedRecord(Record):
    """The `Record` of a run on a leased trial.

    Its writes wait in the `HeldTrial`, so that an epoch usually costs one transaction. The database
    may thus hold part of an epoch, or more epochs than the checkpoint. So each checkpoint holds a
    `snapshot`, to which a resumed run can `rewind` the database.
    """

    resumable = True

    def __init__(self, start: TrialStart, held: HeldTrial, storage: WorkerStorage) -> None:
        super().__init__(start.trial)
        self._held = held
        self._storage = storage
        self._started = perf_counter()
        self.resumed = _is_resumed(held)
        if self.resumed:
            self.changed = start.changed
            self.announced = _has_stored_these_params(held, start)

    def set_user_attr(self, key: str, value: Any) -> None:
        self._held.set_user_attr(key, value)

    def remove_user_attr(self, key: str) -> None:
        self._held.remove(user_attrs=[key])

    def set_pace(self, planned: int | None, samples_per_second: float | None) -> None:
        self._held.set_system_attr(keys.PACE, [planned, samples_per_second])

    def commit(self, *, now: bool = False) -> None:
        self.store_seconds()
        self._held.commit(now=now)

    def store_seconds(self) -> None:
        """Store the time that the run has trained, with what it kept of earlier attempts."""
        self._held.set_system_attr(keys.SECONDS, perf_counter() - self._started)

    def is_told_to_stop(self) -> bool:
        return self._storage.is_told_to_stop(self._held)

    def guard(self) -> None:
        self._held.guard()

    def snapshot(self) -> Snapshot:
        trial = self._held.trial
        return {
            "attrs": masked(trial.user_attrs),
            "hidden": self._per_epoch_system_attrs(),
            "reports": list(trial.intermediate_values.items()),
        }

    def rewind(self, snapshot: Snapshot) -> None:
        """Undo what has been stored since a snapshot. An empty one stands for the trial's start."""
        user_attrs = snapshot.get("attrs", {})
        system_attrs = snapshot.get("hidden", {})

        # The user's own attributes stay: some were set by hooks that are not called again.
        ours = [
            key for key in self._held.trial.user_attrs if keys.is_reserved(key) and key != "uid"
        ]
        self._held.remove(
            user_attrs=[key for key in ours if key not in user_attrs],
            system_attrs=[key for key in self._per_epoch_system_attrs() if key not in system_attrs],
        )
        self._held.replace_reports(dict(snapshot.get("reports", ())))
        for key, value in user_attrs.items():
            self.set_user_attr(key, value)
        for key, value in system_attrs.items():
            self.set_system_attr(key, value)
        self._started = perf_counter() - system_attrs.get(keys.SECONDS, 0)

    def _per_epoch_system_attrs(self) -> dict[str, Any]:
        attrs = self._held.trial.system_attrs
        return {key: value for key, value in attrs.items() if key.startswith(_PER_EPOCH)}


def _is_resumed(held: HeldTrial) -> bool:
    """Whether the trial has been claimed before."""
    return bool(held.lease["attempt"] > 1)


def _has_stored_these_params(held: HeldTrial, start: TrialStart) -> bool:
    """Whether an earlier attempt got through `on_new_trial`, with the same parameters."""
    stored = held.trial.system_attrs.get(keys.PARAMS)
    if stored is None:
        return False
    known_names = start.params.keys() | start.trial.params.keys()
    if not stored.keys() <= known_names:
        return False
    return bool(as_stored(start.params).items() <= normalize_stored(stored).items())


def _sampler_failure(error: Exception) -> Outcome:
    """Log an error of the sampler's, and return a failure. An outage is raised instead."""
    if outage_cause(error):
        raise error
    traceback.print_exception(error)
    return Outcome(TrialState.FAIL, f"{describe_error(error)} (in the sampler)")


def _check_folder_exists(folder: Path) -> None:
    if not folder.is_dir():
        raise SearchError(f"{folder} was deleted or moved while it was in use.")


def _take_over_folder(folder: Path) -> None:
    """Remove the files that an earlier attempt left half written, and replace its log by a copy.

    A worker that was given up for dead may still have the log open. What it prints then goes to a
    file that has been unlinked.
    """
    for name in os.listdir(folder):
        if is_our_partial(name):
            (folder / name).unlink(missing_ok=True)
    log = folder / LOG
    with suppress(FileNotFoundError), log.open("rb") as old, atomic_write(log) as new:
        permissions = stat.S_IMODE(os.fstat(old.fileno()).st_mode)
        os.fchmod(new.fileno(), permissions)
        shutil.copyfileobj(old, new)
