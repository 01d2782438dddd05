"""A study's trials as Optuna's objects, kept up to date by reading only what has changed.

Samplers and pruners ask for all trials again and again. They get them from a `TrialCache`.
"""

from collections.abc import Collection, Container
from datetime import UTC, datetime
from functools import lru_cache

from optuna.distributions import BaseDistribution, json_to_distribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import optuna_private
from trialwatch._storage.database import Sql
from trialwatch._storage.reads import TrialFeed, mark_excluded
from trialwatch._storage.records import DISTRIBUTION_CACHE_SIZE, StoredTrial

# All trials that were drawn from one distribution share one object.
_shared_distribution = lru_cache(maxsize=DISTRIBUTION_CACHE_SIZE)(json_to_distribution)


class TrialCache:
    """The trials of one study, as they were at the last `refresh`."""

    def __init__(self, study_id: int) -> None:
        self.trials: list[FrozenTrial] = []  # in the order of their numbers
        self.unfinished: dict[int, FrozenTrial] = {}  # by id
        # This list only grows, so a reader may go on from the length that it last saw.
        self.finished: list[FrozenTrial] = []
        self.n_complete_or_pruned = 0
        self.next_number = 0  # more than there are trials, if some have been deleted by SQL
        self.distributions: dict[str, BaseDistribution] = {}  # the last seen of each parameter
        self.excluded: frozenset[int] = frozenset()  # the numbers that the user has excluded
        self._feed = TrialFeed(study_id)
        self._position_by_id: dict[int, int] = {}  # in `trials`
        self._selections: dict[tuple[TrialState, ...], list[FrozenTrial]] = {}

    def refresh(self, sql: Sql, skip: Collection[int] = ()) -> None:
        """Read the trials that are new or may have changed, except those with an id in `skip`."""
        for stored in self._feed.read(sql, skip):
            self.put(freeze(stored))
        self.set_excluded(self._feed.excluded)

    def deleted_while_unfinished(self) -> list[int]:
        """The numbers of the running or waiting trials whose rows the last refresh did not find."""
        return [self.unfinished[trial_id].number for trial_id in self._feed.vanished_ids]

    def set_excluded(self, numbers: frozenset[int]) -> None:
        """Mark the trials with these numbers as excluded, and no others."""
        if numbers != self.excluded:
            self.excluded = numbers
            mark_excluded(self.trials, numbers)

    def put(self, trial: FrozenTrial) -> None:
        """Add a trial, or replace an unfinished one by its newer version."""
        trial_id = optuna_private.trial_id(trial)
        if trial_id in self._position_by_id:
            self.trials[self._position_by_id[trial_id]] = trial
        else:
            self._position_by_id[trial_id] = len(self.trials)
            self.trials.append(trial)
            self.next_number = max(self.next_number, trial.number + 1)
        self._feed.note_state(trial_id, trial.state)
        self.distributions |= trial.distributions
        if not trial.state.is_finished():
            self.unfinished[trial_id] = trial
            return
        self.unfinished.pop(trial_id, None)
        self.finished.append(trial)
        if trial.state != TrialState.FAIL:
            self.n_complete_or_pruned += 1
        self._selections.clear()

    def invalidate(self, trial_id: int) -> None:
        """Have the next refresh read an unfinished trial again, even if it is still waiting."""
        if trial_id in self.unfinished:
            self._feed.note_state(trial_id, TrialState.RUNNING)  # those are always read again

    def select(self, states: Container[TrialState] | None) -> list[FrozenTrial]:
        """A new list of the trials in these states, by number. None stands for every state."""
        if states is None:
            return list(self.trials)
        wanted = tuple([state for state in TrialState if state in states])
        is_finished = [state.is_finished() for state in wanted]
        if not any(is_finished):
            return sorted(trial for trial in self.unfinished.values() if trial.state in wanted)
        # A selection of finished trials stays right until another trial finishes.
        if wanted not in self._selections or not all(is_finished):
            self._selections[wanted] = [trial for trial in self.trials if trial.state in wanted]
        return list(self._selections[wanted])


def freeze(stored: StoredTrial) -> FrozenTrial:
    """A stored trial as Optuna's `FrozenTrial`. The two share their attributes and reports."""
    params = {}
    distributions = {}
    for name, (internal, distribution_json) in stored.drawn.items():
        distribution = _shared_distribution(distribution_json)
        distributions[name] = distribution
        params[name] = distribution.to_external_repr(internal)
    return FrozenTrial(
        number=stored.number,
        state=stored.state,
        value=None,
        values=stored.values or None,
        datetime_start=_to_local_time(stored.started),
        datetime_complete=_to_local_time(stored.ended),
        params=params,
        distributions=distributions,
        user_attrs=stored.user_attrs,
        system_attrs=stored.system_attrs,
        intermediate_values=stored.intermediate_values,
        trial_id=stored.id,
    )


def _to_local_time(utc: datetime | None) -> datetime | None:
    """Convert a row's naive UTC time to the naive local time that a `FrozenTrial` has."""
    if utc is None:
        return None
    return utc.replace(tzinfo=UTC).astimezone().replace(tzinfo=None)
