"""The transaction that gives a worker its next trial."""

import enum
from collections.abc import Callable
from datetime import datetime

from optuna.trial import FrozenTrial, TrialState

from trialwatch._storage import keys, leases, reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.mirror import Mirror, freeze
from trialwatch._storage.writes import Changes, to_json


class Idle(enum.Enum):
    WAIT = "others are running trials, and may yet leave some"
    DONE = "the total is reached"
    USED_UP = "every point of the space has been tried"


def claim(
    sql: Sql,
    study_id: int,
    mirror: Mirror,
    owner: leases.Owner,
    total: int | None,
    may_create: Callable[[], bool],
) -> FrozenTrial | Idle:
    writes.lock_study(sql, study_id)
    mirror.refresh(sql)
    running = _requeue_abandoned(sql, mirror, owner)
    elsewhere = any(lease["launch"] != owner.launch for lease in running.values())
    if total is not None and mirror.spent + len(running) >= total:
        return Idle.WAIT if elsewhere and mirror.spent < total else Idle.DONE
    for trial_id, waiting in sorted(mirror.unfinished.items()):
        if waiting.state == TrialState.WAITING and writes.move(sql, trial_id, "WAITING", "RUNNING"):
            return _lease(sql, reads.read_trial(sql, trial_id), owner)
    if not may_create():
        return Idle.WAIT if running else Idle.USED_UP  # a running trial may yet free its point
    number, now = len(mirror.trials), writes.now()
    trial_id = writes.insert_trial(sql, study_id, "RUNNING", now, number=number)
    started = datetime.fromisoformat(str(now))
    return _lease(sql, reads.StoredTrial(trial_id, number, "RUNNING", started, None), owner)


def _requeue_abandoned(sql: Sql, mirror: Mirror, owner: leases.Owner) -> dict[int, leases.Lease]:
    """Return the leases that hold. Plain Optuna's running trials have none, and are let be."""

    def held() -> dict[int, leases.Lease]:
        return {
            trial_id: trial.system_attrs[keys.LEASE]
            for trial_id, trial in mirror.unfinished.items()
            if trial.state == TrialState.RUNNING and keys.LEASE in trial.system_attrs
        }

    running = held()
    gone = leases.abandoned(sql, {i: s for i, s in running.items() if s["launch"] != owner.launch})
    # One of our own is a claim whose commit went through although its answer was lost.
    gone += [trial_id for trial_id, lease in running.items() if lease["worker"] == owner.worker]
    if not gone:
        return running
    for trial_id in gone:
        leases.move_if_held(sql, trial_id, running[trial_id], "WAITING")
    mirror.refresh(sql)
    for trial_id in gone:
        mirror.expect_change(trial_id)  # this transaction may yet be rolled back
    return held()


def _lease(sql: Sql, trial: reads.StoredTrial, owner: leases.Owner) -> FrozenTrial:
    lease = trial.hidden[keys.LEASE] = owner.lease(trial.hidden.get(keys.LEASE, {}))
    if not keys.is_uid(trial.attrs.get("uid"), trial.number):  # plain Optuna may copy another's
        trial.attrs["uid"] = keys.new_uid(trial.number)
    uid = to_json(trial.attrs["uid"])
    writes.apply(sql, trial.id, Changes(attrs={"uid": uid}, hidden={keys.LEASE: to_json(lease)}))
    leases.beat(sql, [trial.id])
    return freeze(trial)
