"""A worker: it claims, runs and finishes trials by itself, as a peer on the database."""

import gc
import os
import pickle
import shutil
import signal
import stat
import sys
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config import packing
from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import (
    DatabaseError,
    InputError,
    Interrupted,
    Killed,
    LeaseLost,
    SearchError,
    describe_error,
    outage_cause,
)
from trialwatch._core.files import LOG, atomic_write
from trialwatch._core.ownership import is_our_partial
from trialwatch._launch.isolation import OwnProcess, send_by_value
from trialwatch._launch.messages import Began, Ended, Ending, Fatal, Hello, Note, Order, Ready
from trialwatch._launch.resources import join_process_group
from trialwatch._launch.trial_runner import Job, LeasedRecord, TrialRunner
from trialwatch._objectives.prepare import prepare
from trialwatch._run.outcome import Outcome
from trialwatch._storage import leases
from trialwatch._storage.database import Database, is_for_one_host
from trialwatch._storage.leases import Next, Running
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._study.code.source_file import Edits
from trialwatch._study.finish import finish, values_of
from trialwatch._study.scheduling.scheduler import Plan, Strategy

IDLE_POLL = 0.25


class Worker:
    def __init__(self, runner: TrialRunner, strategy: Strategy, storage: WorkerStorage) -> None:
        self._runner, self._plan, self._storage = runner, runner.plan, storage
        self._scheduler = self._plan.scheduler(self._plan, strategy, storage)
        self._scheduler.off_the_clock = runner.off_the_clock
        self._edits = Edits(replace(f, path=packing.here(f.path)) for f in self._plan.code)
        self._is_for_one_host = is_for_one_host(storage.database)

    def work(self) -> Ending:
        """Run trials until none is left, and return why."""
        try:
            while not self._scheduler.is_stopped():
                self._runner.take_orders()
                if self._runner.winding_down:
                    break
                claimed = self._storage.claim(partial(self._next, bool(self._edits.files())))
                if claimed is Next.WAIT:
                    self._runner.ranks.share(Order.GO_ON)
                    time.sleep(IDLE_POLL)
                elif isinstance(claimed, Next):
                    return Ending[claimed.name]
                else:
                    self._run(claimed)
            return Ending.STOPPED
        finally:
            self._storage.close()

    def _next(self, is_edited: bool, running: Running) -> FrozenTrial | Next:
        """What the scheduler says, unless no trial may begin. It is asked inside the claim."""
        if self._is_for_one_host and (said := leases.clash_of_hosts(running.held)):
            raise SearchError(said)  # two hosts have started at the same moment
        chosen = self._scheduler.next(running)
        begins_a_trial = chosen is Next.NEW or not isinstance(chosen, Next)
        if begins_a_trial and is_edited:
            return Next.EDITED
        return chosen

    def _run(self, held: HeldTrial) -> None:
        runner, channel = self._runner, self._runner.channel
        channel.send(Began(held.uid))
        try:
            outcome = self._train_and_finish(held)
        except LeaseLost:
            channel.send(
                Note(f"Trial {held.uid} was ended or taken over elsewhere, so it is let go.")
            )
            runner.leave_ranks(outcome := Outcome(TrialState.WAITING))
        except (Interrupted, Killed) as stopped:
            self._storage.database.hurry = True
            with suppress(LeaseLost, DatabaseError):
                held.commit(now=True)
            if isinstance(stopped, Killed):  # so the supervisor counts it, as any other death
                runner.process.die_of(stopped.signal)
            raise
        fit = runner.process.tidy_up(outcome.reason if outcome.state == TrialState.FAIL else None)
        fit |= self._scheduler.is_stopped()  # a new worker would not know of it
        channel.send(Ended(outcome, leaving=not fit))
        if outcome.state == TrialState.FAIL:
            runner.take_orders(None)
        if runner.halt is not None:
            raise runner.halt
        if not fit:
            raise SystemExit(0)  # the supervisor starts a fresh worker

    def _train_and_finish(self, held: HeldTrial) -> Outcome:
        directory = self._plan.trial_folder(held.uid)
        _check_still_there(self._plan.folder)
        for folder in (directory, self._plan.artifacts):
            folder.mkdir(exist_ok=True)
        if held.lease["attempt"] > 1:
            _take_over(directory)
        modules_before = len(sys.modules)
        with self._runner.logging_to(directory):
            outcome = self._train(held)
        for file in self._edits.files():
            if self._runner.may_have_read(file.path, outcome, modules_before):
                held.set_system_attr(keys.DOUBTED, file.name)
        # The function may remove its own folder; but if it fails without it, that is why.
        _check_still_there(directory if outcome.state == TrialState.FAIL else self._plan.folder)
        finish(held, outcome, self._plan, lambda: self._storage.cache.select([TrialState.COMPLETE]))
        return outcome.bare()

    def _train(self, held: HeldTrial) -> Outcome:
        try:
            trial, params, seed, changed = self._scheduler.start(held)
        except Exception as error:
            return _failed_in_the_sampler(error)
        job, record = Job(held.uid, seed, params), LeasedRecord(trial, held, self._storage, params)
        record.changed = changed if record.resumed else None
        outcome = self._runner.train(job, record, self._scheduler.judge)
        record.note_the_time()
        try:
            optuna_private.after_trial(trial, outcome.state, values_of(held.trial, outcome))
        except Exception as error:  # as in a constraints_func, without which it cannot be ranked
            return outcome if outcome.state == TrialState.FAIL else _failed_in_the_sampler(error)
        return outcome


