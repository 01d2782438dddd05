"""The groups of problems that the search is measured on, each with its scale of regret.

arena     real trainings, on which the search was developed
unseen    real trainings, on which no constant was chosen
digits    the digits example
tables    recorded curves of big models
lora      recorded LoRA fine-tunings
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import lora, problems, tables
from benchmarks.arena import baseline
from benchmarks.arena.tasks import TASKS, UNSEEN_TASKS
from benchmarks.arena.training import Task
from benchmarks.problems import Problem

TASK_GROUPS = {"arena": TASKS, "unseen": UNSEEN_TASKS}
FILE_PATTERNS = {"tables": "*.csv.gz", "lora": "*.csv"}  # of the groups that are read from a folder
GROUPS = (*TASK_GROUPS, "digits", *FILE_PATTERNS)

# One search's regret on a table counts as at most this, so that it cannot decide a mean.
TABLES_REGRET_CAP = 2
LORA_REGRET_CAP = 3

MISLEADING_SOURCES = ("opda", "baker")  # of the tables whose early epochs rank trials wrongly


@dataclass(frozen=True)
class Member:
    """A problem of a group, and how results on it are scored."""

    problem: Problem
    regret: Callable[[np.ndarray], float]  # from the true results of several seeds
    task: Task | None = None  # that a warm start's source is made from
    part: str | None = None  # of the group, if that part has a mean of its own
    best: float | None = None  # the value of a grid's best row


@cache
def load(group: str, folder: Path | None = None) -> dict[str, Member]:
    """A group's members by name. `folder` holds the files of a recorded group."""
    if group in TASK_GROUPS:
        return {
            name: Member(problems.of_task(task), partial(baseline.regret, name), task)
            for name, task in TASK_GROUPS[group].items()
        }
    if group == "digits":  # which has no scale, and is scored by the loss itself
        return {"digits": Member(problems.of_digits(), lambda values: float(values.mean()))}
    read = _of_table if group == "tables" else _of_lora_table
    paths = sorted(folder.glob(FILE_PATTERNS[group]))
    return {path.name.partition(".")[0]: read(path) for path in paths}


def _of_table(path: Path) -> Member:
    table = tables.load(path)
    regret = partial(_mean_regret, row_values=table.values, cap=TABLES_REGRET_CAP)
    part = "Misleading" if path.name.startswith(MISLEADING_SOURCES) else "Others"
    return Member(table.as_problem(), regret, part=part)


def _of_lora_table(path: Path) -> Member:
    problem = lora.load(path)
    row_values = np.array([problem.value(point, seed=0) for point in problem.grid])
    regret = partial(_mean_regret, row_values=row_values, cap=LORA_REGRET_CAP)
    return Member(problem, regret, best=float(row_values.min()))


def _mean_regret(values: np.ndarray, row_values: np.ndarray, cap: float) -> float:
    return float(np.minimum(tables.regret(values, row_values), cap).mean())
