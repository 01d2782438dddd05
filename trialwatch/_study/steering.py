"""Stops and excludes trials, through the database alone. Each is one transaction."""

from collections.abc import Sequence

from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._run.outcome import STOPPED_BY_HAND, last_report
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredTrial
from trialwatch._storage.writes import Changes, to_json


def stop(sql: Sql, study_id: int, trials: Sequence[StoredTrial]) -> list[str]:
    """One that no worker holds, as after Ctrl-C, is pruned here and now."""
    writes.lock_study(sql, study_id)
    said = []
    for trial in [reads.read_trial(sql, trial.id) for trial in trials]:
        if trial.state.is_finished():
            raise InputError(f"Trial {trial.uid} has ended, so it cannot be stopped. See exclude.")
        if not trial.system_attrs.keys() & {keys.LEASE, keys.RETRY}:
            raise InputError(f"Trial {trial.uid} is not being run by trialwatch.")
        if trial.state == TrialState.RUNNING and not leases.abandoned_among(sql, [trial]).get(
            trial.id
        ):
            writes.apply(sql, trial.id, Changes(system_attrs={keys.STOP: "true"}))
            said.append(f"Trial {trial.uid} stops at its next report.")
        elif writes.move(sql, trial.id, trial.state, TrialState.RUNNING):  # so that it has a start
            writes.move(sql, trial.id, TrialState.RUNNING, TrialState.PRUNED)
            last, why = last_report(trial.intermediate_values), to_json(STOPPED_BY_HAND.reason)
            values = [] if last is None else [last]
            writes.apply(
                sql, trial.id, Changes(user_attrs={"reason": why, "detail": why}, values=values)
            )
            said.append(f"Trial {trial.uid} is stopped.")
    return said


def exclude(sql: Sql, study_id: int, trials: Sequence[StoredTrial], undo: bool) -> list[str]:
    writes.lock_study(sql, study_id)
    excluded = reads.excluded(sql, study_id)
    for trial in trials:
        if not trial.state.is_finished():
            raise InputError(f"Trial {trial.uid} has not ended. Stop it first.")
        if (trial.number in excluded) != undo:
            raise InputError(f"Trial {trial.uid} is {'not' if undo else 'already'} excluded.")
    numbers = sorted(excluded ^ {trial.number for trial in trials})
    writes.set_study_attrs(sql, study_id, "user", {keys.EXCLUDED: numbers})
    return [f"Trial {trial.uid} is {'back' if undo else 'excluded'}." for trial in trials]
