"""The seam at which it is decided what runs next, and whether a trial goes on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

from trialwatch._config.settings import Budget
from trialwatch._config.space import Space
from trialwatch._core import keys, optuna_private
from trialwatch._core.ranking import Ranking
from trialwatch._core.seeds import derive_seed
from trialwatch._run.outcome import Decision
from trialwatch._storage.leases import Next, Running
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._study.code.source_file import SourceFile
from trialwatch._study.scheduling.pruners import ask_pruner
from trialwatch._study.scheduling.samplers import Reframing, Samplers
from trialwatch.pruning._context import EarlierStudy, SearchContext


@dataclass(frozen=True)
class Plan:
    """What a launch is to do, once its study is open."""

    scheduler: type["Scheduler"]
    study_id: int
    study_name: str
    seed: int
    total: int | None
    folder: Path
    metrics: tuple[str, ...]
    ranking: Ranking
    keep_best: int
    failed_before: frozenset[int] = frozenset()  # their points may be tried again
    first_trial_since_change: int = 0  # the first trial of today's space and code
    former_names: frozenset[str] = frozenset()  # the parameters of the launch before
    budget: Budget | None = None
    reports_by_step: bool = False  # whether `report_every` is set
    earlier: tuple[EarlierStudy, ...] = ()  # the studies of `warm_start`
    reruns: frozenset[int] = frozenset()  # the trials that a rerun has asked for
    code: tuple[SourceFile, ...] = ()  # no trial begins once one of these is edited
    code_version: int = 0  # a trial resumes only under the version that it began with

    def trial_folder(self, uid: str) -> Path:
        return self.folder / uid

    @property
    def artifacts(self) -> Path:
        return self.folder.with_name("artifacts")


@dataclass(frozen=True)
class Strategy:
    """What the study file says of how to search."""

    space: Space
    samplers: Samplers
    pruner: BasePruner
    is_grid: bool


class TrialStart(NamedTuple):
    trial: optuna.Trial
    params: dict[str, Any]
    seed: int
    changed: str | None = None  # what has changed since an earlier attempt, which cannot go on


class Scheduler(ABC):
    """Each worker has its own, which decides from what is stored. So workers stay peers."""

    def __init__(self, plan: Plan, strategy: Strategy, storage: WorkerStorage) -> None:
        self._plan, self._strategy, self._storage = plan, strategy, storage
        self.study = optuna.Study(plan.study_name, storage, pruner=strategy.pruner)
        self.off_the_clock: Callable[[], AbstractContextManager[None]] = nullcontext

    @abstractmethod
    def next(self, running: Running) -> FrozenTrial | Next:
        """A waiting trial to go on with, or else what to do. It is asked inside the claim."""

    @abstractmethod
    def start(self, held: HeldTrial) -> TrialStart:
        """Give a claimed trial its parameters and its seed."""

    def is_stopped(self) -> bool:
        """Whether the objective or the sampler has called `study.stop()`."""
        return optuna_private.stop_requested(self.study)

    def judge(self, trial: optuna.Trial, values: list[float]) -> Decision:
        """Whether a trial goes on after this report."""
        with self.off_the_clock():
            return ask_pruner(trial, values)

    def _open(self, held: HeldTrial, context: SearchContext) -> optuna.Trial:
        plan, samplers = self._plan, self._strategy.samplers
        reframe = Reframing(self._strategy.space, plan.first_trial_since_change)
        self.study.sampler = samplers.for_trial(plan.seed, held.trial.number, context, reframe)
        return optuna_private.open_trial(self.study, held.id)

    def _seed(self, held: HeldTrial, which: object) -> int:
        """Stored, as the study's seed may change before the trial resumes."""
        if keys.RUN_SEED not in held.trial.system_attrs:
            held.set_system_attr(keys.RUN_SEED, derive_seed(self._plan.seed, which))
        return int(held.trial.system_attrs[keys.RUN_SEED])
