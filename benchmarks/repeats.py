"""Measures how often `repeats: 5` picks the true winner, and what it spends.

    python -m benchmarks.repeats [--studies 100] [--searches 40] [--first-seed 1000]

Each task has a pool of random points. Every training of a point is done once and cached: some sets
of five repeats for the studies, and as many others whose mean is the point's true value. A study
takes 20 of the points and one set of repeats, and every method gets those, in the same order.
Ours are real launches, whose function replays the cached curves. As their points are enqueued, the
outlook rule judges each first repeat.

A second table is of searches that choose their own points, and are so judged by the model.

The rule between repeats was tuned with `--first-seed 0`, which also has other pools.
"""

import argparse
import io
import math
import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing, redirect_stderr
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import FloatDistribution
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.arena.tasks import TASKS, linear, log
from benchmarks.arena.training import CACHE, Task, Training
from benchmarks.rows import FIRST_SEED
from benchmarks.summary import markdown_header, markdown_row
from trialwatch import Run
from trialwatch._commands.progress import LineProgress
from trialwatch._config import study_file
from trialwatch._core.seeds import derive_seed
from trialwatch._launch.in_process import InProcess
from trialwatch._launch.launch import launch_on
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results

REPEATS = 5
N_POINTS = 60  # in a task's pool
N_CANDIDATES = 20  # of a study
N_SETS = 12  # of repeats for the studies. The true values come from as many others.

Point = dict[str, float]
Curve = list[float]  # lower is better


class RepeatedTask(NamedTuple):
    space: dict[str, Any]
    train: Callable[[Point, int, int], Curve]  # a point, the seed of a set of repeats, and a repeat

    def curves(self, point: Point, seed: int) -> list[Curve]:
        return [self.train(point, seed, repeat) for repeat in range(REPEATS)]


def train_under_a_seed(task: Task, point: Point, seed: int, repeat: int) -> Curve:
    training = Training(task, point, (seed, repeat))
    return [training.epoch() for _ in range(task.epochs)]


def train_a_fold(point: Point, seed: int, fold: int) -> Curve:
    """A support-vector machine's error on one fold, which is a training of one epoch."""
    inputs, labels = _breast_cancer()
    splitter = StratifiedKFold(REPEATS, shuffle=True, random_state=seed)
    fitted, held_out = list(splitter.split(inputs, labels))[fold]
    scaled = StandardScaler().fit(inputs[fitted]).transform(inputs)
    model = SVC(C=point["c"], gamma=point["gamma"]).fit(scaled[fitted], labels[fitted])
    return [1 - model.score(scaled[held_out], labels[held_out])]


@cache
def _breast_cancer() -> tuple[np.ndarray, np.ndarray]:
    return load_breast_cancer(return_X_y=True)


# The ranges are near the best points, since it is close rivals that make repeats worth their cost.
NOISY_DIGITS = replace(
    TASKS["digits_error"],
    space={
        "lr": log(0.01, 0.3),
        "weight_decay": log(1e-5, 1e-2),
        "dropout": linear(0.0, 0.3),
        "input_noise": linear(0.0, 0.8),
    },
)
REPEATED_TASKS = {
    "5 seeds": RepeatedTask(NOISY_DIGITS.space, partial(train_under_a_seed, NOISY_DIGITS)),
    "5 folds": RepeatedTask({"c": log(0.1, 1e3), "gamma": log(1e-4, 0.1)}, train_a_fold),
}


@dataclass
class Candidates:
    """The points of one study."""

    space: dict[str, Any]
    points: list[Point]
    curves: np.ndarray  # by point, repeat and epoch
    true_values: np.ndarray


class Pool:
    """A task's points, with all their trainings."""

    def __init__(self, name: str, task: RepeatedTask, seed: int) -> None:
        self._space = task.space
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        distributions = {key: FloatDistribution(**form) for key, form in task.space.items()}
        self._points = [study.ask(distributions).params for _ in range(N_POINTS)]

        digest = derive_seed(name, task.space, seed, N_POINTS, N_SETS)
        path = CACHE / f"repeats-{digest:x}.npy"
        if not path.exists():
            seeds = range(seed, seed + 2 * N_SETS)
            curves = [[task.curves(point, each) for point in self._points] for each in seeds]
            CACHE.mkdir(exist_ok=True)
            np.save(path, curves)
        self._curves, fresh = np.split(np.load(path), 2)
        self._true_values = fresh.min(axis=3).mean(axis=(0, 2))

    def candidates(self, seed: int) -> Candidates:
        random = np.random.default_rng(seed)
        chosen = random.permutation(N_POINTS)[:N_CANDIDATES]
        curves = self._curves[seed % N_SETS][chosen][:, random.permutation(REPEATS)]
        points = [self._points[index] for index in chosen]
        return Candidates(self._space, points, curves, self._true_values[chosen])


class Choice(NamedTuple):
    winner: int  # among the candidates
    epochs: int


def launch(candidates: Candidates, **settings: Any) -> Choice:
    """Run a study of the candidates with trialwatch."""

    def replay(run: Run) -> None:
        assert run.trial is not None
        curve = candidates.curves[run.trial.number, run.repeat]
        for epoch in run.epochs(len(curve)):
            run.log("val", error=curve[epoch])

    points = {"enqueue": candidates.points, "trials": len(candidates.points)}
    winner, epochs = _launch(replay, space=candidates.space, seed=0, **points, **settings)
    return Choice(winner.number, epochs)


