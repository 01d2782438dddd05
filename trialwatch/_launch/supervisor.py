"""Starts, watches and replaces worker processes. It runs no trial and imports no objective."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, Protocol

from trialwatch._config.study_file import StudyFile
from trialwatch._errors import DatabaseError, InputError, SearchError
from trialwatch._files import LOG, last_lines
from trialwatch._launch.lost_workers import KILLED, cause_of_death, settle
from trialwatch._launch.worker_processes import Crew
from trialwatch._storage import leases
from trialwatch._storage.database import Database
from trialwatch._storage.leases import Owner
from trialwatch._text import count
from trialwatch._worker import messages
from trialwatch._worker.messages import Broke, Plan

TICK = 0.1
GRACE = 3.0  # seconds that a worker has to end by itself
LAST_WRITE = 0.7  # seconds for rank 0 to write what it has, after another rank broke
MOST_STILLBIRTHS = 3  # workers in a row that crash outside any trial
MOST_KILLED_IDLE = 30

NewCrew = Callable[[dict[str, str], int], Crew]  # from an environment and the number of ranks


class Listener(Protocol):
    def note(self, text: str) -> None: ...
    def printed(self, text: str) -> None: ...
    def tick(self) -> None: ...


@dataclass
class Place:
    """One worker's place, and who fills it now."""

    environment: dict[str, str]
    crew: Crew
    owner: Owner
    ready: bool = False
    trial: str | None = None
    deadline: float | None = None  # when the crew is killed, for `cause`
    cause: Broke | None = None
    finished: bool = False
    broke: bool = False


