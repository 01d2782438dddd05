"""What a search is judged on: the arena's trainings, more of their kind, tables, and digits."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import trialwatch
from benchmarks import tables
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


def checkers() -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(1).uniform(0, 3, (20000, 2))
    return x, np.floor(x).sum(1).astype(int) % 2


def waves() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(2)
    x = random.normal(size=(20000, 6))
    return x, np.sin(2 * x[:, 0]) * x[:, 1] + np.abs(x[:, 2]) + random.normal(0, 0.1, 20000)


def few_samples() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(3)
    x = random.normal(size=(1100, 28))
    return x, x[:, :4] @ [1, -1, 0.5, 2] + x[:, 4] * x[:, 5] + random.normal(0, 0.5, 1100)


def shells() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_gaussian_quantiles

    return make_gaussian_quantiles(n_samples=20000, n_features=8, n_classes=5, random_state=4)


def parity() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(5)
    bits = random.integers(2, size=(20000, 10))
    return bits + random.normal(0, 0.2, bits.shape), bits[:, :3].sum(1) % 2


@cache
def unseen_tasks() -> dict[str, Any]:
    """No constant of the search was chosen on these."""
    from arena import Task, line, log

    momentum, batches = {"one_minus_momentum": log(0.01, 1.0)}, [8, 16, 32, 64, 128]
    adam = {"lr": log(1e-5, 1.0), "weight_decay": log(1e-5, 1.0)}
    return {
        "checkers": Task(
            checkers,
            adam | momentum | {"init": log(0.2, 8.0), "width": line(4, 32)},
            40,
            {"schedule": "steps"},
        ),
        "waves": Task(
            waves,
            {
                "lr": log(1e-3, 1.0),
                "batch": batches,
                "clip": log(0.1, 100.0),
                "warmup": line(0.0, 0.5),
            }
            | momentum,
            25,
            {"adam": 0, "schedule": "linear"},
        ),
        "few_samples": Task(
            few_samples,
            adam
            | {
                "dropout": line(0.0, 0.7),
                "input_noise": log(0.01, 1.0),
                "init": log(0.05, 3.0),
                "width": log(4, 32),
            },
            20,
        ),
        "shells": Task(
            shells,
            adam
            | {
                "batch": log(8, 128),
                "smoothing": line(0.0, 0.4),
                "optimizer": ["sgd", "adam"],
                "schedule": ["constant", "cosine", "steps"],
            },
            15,
            metric="error",
        ),
        "parity": Task(
            parity,
            adam
            | momentum
            | {
                "init": log(0.05, 5.0),
                "batch": log(16, 128),
                "dropout": line(0.0, 0.4),
                "one_minus_beta2": log(1e-4, 0.5),
            },
            20,
            {"schedule": "cosine"},
        ),
    }


def of_task(task: Any) -> Problem:
    from arena import Training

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


def like(task: Any) -> Problem:
    """A shorter training on fewer samples an epoch, with its values on another scale."""
    smaller = of_task(
        replace(task, epochs=task.epochs * 2 // 3, fixed=task.fixed | {"samples": 384})
    )
    return replace(smaller, curve=lambda *given: (10 * loss + 3 for loss in smaller.curve(*given)))


def misleading(task: Any) -> Problem:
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
