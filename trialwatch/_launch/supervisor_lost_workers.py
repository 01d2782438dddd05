"""Settles the trial of a worker that is gone: it waits to go on, or ends with its cause."""

import signal
from contextlib import suppress

from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.errors import LeaseLost
from trialwatch._core.files import CHECKPOINT, HISTORY, LOG, SPOOLS, append_to_log
from trialwatch._core.masking_logs import mask_file
from trialwatch._core.ownership import path_to_read, remove_if_ours
from trialwatch._launch.messages import RANKS_START_OVER
from trialwatch._run.outcome import Outcome
from trialwatch._storage.database import Database
from trialwatch._storage.worker_storage_held_trial import HeldTrial
from trialwatch._study.finish import finish
from trialwatch._study.finish_retention import remove_secret_config
from trialwatch._study.scheduling.scheduler import Plan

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


def settle(
    database: Database, plan: Plan, worker: str, cause: Outcome
) -> tuple[str, Outcome] | None:
    """Return the uid of the trial that the worker held, if any, and what became of it."""
    with suppress(LeaseLost):
        if (held := HeldTrial.of_worker(database, plan.study_id, worker)) is not None:
            for name in (LOG, *SPOOLS):  # their last lines, if it was killed
                mask_file(plan.folder / held.uid / name)
            if cause.reason:
                held.write()  # the folder is ours only if the lease still is
                remove_secret_config(plan.folder / held.uid)
                if cause == RANKS_START_OVER:
                    remove_if_ours(plan.folder / held.uid / CHECKPOINT)
                killed = cause.state == TrialState.WAITING
                cause = _count_death(held, cause, plan) if killed else cause
                append_to_log(plan.folder / held.uid, f"{cause.reason}\n")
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
            reached, path_to_read(plan.folder / held.uid / HISTORY).read_bytes().count(b"\n") - 1
        )
    deaths = 1 if reached > lease.get("reached", -1) else lease.get("deaths", 0) + 1
    counted = {"deaths": deaths, "reached": max(reached, lease.get("reached", 0))}
    held.set_hidden(keys.LEASE, lease | counted)
    guess = "is the disk too small for it?" if cause == STOPPED_THE_LAUNCH else "out of memory?"
    reason = f"{cause.reason} {deaths} times without progress ({guess})"
    return cause if deaths < MOST_DEATHS else Outcome(TrialState.FAIL, reason)
