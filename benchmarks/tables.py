"""Tables of recorded learning curves, in which a point trains as its nearest row does.

A table is a `*.csv.gz` file with a row for each training: its hyperparameters, and then its value
at each report in the columns `e0`, `e1`, and so on. An empty cell means that it has diverged.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.problems import Point, Problem, Seed, Space

REPORT_COLUMNS = r"^e\d+$"


@dataclass(frozen=True)
class Table:
    """Each hyperparameter keeps its name, and is searched by its rank among the rows."""

    names: list[str]
    ranks: np.ndarray  # by row and hyperparameter, in (0, 1]
    curves: np.ndarray  # by row and report

    @property
    def space(self) -> Space:
        return {name: {"low": 0.0, "high": 1.0} for name in self.names}

    @cached_property
    def values(self) -> np.ndarray:
        """The lowest value of each row that has one."""
        lowest = np.where(np.isfinite(self.curves), self.curves, np.inf).min(axis=1)
        return lowest[np.isfinite(lowest)]

    def nearest_row(self, point: Point) -> int:
        coordinates = [point[name] for name in self.names]
        squared_distances = np.square(self.ranks - coordinates).sum(axis=1)
        return int(squared_distances.argmin())

    def as_problem(self) -> Problem:
        def curve(point: Point, seed: Seed) -> Iterator[float]:
            return iter(self.curves[self.nearest_row(point)].tolist())

        return Problem(
            space=self.space,
            curve=curve,
            epochs=self.curves.shape[1],
            worst=float(self.values.max()),
            is_recorded=True,
        )


@cache
def load(path: Path) -> Table:
    frame = pd.read_csv(path)
    reports = frame.filter(regex=REPORT_COLUMNS)
    hyperparameters = frame.drop(columns=reports.columns)
    ranks = hyperparameters.rank(pct=True)
    return Table(list(hyperparameters.columns), ranks.to_numpy(), reports.to_numpy())


def regret(values: np.ndarray | float, row_values: np.ndarray) -> np.ndarray:
    """The regret of each value: 0 at a table's best row, and 1 at its median row."""
    best = row_values.min()
    return (values - best) / (np.median(row_values) - best)
