"""Settles the trial of a worker that is gone: it waits to go on, or ends with its cause."""

import math
import signal
from contextlib import suppress
from pathlib import Path

from trialwatch._files import HISTORY, LOG
from trialwatch._metrics.history_file import read_history
from trialwatch._storage import keys, leases, reads, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study import artifacts
from trialwatch._worker.messages import Broke, Plan

MOST_DEATHS = 3
KILLED = "KILLED"  # from outside: waiting, unless it keeps happening


def cause_of_death(code: int) -> Broke:
    if code in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM):
        return Broke(
            KILLED, "killed by SIGKILL" if code == -signal.SIGKILL else "killed by SIGTERM"
        )
    if code >= 0:
        return Broke("FAIL", f"its process exited with status {code}")
    names = {member.value: member.name for member in signal.Signals}
    return Broke("FAIL", f"killed by {names.get(-code, f'signal {-code}')}")


def settle(database: Database, plan: Plan, worker: str, cause: Broke) -> tuple[str, Broke] | None:
    """Return the uid of the trial that the worker held, if any, and what became of it."""

    def transaction(sql: Sql) -> tuple[str, Broke] | None:
        for trial in reads.running_trials(sql, plan.study_id):
            lease = trial.hidden.get(keys.LEASE, {})
            if lease.get("worker") != worker:
                continue
            fate, changes = _fate(trial, cause, plan.folder / trial.uid)
            if leases.move_if_held(sql, trial.id, lease, fate.state):
                if cause.state != "WAITING":
                    _log(plan.folder / trial.uid / LOG, fate.reason)
                if fate.state != "WAITING":
                    changes.hidden |= _published(plan, trial.uid, fate.state == "FAIL")
                if fate.state == "FAIL":
                    artifacts.note_failure(sql, plan, trial.id, trial.uid)
                writes.apply(sql, trial.id, changes)
                return trial.uid, fate
        return None

    return database.write(transaction)


def _log(file: Path, line: str) -> None:
    with suppress(OSError), file.open("a", errors="replace") as log:
        log.write(f"{line}\n")


def _published(plan: Plan, uid: str, failed: bool) -> dict[str, str]:
    rows = []
    with suppress(OSError, ValueError):
        rows = read_history(plan.folder / uid)
    return {key: to_json(meta) for key, meta in artifacts.publish(plan, uid, rows, failed).items()}


def _fate(trial: reads.StoredTrial, cause: Broke, directory: Path) -> tuple[Broke, Changes]:
    changes = Changes()
    if cause.state == KILLED:
        lease = trial.hidden[keys.LEASE]
        reached = max(trial.attrs.get("epochs", 0), _rows(directory / HISTORY))
        deaths = 1 if reached > lease.get("reached", -1) else lease.get("deaths", 0) + 1
        counted = {"deaths": deaths, "reached": max(reached, lease.get("reached", 0))}
        changes.hidden[keys.LEASE] = to_json(lease | counted)
        if deaths < MOST_DEATHS:
            cause = Broke("WAITING", cause.reason)
        else:
            cause = Broke(
                "FAIL", f"{cause.reason} {deaths} times without progress (out of memory?)"
            )
    if cause.state != "WAITING":
        changes.attrs["reason"] = to_json(cause.reason)
    if cause.state == "PRUNED" and trial.reports:
        last = trial.reports[max(trial.reports)]
        changes.values = [] if math.isnan(last) else [last]
    return cause, changes


def _rows(history: Path) -> int:
    """The file may be ahead of the database, by less than a second."""
    with suppress(OSError):
        return max(0, history.read_bytes().count(b"\n") - 1)
    return 0
