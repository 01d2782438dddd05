"""Searches a table of recorded learning curves as if it were training."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from optuna import pruners, samplers

import trialwatch
from trialwatch.pruning import OutlookPruner, OutlookSampler

TRAININGS = 30  # a search's budget, in whole trainings' worth of epochs
QUIET = trialwatch.observers.Progress().every(epoch=0)


@dataclass(frozen=True)
class Table:
    points: np.ndarray  # each hyperparameter as a rank in (0, 1]
    curves: np.ndarray

    def nearest(self, trial: optuna.Trial) -> int:
        point = [trial.suggest_float(f"x{i}", 0, 1) for i in range(self.points.shape[1])]
        return int(np.square(self.points - point).sum(1).argmin())

    def regret(self, losses: np.ndarray) -> np.ndarray:
        bests = np.nan_to_num(self.curves, nan=np.inf, posinf=np.inf).min(1)
        return (losses - bests.min()) / (np.median(bests) - bests.min())


@cache
def load(path: Path) -> Table:
    frame = pd.read_csv(path)
    curves = frame.filter(regex=r"^e\d+$")
    return Table(frame.drop(columns=curves.columns).rank(pct=True).to_numpy(), curves.to_numpy())


def new_study(method: str, seed: int, epochs: int, objectives: int = 1) -> optuna.Study:
    sampler: samplers.BaseSampler = samplers.TPESampler(seed=seed)
    pruner: pruners.BasePruner
    if method == "auto":
        sampler, pruner = OutlookSampler(seed=seed), OutlookPruner()
    else:
        pruner = {
            "none": pruners.NopPruner(),
            "median": pruners.MedianPruner(),
            "asha": pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
            "hyperband": pruners.HyperbandPruner(min_resource=1, max_resource=epochs),
        }[method]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        study_name=f"seed{seed}",
        sampler=sampler,
        pruner=pruner,
        directions=["minimize"] * objectives,
    )


def search(path: Path, method: str, seed: int) -> np.ndarray:
    """The lowest loss seen after each epoch of the budget."""
    table = load(path)
    epochs = table.curves.shape[1]
    seen: list[float] = []

    def train(run: trialwatch.Run) -> None:
        curve = table.curves[table.nearest(run.trial)]
        for epoch in run.epochs(epochs):
            seen.append(curve[epoch])
            run.log(loss=float(curve[epoch]))

    objective = trialwatch.watch(train, metric="loss", observers=[QUIET])
    study = new_study(method, seed, epochs)
    while len(seen) < TRAININGS * epochs:
        study.optimize(objective, n_trials=1)
    return np.fmin.accumulate(seen[: TRAININGS * epochs])
