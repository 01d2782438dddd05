"""What every kind of objective is: something that runs a trial, and gives its `Outcome`."""

import os
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import optuna

from trialwatch._config.parameters import own_copy
from trialwatch._config.space import Space
from trialwatch._core import optuna_private
from trialwatch._core.names import nested
from trialwatch._run.checkpoint.checkpoints import Checkpoints
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.distributed import Ranks
from trialwatch._run.ending import run_to_outcome
from trialwatch._run.outcome import Outcome
from trialwatch._run.record import Record
from trialwatch._run.run import Run, RunSpec, loop_of
from trialwatch._run.state import Goal
from trialwatch._study.scheduling.pruners import explanation, should_prune


@dataclass
class Objective(ABC):
    space: Space
    goal: Goal
    observers: Sequence[ObserverLike] = ()
    best: dict[str, str] = field(default_factory=dict)

    def checkpoints(
        self, usual: Checkpoints, record: Record, ranks: Ranks, start_over: str | None
    ) -> Checkpoints | None:
        """Deal with what an earlier attempt left. `start_over` says why that is of no use."""
        usual.look(record, ranks, start_over)
        return usual

    def reads_at_once(self, file: Path, modules: Sequence[ModuleType]) -> bool:
        """Whether a file is read by the time that a trial begins, with `modules` loaded."""
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        return any(
            str(path).endswith(file.name) and Path(str(path)).resolve() == file.resolve()
            for path in loaded
        )

    def run(
        self,
        spec: RunSpec,
        params: dict[str, Any],
        afterwards: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """`afterwards` is called however the training ends, and may raise to void its result."""
        params, process = {name: own_copy(value) for name, value in params.items()}, os.getpid()
        spec.groups = {n: path for n, path in self.space.groups.items() if n in params}
        run = Run(
            spec, params=params, observers=self.observers, best=self.best, directory=spec.directory
        )

        def train() -> Any:
            try:
                return self.train(run, params)
            finally:
                if os.getpid() != process:
                    _leave(sys.exception())
                afterwards()

        return run_to_outcome(loop_of(run), train)

    @abstractmethod
    def train(self, run: Run, params: dict[str, Any]) -> Any:
        """Return the trial's value, or None for its metric's best."""


def _leave(error: BaseException | None) -> NoReturn:
    """A child that the function forked must not go on to end its parent's trial."""
    code = error.code if isinstance(error, SystemExit) else error
    if not isinstance(code, int | None):
        traceback.print_exception(error)
    sys.stdout.flush()
    os._exit(code if isinstance(code, int) else code is not None)


# A training function, which takes the run.


@dataclass(kw_only=True)
class FunctionObjective(Objective):
    function: Callable[..., Any]
    takes_params: bool = False

    def train(self, run: Run, params: dict[str, Any]) -> Any:
        return self.function(run, **self.arguments(params))

    def arguments(self, params: dict[str, Any]) -> dict[str, Any]:
        return nested(params, self.space.groups) if self.takes_params else {}


# A plain Optuna objective, which reports and prunes by itself.


class OptunaObjective(FunctionObjective):
    def train(self, run: Run, params: dict[str, Any]) -> Any:
        assert run.trial is not None
        optuna_private.override(run.trial, "report", partial(_report, run.trial, run, set()))
        optuna_private.override(run.trial, "should_prune", partial(should_prune, run.trial))
        try:
            return self.function(run.trial, **self.arguments(params))
        except optuna.TrialPruned as pruned:
            if not str(pruned) and (why := explanation(run.trial)):
                pruned.args = (why,)
            raise


def _report(trial: optuna.Trial, run: Run, steps: set[int], value: float, step: int) -> None:
    """Each report also becomes a row."""
    optuna.Trial.report(trial, value, step)
    if int(step) not in steps:  # Optuna ignores a step's second report
        steps.add(int(step))
        run.step = int(step)
        run.log(value=float(value))
        run.end_epoch()
