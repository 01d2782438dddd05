"""Two objectives, under `auto` and with no pruning, at equal epochs.

    python -m benchmarks.hypervolume FOLDER --seeds 8

The objectives are a table's loss and a made-up cost, which like a model's latency is the same in
every epoch: the rank of the row's first hyperparameter.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import optuna

import trialwatch
from benchmarks.tables import QUIET, load
from trialwatch.pruning import ForecastPruner, ForecastSampler

BUDGETS = (10, 20, 30)  # in whole trainings


def hypervolume(points: list[tuple[float, float]]) -> float:
    """The share of the unit square that the points dominate."""
    area, ceiling = 0.0, 1.0
    for regret, cost in sorted(points):
        if regret < 1 and cost < ceiling:
            area, ceiling = area + (1 - regret) * (ceiling - cost), cost
    return area


def search(path: Path, method: str, seed: int) -> list[float]:
    """The hypervolume of the trials that were complete within each budget."""
    table = load(path)
    epochs, spent = table.curves.shape[1], 0

    def train(run: trialwatch.Run) -> None:
        nonlocal spent
        row = table.nearest(run.params)
        for epoch in run.epochs(epochs):
            spent += 1
            run.log(loss=float(table.curves[row, epoch]), cost=float(table.points[row, 0]))

    metrics, complete = ["loss", "cost"], []
    objective = trialwatch.watch(train, metric=metrics, space=table.space, observers=[QUIET])
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pair = {"sampler": ForecastSampler(seed=seed), "pruner": ForecastPruner()}
    plain = {"sampler": optuna.samplers.TPESampler(seed=seed), "pruner": optuna.pruners.NopPruner()}
    study = optuna.create_study(directions=["minimize"] * 2, **pair if method == "auto" else plain)
    while spent < BUDGETS[-1] * epochs:
        study.optimize(objective, n_trials=1)
        if values := study.get_trials(deepcopy=False)[-1].values:
            complete.append((spent, float(table.regret(values[0])), values[1]))
    return [hypervolume([(r, c) for at, r, c in complete if at <= n * epochs]) for n in BUDGETS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=8)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("[lt]*.csv.gz"))
    print(f"| Trainings' worth of epochs | {' | '.join(map(str, BUDGETS))} |\n|---|---|---|---|")
    with ProcessPoolExecutor() as pool:
        for method in ("auto", "none"):
            jobs = [(path, method, seed) for seed in range(arguments.seeds) for path in paths]
            found = np.array(list(pool.map(search, *zip(*jobs, strict=True))))
            by_seed = found.reshape(arguments.seeds, len(paths), -1).mean(1)
            errors = by_seed.std(0, ddof=1) / np.sqrt(arguments.seeds)
            cells = [f"{m:.3f} ± {e:.3f}" for m, e in zip(by_seed.mean(0), errors, strict=True)]
            print(f"| {method} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
