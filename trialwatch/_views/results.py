"""A study as the database has it, for people to read. Reading creates nothing."""

from collections import Counter
from pathlib import Path
from typing import Any

from trialwatch._errors import InputError
from trialwatch._ranking import Losses, front, losses
from trialwatch._storage import keys, reads, schema
from trialwatch._storage.database import Database
from trialwatch._storage.reads import StoredTrial
from trialwatch._tuning.study_file import StudyFile


class NoStudy(InputError):
    """The study has not been run yet."""


class Results:
    def __init__(
        self,
        study: StudyFile,
        *,
        name: str | None = None,
        folder: Path | None = None,
        reports: bool = False,
    ) -> None:
        self.study, self.folder = study, folder or study.trials_folder
        self.database = Database(study.location)
        name = name or study.name
        found = None
        if schema.exists(self.database):
            found = self.database.read(lambda sql: reads.find_study(sql, name))
        if found is None:
            self.database.close()
            raise NoStudy(f"There is no study '{name}' in {self.database.name} yet. Run it first.")
        found.check_format()
        self.database.hurry = True  # a view never keeps its reader, or a supervisor, waiting
        self.stored = found
        self.maximize = [word == "MAXIMIZE" for word in found.directions]
        several = len(self.maximize) > 1
        unnamed = [f"value {i}" if several else "value" for i in range(len(self.maximize))]
        self.metrics = found.metrics or unnamed
        self._feed = reads.TrialFeed(found.id, reports=reports)
        self.by_number: dict[int, StoredTrial] = {}
        self.counts: Counter[str] = Counter()
        self.refresh()

    def refresh(self) -> list[StoredTrial]:
        """Read what has changed, and return it."""
        changed = self.database.read(self._feed.read)
        for trial in changed:
            if (before := self.by_number.get(trial.number)) is not None:
                self.counts[before.state] -= 1
            self.counts[trial.state] += 1
            self.by_number[trial.number] = trial
        return changed

    @property
    def trials(self) -> list[StoredTrial]:
        return list(self.by_number.values())

    def in_state(self, state: str) -> list[StoredTrial]:
        return [trial for trial in self.by_number.values() if trial.state == state]

    def losses(self, trial: StoredTrial) -> Losses:
        return losses(trial.values, self.maximize)

    def ranked(self, among: list[StoredTrial] | None = None) -> list[StoredTrial]:
        """Complete trials, best first; with several objectives, the Pareto front."""
        complete = [t for t in (self.in_state("COMPLETE") if among is None else among) if t.values]
        complete.sort(key=lambda trial: trial.number)
        several = len(self.maximize) > 1
        return front(complete, self.losses) if several else sorted(complete, key=self.losses)

    def directory(self, trial: StoredTrial) -> Path | None:
        return self.folder / trial.uid if keys.is_uid(trial.uid, trial.number) else None

    def searched(self, trial: StoredTrial) -> dict[str, Any]:
        """A trial's parameters, less the constants."""
        return {name: value for name, value in trial.params.items() if name in trial.drawn}

    def as_json(self, trial: StoredTrial) -> dict[str, Any]:
        directory = self.directory(trial)
        return {
            "number": trial.number,
            "uid": trial.uid,
            "state": trial.state,
            "value": trial.values if len(self.maximize) > 1 else next(iter(trial.values), None),
            "params": trial.params,
            "best": with_prefix(trial, "best/"),
            "directory": directory and str(directory),
        }


def with_prefix(trial: StoredTrial, prefix: str) -> dict[str, Any]:
    return {
        k.removeprefix(prefix): v for k, v in sorted(trial.attrs.items()) if k.startswith(prefix)
    }