def search(task: RepeatedTask, seed: int, **settings: Any) -> tuple[float, int]:
    """Run a search of N_CANDIDATES trials. Return its winner's true value, and its epochs."""

    def train(run: Run) -> None:
        curve = task.train(run.params, seed, run.repeat)
        for epoch in run.epochs(len(curve)):
            run.log("val", error=curve[epoch])

    winner, epochs = _launch(train, space=task.space, seed=seed, trials=N_CANDIDATES, **settings)
    fresh = [task.curves(winner.params, derive_seed(seed, "true", n)) for n in range(N_SETS)]
    return float(np.min(fresh, axis=2).mean()), epochs


def _launch(objective: Callable[[Run], None], **settings: Any) -> tuple[StoredTrial, int]:
    """The winner of a study with `repeats`, and the epochs that it has spent."""
    with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
        usual = {"name": "repeats", "output": Path(scratch), "repeats": REPEATS}
        goal = {"objective": objective, "metric": "val/error", "direction": "minimize"}
        study = study_file.load(usual | goal | settings)
        if error := launch_on(InProcess, study, LineProgress(study)).error:
            raise error
        results = Results(study)
        with closing(results.database):
            return results.ranked()[0], results.epoch_totals().spent


def wilcoxon(candidates: Candidates, p_threshold: float) -> Choice:
    """Run plain Optuna, with a report for each repeat, as its pruner's documentation does.

    That returns the mean so far of a trial that it stops. Here such a trial is pruned, so that it
    cannot win on a few easy folds.
    """
    values = candidates.curves.min(axis=2)

    def objective(trial: optuna.Trial) -> float:
        for repeat, value in enumerate(values[trial.number]):
            trial.report(value, repeat)
            if repeat < REPEATS - 1 and trial.should_prune():
                raise optuna.TrialPruned
        return float(values[trial.number].mean())

    with warnings.catch_warnings(action="ignore"):
        study = optuna.create_study(pruner=optuna.pruners.WilcoxonPruner(p_threshold=p_threshold))
        study.optimize(objective, n_trials=len(values))
    n_repeats = sum(len(trial.intermediate_values) for trial in study.trials)
    return Choice(study.best_trial.number, n_repeats * candidates.curves.shape[2])


def launch_sparing_the_first_repeat(candidates: Candidates) -> Choice:
    """Leave only the rule between repeats to stop a trial."""
    return launch(candidates, prune_after=candidates.curves.shape[2])


METHODS: dict[str, Callable[[Candidates], Choice]] = {
    "Every repeat (`pruner: none`)": partial(launch, pruner="none"),
    "The default": launch,
    "`prune_after` one repeat": launch_sparing_the_first_repeat,
    # Its default threshold, and one at which it can stop a trial after two repeats.
    "`WilcoxonPruner(p_threshold=0.1)`": partial(wilcoxon, p_threshold=0.1),
    "`WilcoxonPruner(p_threshold=0.3)`": partial(wilcoxon, p_threshold=0.3),
}


def row_of(studies: list[Candidates], choices: list[Choice], in_full: list[Choice]) -> list[str]:
    """A method's cells. `in_full` is what training every repeat has chosen, and spent."""
    regrets = np.array(
        [
            study.true_values[choice.winner] - study.true_values.min()
            for study, choice in zip(studies, choices, strict=True)
        ]
    )
    winners, epochs = np.transpose(choices)
    winners_in_full, epochs_in_full = np.transpose(in_full)
    return [
        f"{np.mean(regrets == 0):.0%}",
        f"{np.mean(winners == winners_in_full):.0%}",
        _in_points(regrets),
        f"{epochs.sum() / epochs_in_full.sum():.0%}",
    ]


def _in_points(errors: np.ndarray) -> str:
    """The mean of some error rates and its standard error, in percentage points."""
    standard_error = errors.std() / math.sqrt(len(errors))
    return f"{100 * errors.mean():.3f} ± {100 * standard_error:.3f}"


def print_studies(seeds: range) -> None:
    titles = ["Task", "Method", "True winner", "Same winner as every repeat", "Regret", "Epochs"]
    print(markdown_header(titles))
    for name, task in REPEATED_TASKS.items():
        pool = Pool(name, task, seeds.start)
        studies = [pool.candidates(seed) for seed in seeds]
        in_full: list[Choice] = []
        for label, method in METHODS.items():
            choices = [method(study) for study in studies]
            in_full = in_full or choices
            print(markdown_row([name, label, *row_of(studies, choices, in_full)]), flush=True)


def print_searches(seeds: range) -> None:
    print(markdown_header(["Task", "Every repeat", "The default", "Its epochs"]))
    for name, task in REPEATED_TASKS.items():
        in_full = [search(task, seed, pruner="none") for seed in seeds]
        errors_in_full, epochs_in_full = np.transpose(in_full)
        errors, epochs = np.transpose([search(task, seed) for seed in seeds])
        share = f"{epochs.sum() / epochs_in_full.sum():.0%}"
        cells = [name, _in_points(errors_in_full), _in_points(errors), share]
        print(markdown_row(cells), flush=True)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--studies", type=int, default=100)
    parser.add_argument("--searches", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args(words)
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    first = arguments.first_seed
    print_studies(range(first, first + arguments.studies))
    print()
    print_searches(range(first, first + arguments.searches))


if __name__ == "__main__":
    main()
