"""A study's trials as Optuna's objects, kept up to date by reading only what has changed."""

from collections.abc import Collection, Container
from datetime import UTC, datetime
from functools import lru_cache

from optuna.distributions import BaseDistribution, json_to_distribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import optuna_private
from trialwatch._storage.database import Sql
from trialwatch._storage.reads import TrialFeed, mark_excluded
from trialwatch._storage.records import StoredTrial

_distribution = lru_cache(maxsize=4096)(json_to_distribution)  # one object for all trials


class TrialCache:
    def __init__(self, study_id: int) -> None:
        self.trials: list[FrozenTrial] = []  # by number
        self.unfinished: dict[int, FrozenTrial] = {}  # by id
        self.finished: list[FrozenTrial] = []  # in the order that they were seen
        self.n_complete_or_pruned = 0  # complete and pruned trials
        self.distributions: dict[str, BaseDistribution] = {}
        self.excluded: frozenset[int] = frozenset()
        self._feed = TrialFeed(study_id)
        self._positions: dict[int, int] = {}
        self._selections: dict[tuple[TrialState, ...], list[FrozenTrial]] = {}

    def refresh(self, sql: Sql, skip: Collection[int] = ()) -> None:
        for stored in self._feed.read(sql, skip):
            self.put(freeze(stored))
        self.exclude(self._feed.excluded)

    def exclude(self, numbers: frozenset[int]) -> None:
        if numbers != self.excluded:
            self.excluded = numbers
            mark_excluded(self.trials, numbers)

    def put(self, trial: FrozenTrial) -> None:
        trial_id = optuna_private.trial_id(trial)
        position = self._positions.setdefault(trial_id, len(self.trials))
        self.trials[position : position + 1] = [trial]
        self._feed.saw(trial_id, trial.state)
        self.distributions |= trial.distributions
        if trial.state.is_finished():
            self.unfinished.pop(trial_id, None)
            self.finished.append(trial)
            self.n_complete_or_pruned += trial.state != TrialState.FAIL
            self._selections.clear()
        else:
            self.unfinished[trial_id] = trial

    def expect_change(self, trial_id: int) -> None:
        """A waiting trial is otherwise read again only when its state changes."""
        if trial_id in self.unfinished:
            self._feed.saw(trial_id, TrialState.RUNNING)

    def get(self, trial_id: int) -> FrozenTrial | None:
        position = self._positions.get(trial_id)
        return None if position is None else self.trials[position]

    def select(self, states: Container[TrialState] | None) -> list[FrozenTrial]:
        if states is None:
            return list(self.trials)
        wanted = tuple([state for state in TrialState if state in states])
        finished = [state.is_finished() for state in wanted]
        if not any(finished):
            return sorted(t for t in self.unfinished.values() if t.state in wanted)
        if wanted not in self._selections or not all(finished):
            self._selections[wanted] = [trial for trial in self.trials if trial.state in wanted]
        return list(self._selections[wanted])


def freeze(stored: StoredTrial) -> FrozenTrial:
    distributions = {name: _distribution(text) for name, (_, text) in stored.drawn.items()}
    return FrozenTrial(
        number=stored.number,
        state=stored.state,
        value=None,
        values=stored.values or None,
        datetime_start=_local(stored.started),
        datetime_complete=_local(stored.ended),
        params={n: distributions[n].to_external_repr(v) for n, (v, _) in stored.drawn.items()},
        distributions=distributions,
        user_attrs=stored.user_attrs,
        system_attrs=stored.system_attrs,
        intermediate_values=stored.intermediate_values,
        trial_id=stored.id,
    )


def _local(utc: datetime | None) -> datetime | None:
    return utc and utc.replace(tzinfo=UTC).astimezone().replace(tzinfo=None)
