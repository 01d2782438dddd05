"""Turns the results of many searches into the benchmark's table, in Markdown.

Each ± is a standard error, by the bootstrap over seeds.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from benchmarks.groups import Member
from benchmarks.rows import Result, Row

N_BOOTSTRAPS = 200
TARGET = Row("tpe", trainings=30)  # whose regret the other methods are to reach

RowResults = dict[str, list[Result]]  # by problem, for each seed


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown_header(titles: Sequence[str]) -> str:
    return markdown_row(titles) + "\n" + "|---" * len(titles) + "|"


def trainings_to_reach(target: float, curve: Sequence[tuple[float, float]]) -> float:
    """Where a curve of (trainings, regret) first falls to the target, if it does between points.

    Between two points, regret is taken to fall in a line with the logarithm of the trainings. The
    answer is 0 if the first point is already below the target, and infinite if no point reaches it.
    """
    _, first_regret = curve[0]
    if first_regret < target:
        return 0.0
    for (fewer, before), (more, after) in pairwise(curve):
        if after <= target < before:
            share = (before - target) / (before - after)
            return fewer * (more / fewer) ** share
        if before == target:
            return fewer
    return math.inf


class Summary:
    """The results of a group's rows, which are added one at a time."""

    def __init__(self, members: dict[str, Member], n_seeds: int) -> None:
        self._members = members
        self._results: dict[Row, RowResults] = {}
        self._seeds = np.arange(n_seeds)
        self._resamples = np.random.default_rng(0).choice(n_seeds, (N_BOOTSTRAPS, n_seeds))
        self._has_best_rows = all(member.best is not None for member in members.values())

        # The problems over which each mean is taken.
        self._means: dict[str, list[str]] = {"Regret": list(members)}
        for name, member in members.items():
            if member.part:
                self._means.setdefault(member.part, []).append(name)

    def header(self) -> str:
        titles = ["Search", "Trainings spent", *self._means]
        if self._has_best_rows:
            titles.append("Best row found")
        return markdown_header([*titles, *self._members])

    def add(self, row: Row, results: RowResults) -> str:
        """Keep a row's results, and return its line of the table."""
        self._results[row] = results
        cells = [str(row), f"{self._spent(row):.1f}"]
        for names in self._means.values():
            cells.append(self._with_error(partial(self._regret, row, names)))
        if self._has_best_rows:
            cells.append(f"{self._share_that_found_the_best(row):.0%}")
        cells += [f"{self._regret(row, [name], self._seeds):.3g}" for name in self._members]
        return markdown_row(cells)

    def savings(self) -> list[str]:
        """For each method with several budgets, a sentence on when it reaches TARGET's regret."""
        if TARGET not in self._results:
            return []
        by_method: dict[str, list[Row]] = {}
        for row in sorted(self._results):
            if row.has_budget and row.method != TARGET.method:
                by_method.setdefault(row.method, []).append(row)
        return [
            f"Trainings for {method} to reach the regret of {TARGET}: {self._saving(rows)}."
            for method, rows in by_method.items()
            if len(rows) > 1
        ]

    def _saving(self, rows: list[Row]) -> str:
        names = list(self._members)

        def crossing(trainings: list[float], seeds: np.ndarray) -> float:
            regrets = [self._regret(row, names, seeds) for row in rows]
            target = self._regret(TARGET, names, seeds)
            return trainings_to_reach(target, list(zip(trainings, regrets, strict=True)))

        budgets = [row.trainings for row in rows]

        def in_words(budget: float) -> str:
            if budget == 0:
                return f"under {budgets[0]:g}"
            return f"over {budgets[-1]:g}" if math.isinf(budget) else f"{budget:.1f}"

        budget = crossing(budgets, self._seeds)
        resampled = [crossing(budgets, seeds) for seeds in self._resamples]
        low, high = np.percentile(resampled, [5, 95], method="nearest")
        sentence = f"a budget of {in_words(budget)} (90%: {in_words(low)} to {in_words(high)})"
        if 0 < budget < math.inf:
            spent = crossing([self._spent(row) for row in rows], self._seeds)
            sentence += f", under which it spends {spent:.1f}"
        return sentence

    def _regret(self, row: Row, names: list[str], seeds: np.ndarray) -> float:
        """The mean over these problems of a row's regret under these seeds."""
        regrets = []
        for name in names:
            true_values = np.array([result.true for result in self._results[row][name]])
            regrets.append(self._members[name].regret(true_values[seeds]))
        return float(np.mean(regrets))

    def _with_error(self, statistic: Callable[[np.ndarray], float]) -> str:
        text = f"{statistic(self._seeds):.3g}"
        if len(self._seeds) == 1:
            return text
        error = np.std([statistic(seeds) for seeds in self._resamples])
        return f"{text} ± {error:.2g}"

    def _spent(self, row: Row) -> float:
        by_problem = self._results[row].values()
        return float(np.mean([result.trainings for results in by_problem for result in results]))

    def _share_that_found_the_best(self, row: Row) -> float:
        found = [
            result.true == self._members[name].best
            for name, results in self._results[row].items()
            for result in results
        ]
        return float(np.mean(found))
