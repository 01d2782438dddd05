"""Counts and names the trials of one phase of a launch: those of a search, or reruns.

Reruns are the trials of a study of their own, which also holds those of earlier launches. A phase
shows only the ones that it asked for, and names each by its original and its seed.
"""

from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.text import counted
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import DONE_STATES, Results
from trialwatch._study.scheduling.scheduler import Plan


class PhaseTrials:
    """The trials that a phase shows, among those of its `results`."""

    def __init__(self, results: Results, plan: Plan) -> None:
        self.results = results
        self._asked = plan.reruns
        self.are_reruns = bool(plan.reruns)
        self.total = len(plan.reruns) or plan.total

    def among(self, trials: list[StoredTrial]) -> list[StoredTrial]:
        """Those of the trials that the phase shows."""
        if not self.are_reruns:
            return trials
        return [trial for trial in trials if trial.number in self._asked]

    @property
    def trials(self) -> list[StoredTrial]:
        return self.among(self.results.trials)

    def is_done(self, trial: StoredTrial) -> bool:
        """Whether a trial counts towards the total. Only a search replaces one that has failed."""
        return trial.state in DONE_STATES or (self.are_reruns and trial.state == TrialState.FAIL)

    @property
    def n_done(self) -> int:
        return sum(map(self.is_done, self.trials)) if self.are_reruns else self.results.n_done

    def reruns_by_original(self) -> dict[str, list[StoredTrial]]:
        """The phase's reruns by their original's uid, each list in the order of the seeds."""
        groups: dict[str, list[StoredTrial]] = {}
        for trial in sorted(self.trials, key=seed_number):
            groups.setdefault(trial.system_attrs[keys.RERUN]["uid"], []).append(trial)
        return groups

    def reruns_text(self) -> str:
        """What a phase of reruns trains, as `study: reruns of trials 7, 0 (baseline) under …`."""
        name = self.results.stored.name.removesuffix(keys.RERUNS_SUFFIX)
        groups = list(self.reruns_by_original().values())
        originals = [number_label(reruns[0]) for reruns in groups]
        noun = "trial" if len(originals) == 1 else "trials"
        seeds = counted(max(map(len, groups)), "new seed")
        return f"{name}: reruns under {seeds}, of {noun} {', '.join(originals)}"


def seed_number(rerun: StoredTrial) -> int:
    """Which of the new seeds a rerun has, counted from 1."""
    return int(rerun.system_attrs[keys.RERUN]["repeat"]) + 1


def number_label(trial: StoredTrial) -> str:
    """A trial's number, or for a rerun its original's, as `7` or `0 (baseline)`."""
    number = trial.number
    if keys.is_rerun(trial):
        original_uid = trial.system_attrs[keys.RERUN]["uid"]
        number = int(original_uid.partition("-")[0])  # a uid starts with the trial's number
    return f"{number} (baseline)" if keys.is_baseline(trial) else str(number)


def short_label(trial: StoredTrial) -> str:
    """A trial in a narrow column, as `7`; or a rerun, as `7, seed 2`."""
    label = number_label(trial)
    return f"{label}, seed {seed_number(trial)}" if keys.is_rerun(trial) else label


def rerun_of_text(rerun: StoredTrial) -> str:
    """What a rerun trains, as `rerun of trial 7, seed 2`."""
    return f"rerun of trial {short_label(rerun)}"
