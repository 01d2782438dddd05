"""Measures the space that `init` proposes against each arena task's own.

    python -m benchmarks.init_ranges
    python -m benchmarks.init_ranges --seeds 6 --first-seed 0

Each seed has a fair baseline, the best of five random points of the task's space. From it, the
default search spends ten trainings' worth of epochs in each of three spaces:

    own       the task's own
    ranges    the task's own parameters, with our ranges for those that we know
    proposed  only what `propose` searches, with the others fixed at the baseline's values

A search's result is the median value of its winner under five new seeds.
"""

import argparse
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import problems, searches
from benchmarks.arena import baseline
from benchmarks.arena.tasks import TASKS
from benchmarks.arena.training import Task
from benchmarks.problems import Point, Space
from benchmarks.rows import FIRST_SEED, N_SEEDS, Row
from benchmarks.summary import markdown_header, markdown_row
from trialwatch._commands.init.space import ProposedRange, propose

SPACES = ("own", "ranges", "proposed")
SEARCH = Row("auto", trainings=10)
N_BOOTSTRAPS = 2000
LARGEST_BATCH = 128  # that mlp.c has room for

Values = dict[str, dict[str, np.ndarray]]  # by row and task, for each seed


def proposals(task: Task, today: Point) -> list[ProposedRange]:
    """What `init` proposes for a script that has the task's parameters under their usual names."""
    is_adam = task.fixed.get("adam", today.get("optimizer", "adam") == "adam")
    script_names = {
        "one_minus_momentum": "beta1" if is_adam else "momentum",
        "one_minus_beta2": "beta2",
    }
    values = {}
    for name, value in today.items():
        if name in script_names:
            values[script_names[name]] = 1 - value
        else:
            values[name] = value
    values["optimizer"] = "adamw" if is_adam else "sgd"  # mlp.c's Adam decouples its decay
    return propose(values, metric_is_a_loss=task.metric == "loss")


def space_and_baseline(task: Task, today: Point, row: str) -> tuple[Space, Point]:
    """One of SPACES, and the baseline by that space's names."""
    if row == "own":
        return task.space, today
    space = dict(task.space if row == "ranges" else today)
    start = dict(today)
    for proposal in proposals(task, today):
        if row == "proposed" and not proposal.is_searched:
            continue
        name = "momentum" if proposal.name == "beta1" else proposal.name
        if name not in start:  # a study file cannot search the distance to 1, as the task does
            start[name] = 1 - start.pop(f"one_minus_{name}")
            del space[f"one_minus_{name}"]
        space[name] = dict(proposal.range)
        if name == "batch":
            space[name]["high"] = min(proposal.range["high"], LARGEST_BATCH)
    return space, start


def winner(task: Task, today: Point, row: str, seed: int) -> Point:
    """The point that a search of one of SPACES ends with, from the baseline `today`."""
    space, start = space_and_baseline(task, today, row)
    problem = problems.of_task(replace(task, space=space))
    return start | searches.search(problem, SEARCH, seed, start).winner


def measure(task: Task, seed: int) -> dict[str, float]:
    """The true value of the baseline, and of the winner in each space."""
    problem = problems.of_task(task)
    today = problem.baseline("fair", seed)
    points = {"baseline": today} | {row: winner(task, today, row, seed) for row in SPACES}
    return {row: problem.true_value(point, seed) for row, point in points.items()}


def regrets(by_task: dict[str, np.ndarray], seeds: np.ndarray) -> np.ndarray:
    """The regret on each task over these seeds, on the scale of `benchmarks.search`."""
    return np.array([baseline.regret(name, values[seeds]) for name, values in by_task.items()])


def print_table(values: Values) -> None:
    """Print a Markdown table. The 95% interval is by the bootstrap, over seeds and in pairs."""
    names = list(values["own"])
    print(markdown_header(["Space", "Regret", "Above `own` (95%)", *names]))
    seeds = np.arange(len(values["own"][names[0]]))
    resamples = np.random.default_rng(0).choice(seeds, (N_BOOTSTRAPS, len(seeds)))

    def excess(row: str, some: np.ndarray) -> float:
        return float(np.mean(regrets(values[row], some) - regrets(values["own"], some)))

    for row, by_task in values.items():
        each = regrets(by_task, seeds)
        low, high = np.percentile([excess(row, some) for some in resamples], [2.5, 97.5])
        above = "" if row == "own" else f"{excess(row, seeds):+.2f} ({low:+.2f} to {high:+.2f})"
        cells = [row, f"{each.mean():.2f}", above, *(f"{regret:.2f}" for regret in each)]
        print(markdown_row(cells))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=N_SEEDS)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    values: Values = {}
    with threadpool_limits(1):
        for name, task in TASKS.items():
            by_seed = [measure(task, seed) for seed in seeds]
            for row in by_seed[0]:
                values.setdefault(row, {})[name] = np.array([each[row] for each in by_seed])
    print_table(values)


if __name__ == "__main__":
    main()
