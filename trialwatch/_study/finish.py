"""The one way in which a trial ends, for its worker and for the supervisor of a dead one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.files import BEST, CHECKPOINT, GIVEN_CONFIG, READINGS, SECRET_CONFIG
from trialwatch._core.ownership import PREFIX, is_our_partial, remove_if_ours, root_for_trial
from trialwatch._core.ranking import Ranking, is_excluded
from trialwatch._run.checkpoint.checkpoints import remove_readings
from trialwatch._run.outcome import Outcome, last_report
from trialwatch._storage.database import Database
from trialwatch._storage.reads import TrialFeed
from trialwatch._storage.records import StoredTrial
from trialwatch._storage.worker_storage import HeldTrial
from trialwatch._study import artifacts
from trialwatch._study.scheduling.scheduler import Plan

# Clears finished trials' folders of the files that trialwatch wrote and no longer needs.
#
# What the training wrote is never touched here. Only `clean` deletes that.

_SPARE = (BEST, CHECKPOINT, READINGS)

Trial = FrozenTrial | StoredTrial


def has_weights(plan: Plan, uid: str) -> bool:
    return any(os.path.exists(f"{plan.folder}/{uid}/{start}{BEST}") for start in ("", PREFIX))


def keepers(ranking: Ranking, trials: Sequence[Trial], most: int) -> set[int]:
    """The numbers of those that keep their weights. Each kind of rerun has its own."""
    kinds: dict[str, list[Trial]] = {}
    for trial in trials:
        about = trial.system_attrs.get(keys.RERUN)
        kinds.setdefault(keys.kind_of_rerun(about) if about else "", []).append(trial)
    return {number for alike in kinds.values() for number in ranking.leaders(alike, most)}


def folders_to_clean(trials: Sequence[Trial], folder: Path, kept: set[int]) -> Iterator[Path]:
    """Where `clean` looks: in the folders of beaten trials, and in what finished ones set aside."""
    for trial in trials:
        if trial.state.is_finished() and (uid := _uid(trial)):
            if trial.number not in kept:
                yield folder / uid
            yield root_for_trial(folder / uid)


def clear_after(ended: FrozenTrial, others: Sequence[FrozenTrial], plan: Plan) -> None:
    """The folder of a trial that has just ended, and of those that it has beaten."""
    ours = [trial for trial in others if _uid(trial)]
    before, now = (keepers(plan.ranking, t, plan.keep_best) for t in (ours, [*ours, ended]))
    for trial in (ended, *(trial for trial in ours if trial.number in before - now)):
        _clear(trial, plan, keeps_weights=trial.number in now)


def clean_finished_trials(database: Database, plan: Plan) -> None:
    """Remove what a worker would have removed, had it not died."""
    untidy = {uid for uid in _listed(plan.folder) if _spare_files(plan.trial_folder(uid))}
    trials = database.read(TrialFeed(plan.study_id, reports=()).read) if untidy else []
    kept = keepers(plan.ranking, trials, plan.keep_best)
    for trial in trials:
        if trial.state.is_finished() and _uid(trial) in untidy:
            _clear(trial, plan, keeps_weights=trial.number in kept or is_excluded(trial))


def remove_secret_config(directory: Path) -> None:
    """A killed attempt may have left it. It is ours only beside its masked twin."""
    for path in directory.glob(f"{SECRET_CONFIG}.*"):
        if path.with_stem(GIVEN_CONFIG).exists():
            path.unlink(missing_ok=True)


def _clear(trial: Trial, plan: Plan, keeps_weights: bool) -> None:
    directory = plan.folder / str(_uid(trial))
    spare = _spare_files(directory)
    if not spare:
        return
    for name in filter(is_our_partial, spare):
        (directory / name).unlink(missing_ok=True)
    remove_secret_config(directory)
    remove_readings(directory)
    if not keeps_weights:
        remove_if_ours(directory / BEST)
    if trial.state != TrialState.FAIL:  # a failed trial's may hold hours of training
        remove_if_ours(directory / CHECKPOINT)


def _uid(trial: Trial) -> str | None:
    return uid if keys.is_uid(uid := trial.user_attrs.get("uid"), trial.number) else None


def _spare_files(directory: Path) -> list[str]:
    """The names that may be of such files. Their content is still to be looked at."""
    return [
        name
        for name in _listed(directory)
        if name.removeprefix(PREFIX) in _SPARE
        or name.startswith(SECRET_CONFIG)
        or is_our_partial(name)
    ]


def _listed(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def finish(
    held: HeldTrial,
    outcome: Outcome,
    plan: Plan,
    complete: Callable[[], Sequence[FrozenTrial]] = tuple,
) -> None:
    """Store the outcome, and clear the folders. `complete` gives the trials that it may beat."""
    held.guard()
    if outcome.reason is not None:
        held.set_user_attr("reason", outcome.reason)
    for key, value in (decision := outcome.ending_attrs(held.trial)).items():
        held.set_user_attr(key, value)
    for key, meta in artifacts.publish(plan, held.uid, outcome).items():
        held.set_system_attr(key, meta)
    others: Sequence[FrozenTrial] = ()
    if has_weights(plan, held.uid):
        held.set_system_attr(keys.HAD_WEIGHTS, True)
        others = complete()
    note = artifacts.note(plan, held.uid, outcome, decision.get("detail", ""))
    held.end(outcome.state, values_of(held.trial, outcome), note)
    clear_after(held.trial, others, plan)


def values_of(trial: FrozenTrial, outcome: Outcome) -> list[float] | None:
    last = last_report(trial.intermediate_values) if outcome.state == TrialState.PRUNED else None
    return outcome.values if last is None else [last]
