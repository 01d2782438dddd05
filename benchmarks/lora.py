"""Recorded LoRA fine-tunings: a grid of learning rates, batch sizes and ranks.

A table is a `*.csv` file with a row for each fine-tuning: its hyperparameters, and then its value
at each checkpoint in the columns `e0`, `e1`, and so on. A row ends where that run was stopped
early, so lengths differ, and a search is not told them. One training is the table's mean length.

A few points of a grid have no row. Such a point trains for no epoch, and cannot win.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import pandas as pd

from benchmarks.problems import Point, Problem, Seed
from benchmarks.tables import REPORT_COLUMNS


def load(path: Path) -> Problem:
    frame = pd.read_csv(path)
    reports = frame.filter(regex=REPORT_COLUMNS)
    hyperparameters = frame.drop(columns=reports.columns)
    grid = tuple(hyperparameters.to_dict("records"))
    curves = [row.dropna().tolist() for _, row in reports.iterrows()]

    def curve(point: Point, seed: Seed) -> Iterator[float]:
        return iter(curves[grid.index(dict(point))])

    return Problem(
        space={name: sorted(set(column)) for name, column in hyperparameters.items()},
        curve=curve,
        epochs=mean(map(len, curves)),
        worst=max(map(min, curves)),
        announces_length=False,
        is_recorded=True,
        grid=grid,
    )
