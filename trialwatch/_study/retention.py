"""Clears finished trials' folders of what is no longer needed."""

import os
from collections.abc import Sequence
from contextlib import suppress

from optuna.trial import FrozenTrial

from trialwatch._files import BEST, CHECKPOINT, PARTIAL, READINGS, SPOOLS
from trialwatch._ranking import Ranking, is_excluded
from trialwatch._scheduling.scheduler import Plan
from trialwatch._storage import keys
from trialwatch._storage.database import Database
from trialwatch._storage.reads import TrialFeed
from trialwatch._storage.records import StoredTrial

_SPARE = (BEST, CHECKPOINT, READINGS, *SPOOLS)

Trial = FrozenTrial | StoredTrial


def has_weights(plan: Plan, uid: str) -> bool:
    return os.path.exists(f"{plan.folder}/{uid}/{BEST}")


def keepers(ranking: Ranking, trials: Sequence[Trial], most: int) -> set[int]:
    """The numbers of those that keep their weights. Each kind of rerun has its own."""
    kinds: dict[str, list[Trial]] = {}
    for trial in trials:
        about = trial.system_attrs.get(keys.RERUN)
        kinds.setdefault(keys.kind_of_rerun(about) if about else "", []).append(trial)
    return {number for alike in kinds.values() for number in ranking.leaders(alike, most)}


def clear_after(ended: FrozenTrial, others: Sequence[FrozenTrial], plan: Plan) -> None:
    """The folder of a trial that has just ended, and of those that it has beaten."""
    ours = [trial for trial in others if _uid(trial)]
    before, now = (keepers(plan.ranking, t, plan.keep_best) for t in (ours, [*ours, ended]))
    for trial in (ended, *(trial for trial in ours if trial.number in before - now)):
        _clear(trial, plan, keeps_weights=trial.number in now)


def sweep(database: Database, plan: Plan) -> None:
    """Remove what a worker would have removed, had it not died."""
    untidy = {uid for uid in _listed(f"{plan.folder}") if _spare_files(plan, uid)}
    trials = database.read(TrialFeed(plan.study_id, reports=()).read) if untidy else []
    kept = keepers(plan.ranking, trials, plan.keep_best)
    for trial in trials:
        if trial.state.is_finished() and _uid(trial) in untidy:
            _clear(trial, plan, keeps_weights=trial.number in kept or is_excluded(trial))


def _clear(trial: Trial, plan: Plan, keeps_weights: bool) -> None:
    for name in _spare_files(plan, uid := str(_uid(trial))):
        if name != BEST or not keeps_weights:
            (plan.folder / uid / name).unlink(missing_ok=True)


def _uid(trial: Trial) -> str | None:
    return uid if keys.is_uid(uid := trial.user_attrs.get("uid"), trial.number) else None


def _spare_files(plan: Plan, uid: str) -> list[str]:
    names = _listed(f"{plan.folder}/{uid}")
    return [name for name in names if name in _SPARE or name.endswith(PARTIAL)]


def _listed(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
