"""The results of Optuna's default search (TPE, median pruner), which set the scale of regret.

    python -m benchmarks.arena.baseline

measures them again, in plain Optuna, and rewrites `baseline.json`. A task's `floor` there is the
best result that is known for it, and is kept.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna

from benchmarks.arena.tasks import TASKS
from benchmarks.arena.training import Task, Training

FILE = Path(__file__).with_name("baseline.json")
N_SEEDS = 36
BUDGETS = (5, 10, 20, 30)  # in whole trainings' worth of epochs
N_TRIALS = 40


def load() -> dict[str, dict[str, Any]]:
    return json.loads(FILE.read_text())


def typical(values: Sequence[float] | np.ndarray) -> float:
    """The geometric mean of the results of several seeds. The offset lets an error rate be 0."""
    return float(np.exp(np.mean(np.log(np.add(values, 1e-3)))) - 1e-3)


def optuna_default(task: Task, seed: int) -> list[list[float]]:
    """The curve of each trial, until both the largest budget and N_TRIALS are reached."""
    curves: list[list[float]] = []

    def objective(trial: optuna.Trial) -> float:
        params = {name: _suggest(trial, name, form) for name, form in task.space.items()}
        training = Training(task, params, [seed, trial.number])
        curve: list[float] = []
        curves.append(curve)
        for epoch in range(task.epochs):
            curve.append(training.epoch())
            trial.report(curve[-1], epoch)
            if math.isnan(curve[-1]) or (epoch < task.epochs - 1 and trial.should_prune()):
                raise optuna.TrialPruned
        return min(curve)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    while sum(map(len, curves)) < BUDGETS[-1] * task.epochs or len(curves) < N_TRIALS:
        study.optimize(objective, n_trials=1)
    return curves


def _suggest(trial: optuna.Trial, name: str, form: Any) -> Any:
    if isinstance(form, list):
        return trial.suggest_categorical(name, form)
    if isinstance(form["low"], int):
        return trial.suggest_int(name, **form)
    return trial.suggest_float(name, **form)


def measure(task: Task) -> dict[str, Any]:
    """The typical lowest value of any epoch, by budget and after N_TRIALS."""
    searches = [optuna_default(task, seed) for seed in range(N_SEEDS)]
    whole = [np.concatenate(curves) for curves in searches]
    first_trials = [np.concatenate(curves[:N_TRIALS]) for curves in searches]
    return {
        "trainings": {
            budget: typical([np.nanmin(values[: budget * task.epochs]) for values in whole])
            for budget in BUDGETS
        },
        f"{N_TRIALS} trials": typical([np.nanmin(values) for values in first_trials]),
        f"epochs of {N_TRIALS} trials": float(np.mean([len(values) for values in first_trials])),
    }


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    known = load()
    table = {name: {"floor": known[name]["floor"], **measure(task)} for name, task in TASKS.items()}
    FILE.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
