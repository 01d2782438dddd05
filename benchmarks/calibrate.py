"""Measures the scale of regret on the arena's tasks, and writes it to arena/baseline.json.

    python -m benchmarks.calibrate            # every task
    python -m benchmarks.calibrate waves      # after adding or changing one

Regret is 1 at the true result of Optuna's default after 10 trainings, on the benchmark's own
seeds. It is 0 at the floor: the true result of the best point that a long search finds.
"""

import argparse
import itertools
import json

import optuna
from threadpoolctl import threadpool_limits

from benchmarks import peers, problems
from benchmarks.arena import baseline
from benchmarks.arena.tasks import TASKS, UNSEEN_TASKS
from benchmarks.problems import Point, Problem
from benchmarks.rows import FIRST_SEED, N_SEEDS, Row

OPTUNAS_ROW = Row("tpe", trainings=10)

N_LONG_SEARCH_TRIALS = 400
# The long search's best points were lucky, so they meet in rounds under new seeds. Each round has
# this many points, and takes this many true values of each.
ROUNDS = ((16, 1), (3, 4))


def optunas_result(problem: Problem) -> float:
    seeds = range(FIRST_SEED, FIRST_SEED + N_SEEDS)
    results = [peers.search(problem, [OPTUNAS_ROW], seed)[OPTUNAS_ROW] for seed in seeds]
    return baseline.typical([result.true for result in results])


def floor(problem: Problem) -> float:
    ranked = _long_search(problem)
    seeds = itertools.count()
    for n_points, n_true_values in ROUNDS:
        round_seeds = list(itertools.islice(seeds, n_true_values))
        scored = [
            (baseline.typical([problem.true_value(point, seed) for seed in round_seeds]), point)
            for point in ranked[:n_points]
        ]
        scored.sort(key=lambda pair: pair[0])
        ranked = [point for _, point in scored]
    best_value, _ = scored[0]
    return best_value


def _long_search(problem: Problem) -> list[Point]:
    """The points of a search that prunes nothing, best first."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=30)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.NopPruner())
    trials = itertools.islice(peers.optuna_trials(study, problem, seed=0), N_LONG_SEARCH_TRIALS)
    return [trial.point for trial in sorted(trials, key=lambda trial: trial.value)]


def main() -> None:
    tasks = TASKS | UNSEEN_TASKS
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", help="by default, all of them")
    names = parser.parse_args().tasks or list(tasks)
    if unknown := set(names) - tasks.keys():
        parser.error(f"there is no task {', '.join(unknown)}. Choose from: {', '.join(tasks)}")

    scales = dict(baseline.load())
    with threadpool_limits(1):
        for name in names:
            problem = problems.of_task(tasks[name])
            scales[name] = {
                "floor": round(floor(problem), 5),
                "optuna": round(optunas_result(problem), 5),
            }
            print(name, scales[name], flush=True)
            baseline.FILE.write_text(json.dumps(scales, indent=1) + "\n")


if __name__ == "__main__":
    main()
