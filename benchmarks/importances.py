"""How often the report's importances are right, on functions whose answer is known.

    python -m benchmarks.importances FOLDER
    python -m benchmarks.importances FOLDER --tuning --seeds 0 1 2

Each search is run once and kept in FOLDER, so a second run only estimates again. An answer is right
if every share is within TOLERANCE of the truth. Where only noise varies, any shares are wrong.
"""

import argparse
import io
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import optuna

import trialwatch
from benchmarks.known_functions import HELD_OUT, TUNING, Function, Point
from trialwatch._commands.progress import LineProgress
from trialwatch._commands.report.importances import importances
from trialwatch._config import study_file
from trialwatch._core.seeds import derive_seed
from trialwatch._launch.in_process import InProcess
from trialwatch._launch.launch import launch_on
from trialwatch._study.locate import locate
from trialwatch._study.results import Results

TOLERANCE = 0.2
GRADES = ("right", "cannot tell", "wrong")

Shares = dict[str, float] | None


class Answer(NamedTuple):
    """What the report says of one objective in one search."""

    function: str
    trials: int
    seed: int
    found: Shares
    truth: Shares

    @property
    def error(self) -> float:
        """The largest error in any parameter's share."""
        if self.truth is None:
            return 1.0
        return max(abs(self.found.get(name, 0) - share) for name, share in self.truth.items())

    @property
    def grade(self) -> str:
        if self.found is None:
            return "cannot tell"
        return "right" if self.error <= TOLERANCE else "wrong"


def search(function: Function, trials: int, seed: int, folder: Path) -> None:
    """Run the default search, or plain Optuna's, and leave `study.db` in the folder."""
    if function.is_plain_optuna:
        _search_with_optuna(function, trials, seed, folder)
        return
    sign = -1 if function.settings.get("direction") == "max" else 1

    def train(run: trialwatch.Run) -> None:
        point = Point(**run.params)
        reports = function.reports(point, run.seed)
        cost = {"cost": function.cost(point)} if function.cost else {}
        for epoch in run.epochs(function.epochs):
            run.log(loss=sign * reports[epoch], **cost)

    usual = {"name": "study", "objective": train, "metric": "loss", "direction": "min"}
    own = {"space": function.space, "trials": trials, "seed": seed, "output": folder}
    study = study_file.load(usual | own | function.settings)
    with redirect_stderr(io.StringIO()):
        launch_on(InProcess, study, LineProgress(study))


def _search_with_optuna(function: Function, trials: int, seed: int, folder: Path) -> None:
    def objective(trial: optuna.Trial) -> float:
        for name, form in function.space.items():
            _suggest(trial, name, form)
        reports = function.reports(Point(**trial.params), derive_seed(seed, trial.number))
        for epoch, loss in enumerate(reports):
            trial.report(loss, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return reports[-1]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=trials)
    folder.mkdir(parents=True, exist_ok=True)
    stored = optuna.create_study(study_name="study", storage=f"sqlite:///{folder}/study.db")
    stored.add_trials(study.trials)


def _suggest(trial: optuna.Trial, name: str, form: Any) -> None:
    if isinstance(form, list):
        trial.suggest_categorical(name, form)
    elif form.get("when", {}).items() <= trial.params.items():
        trial.suggest_float(name, form["low"], form["high"], log=form.get("log", False))


def estimate(folder: Path) -> list[Shares]:
    """What the report says of each objective of the study in a folder."""
    results = Results(locate(folder / "study.db", {}))
    with closing(results.database):
        return importances(results, results.complete_and_pruned)


def sweep(
    functions: Mapping[str, Function], sizes: Sequence[int], seeds: Sequence[int], cache: Path
) -> Iterator[Answer]:
    """The answers for each function, number of trials and seed."""
    for name, function in functions.items():
        truths = function.truth()
        for trials in sizes:
            for seed in seeds:
                folder = cache / re.sub(r"\W+", "-", f"{name} {trials} {seed}")
                if not (folder / "searched").exists():
                    shutil.rmtree(folder, ignore_errors=True)  # a search that was cut short
                    # Under one seed, all functions would get the same first points.
                    search(function, trials, derive_seed(seed, name), folder)
                    (folder / "searched").touch()
                for shares, truth in zip(estimate(folder), truths, strict=True):
                    yield Answer(name, trials, seed, shares, truth)


def print_table(title: str, groups: Mapping[Any, list[Answer]]) -> None:
    print(f"\n{title:28}{'answers':>8}" + "".join(f"{grade:>13}" for grade in GRADES))
    for label, answers in groups.items():
        counts = Counter(answer.grade for answer in answers)
        cells = [f"{counts[grade]} ({counts[grade] / len(answers):.0%})" for grade in GRADES]
        print(f"{label:28}{len(answers):8}" + "".join(f"{cell:>13}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tuning", action="store_true", help="not the held-out functions")
    parser.add_argument("--trials", type=int, nargs="+", default=[10, 20, 40])
    parser.add_argument("--seeds", type=int, nargs="+", default=[30, 31, 32])
    arguments = parser.parse_args()
    functions = TUNING if arguments.tuning else HELD_OUT
    answers = list(sweep(functions, arguments.trials, arguments.seeds, arguments.folder.resolve()))

    by_function, by_size = defaultdict(list), defaultdict(list)
    for answer in answers:
        by_function[answer.function].append(answer)
        by_size[f"{answer.trials} trials" if answer.truth else "only noise"].append(answer)
    print_table("function", by_function)
    print_table("search", by_size)
    for answer in answers:
        if answer.grade == "wrong":
            where = f"{answer.function}, {answer.trials} trials, seed {answer.seed}"
            print(f"Wrong by {answer.error:.2f}: {where}")


if __name__ == "__main__":
    main()
