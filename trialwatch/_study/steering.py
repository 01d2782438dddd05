"""What `trialwatch stop` and `trialwatch exclude` do to a study.

They work through the database alone, so they reach workers on any host. Each function runs in the
caller's transaction, and returns a sentence for the user about each trial.
"""

from collections.abc import Sequence

from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._run.outcome import STOPPED_BY_HAND, Outcome, value_when_pruned
from trialwatch._storage import best_notice, leases, reads, writes
from trialwatch._storage.cache import freeze
from trialwatch._storage.database import Sql
from trialwatch._storage.notes import add_note
from trialwatch._storage.records import StoredTrial
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study import notes


def stop(sql: Sql, study_id: int, trials: Sequence[StoredTrial]) -> list[str]:
    """Prune unfinished trials.

    A trial that a worker is running is told to stop at its next report. One that no worker holds,
    as after Ctrl-C, is pruned at once.
    """
    writes.lock_study(sql, study_id)
    up_to_date = [reads.read_trial(sql, trial.id) for trial in trials]
    messages = []
    for trial in up_to_date:
        if trial.state.is_finished():
            raise InputError(f"Trial {trial.uid} has ended, so it cannot be stopped. See exclude.")
        if keys.LEASE not in trial.system_attrs and keys.RETRY not in trial.system_attrs:
            raise InputError(f"Trial {trial.uid} is not being run by trialwatch.")
        if _has_a_worker(sql, trial):
            writes.apply(sql, trial.id, Changes(system_attrs={keys.STOP: to_json(True)}))
            messages.append(f"Trial {trial.uid} stops at its next report.")
        elif _prune_now(sql, study_id, trial):
            messages.append(f"Trial {trial.uid} is stopped.")
    return messages


def _has_a_worker(sql: Sql, trial: StoredTrial) -> bool:
    if trial.state != TrialState.RUNNING:
        return False
    return not leases.expired_by_trial_id(sql, [trial]).get(trial.id)


def _prune_now(sql: Sql, study_id: int, trial: StoredTrial) -> bool:
    """Prune a trial that no worker holds. Return False if its state has changed meanwhile."""
    # Going through RUNNING gives a start time to a trial that has only waited.
    if not writes.change_state(sql, trial.id, trial.state, TrialState.RUNNING):
        return False
    writes.change_state(sql, trial.id, TrialState.RUNNING, TrialState.PRUNED)
    reason = to_json(STOPPED_BY_HAND.reason)
    last = value_when_pruned(freeze(trial))
    values = [] if last is None else [last]
    changes = Changes(user_attrs={"reason": reason, "detail": reason}, values=values)
    writes.apply(sql, trial.id, changes)
    note = notes.of_ending(Outcome(TrialState.PRUNED), STOPPED_BY_HAND.detail, "", freeze(trial))
    add_note(sql, study_id, trial.id, note)
    return True


def exclude(sql: Sql, study_id: int, trials: Sequence[StoredTrial], undo: bool) -> list[str]:
    """Take finished trials out of the ranking and the search, or with `undo`, put them back."""
    writes.lock_study(sql, study_id)
    excluded = reads.excluded_numbers(sql, study_id)
    for trial in trials:
        if not trial.state.is_finished():
            raise InputError(f"Trial {trial.uid} has not ended. Stop it first.")
        if undo and trial.number not in excluded:
            raise InputError(f"Trial {trial.uid} is not excluded.")
        if not undo and trial.number in excluded:
            raise InputError(f"Trial {trial.uid} is already excluded.")
    numbers = {trial.number for trial in trials}
    excluded = excluded - numbers if undo else excluded | numbers
    writes.set_study_attrs(sql, study_id, "user", {keys.EXCLUDED: sorted(excluded)})
    for trial in trials:
        notes.mark_as_excluded(sql, study_id, trial.id, not undo)
    best_notice.renew(sql, study_id)
    return [f"Trial {trial.uid} is {'back' if undo else 'excluded'}." for trial in trials]
