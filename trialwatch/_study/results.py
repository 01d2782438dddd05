"""A study as the database has it, for people to read. Reading creates nothing."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

from optuna.trial import TrialState

from trialwatch._config.document import Document
from trialwatch._config.settings import Budget, read_budget
from trialwatch._config.space import Space
from trialwatch._config.space_reader import read_space
from trialwatch._config.study_file import StudyFile, StudyLocation
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.files import HISTORY
from trialwatch._core.keys import planned_epochs
from trialwatch._core.ownership import holds_weights, path_to_read
from trialwatch._core.ranking import Ranking, is_excluded, is_feasible
from trialwatch._run.metrics.history_file import read_cells
from trialwatch._storage import reads
from trialwatch._storage.database import Database, has_schema
from trialwatch._storage.records import StoredTrial
from trialwatch._study.scheduling.budget import TrainingCounter


class NoStudy(InputError):
    """The study has not been run yet."""


class Results:
    def __init__(
        self,
        study: StudyLocation,
        *,
        name: str | None = None,
        folder: Path | None = None,
        reports: Collection[TrialState] = (),
    ) -> None:
        self.study, self.folder = study, folder or study.trials_folder
        self.database = Database(study.location)
        name = name or study.name
        found = None
        if has_schema(self.database):
            found = self.database.read(lambda sql: reads.find_study(sql, name))
        if found is None:
            self.database.close()
            raise NoStudy(f"There is no study '{name}' in {self.database.name} yet. Run it first.")
        found.check_format()
        self.database.hurry = True  # a view never keeps its reader, or a supervisor, waiting
        self.stored, self.settings = found, found.settings
        if not self.settings and isinstance(study, StudyFile):  # no launch has stored any
            self.settings = {
                key: getattr(study.settings, key) for key in ("trials", "report_every")
            }
        self.ranking = Ranking.of(found.directions)
        self.maximize = self.ranking.maximize
        several = len(self.maximize) > 1
        unnamed = [f"value {i}" if several else "value" for i in range(len(self.maximize))]
        self.metrics = found.metrics or unnamed
        self._feed = reads.TrialFeed(found.id, reports=reports)
        self.by_number: dict[int, StoredTrial] = {}
        self.counts: Counter[TrialState] = Counter()
        self._infeasible: set[int] = set()
        self.excluded: frozenset[int] = frozenset()
        self._last_steps: dict[int, int] = {}  # by a finished trial's id
        reports_by_step = bool(self.settings.get("report_every"))
        self._counter = TrainingCounter[StoredTrial](reports_by_step, self._last_step_of)
        self.refresh()
        if not folder and keys.RERUN in getattr(self.by_number.get(0), "system_attrs", ()):
            self.folder = study.output / "reruns"

    def refresh(self) -> list[StoredTrial]:
        """Read what has changed, and return it."""
        changed = self.database.read(self._feed.read)
        for trial in changed:
            if (before := self.by_number.get(trial.number)) is not None:
                self.counts[before.state] -= 1
            self.counts[trial.state] += 1
            self.by_number[trial.number] = trial
            if trial.state in (TrialState.COMPLETE, TrialState.PRUNED) and not is_feasible(trial):
                self._infeasible.add(trial.number)
        for trial in changed:
            if trial.state == TrialState.COMPLETE:
                self._counter.observe_complete(trial)
        if self._feed.excluded != self.excluded:
            self.excluded = self._feed.excluded
            reads.mark_excluded(self.by_number.values(), self.excluded)
        return changed

    def named(self, word: str) -> StoredTrial:
        """By its number, its uid, or `best`."""
        if word == "best":
            if not (ranked := self.ranked()):
                raise InputError(
                    f"No trial of '{self.stored.name}' is best yet. Name one by number."
                )
            return ranked[0]
        number = word.partition("-")[0]
        trial = self.by_number.get(int(number)) if number.isdecimal() and len(number) < 12 else None
        if trial is None or word not in (number, trial.uid):
            known = f"a number from 0 to {len(self.by_number) - 1}, a uid, or best"
            hint = f"Write {known}." if self.by_number else "It has none yet."
            raise InputError(f"'{self.stored.name}' has no trial '{word}'. {hint}")
        return trial

    @cached_property
    def space(self) -> Space:
        """Its ranges, as at the latest launch, with the command line's overrides."""
        study, launches = self.study, self.stored.launches
        forms = launches[-1]["space"] if launches else {}
        ranges = {
            n: {k: v for k, v in f.items() if k != "when"} for n, f in forms.items() if "low" in f
        }
        parameters = read_space(ranges, Document({}, "the stored study")).parameters
        if isinstance(study, StudyFile):
            for name, kind in study.space.parameters.items():
                if not launches or study.document.is_overridden(("space", name)):
                    parameters[name] = kind
        return Space(parameters)

    @property
    def trials(self) -> list[StoredTrial]:
        return list(self.by_number.values())

    @property
    def directions(self) -> list[Literal["minimize", "maximize"]]:
        return ["maximize" if up else "minimize" for up in self.maximize]

    @property
    def complete_and_pruned(self) -> list[StoredTrial]:
        return [
            trial
            for trial in self.trials
            if trial.state in (TrialState.COMPLETE, TrialState.PRUNED) and not is_excluded(trial)
        ]

    @property
    def done(self) -> int:
        return self.counts[TrialState.COMPLETE] + self.counts[TrialState.PRUNED]

    @property
    def total(self) -> int | None:
        return self.settings.get("trials")

    @cached_property
    def budget(self) -> Budget | None:
        return read_budget(written) if (written := self.settings.get("budget")) else None

    def spent(self) -> float:
        """What the trials have taken from the budget, as the scheduler counts it."""
        if self.budget is None:
            return 0.0
        return sum(self._counter.cost(trial, self.budget) for trial in self.trials)

    def read_reports(self, trials: list[StoredTrial]) -> None:
        self.database.read(lambda sql: reads.read_reports(sql, trials))

    def history_cells(self, trial: StoredTrial) -> tuple[list[str], list[list[str]]]:
        """Its CSV's columns and rows; or, if its folder is not here, its reports as such."""
        if (directory := self.directory(trial)) is not None:
            with suppress(OSError):
                return read_cells(path_to_read(directory / HISTORY))
        self.read_reports([trial])
        place = "step" if self.settings.get("report_every") else "epoch"
        cells = [list(map(repr, [at, *values])) for at, values in trial.curve.items()]
        return [place, *self.metrics] if cells else [], cells

    def reached(self, trial: StoredTrial) -> list[float]:
        """A complete trial's values; a pruned one's at its best epoch, where that is known."""
        first, *others = [metric.removesuffix("/mean") for metric in self.metrics]
        found = [
            trial.own_attrs.get(key) for key in (f"best/{first}", *(f"at_best/{m}" for m in others))
        ]
        known = trial.state != TrialState.COMPLETE and all(
            isinstance(v, (int, float)) for v in found
        )
        return cast(list[float], found) if known else trial.values

    def trained(self, trial: StoredTrial) -> float:
        """Its epochs, with an estimate of the part of one in which `report_every` pruned it."""
        return self._counter.epochs(trial)

    def _last_step_of(self, trial: StoredTrial) -> int:
        """A finished trial's last reported step. One query serves all that have finished so far."""
        if trial.id not in self._last_steps:
            finished = [other.id for other in self.trials if other.state.is_finished()]
            new = [trial_id for trial_id in finished if trial_id not in self._last_steps]
            self._last_steps |= self.database.read(lambda sql: reads.last_steps(sql, new))
        return self._last_steps[trial.id]

    def full_length(self, trial: StoredTrial) -> float:
        """The epochs that the trial would have run with no pruner."""
        if trial.state != TrialState.PRUNED or trial.own_attrs.get("reason", "pruned") != "pruned":
            return self.trained(trial)
        return max(self.trained(trial), planned_epochs(trial) or self._longest)

    @cached_property
    def _longest(self) -> int:
        return max((trial.epochs for trial in self.in_state(TrialState.COMPLETE)), default=0)

    def epochs_spent_and_saved(self) -> tuple[int, int]:
        self.read_reports([trial for trial in self.trials if not trial.own_attrs])
        spent = sum(map(self.trained, self.trials))
        return round(spent), round(sum(map(self.full_length, self.trials)) - spent)

    def failures_by_cause(self) -> dict[str, list[StoredTrial]]:
        """The commonest cause first."""
        causes: dict[str, list[StoredTrial]] = {}
        for trial in self.in_state(TrialState.FAIL):
            causes.setdefault(cause_of(trial), []).append(trial)
        return dict(sorted(causes.items(), key=lambda pair: -len(pair[1])))

    def in_state(self, state: TrialState) -> list[StoredTrial]:
        return [trial for trial in self.by_number.values() if trial.state == state]

    @property
    def infeasible(self) -> list[StoredTrial]:
        return [self.by_number[number] for number in sorted(self._infeasible)]

    def ranked(self) -> list[StoredTrial]:
        """Best first; with several objectives, the Pareto front."""
        return self.ranking.winners(self.by_number.values())

    def directory(self, trial: StoredTrial) -> Path | None:
        return self.folder / trial.uid if keys.is_uid(trial.uid, trial.number) else None

    def has_weights(self, trial: StoredTrial) -> bool:
        directory = self.directory(trial)
        return directory is not None and holds_weights(directory)

    def searched(self, trial: StoredTrial) -> dict[str, Any]:
        """A trial's parameters, less the constants."""
        return {name: value for name, value in trial.params.items() if name in trial.drawn}

    def as_json(self, trial: StoredTrial) -> dict[str, Any]:
        directory = self.directory(trial)
        return {
            "number": trial.number,
            "uid": trial.uid,
            "state": trial.state.name,
            "value": trial.values if len(self.maximize) > 1 else next(iter(trial.values), None),
            "params": trial.nested_params,
            "best": with_prefix(trial, "best/"),
            "directory": directory and str(directory),
        }


def cause_of(failed: StoredTrial) -> str:
    outside = (
        "ended from outside, as in the dashboard" if failed.own_attrs else "plain Optuna keeps none"
    )
    return str(failed.own_attrs.get("reason", outside))


def with_prefix(trial: StoredTrial, prefix: str) -> dict[str, Any]:
    return {
        k.removeprefix(prefix): v
        for k, v in sorted(trial.own_attrs.items())
        if k.startswith(prefix)
    }
