"""Measures a search for two objectives, under `auto` and with no pruning, at equal epochs.

    python -m benchmarks.hypervolume FOLDER --seeds 8

FOLDER holds tables of learning curves, of which TaskSet's and LCBench's are used. The objectives
are a table's loss and a made-up cost. Like a model's latency, the cost is the same in every epoch:
it is the rank of the row's first hyperparameter.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optuna

import trialwatch
from benchmarks import tables
from benchmarks.search import mapper
from benchmarks.summary import markdown_header, markdown_row
from trialwatch.pruning import ForecastPruner, ForecastSampler

BUDGETS = (10, 20, 30)  # in whole trainings' worth of epochs
SOURCES = ("taskset", "lcbench")
QUIET = trialwatch.observers.Progress().every(epoch=0)


class Objectives(NamedTuple):
    regret: float
    cost: float


def hypervolume(points: list[Objectives]) -> float:
    """The share of the unit square that the points dominate."""
    area = 0.0
    lowest_cost = 1.0
    for point in sorted(points):
        if point.regret < 1 and point.cost < lowest_cost:
            area += (1 - point.regret) * (lowest_cost - point.cost)
            lowest_cost = point.cost
    return area


def new_study(method: str, seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", "The default search uses TPE")  # each study would say so
    if method == "auto":
        sampler, pruner = ForecastSampler(seed=seed), ForecastPruner()
    else:
        sampler, pruner = optuna.samplers.TPESampler(seed=seed), optuna.pruners.NopPruner()
    return optuna.create_study(directions=["minimize", "minimize"], sampler=sampler, pruner=pruner)


def search(method: str, seed: int, path: Path) -> list[float]:
    """For each of BUDGETS, the hypervolume of the trials that were complete within it."""
    table = tables.load(path)
    epochs = table.curves.shape[1]
    spent = 0

    def train(run: trialwatch.Run) -> None:
        nonlocal spent
        row = table.nearest_row(run.params)
        for epoch in run.epochs(epochs):
            spent += 1
            run.log(loss=float(table.curves[row, epoch]), cost=float(table.ranks[row, 0]))

    metrics = ["loss", "cost"]
    objective = trialwatch.watch(train, metric=metrics, space=table.space, observers=[QUIET])
    study = new_study(method, seed)
    complete: dict[int, Objectives] = {}  # by the epochs that had been spent at each one's end
    while spent < max(BUDGETS) * epochs:
        study.optimize(objective, n_trials=1)
        latest = study.get_trials(deepcopy=False)[-1]
        if latest.values:
            loss, cost = latest.values
            complete[spent] = Objectives(float(tables.regret(loss, table.values)), cost)
    return [
        hypervolume([point for end, point in complete.items() if end <= budget * epochs])
        for budget in BUDGETS
    ]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--jobs", type=int, help="how many processes; by default, one to a core")
    arguments = parser.parse_args(words)
    paths = [
        path for path in sorted(arguments.folder.glob("*.csv.gz")) if path.name.startswith(SOURCES)
    ]
    if not paths:
        parser.error(f"{arguments.folder} has no taskset_*.csv.gz or lcbench_*.csv.gz")
    if arguments.seeds < 2:
        parser.error("a standard error needs --seeds 2 or more")

    print(markdown_header(["Trainings' worth of epochs", *map(str, BUDGETS)]))
    with mapper(arguments.jobs) as map_paths:
        for method in ("auto", "none"):
            by_seed = []  # the mean over the tables, for each budget
            for seed in range(arguments.seeds):
                by_table = list(map_paths(partial(search, method, seed), paths))
                by_seed.append(np.mean(by_table, axis=0))
            means = np.mean(by_seed, axis=0)
            errors = np.std(by_seed, axis=0, ddof=1) / np.sqrt(arguments.seeds)
            cells = [f"{mean:.3f} ± {error:.3f}" for mean, error in zip(means, errors, strict=True)]
            print(markdown_row([method, *cells]))


if __name__ == "__main__":
    main()
