"""Who is running a trial, and how it is taken from a worker that is gone."""

import enum
import json
import os
import socket
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import InputError
from trialwatch._storage import reads, writes
from trialwatch._storage.cache import TrialCache, freeze
from trialwatch._storage.database import Sql
from trialwatch._storage.reads import id_list, running_trials
from trialwatch._storage.records import StoredTrial
from trialwatch._storage.writes import Changes, to_json

Lease = Mapping[str, Any]
_POSTGRES_NOW = "timezone('UTC', now())"


@dataclass(frozen=True)
class Owner:
    """A worker. It counts as alive while its supervisor is, which answers for its death."""

    worker: str
    launch: str
    machine: str
    pid: int
    born: float
    seconds: float

    @classmethod
    def of_new_launch(cls, seconds: float) -> "Owner":
        """A worker that this process supervises."""
        pid = os.getpid()
        return cls(_new_name(), _new_name(), _machine(), pid, _born(pid) or 0.0, seconds)

    def another_worker(self) -> "Owner":
        return replace(self, worker=_new_name())

    def lease(self, earlier: Lease) -> dict[str, Any]:
        return {**earlier, **vars(self), "attempt": earlier.get("attempt", 0) + 1}


def lease_seconds() -> float:
    text = os.environ.get("TRIALWATCH_LEASE", "60")
    with suppress(ValueError):
        if 1 <= float(text) < 1e6:
            return float(text)
    raise InputError(f"TRIALWATCH_LEASE must be a number of seconds, 1 or more, not {text!r}.")


def abandoned(sql: Sql, leases: Mapping[int, Lease]) -> list[int]:
    """The trials whose supervisor is dead on this machine, or has been silent for too long."""
    if not leases:
        return []
    age = (
        f"extract(epoch FROM {_POSTGRES_NOW} - heartbeat)"
        if sql.postgres
        else "(julianday('now') - julianday(heartbeat)) * 86400"
    )
    among = f"WHERE trial_id IN ({id_list(leases)})"
    silence = dict(map(tuple, sql.rows(f"SELECT trial_id, {age} FROM trial_heartbeats {among}")))
    return [
        trial_id
        for trial_id, lease in leases.items()
        if silence.get(trial_id, 0) > lease["seconds"] or _died_here(lease)
    ]


def abandoned_among(sql: Sql, running: Iterable[StoredTrial]) -> dict[int, bool]:
    """By id, whether each of these trials is abandoned. Plain Optuna's have no lease to tell by."""
    held = {t.id: t.system_attrs[keys.LEASE] for t in running if keys.LEASE in t.system_attrs}
    return dict.fromkeys(held, False) | dict.fromkeys(abandoned(sql, held), True)


def live(sql: Sql, study_id: int) -> list[Lease]:
    """The leases of the trials that some launch is running now."""
    running = running_trials(sql, study_id)
    is_abandoned = abandoned_among(sql, running)
    return [t.system_attrs[keys.LEASE] for t in running if is_abandoned.get(t.id) is False]


def host_of(lease: Lease) -> str:
    return str(lease.get("machine", "").rpartition("/")[0])


def live_in_any_study(sql: Sql) -> list[Lease]:
    running = sql.rows("SELECT DISTINCT study_id FROM trials WHERE state = 'RUNNING'")
    return [lease for (study_id,) in running for lease in live(sql, study_id)]


def clash_of_hosts(held: Iterable[Lease]) -> str | None:
    """Why this host must keep off a SQLite file on a network file system, if it must."""
    others = sorted({host_of(lease) for lease in held} - {socket.gethostname()})
    if not others:
        return None
    return (
        f"The SQLite file is on a network file system, and {others[0]} is running a trial in it. "
        "Its locks do not hold between hosts, so two would damage it. Set `storage` to PostgreSQL, "
        "or wait until that launch has ended."
    )


def beat(sql: Sql, trial_ids: Collection[int]) -> None:
    now = _POSTGRES_NOW if sql.postgres else "strftime('%Y-%m-%d %H:%M:%f', 'now')"
    rows = ",".join(f"({trial_id}, {now})" for trial_id in sorted(trial_ids))
    sql.run(
        f"INSERT INTO trial_heartbeats (trial_id, heartbeat) VALUES {rows} "
        "ON CONFLICT (trial_id) DO UPDATE SET heartbeat = excluded.heartbeat"
    )


def beat_for(sql: Sql, study_id: int, launch: str) -> None:
    """Renew every lease of one launch."""
    rows = sql.rows(
        "SELECT trial_id, value_json FROM trials JOIN trial_system_attributes USING (trial_id) "
        "WHERE study_id = ? AND state = 'RUNNING' AND key = ?",
        *(study_id, keys.LEASE),
    )
    if ours := [trial_id for trial_id, text in rows if json.loads(text)["launch"] == launch]:
        beat(sql, ours)


