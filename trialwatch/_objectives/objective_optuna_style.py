"""A plain Optuna objective, which reports and prunes by itself."""

from functools import partial
from typing import Any

import optuna

from trialwatch._core import optuna_private
from trialwatch._objectives.objective_function import FunctionObjective
from trialwatch._run.run import Run
from trialwatch._study.scheduling.pruners import explanation, should_prune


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
