"""Starts, watches and replaces worker processes. It runs no trial and imports no objective."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from multiprocessing.connection import wait
from typing import Any

from optuna.trial import TrialState

from trialwatch._config.settings import Settings
from trialwatch._config.study_file import Definition
from trialwatch._core import keys
from trialwatch._core.errors import DatabaseError, InputError, LeaseLost, SearchError
from trialwatch._core.files import CHECKPOINT, HISTORY, LOG, SPOOLS, append_to_log
from trialwatch._core.masking import mask_file
from trialwatch._core.ownership import path_to_read, remove_if_ours
from trialwatch._launch import messages
from trialwatch._launch.backend import LaunchMonitor
from trialwatch._launch.messages import RANKS_START_OVER, Ending, Order
from trialwatch._launch.worker_processes import WorkerProcesses
from trialwatch._run.outcome import Outcome
from trialwatch._storage import leases
from trialwatch._storage.database import Database
from trialwatch._storage.worker_storage import HeldTrial
from trialwatch._study.finish import finish, remove_secret_config
from trialwatch._study.scheduling.scheduler import Plan

# Settles the trial of a worker that is gone: it waits to go on, or ends with its cause.

MOST_DEATHS = 3
STOPPED = Outcome(TrialState.WAITING)  # by us; a kill from outside has a reason


STOPPED_THE_LAUNCH = Outcome(TrialState.WAITING, "stopped its launch")


def cause_of_death(code: int) -> Outcome:
    code = -signal.SIGTERM if code == 128 + signal.SIGTERM else code
    if code >= 0:
        return Outcome(TrialState.FAIL, f"its process exited with status {code}")
    from_outside = -code in (signal.SIGKILL, signal.SIGTERM)
    name = {member.value: member.name for member in signal.Signals}.get(-code, f"signal {-code}")
    return Outcome(TrialState.WAITING if from_outside else TrialState.FAIL, f"killed by {name}")


def settle_lost_trial(
    database: Database, plan: Plan, worker: str, cause: Outcome
) -> tuple[str, Outcome] | None:
    """Return the uid of the trial that the worker held, if any, and what became of it."""
    with suppress(LeaseLost):
        if (held := HeldTrial.of_worker(database, plan.study_id, worker)) is not None:
            for name in (LOG, *SPOOLS):  # their last lines, if it was killed
                mask_file(plan.trial_folder(held.uid) / name)
            if cause.reason:
                held.write()  # the folder is ours only if the lease still is
                remove_secret_config(plan.trial_folder(held.uid))
                if cause == RANKS_START_OVER:
                    remove_if_ours(plan.trial_folder(held.uid) / CHECKPOINT)
                killed = cause.state == TrialState.WAITING
                cause = _count_death(held, cause, plan) if killed else cause
                append_to_log(plan.trial_folder(held.uid), f"{cause.reason}\n")
            if cause.state.is_finished():
                finish(held, cause, plan)
            else:
                held.end(TrialState.WAITING, None)
            return held.uid, cause
    return None


def _count_death(held: HeldTrial, cause: Outcome, plan: Plan) -> Outcome:
    lease, reached = dict(held.lease), held.trial.user_attrs.get("epochs", 0)
    with suppress(OSError):  # the file may be ahead of the database, by less than a second
        reached = max(
            reached,
            path_to_read(plan.trial_folder(held.uid) / HISTORY).read_bytes().count(b"\n") - 1,
        )
    deaths = 1 if reached > lease.get("reached", -1) else lease.get("deaths", 0) + 1
    counted = {"deaths": deaths, "reached": max(reached, lease.get("reached", 0))}
    held.set_system_attr(keys.LEASE, lease | counted)
    guess = "is the disk too small for it?" if cause == STOPPED_THE_LAUNCH else "out of memory?"
    reason = f"{cause.reason} {deaths} times without progress ({guess})"
    return cause if deaths < MOST_DEATHS else Outcome(TrialState.FAIL, reason)


TICK = 0.1
GRACE = 3.0  # seconds that a worker has to end by itself
LAST_WRITE = 0.7  # seconds for rank 0 to write what it has, after another rank left
MOST_CRASHES_IDLE = 3  # workers in a row that crash outside any trial
MOST_KILLED_IDLE = 30
RANK_EXITED = Outcome(TrialState.FAIL, "a rank exited with status 0")

NewProcesses = Callable[[dict[str, str], int], WorkerProcesses]  # an environment, and the ranks


@dataclass
class Slot:
    """One worker's place, and who fills it now."""

    environment: dict[str, str]
    processes: WorkerProcesses
    owner: leases.Owner
    ready: bool = False
    trial: str = ""
    deadline: float = inf  # when the processes are killed, for `cause`
    cause: Outcome | None = None
    finished: bool = False
    rank_left: bool = False

    when_stopped: Outcome = STOPPED

    def end_in(self, seconds: float, cause: Outcome | None) -> None:
        self.deadline, self.cause = time.monotonic() + seconds, cause


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        pickled_study: bytes,
        monitor: LaunchMonitor,
        environments: list[dict[str, str]],
        lease_seconds: float,
        new_processes: NewProcesses = WorkerProcesses,
    ) -> None:
        self._settings, self._pickled, self._monitor = settings, pickled_study, monitor
        self._environments, self._new_processes = environments, new_processes
        self._owner = leases.Owner.of_new_launch(lease_seconds)
        self._slots: list[Slot] = []
        self._open: tuple[Database, Plan] | None = None
        self._definition: Definition | None = None
        self._crashes_idle = self._killed_idle = 0
        self._ending: Ending | None = None

    def start(self) -> Definition | None:
        self._fill(self._environments)
        while self._definition is None and not self._monitor.interrupted():
            self._step()
        return self._definition

    def run(self, plan: Plan, database: Database) -> Ending | None:
        self._open, owner, next_beat = (database, plan), self._owner, 0.0
        for slot in self._slots:
            if slot.ready:
                slot.processes.tell(plan)
        end = time.monotonic() + (self._settings.timeout or inf)
        while self._slots and not self._monitor.interrupted() and self._ending != Ending.SIGINT:
            if time.monotonic() >= end:
                return Ending.TIMEOUT
            self._step()
            if time.monotonic() > next_beat:  # a worker that is deep in C code cannot do it itself
                next_beat = time.monotonic() + owner.seconds / 4
                database.write(
                    lambda sql: leases.beat_for(sql, plan.study_id, owner.launch), durable=False
                )
            self._monitor.listener.tick()
        return self._ending

    def stop(self) -> None:
        slots, self._slots = self._slots, []
        for slot in slots:
            slot.processes.ask_to_stop()
        end = time.monotonic() + (GRACE if self._open else 0)
        while time.monotonic() < end and any(None in s.processes.exit_codes() for s in slots):
            time.sleep(0.01)
        for slot in slots:
            slot.processes.kill()
        with suppress(DatabaseError):  # then the next launch finds them abandoned
            for slot in slots:
                self._settle(slot, slot.when_stopped)

    def _fill(self, environments: list[dict[str, str]]) -> None:
        for environment in environments:
            processes = self._new_processes(environment, self._settings.ranks)
            self._slots.append(Slot(environment, processes, self._owner.another_worker()))
        for slot in self._slots[-len(environments) :]:  # only now: telling waits for the reader
            slot.processes.tell(messages.Hello(self._pickled, slot.owner))

    def _step(self) -> None:
        wait([end for slot in self._slots for end in slot.processes.waitables()], TICK)
        for slot in list(self._slots):
            codes = slot.processes.exit_codes()  # first, so that a dead one's last words are read
            if text := slot.processes.printed():
                self._monitor.listener.printed(text)
            for rank, message in slot.processes.messages():
                self._receive(slot, rank, message)
            if codes[0] is not None or any(codes) or time.monotonic() >= slot.deadline:
                if not self._monitor.interrupted():
                    self._retire(slot, codes)
            elif 0 in codes and slot.cause is None:  # rank 0 gets a moment, in case it is done too
                slot.end_in(GRACE, RANK_EXITED)

    def _receive(self, slot: Slot, rank: int, message: Any) -> None:
        match message:
            case messages.Fatal(text, bad_input):
                slot.when_stopped = STOPPED_THE_LAUNCH
                raise (InputError if bad_input and not self._open else SearchError)(text)
            case messages.Note(text):
                self._monitor.note_once(text)
            case messages.RankLeft(outcome) if not slot.rank_left:
                slot.rank_left = True
                slot.end_in(LAST_WRITE, outcome)
            case _ if rank or slot.rank_left:
                pass
            case messages.Ready(definition):
                slot.ready, self._definition = True, self._definition or definition
                if self._open:
                    slot.processes.tell(self._open[1])
            case messages.Began(uid):
                self._crashes_idle *= not slot.trial  # this one has lived from trial to trial
                slot.trial, self._killed_idle = uid, 0
            case messages.Clock(left):
                seconds = inf if left is None else left + GRACE
                slot.end_in(
                    seconds, None if left is None else Outcome(TrialState.PRUNED, "timeout")
                )
            case messages.Ended(outcome, leaving) if self._open:
                slot.end_in(*((GRACE, STOPPED) if leaving else (inf, None)))  # a thread may hang
                self._monitor.count(self._open[1], slot.trial, outcome)
                if outcome.state == TrialState.FAIL:
                    slot.processes.tell(Order.GO_ON, everyone=False)
            case Ending() as ending:
                slot.finished = True
                if ending is Ending.EDITED and not all(other.finished for other in self._slots):
                    self._monitor.note_once(ending.value)
                if self._ending in (None, Ending.DONE) or ending is Ending.SIGINT:
                    self._ending = ending
                slot.end_in(GRACE, STOPPED)
                for other in self._slots if ending is Ending.STOPPED else ():
                    other.processes.tell(Order.WIND_DOWN, everyone=False)

    def _retire(self, slot: Slot, codes: list[int | None]) -> None:
        deaths = [cause_of_death(code) for code in codes if code]
        # The others' errors only follow from a rank's exit.
        overdue = None if codes[0] is not None else RANK_EXITED if 0 in codes else slot.cause
        cause = STOPPED if slot.finished else deaths[0] if deaths else overdue or cause_of_death(0)
        slot.processes.kill()
        self._slots.remove(slot)
        if self._open and (settled := self._settle(slot, cause)):
            uid, fate = settled
            if fate.state == TrialState.WAITING and fate.reason:
                self._monitor.listener.note(f"A worker was {fate.reason}. Trial {uid} goes on.")
            self._monitor.count(self._open[1], uid, fate)
        elif not slot.finished and (deaths or not slot.ready):
            self._killed_idle += cause.state == TrialState.WAITING
            self._crashes_idle += cause.state != TrialState.WAITING
            if slot.trial and cause.state == TrialState.FAIL:
                self._monitor.listener.note(f"A worker crashed between trials: {cause.reason}.")
            if self._crashes_idle >= MOST_CRASHES_IDLE or self._killed_idle >= MOST_KILLED_IDLE:
                raise SearchError(
                    f"Workers keep dying outside any trial; the last: {cause.reason}."
                )
        if not slot.finished and self._ending != Ending.STOPPED:
            self._fill([slot.environment])

    def _settle(self, slot: Slot, cause: Outcome) -> tuple[str, Outcome] | None:
        return (
            settle_lost_trial(*self._open, slot.owner.worker, cause)
            if self._open and slot.ready
            else None
        )
