"""A row of the benchmark's table, such as `auto:7.5`, and the result of one search for it."""

import math
from typing import NamedTuple

from benchmarks.problems import Point, Problem

FIRST_SEED = 1000  # the constants of our search were chosen on other seeds
N_SEEDS = 36
N_TRIALS = 40  # of the limit `trials`


class Row(NamedTuple):
    """A method and its limit. With neither limit, a search goes through the whole grid."""

    method: str
    trainings: float = math.inf  # the budget, in whole trainings' worth of epochs
    trials: float = math.inf

    @classmethod
    def parse(cls, text: str) -> "Row":
        """Read `auto:7.5`, `auto:trials` or `auto:all`."""
        method, _, limit = text.partition(":")
        if limit == "all":
            return cls(method)
        if limit == "trials":
            return cls(method, trials=N_TRIALS)
        try:
            trainings = float(limit)
        except ValueError:
            trainings = math.nan
        if not 0 < trainings < math.inf:
            raise ValueError(
                f"'{text}' needs a limit: a number of trainings as in {method}:10, "
                f"or {method}:trials, or {method}:all"
            )
        return cls(method, trainings)

    def __str__(self) -> str:
        if self.has_budget:
            return f"{self.method}:{self.trainings:g}"
        return f"{self.method}:{'trials' if self.has_limit else 'all'}"

    @property
    def has_budget(self) -> bool:
        return math.isfinite(self.trainings)

    @property
    def has_limit(self) -> bool:
        return self.has_budget or math.isfinite(self.trials)

    def epochs(self, problem: Problem) -> float:
        """The budget in epochs. No trial starts once it is spent, and none is cut off."""
        if not self.has_budget:
            return math.inf
        return max(1, round(self.trainings * problem.epochs))


class Result(NamedTuple):
    """How one search ended."""

    winner: Point | None  # None if no trial gave a value
    seen: float  # the winner's value within the search, which rewards a lucky seed
    true: float  # its median value under new seeds
    trainings: float  # what the search really spent
