"""The transaction that gives a worker its next trial."""

import enum
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.mirror import Mirror, freeze
from trialwatch._storage.records import StoredTrial
from trialwatch._storage.writes import Changes, to_json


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
    held: tuple[leases.Lease, ...] = ()


Decide = Callable[[Running], FrozenTrial | Next]


def claim(
    sql: Sql, study_id: int, mirror: Mirror, owner: leases.Owner, decide: Decide
) -> FrozenTrial | Next:
    """The study must be locked. `decide` sees a mirror that is up to date."""
    mirror.refresh(sql)
    held = _requeue_abandoned(sql, mirror, owner).values()
    elsewhere = any(lease["launch"] != owner.launch for lease in held)
    chosen = decide(Running(len(held), elsewhere, tuple(held)))
    if isinstance(chosen, FrozenTrial):
        trial_id = optuna_private.trial_id(chosen)
        moved = writes.move(sql, trial_id, TrialState.WAITING, TrialState.RUNNING)
        return _lease(sql, reads.read_trial(sql, trial_id), owner) if moved else Next.WAIT
    if chosen is not Next.NEW:
        return chosen
    number, now = len(mirror.trials), writes.now()
    trial_id = writes.insert_trial(sql, study_id, TrialState.RUNNING, now, number=number)
    started = datetime.fromisoformat(str(now))
    return _lease(sql, StoredTrial(trial_id, number, TrialState.RUNNING, started, None), owner)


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
        leases.move_if_held(sql, trial_id, running[trial_id], TrialState.WAITING)
    mirror.refresh(sql)
    for trial_id in gone:
        mirror.expect_change(trial_id)  # this transaction may yet be rolled back
    return held()


def _lease(sql: Sql, trial: StoredTrial, owner: leases.Owner) -> FrozenTrial:
    lease = trial.system_attrs[keys.LEASE] = owner.lease(trial.system_attrs.get(keys.LEASE, {}))
    # Plain Optuna may have copied another trial's.
    if not keys.is_uid(trial.user_attrs.get("uid"), trial.number):
        trial.user_attrs["uid"] = keys.new_uid(trial.number)
    uid = to_json(trial.user_attrs["uid"])
    writes.apply(sql, trial.id, Changes(attrs={"uid": uid}, hidden={keys.LEASE: to_json(lease)}))
    leases.beat(sql, [trial.id])
    return freeze(trial)
