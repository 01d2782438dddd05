"""A plain Optuna objective, which reports and prunes by itself."""

from functools import partial
from typing import Any

import optuna

from trialwatch._objectives.function import FunctionObjective
from trialwatch._run.run import Run
from trialwatch._scheduling.verdicts import explanation


class OptunaObjective(FunctionObjective):
    def train(self, run: Run, params: dict[str, Any]) -> Any:
        assert run.trial is not None
        run.trial.report = _Report(run.trial, run)  # type: ignore[method-assign]
        try:
            return self.function(run.trial, **params if self.takes_params else {})
        except optuna.TrialPruned as pruned:
            if not str(pruned) and (why := explanation(run.trial)):
                pruned.args = (why,)
            raise


class _Report:
    """`trial.report` for a plain objective: each report also becomes a row."""

    def __init__(self, trial: optuna.Trial, run: Run) -> None:
        self._trial, self._run = trial, run
        self._steps: set[int] = set()

    def __call__(self, value: float, step: int) -> None:
        optuna.Trial.report(self._trial, value, step)
        if int(step) not in self._steps:  # Optuna ignores a step's second report
            self._steps.add(int(step))
            self._run.step = int(step)
            self._run.log(value=float(value))
            self._run.end_epoch()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (optuna.Trial.report, self._trial)  # a pickled trial is Optuna's own
