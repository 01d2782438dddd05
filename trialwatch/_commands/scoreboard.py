"""Keeps what a live view shows of one phase of a launch up to date. `picture` lays it out."""

import time
from collections import deque
from typing import NamedTuple

from optuna.trial import TrialState

from trialwatch._commands.phase_trials import PhaseTrials
from trialwatch._commands.verdict import contradiction_lines, differences_text, verdict_headline
from trialwatch._config.settings import Settings
from trialwatch._core import keys
from trialwatch._core.text import printable
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results
from trialwatch._study.standing import has_value, standing_of

MAX_LEADERS = 3
MAX_FAILURES = 3

# The time left follows the pace of this many milestones. More would be steadier, but slower to
# follow a search that prunes more as it goes.
RECENT_MILESTONES = 20


class Milestone(NamedTuple):
    """A moment at which the number of done trials had grown."""

    time: float
    n_done: int


class Scoreboard:
    """What the picture shows. It is updated from the trials that changed, and not from all.

    `launch_start` is when the launch's first phase began, from which `timeout` counts.
    """

    def __init__(self, phase: PhaseTrials, settings: Settings, launch_start: float) -> None:
        self.phase = phase
        self.results = phase.results
        self.settings = settings
        # Reruns are not ranked, so a phase of reruns has none of these three.
        self.leaders: list[StoredTrial] = []  # with several objectives, the whole front
        self.baseline: StoredTrial | None = None
        self.verdict: list[str] = []
        self.failures: deque[StoredTrial] = deque(maxlen=MAX_FAILURES)  # of this phase
        self.seconds_elapsed = 0.0
        self.seconds_left: float | None = None
        self._running: dict[int, StoredTrial] = {}
        self._excluded = self.results.excluded
        self._verdict_basis: object = None  # what the verdict was last worked out from
        self._launch_start = launch_start
        self._start_time = time.monotonic()
        self._budget_spent_at_start = self.results.budget_spent()
        self._milestones = deque(
            [Milestone(self._start_time, phase.n_done)], maxlen=RECENT_MILESTONES
        )

    @property
    def running(self) -> list[StoredTrial]:
        return [self._running[number] for number in sorted(self._running)]

    def update(self, changed: list[StoredTrial]) -> None:
        for trial in changed:
            if trial.state == TrialState.RUNNING:
                self._running[trial.number] = trial
            else:
                self._running.pop(trial.number, None)
            if trial.state == TrialState.FAIL:
                self.failures.append(trial)
        if not self.phase.are_reruns:
            self._update_leaders(changed)
            self._update_baseline(changed)
            self._update_verdict()

        now = time.monotonic()
        if self.phase.n_done > self._milestones[-1].n_done:
            self._milestones.append(Milestone(now, self.phase.n_done))
        self.seconds_elapsed = now - self._launch_start
        self.seconds_left = self._estimate_seconds_left(now)

    def _update_leaders(self, changed: list[StoredTrial]) -> None:
        results = self.results
        if results.excluded == self._excluded:
            leaders = results.ranking.winners(self.leaders + changed)
        else:  # an exclusion, or its undoing, can bring any trial to the top
            self._excluded = results.excluded
            leaders = results.ranked()
        self.leaders = leaders if results.is_multi_objective else leaders[:MAX_LEADERS]

    def _update_baseline(self, changed: list[StoredTrial]) -> None:
        self.baseline = next(filter(keys.is_baseline, changed), self.baseline)

    def _update_verdict(self) -> None:
        """Work the verdict out again if it may have changed, as that goes through all trials."""
        baseline = self.baseline
        is_first_time = self._verdict_basis is None
        if baseline is None and not self.verdict and not is_first_time:
            return  # only reruns could give it one, and a search trains none
        leaders = [trial.number for trial in self.leaders]
        basis = (leaders, self._excluded, baseline and (baseline.number, baseline.state))
        if basis != self._verdict_basis:
            self.verdict = _short_verdict(self.results)
            self._verdict_basis = basis

    def _estimate_seconds_left(self, now: float) -> float | None:
        """The time until the first of the study's limits is reached, if that can be told yet."""
        if self.phase.n_done == self.phase.total:
            return None
        estimates = [self._seconds_to_total(now), self._seconds_to_budget(now)]
        if self.settings.timeout:
            estimates.append(self._launch_start + self.settings.timeout - now)
        return min((seconds for seconds in estimates if seconds is not None), default=None)

    def _seconds_to_total(self, now: float) -> float | None:
        oldest = self._milestones[0]
        latest = self._milestones[-1]
        n_recent = latest.n_done - oldest.n_done
        if not self.phase.total or n_recent < self.settings.workers:  # too few to show the pace
            return None
        seconds_per_trial = (latest.time - oldest.time) / n_recent
        spent_on_next_trial = min(seconds_per_trial, now - latest.time)
        return seconds_per_trial * (self.phase.total - self.phase.n_done) - spent_on_next_trial

    def _seconds_to_budget(self, now: float) -> float | None:
        budget = self.results.budget
        has_finished_a_trial = len(self._milestones) > 1
        if not budget or not has_finished_a_trial:
            return None
        spent = self.results.budget_spent()
        spent_in_this_launch = spent - self._budget_spent_at_start
        if spent_in_this_launch <= 0:
            return None
        seconds_per_unit = (now - self._start_time) / spent_in_this_launch
        return seconds_per_unit * (budget.amount - spent)


def _short_verdict(results: Results) -> list[str]:
    """The verdict's headline, any contradiction by reruns, and what differs from the baseline."""
    standing = standing_of(results)
    baseline = standing.baseline
    headline = verdict_headline(results)
    if headline is None or (baseline is not None and not baseline.state.is_finished()):
        return []
    lines = [headline, *contradiction_lines(results, standing, ())[:1]]
    subject = standing.subject
    if baseline is not None and subject is not None and has_value(baseline):
        lines.append(differences_text(baseline, subject))
    return [line for line in dict.fromkeys(map(printable, lines)) if line]
