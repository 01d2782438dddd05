"""Shows each of a stored trial's repeats as if it were a trial, for the views.

Whatever reads one training, such as its history, its weights or its command, so serves a repeat
too. A trial without repeats is its own only run.
"""

from dataclasses import replace

from trialwatch._core import keys
from trialwatch._core.repeats import (
    ended_repeats,
    epochs_before_latest_run,
    record_of,
    seed_of_repeat,
)
from trialwatch._storage.records import StoredTrial


def runs_of(trial: StoredTrial) -> list[StoredTrial]:
    """A copy of the trial for each repeat that it has begun, or else only the trial itself."""
    record = record_of(trial)
    if record is None:
        return [trial]
    return [_as_repeat(trial, repeat) for repeat in range(max(1, record["begun"]))]


def first_run(trial: StoredTrial) -> StoredTrial:
    """The run whose curve, figures and weights stand for the trial."""
    return trial if record_of(trial) is None else _as_repeat(trial, 0)


def repeat_of(run: StoredTrial) -> int | None:
    """Which repeat one of `runs_of` is. None for a whole trial."""
    return run.system_attrs.get(keys.REPEAT)


def _as_repeat(trial: StoredTrial, repeat: int) -> StoredTrial:
    """The trial with one repeat's values, seed and figures. Its state stays the trial's."""
    system_attrs = trial.system_attrs | {keys.REPEAT: repeat}
    del system_attrs[keys.REPEATS_RECORD]
    system_attrs[keys.RUN_SEED] = seed_of_repeat(system_attrs[keys.RUN_SEED], repeat)

    ended = ended_repeats(trial)
    if repeat < len(ended):
        values = ended[repeat]["values"]
        system_attrs |= ended[repeat]["system_attrs"]
        shared = {key: each for key, each in trial.user_attrs.items() if not keys.is_of_a_run(key)}
        user_attrs = shared | ended[repeat]["user_attrs"]
    else:  # it is training or was cut short, so the trial has its figures
        values = []
        user_attrs = trial.user_attrs | {"epochs": trial.epochs - epochs_before_latest_run(trial)}
    return replace(trial, values=values, user_attrs=user_attrs, system_attrs=system_attrs)
