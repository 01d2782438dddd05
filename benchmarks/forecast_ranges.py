"""Measures how often the 80% range of a pruned trial holds the value that it would have reached.

    python -m benchmarks.forecast_ranges
    python -m benchmarks.forecast_ranges unseen --seeds 6

The default search runs on each problem. Each trial that it prunes with a range is then trained to
its end, under the same seed. The problems are the arena's tasks, and two kinds of made-up curves:

    parallel   a trial that leads at one epoch leads at all of them
    crossing   a low learning rate starts slowly, and ends best
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from optuna.trial import TrialState

from benchmarks import groups, searches
from benchmarks.problems import Point, Problem, Seed
from benchmarks.rows import FIRST_SEED, N_SEEDS, Row
from benchmarks.search import mapper
from benchmarks.summary import markdown_header, markdown_row
from trialwatch._core import keys
from trialwatch._storage.records import StoredTrial

MADE_UP_SPACE = {
    "lr": {"low": 1e-5, "high": 0.1, "log": True},
    "dropout": {"low": 0.0, "high": 0.5},
    "weight_decay": {"low": 1e-5, "high": 0.1, "log": True},
}
MADE_UP_EPOCHS = 20
MADE_UP_NOISE = 0.01  # the standard deviation of each report, as a share of its value

# Where the value that a pruned trial would have reached lies.
PLACES = ("Within", "Better", "Worse")
NO_RANGE = "no range"


def _made_up(rate_of_decay: Callable[[Point], float]) -> Problem:
    """Curves that fall exponentially to a level, which is lowest inside the space."""

    def curve(point: Point, seed: Seed) -> Iterator[float]:
        level = 0.3 + 0.1 * math.log10(point["lr"] / 3e-4) ** 2
        level += (point["dropout"] - 0.2) ** 2
        level += 0.01 * math.log10(point["weight_decay"] / 1e-3) ** 2
        random = np.random.default_rng(seed)
        for epoch in range(1, MADE_UP_EPOCHS + 1):
            excess = math.exp(-rate_of_decay(point) * epoch)
            yield (level + excess) * random.normal(1, MADE_UP_NOISE)

    return Problem(space=MADE_UP_SPACE, curve=curve, epochs=MADE_UP_EPOCHS, worst=math.inf)


MADE_UP = {
    "parallel": _made_up(lambda point: 0.25),
    "crossing": _made_up(lambda point: 0.15 * (point["lr"] / 3e-4) ** 0.7),
}


def problems_of(group: str) -> dict[str, Problem]:
    if group == "made-up":
        return MADE_UP
    return {name: member.problem for name, member in groups.load(group).items()}


def search_and_count(group: str, name: str, row: Row, seed: int) -> Counter[str]:
    problem = problems_of(group)[name]
    return count_places(problem, searches.trials_of_a_search(problem, row, seed))


def count_places(problem: Problem, trials: list[StoredTrial]) -> Counter[str]:
    """Count the pruned trials by PLACES and NO_RANGE."""
    counts: Counter[str] = Counter()
    for trial in trials:
        if trial.state != TrialState.PRUNED:
            continue
        if keys.FORECAST_RANGE not in trial.system_attrs:
            counts[NO_RANGE] += 1
            continue
        low, high = trial.system_attrs[keys.FORECAST_RANGE]
        value = problem.value(trial.params, trial.system_attrs[keys.RUN_SEED])
        if value < low:
            counts["Better"] += 1
        elif value > high:
            counts["Worse"] += 1
        else:
            counts["Within"] += 1
    return counts


def _line(title: str, counts: Counter[str]) -> str:
    n_ranges = counts.total() - counts[NO_RANGE]
    shares = [f"{counts[place] / n_ranges:.0%}" if n_ranges else "" for place in PLACES]
    return markdown_row([title, str(counts.total()), str(n_ranges), *shares])


def main(words: list[str] | None = None) -> None:
    choices = ["made-up", *groups.TASK_GROUPS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", help="made-up and arena (the default), or unseen")
    parser.add_argument("--trainings", type=float, default=10, help="each search's budget")
    parser.add_argument("--seeds", type=int, default=N_SEEDS)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--jobs", type=int, help="how many processes; by default, one to a core")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.groups) - set(choices):
        parser.error(f"there is no group {', '.join(unknown)}. Choose from: {', '.join(choices)}")

    row = Row("auto", arguments.trainings)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(markdown_header(["Problem", "Pruned trials", "With a range", *PLACES]))
    with mapper(arguments.jobs) as map_seeds:
        for group in arguments.groups or ["made-up", "arena"]:
            of_the_group: Counter[str] = Counter()
            for name in problems_of(group):
                by_seed = map_seeds(partial(search_and_count, group, name, row), seeds)
                counts = sum(by_seed, Counter())
                of_the_group += counts
                print(_line(name, counts), flush=True)
            print(_line(f"All of {group}", of_the_group), flush=True)


if __name__ == "__main__":
    main()