def move_if_held(sql: Sql, trial_id: int, lease: Lease, state: TrialState) -> bool:
    """Move a running trial to `state` if this lease is still its lease."""
    # The row is locked first, so that the lease read next cannot change before the commit.
    if not writes.move(sql, trial_id, TrialState.RUNNING, TrialState.RUNNING):
        return False
    stored = json.loads(
        sql.value(
            "SELECT value_json FROM trial_system_attributes WHERE trial_id = ? AND key = ?",
            *(trial_id, keys.LEASE),
        )
        or "{}"
    )
    if (stored.get("worker"), stored.get("attempt")) != (lease["worker"], lease["attempt"]):
        return False
    return state == TrialState.RUNNING or writes.move(sql, trial_id, TrialState.RUNNING, state)


def _new_name() -> str:
    return os.urandom(6).hex()


def _died_here(lease: Lease) -> bool:
    if lease["machine"] != _machine():
        return False
    born = _born(lease["pid"])
    return born is None or abs(born - lease["born"]) > 1.5  # else the pid is another's by now


def _born(pid: int) -> float | None:
    """Seconds from boot to the start of a live process: the wall clock may be set meanwhile."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(process.create_time() - psutil.boot_time(), 2)
    except psutil.Error:
        return None


@cache
def _machine() -> str:
    """The same for two processes only if they see the same process ids."""
    marks = b""
    with suppress(OSError):
        marks += os.readlink("/proc/self/ns/pid").encode()
        marks += Path("/etc/machine-id").read_bytes()
    return f"{socket.gethostname()}/{zlib.crc32(marks):08x}"


# The transaction that gives a worker its next trial.


class Next(enum.Enum):
    """What a scheduler answers, unless it names a waiting trial."""

    NEW = "create a trial"
    WAIT = "others are running trials, and may yet leave some"
    DONE = "the total is reached"
    USED_UP = "every point of the space has been tried"
    EDITED = "the code is no longer what the launch began with"


class Running(NamedTuple):
    """The trials that are being run under a lease."""

    trials: int
    elsewhere: bool  # whether another launch has any
    held: tuple[Lease, ...] = ()


Decide = Callable[[Running], FrozenTrial | Next]


def claim(
    sql: Sql, study_id: int, cache: TrialCache, owner: Owner, decide: Decide
) -> FrozenTrial | Next:
    """The study must be locked. `decide` sees a cache that is up to date."""
    cache.refresh(sql)
    held = _requeue_abandoned(sql, cache, owner).values()
    elsewhere = any(lease["launch"] != owner.launch for lease in held)
    chosen = decide(Running(len(held), elsewhere, tuple(held)))
    if isinstance(chosen, FrozenTrial):
        trial_id = optuna_private.trial_id(chosen)
        moved = writes.move(sql, trial_id, TrialState.WAITING, TrialState.RUNNING)
        return _lease(sql, reads.read_trial(sql, trial_id), owner) if moved else Next.WAIT
    if chosen is not Next.NEW:
        return chosen
    number, now = len(cache.trials), writes.now()
    trial_id = writes.insert_trial(sql, study_id, TrialState.RUNNING, now, number=number)
    started = datetime.fromisoformat(str(now))
    return _lease(sql, StoredTrial(trial_id, number, TrialState.RUNNING, started, None), owner)


def _requeue_abandoned(sql: Sql, cache: TrialCache, owner: Owner) -> dict[int, Lease]:
    """Return the leases that hold. Plain Optuna's running trials have none, and are let be."""

    def held() -> dict[int, Lease]:
        return {
            trial_id: trial.system_attrs[keys.LEASE]
            for trial_id, trial in cache.unfinished.items()
            if trial.state == TrialState.RUNNING and keys.LEASE in trial.system_attrs
        }

    running = held()
    gone = abandoned(sql, {i: s for i, s in running.items() if s["launch"] != owner.launch})
    # One of our own is a claim whose commit went through although its answer was lost.
    gone += [trial_id for trial_id, lease in running.items() if lease["worker"] == owner.worker]
    if not gone:
        return running
    for trial_id in gone:
        move_if_held(sql, trial_id, running[trial_id], TrialState.WAITING)
    cache.refresh(sql)
    for trial_id in gone:
        cache.expect_change(trial_id)  # this transaction may yet be rolled back
    return held()


def _lease(sql: Sql, trial: StoredTrial, owner: Owner) -> FrozenTrial:
    lease = trial.system_attrs[keys.LEASE] = owner.lease(trial.system_attrs.get(keys.LEASE, {}))
    # Plain Optuna may have copied another trial's.
    if not keys.is_uid(trial.user_attrs.get("uid"), trial.number):
        trial.user_attrs["uid"] = keys.new_uid(trial.number)
    uid = to_json(trial.user_attrs["uid"])
    writes.apply(
        sql, trial.id, Changes(user_attrs={"uid": uid}, system_attrs={keys.LEASE: to_json(lease)})
    )
    beat(sql, [trial.id])
    return freeze(trial)
