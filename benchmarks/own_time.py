"""Measures the search's own time for a trial, beside Optuna's, once a study has 200 trials.

    python -m benchmarks.own_time

That is the CPU time of the sampler and the pruner, in plain Optuna, in memory and on one thread.
The study is of one of the arena's tasks, and the time of its trainings is left out.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace

import optuna

from benchmarks import peers, problems
from benchmarks.arena.tasks import TASKS
from benchmarks.problems import Point, Problem, Seed
from benchmarks.rows import FIRST_SEED
from benchmarks.search import mapper
from benchmarks.summary import markdown_header, markdown_row
from trialwatch.pruning import ForecastPruner, ForecastSampler

TASK = "spirals_cosine"  # seven parameters, and 30 epochs


class TimedSearch:
    """A study whose trials are run on request, and timed without their training."""

    def __init__(self, study: optuna.Study, problem: Problem) -> None:
        self._problem = problem
        self._seconds_of_training = 0.0
        timed = replace(problem, curve=self._timed_curve)
        self._trials = peers.optuna_trials(study, timed, FIRST_SEED)

    def run(self, n_trials: int) -> float:
        """Run this many trials, and return the seconds that were not spent on training."""
        self._seconds_of_training = 0.0
        started = time.process_time()
        list(itertools.islice(self._trials, n_trials))
        return time.process_time() - started - self._seconds_of_training

    def _timed_curve(self, point: Point, seed: Seed) -> Iterator[float]:
        started = time.process_time()
        for value in self._problem.curve(point, seed):
            self._seconds_of_training += time.process_time() - started
            yield value
            started = time.process_time()


def seconds_per_trial(problem: Problem, n_trials: int, n_timed: int) -> dict[str, float]:
    """Each search's mean time over the `n_timed` trials that follow the first `n_trials`."""
    tpe_study = peers.optuna_study("tpe", FIRST_SEED)
    our_study = optuna.create_study(
        sampler=ForecastSampler(seed=FIRST_SEED), pruner=ForecastPruner()
    )
    ours = TimedSearch(our_study, problem)
    ours.run(n_trials)
    tpe = TimedSearch(tpe_study, problem)
    tpe.run(n_trials)

    # GPSampler would take minutes to get this far, so it goes on from TPE's trials. Its first
    # trial of its own imports torch, and is not timed.
    gp_study = peers.optuna_study("gp", FIRST_SEED)
    gp_study.add_trials(tpe_study.trials[:-1])
    gp = TimedSearch(gp_study, problem)
    gp.run(1)

    searches = {"`auto`": ours, "TPE, median pruner": tpe, "`GPSampler`, median pruner": gp}
    seconds = dict.fromkeys(searches, 0.0)
    for _ in range(n_timed):  # in turn, so that other load on the machine slows all alike
        for title, search in searches.items():
            seconds[title] += search.run(1) / n_timed
    return seconds


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=200, help="before those that are timed")
    parser.add_argument("--timed", type=int, default=30, help="how many trials are timed")
    arguments = parser.parse_args(words)
    with mapper(1):
        problem = problems.of_task(TASKS[TASK])
        seconds = seconds_per_trial(problem, arguments.trials, arguments.timed)

    print(markdown_header(["Search", "Its own time a trial", "`auto` takes"]))
    for title, each in seconds.items():
        ratio = seconds["`auto`"] / each
        print(markdown_row([title, f"{each * 1000:.3g} ms", f"{ratio:.2g}× that"]))


if __name__ == "__main__":
    main()
