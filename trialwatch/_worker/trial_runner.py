"""One process's part in a trial. Rank 0 is the worker; any other ranks follow it."""

import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import optuna
from optuna.trial import TrialState

from trialwatch._config.study_file import StudyFile
from trialwatch._errors import (
    Abort,
    Interrupted,
    SearchError,
    StartOver,
    TrialTimeout,
    describe,
    outage,
)
from trialwatch._files import LOG
from trialwatch._objectives.prepare import Prepared
from trialwatch._ranks import Ranks
from trialwatch._run import life
from trialwatch._run.checkpoint.checkpoints import Checkpoints
from trialwatch._run.checkpoint.randomness import seed_everything
from trialwatch._run.record import Record
from trialwatch._run.run import Run
from trialwatch._worker.messages import GO_ON, STOP, WIND_DOWN, Broke, Plan
from trialwatch._worker.process import Process
from trialwatch.observers import History

SLOW_ORDER = 0.25  # seconds for a supervisor to pass on a signal that reached us both
WAIT = "wait"  # to the other ranks, so that they do not time out while there is no work


class Seat:
    def __init__(
        self,
        study: StudyFile,
        prepared: Prepared,
        plan: Plan,
        process: Process,
        channel: Connection,
    ) -> None:
        self.study, self.prepared, self.plan = study, prepared, plan
        self.process, self.channel = process, channel
        self.ranks = Ranks()
        self.halt: SearchError | None = None  # why no further trial should run
        self.winding_down = False
        self.history: Sequence[dict[str, Any]] = ()  # of the latest trial
        self._run: Run | None = None

    def follow(self) -> None:
        """The life of a rank other than 0."""
        while (order := self.ranks.share(None)) is not None:
            if order != WAIT:
                uid, seed, params = order
                (self.plan.folder / uid).mkdir(parents=True, exist_ok=True)
                with self.process.writing_to(self.plan.folder / uid / LOG):
                    self.train(Record(), uid, seed, params)

    def train(
        self, record: Record, uid: str, seed: int, params: dict[str, Any]
    ) -> tuple[TrialState, list[float] | None]:
        """Run the function. Whatever it does wrong stays inside its trial."""
        if not self.ranks.rank:
            self.ranks.share((uid, seed, params))
        try:
            with self.process.limited_to(self.study.settings.trial_timeout):
                try:
                    value = self._attempt(record, uid, seed, params)
                except StartOver:
                    value = self._attempt(record, uid, seed, params, again=True)
        except (Abort, KeyboardInterrupt):
            raise
        except BaseException as error:
            return self._judge(error, record), None
        finally:
            self.history, self._run = self._run._history if self._run else (), None
        return TrialState.COMPLETE, value if isinstance(value, list) else [value]

    def break_ranks(self, state: str, reason: str) -> None:
        """With several ranks, hand the trial to the supervisor, which ends them all."""
        if self.ranks.size > 1:
            self.channel.send(Broke(state, reason))
            while True:  # alive, so that the others raise no errors of their own
                time.sleep(60)

    def _attempt(
        self, record: Record, uid: str, seed: int, params: dict[str, Any], again: bool = False
    ) -> Any:
        objective, directory = self.prepared.objective, self.plan.folder / uid
        checkpoints = Checkpoints(directory, self.study.settings.checkpoint_every)
        if record.resumed:
            checkpoints.look(params, 0 if again else record.snapshot()["attrs"].get("epochs", 0))
        found = checkpoints.found = self.ranks.share(checkpoints.found)
        seed_everything(seed)
        run = self._run = objective.new_run(record, uid, seed, params, directory)
        run._checkpoints = checkpoints
        if record.resumed:
            record.rewind(json.loads(found["record"]) if found else {})
            for observer in run._observers.observers:
                if isinstance(observer, History):
                    observer._rewind(json.loads(found["history"]) if found else [])
        return life.conduct(run, lambda: self._call(run))

    def _call(self, run: Run) -> Any:
        """What a function returns or raises after swallowing an interruption is no result."""
        try:
            return self.prepared.objective.call(run)
        finally:
            self.take_orders(0 if self.process.hears_sigterm() else SLOW_ORDER)
            if self.process.timed_out and not isinstance(sys.exception(), TrialTimeout):
                raise TrialTimeout("the trial ran past trial_timeout")

    def take_orders(self, wait: float | None = 0) -> None:
        """Hear the supervisor out; with `None`, until it says to go on. Raise if it says stop."""
        while self.process.signal is None and self.channel.poll(wait):
            order = self.channel.recv()
            self.winding_down |= order == WIND_DOWN
            if order == STOP:
                self.process.signal = signal.SIGTERM
            elif order == GO_ON:
                break
        if self.process.signal is not None:
            raise Interrupted

    def _judge(self, error: BaseException, record: Record) -> TrialState:
        if self.process.signal is not None:  # the error is only how the interruption showed
            raise Interrupted from None
        if cause := outage(error):
            raise SearchError(cause) from None
        if "DataLoader worker" in str(error) and "signal: Killed" in str(error):
            os.kill(os.getpid(), signal.SIGKILL)  # killed from outside, so the trial goes on
        if self._run is None:
            traceback.print_exception(error)
            record.set("reason", describe(error))
        if isinstance(error, SearchError):
            self.halt = error
        if isinstance(error, optuna.TrialPruned):
            if self._run is None or not self._run._pruned:  # the function's own, on this rank
                self.break_ranks("PRUNED", "pruned")
            return TrialState.PRUNED
        if isinstance(error, TrialTimeout):
            self.break_ranks("PRUNED", "timeout")
            return TrialState.PRUNED
        if self.halt is None:
            self.break_ranks("FAIL", describe(error))
        return TrialState.FAIL
