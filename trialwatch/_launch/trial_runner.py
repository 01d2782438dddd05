"""One process's part in a trial. Rank 0 is the worker; any other ranks follow it."""

import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import optuna

from trialwatch._config.settings import Settings
from trialwatch._core import keys
from trialwatch._core.errors import (
    Abort,
    Interrupted,
    SearchError,
    StartOver,
    TrialTimeout,
    outage_cause,
)
from trialwatch._core.files import LOG
from trialwatch._core.masking import masked, masking
from trialwatch._core.seeds import seed_everything
from trialwatch._core.serialization import as_stored, normalize_stored
from trialwatch._launch.isolation import SharedProcess, fresh_torch
from trialwatch._launch.messages import RANKS_START_OVER, Channel, Clock, Order, RankLeft
from trialwatch._objectives.objective import Objective
from trialwatch._run.checkpoint.checkpoints import Checkpoints
from trialwatch._run.distributed import Ranks
from trialwatch._run.ending import outcome_of_error
from trialwatch._run.outcome import Outcome
from trialwatch._run.record import Record
from trialwatch._run.run import RunSpec
from trialwatch._run.state import Judge
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._study.scheduling.scheduler import Plan

SLOW_ORDER = 0.25  # seconds for a supervisor to pass on a signal that reached us both


class Job(NamedTuple):
    """What every rank needs of a trial."""

    uid: str
    seed: int
    params: dict[str, Any]


class TrialRunner:
    def __init__(
        self,
        objective: Objective,
        settings: Settings,
        plan: Plan,
        process: SharedProcess,
        channel: Channel,
    ) -> None:
        self._objective, self._settings = objective, settings
        self.plan, self.process, self.channel = plan, process, channel
        self.ranks = Ranks()
        self.halt: SearchError | None = None  # why no further trial should run
        self.winding_down = False

    def follow(self) -> None:
        """The life of a rank other than 0. `GO_ON` keeps it from timing out while it waits."""
        job: Job | Order
        while (job := self.ranks.share(Order.GO_ON)) is not Order.STOP:
            if isinstance(job, Job):
                (self.plan.trial_folder(job.uid)).mkdir(parents=True, exist_ok=True)
                with self.logging_to(self.plan.trial_folder(job.uid)):
                    self.train(job, Record())

    @contextmanager
    def logging_to(self, directory: Path) -> Iterator[None]:
        """What is printed goes to the trial's log, where its secrets are masked."""
        with masking(directory / LOG), self.process.writing_to(directory / LOG):
            yield

    def train(self, job: Job, record: Record, judge: Judge | None = None) -> Outcome:
        """Run the objective. Whatever it does wrong stays inside its trial."""
        if not self.ranks.rank:
            self.ranks.share(job)
        if limit := self._settings.trial_timeout:
            self.channel.send(Clock(limit))
        try:
            with fresh_torch(), self.process.limited_to(limit):
                why = None
                try:
                    outcome = self._attempt(job, record, judge)
                except StartOver as error:
                    if not error.on_every_rank:
                        self.leave_ranks(RANKS_START_OVER)
                    why = str(error)
                if why is not None:  # out here, the error no longer holds the first attempt's model
                    gc.collect()
                    outcome = self._attempt(job, record, judge, start_over=why)
        except (Abort, KeyboardInterrupt):
            raise
        except BaseException as error:  # around the run, as in an observer's constructor
            traceback.print_exception(error)
            outcome = outcome_of_error(error)
        if outcome.error is not None:
            self._consider(outcome, outcome.error)
        return outcome

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """The sampler's and the pruner's time does not count towards `trial_timeout`."""
        if not self._settings.trial_timeout or not (left := self.process.set_clock(0)):
            yield
            return
        self.channel.send(Clock(None))
        try:
            yield
        finally:
            self.channel.send(Clock(left))
            self.process.set_clock(left)

    def may_have_read(self, edited: Path, outcome: Outcome, modules_before: int) -> bool:
        """Whether a trial may have trained with an edit that was made while it ran.

        A training has imported what it needs by the end of its first epoch. `modules_before` is the
        number of modules that this process had when the trial began.
        """
        if self._objective.reads_at_once(edited, list(sys.modules.values())[:modules_before]):
            return False
        later_epochs = sum(row.get("time/epoch", 0.0) for row in (outcome.rows or ())[1:])
        with suppress(OSError):
            return edited.stat().st_ctime < time.time() - later_epochs
        return True

    def leave_ranks(self, outcome: Outcome) -> None:
        """With several ranks, hand the trial to the supervisor, which ends them all."""
        if self.ranks.size > 1:
            self.channel.send(RankLeft(outcome.bare()))
            while True:  # alive, so that the others raise no errors of their own
                time.sleep(60)

    def take_orders(self, wait: float | None = 0) -> None:
        """Hear the supervisor out; with `None`, until it says to go on. Raise if it says stop."""
        while self.process.signal is None and self.channel.poll(wait):
            order = self.channel.recv()
            self.winding_down |= order is Order.WIND_DOWN
            if order is Order.STOP:
                self.process.signal = signal.SIGTERM
            elif order is Order.GO_ON:
                break
        if self.process.signal is not None:
            raise Interrupted

    def _attempt(
        self, job: Job, record: Record, judge: Judge | None, start_over: str | None = None
    ) -> Outcome:
        directory = self.plan.trial_folder(job.uid)
        usual = Checkpoints(directory, self._settings.checkpoint_every)
        why = start_over or record.changed
        checkpoints = self._objective.checkpoints(usual, record, self.ranks, why)
        if self.plan.code_version:  # only now: what other code had written is out of the way
            record.set_system_attr(keys.CODE, self.plan.code_version)
        seed_everything(job.seed)
        spec = RunSpec(
            job.uid, job.seed, directory, self._objective.goal, record, judge, checkpoints
        )
        return self._objective.run(spec, job.params, self._void_if_disturbed)

    def _void_if_disturbed(self) -> None:
        """What a function returns or raises after swallowing an interruption is no result."""
        self.take_orders(0 if self.process.hears_sigterm() else SLOW_ORDER)
        if self.process.timed_out and not isinstance(sys.exception(), TrialTimeout):
            raise TrialTimeout("the trial ran past trial_timeout")

    def _consider(self, outcome: Outcome, error: BaseException) -> None:
        """Raise if the error is not the trial's own."""
        if self.process.signal is not None:  # it is only how the interruption showed
            raise Interrupted from None
        if cause := outage_cause(error):
            raise SearchError(cause) from None
        if "DataLoader worker" in str(error) and "signal: Killed" in str(error):
            os.kill(os.getpid(), signal.SIGKILL)  # killed from outside, so the trial goes on
        if isinstance(error, SearchError):
            self.halt = error
        elif not outcome.agreed:
            self.leave_ranks(outcome)


