"""Tells under which launch each trial ran, since a study's settings may change between launches.

The latest launch's settings need not be those that made the results. It may have trained nothing,
or only the last few trials.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable

from trialwatch._core.text import counted
from trialwatch._storage.records import LaunchRecord
from trialwatch._study.results import Results


class Launches:
    """A study's launches, each with the trials that began under it."""

    def __init__(self, results: Results) -> None:
        # The empty record stands for the time before any launch, when plain Optuna may have run.
        self._records = [LaunchRecord(started=""), *results.stored.launches]
        starts = [record["started"] for record in self._records]
        self._n_trials_by_index = Counter(
            bisect_right(starts, str(trial.started)) - 1
            for trial in results.trials
            if trial.started
        )
        if not self._n_trials_by_index:
            self._n_trials_by_index[len(self._records) - 1] = 0

    @property
    def that_trained(self) -> list[LaunchRecord]:
        """The launches under which any trial ran, oldest first. With no trials, the latest."""
        return [self._records[index] for index in sorted(self._n_trials_by_index)]

    def describe(self, text_of: Callable[[LaunchRecord], str | None], absent: str) -> str | None:
        """One fact over all launches: `tpe`, or `tpe (20 trials); auto (5 trials)` if it changed.

        `absent` stands for a launch that has no text. If none has any, the result is None.
        """
        n_trials_by_text: Counter[str | None] = Counter()
        for index, n_trials in sorted(self._n_trials_by_index.items()):
            n_trials_by_text[text_of(self._records[index])] += n_trials
        if len(n_trials_by_text) == 1:
            return next(iter(n_trials_by_text))
        return "; ".join(
            f"{text or absent} ({counted(n_trials, 'trial')})"
            for text, n_trials in n_trials_by_text.items()
        )