class Supervisor:
    def __init__(
        self,
        study: StudyFile,
        listener: Listener,
        interrupted: Callable[[], bool],
        environments: list[dict[str, str]],
        lease_seconds: float,
        new_crew: NewCrew = Crew,
    ) -> None:
        self._study, self._settings, self._listener = study, study.settings, listener
        self._interrupted, self._new_crew = interrupted, new_crew
        self._environments, self._lease_seconds = environments, lease_seconds
        self._launch = os.urandom(6).hex()
        self._places: list[Place] = []
        self._plan: Plan | None = None
        self._database: Database | None = None
        self._findings: dict[str, Any] | None = None
        self._failures = self._stillbirths = self._killed_idle = 0
        self._last_beat = 0.0
        self._noted: set[str] = set()
        self.why: str | None = None  # that the workers gave for ending

    def start(self, pickled: bytes) -> dict[str, Any] | None:
        """Start the workers. Return what the first found on importing the objective."""
        self._pickled = pickled
        for environment in self._environments:
            crew = self._new_crew(environment, self._settings.ranks)
            self._places.append(Place(environment, crew, self._new_owner()))
        for place in self._places:
            place.crew.tell((pickled, place.owner))
        while self._findings is None and not self._interrupted():
            self._step()
        return self._findings

    def run(self, plan: Plan, database: Database) -> None:
        """Until the work is done, the time is up, or a signal comes."""
        self._plan, self._database = plan, database
        for place in self._places:
            if place.ready:
                place.crew.tell(plan)
        end = time.monotonic() + (self._settings.timeout or float("inf"))
        while self._places and not self._interrupted() and self.why != "SIGINT":
            if time.monotonic() >= end:
                self.why = "TIMEOUT"
                return
            self._step()
            self._beat()
            self._listener.tick()

    def stop(self) -> None:
        """End every process, and leave their trials ready to go on."""
        for place in self._places:
            place.crew.ask_to_stop()
        end = time.monotonic() + (GRACE if self._plan else 0)
        while time.monotonic() < end and any(None in p.crew.exit_codes() for p in self._places):
            time.sleep(0.01)
        for place in self._places:
            place.crew.kill()
        with suppress(DatabaseError):  # then the next launch finds them abandoned
            for place in self._places:
                self._settle(place, Broke("WAITING", "stopped"))
        self._places = []

    def _new_owner(self) -> Owner:
        return Owner.supervised_here(self._launch, self._lease_seconds)

    def _step(self) -> None:
        wait([end for place in self._places for end in place.crew.waitables()], TICK)
        for place in list(self._places):
            codes = place.crew.exit_codes()  # first, so that a dead worker's last words are read
            if text := place.crew.printed():
                self._listener.printed(text)
            for rank, message in place.crew.messages():
                self._receive(place, rank, message)
            overdue = place.deadline is not None and time.monotonic() >= place.deadline
            # A rank that exits with 0 before rank 0 has finished gets a moment, in case it has.
            if codes[0] is not None or any(codes) or overdue:
                if not self._interrupted():
                    self._retire(place, codes)
            elif 0 in codes and place.cause is None:
                self._end_in(place, GRACE, Broke("FAIL", "a rank exited with status 0"))

    def _receive(self, place: Place, rank: int, message: Any) -> None:
        match message:
            case messages.Refused(text):
                raise (SearchError if self._plan else InputError)(text)
            case messages.Fatal(text):
                raise SearchError(text)
            case messages.Note(text) if text not in self._noted:
                self._noted.add(text)
                self._listener.note(text)
            case Broke() if not place.broke:
                place.broke = True
                self._end_in(place, LAST_WRITE, message)
            case _ if rank or place.broke:
                pass
            case messages.Ready(findings):
                place.ready, self._findings = True, self._findings or findings
                if self._plan is not None:
                    place.crew.tell(self._plan)
            case messages.Began(uid):
                place.trial, self._stillbirths, self._killed_idle = uid, 0, 0
                if limit := self._settings.trial_timeout:
                    self._end_in(place, limit + GRACE, Broke("PRUNED", "timeout"))
            case messages.Ended(state, reason):
                place.deadline = place.cause = None
                self._count(place.trial, state, reason)
                if state == "FAIL":
                    place.crew.tell(messages.GO_ON, everyone=False)
            case messages.Finished(why):
                place.finished = True
                self.why = why if self.why in (None, "DONE") or why == "SIGINT" else self.why
                self._end_in(place, GRACE, Broke("WAITING", "stopped"))
                for other in self._places if why == "STOPPED" else ():
                    other.crew.tell(messages.WIND_DOWN, everyone=False)

    def _end_in(self, place: Place, seconds: float, cause: Broke) -> None:
        place.deadline, place.cause = time.monotonic() + seconds, cause

    def _count(self, uid: str | None, state: str, reason: str | None) -> None:
        if state in ("COMPLETE", "PRUNED"):
            self._failures = 0
        elif state == "FAIL" and self._plan is not None:
            self._failures += 1
            if self._failures >= self._settings.max_failures:
                log = self._plan.folder / str(uid) / LOG
                raise SearchError(
                    f"Stopped after {count(self._failures, 'failed trial')} in a row. The last: "
                    f"{reason}\nThe end of {log}:\n{last_lines(log)}"
                )

    def _retire(self, place: Place, codes: list[int | None]) -> None:
        deaths = [cause_of_death(code) for code in codes if code]
        timed_out = place.cause is not None and codes[0] is None
        cause = deaths[0] if deaths else place.cause if timed_out else cause_of_death(0)
        if place.finished:
            cause = Broke("WAITING", "stopped")
        assert cause is not None
        place.crew.kill()
        self._places.remove(place)
        if settled := self._settle(place, cause):
            uid, fate = settled
            if cause.state == KILLED and fate.state == "WAITING":
                self._listener.note(f"A worker was {fate.reason}. Trial {uid} goes on.")
            self._count(uid, fate.state, fate.reason)
        elif not place.finished and (deaths or not place.ready):
            self._count_stillbirth(cause, cause.state == KILLED)
        if not place.finished and self.why != "STOPPED":
            crew = self._new_crew(place.environment, self._settings.ranks)
            self._places.append(fresh := Place(place.environment, crew, self._new_owner()))
            crew.tell((self._pickled, fresh.owner))

    def _count_stillbirth(self, cause: Broke, from_outside: bool) -> None:
        self._killed_idle += from_outside
        self._stillbirths += not from_outside
        if self._stillbirths >= MOST_STILLBIRTHS or self._killed_idle >= MOST_KILLED_IDLE:
            raise SearchError(f"Workers keep dying outside any trial; the last: {cause.reason}.")

    def _settle(self, place: Place, cause: Broke | None) -> tuple[str, Broke] | None:
        if self._plan is None or self._database is None or cause is None or not place.ready:
            return None
        return settle(self._database, self._plan, place.owner.worker, cause)

    def _beat(self) -> None:
        """Vouch for the workers too: one that is deep in C code cannot run its own heartbeat."""
        if (
            self._database
            and self._plan
            and time.monotonic() - self._last_beat > self._lease_seconds / 4
        ):
            self._last_beat = time.monotonic()
            study_id = self._plan.study_id
            self._database.write(
                lambda sql: leases.beat_for(sql, study_id, self._launch), durable=False
            )
