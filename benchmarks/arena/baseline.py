"""The scale of regret on the arena's tasks, which `baseline.json` fixes.

Regret is 0 at a task's `floor`, the best true result that is known. It is 1 at `optuna`, the true
result of Optuna's default after 10 trainings. `python -m benchmarks.calibrate` measures both.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_name("baseline.json")
OFFSET = 1e-3  # lets an error rate of 0 into a geometric mean


@cache
def load() -> dict[str, dict[str, float]]:
    """Each task's `floor` and `optuna`, by its name."""
    return json.loads(FILE.read_text())


def typical(values: Sequence[float] | np.ndarray) -> float:
    """The geometric mean of the results of several seeds."""
    logarithms = np.log(np.add(values, OFFSET))
    return float(np.exp(logarithms.mean()) - OFFSET)


def regret(task_name: str, values: Sequence[float] | np.ndarray) -> float:
    """The regret of the true results of several seeds."""
    scale = load()[task_name]
    return (typical(values) - scale["floor"]) / (scale["optuna"] - scale["floor"])