# A run's record on a held trial: written an epoch at a time, and able to go back.

# What going back undoes.
_PER_EPOCH = (keys.RUNG, keys.CURVE, keys.LAST_STEP, keys.ARTIFACT, keys.CONSTRAINTS, keys.SECONDS)


class LeasedRecord(Record):
    resumable = True

    def __init__(
        self, trial: optuna.Trial, held: HeldTrial, storage: WorkerStorage, params: dict[str, Any]
    ) -> None:
        super().__init__(trial)
        self._held, self._storage = held, storage
        self._started = perf_counter()
        self.resumed = held.lease["attempt"] > 1
        stored = held.trial.system_attrs.get(keys.PARAMS)
        self.announced = (
            self.resumed
            and stored is not None
            and stored.keys() <= params.keys() | trial.params.keys()
            and as_stored(params).items() <= normalize_stored(stored).items()
        )

    def set_user_attr(self, key: str, value: Any) -> None:
        self._held.set_user_attr(key, value)

    def remove_user_attr(self, key: str) -> None:
        self._held.remove(user_attrs=[key])

    def set_pace(self, planned: int | None, samples_per_second: float | None) -> None:
        self._held.set_system_attr(keys.PACE, [planned, samples_per_second])

    def commit(self, *, now: bool = False) -> None:
        self.note_the_time()
        self._held.commit(now=now)

    def note_the_time(self) -> None:
        self._held.set_system_attr(keys.SECONDS, perf_counter() - self._started)

    def is_told_to_stop(self) -> bool:
        return self._storage.is_told_to_stop(self._held)

    def guard(self) -> None:
        self._held.guard()

    def snapshot(self) -> dict[str, Any]:
        trial = self._held.trial
        return {
            "attrs": masked(trial.user_attrs),
            "hidden": {k: v for k, v in trial.system_attrs.items() if k.startswith(_PER_EPOCH)},
            "reports": list(trial.intermediate_values.items()),
        }

    def rewind(self, snapshot: dict[str, Any]) -> None:
        attrs, system_attrs, now = (
            snapshot.get("attrs", {}),
            snapshot.get("hidden", {}),
            self.snapshot(),
        )
        # The user's own attributes stay: some were set by hooks that are not called again.
        ours = [k for k in now["attrs"] if keys.is_reserved(k) and k != "uid"]
        self._held.remove(
            user_attrs=[key for key in ours if key not in attrs],
            system_attrs=[key for key in now["hidden"] if key not in system_attrs],
        )
        self._held.replace_reports(dict(snapshot.get("reports", ())))
        for key, value in attrs.items():
            self.set_user_attr(key, value)
        for key, value in system_attrs.items():
            self.set_system_attr(key, value)
        self._started = perf_counter() - system_attrs.get(keys.SECONDS, 0)
