"""What a search is judged on: the arena's trainings, tables of curves, and the digits example."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import trialwatch
from benchmarks import tables
from benchmarks.arena.training import Task, Training
from trialwatch._config import study_file


@dataclass(frozen=True)
class Problem:
    space: dict[str, Any]
    epochs: int
    curve: Callable[[dict[str, Any], int], Iterator[float]] | None  # from parameters and a seed

    def train(self, run: trialwatch.Run) -> None:
        if self.curve is None:
            from examples import digits

            return digits.train(run, **run.params)
        losses = self.curve(run.params, run.seed)
        for _ in run.epochs(self.epochs):
            run.log("val", loss=next(losses))


def of_task(task: Task) -> Problem:
    def curve(params: dict[str, Any], seed: int) -> Iterator[float]:
        training = Training(task, params, seed)
        return (training.epoch() for _ in itertools.count())

    return Problem(task.space, task.epochs, curve)


def of_table(path: Path) -> Problem:
    table = tables.load(path)
    return Problem(
        table.space,
        table.curves.shape[1],
        lambda params, _: iter(table.curves[table.nearest(params)].tolist()),
    )


def of_digits() -> Problem:
    return Problem(study_file.load("studies/digits.yaml").settings.space, 20, None)


def like(task: Task) -> Problem:
    """A shorter training on fewer samples an epoch, with its values on another scale."""
    smaller = of_task(
        replace(task, epochs=task.epochs * 2 // 3, fixed=task.fixed | {"samples": 384})
    )
    return replace(smaller, curve=lambda *given: (10 * loss + 3 for loss in smaller.curve(*given)))


def misleading(task: Task) -> Problem:
    """The like task with each range and each list of choices turned round."""

    def turned(form: Any, value: Any) -> Any:
        if isinstance(form, list):
            return form[-1 - form.index(value)]
        low, high = form["low"], form["high"]
        value = low * high / value if form.get("log") else low + high - value
        return math.floor(value + 0.5) if isinstance(low, int) else value

    def curve(params: dict[str, Any], seed: int) -> Iterator[float]:
        return plain.curve({n: turned(task.space[n], v) for n, v in params.items()}, seed)

    return replace(plain := like(task), curve=curve)