def _failed_in_the_sampler(error: Exception) -> Outcome:
    if outage_cause(error):
        raise error
    traceback.print_exception(error)
    return Outcome(TrialState.FAIL, f"{describe_error(error)} (in the sampler)")


def _check_still_there(folder: Path) -> None:
    if not folder.is_dir():
        raise SearchError(f"{folder} was deleted or moved while it was in use.")


def _take_over(directory: Path) -> None:
    """A worker that was given up for dead may have the log open: let it print to an orphan."""
    for name in filter(is_our_partial, os.listdir(directory)):
        (directory / name).unlink(missing_ok=True)
    log = directory / LOG
    with suppress(FileNotFoundError), log.open("rb") as old, atomic_write(log) as new:
        os.fchmod(new.fileno(), stat.S_IMODE(os.fstat(old.fileno()).st_mode))
        shutil.copyfileobj(old, new)


# Where a worker's process starts.

USUAL_THRESHOLD = 700  # Python's, for collecting garbage


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    process = OwnProcess(lambda text: channel.send(Note(text)))
    try:
        channel.send(_serve(channel, process))
    except InputError as error:
        channel.send(Fatal(str(error), bad_input=True))
    except (Interrupted, KeyboardInterrupt):
        if process.signal == signal.SIGTERM:
            sys.exit(128 + signal.SIGTERM)
        channel.send(Ending.SIGINT)
    except (SearchError, OSError) as error:
        channel.send(Fatal(outage_cause(error) or str(error)))
    process.signal = process.signal or signal.SIGTERM  # on its way out already


def _serve(channel: Connection, process: OwnProcess) -> Ending:
    hello: Hello = channel.recv()
    packing.adopt()
    send_by_value()
    try:
        study = pickle.loads(hello.pickled_study)
    except Exception as error:
        raise InputError(f"A worker could not load the objective: {error!r}") from None
    join_process_group()
    prepared = prepare(study)
    gc.freeze()  # what the imports made lives on, and would slow every later collection
    gc.set_threshold(USUAL_THRESHOLD)
    channel.send(Ready(prepared.definition))
    if not isinstance(plan := channel.recv(), Plan):
        return Ending.DONE
    runner = TrialRunner(prepared.objective, study.settings, plan, process, channel)
    if runner.ranks.rank or hello.owner is None:
        runner.follow()
        return Ending.DONE
    storage = WorkerStorage(Database(study.location), plan.study_id, hello.owner)
    worker = Worker(runner, prepared.strategy, storage)
    ending = worker.work()
    runner.ranks.share(Order.STOP)
    return ending
