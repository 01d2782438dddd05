"""Measures the default search beside its peers.

    python -m benchmarks.search arena auto:10 tpe:30
    python -m benchmarks.search arena auto:trials workers:10 warm:5 misled:12 gp:10 asha:30
    python -m benchmarks.search unseen tpe:30 auto:15
    python -m benchmarks.search digits tpe:30 auto:10
    python -m benchmarks.search tables tpe:30 auto:10 --tables FOLDER

Each row is a method and its budget, in whole trainings' worth of epochs; `trials` is `trials: 40`.
Ours are `auto`, `workers` (four of them), `warm` and `misled` (after a good and a bad warm start).
The peers are `tpe` (Optuna's default), `gp` (GPSampler with the median pruner) and `asha`.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import problems, searches, tables
from benchmarks.arena import baseline
from benchmarks.arena.tasks import TASKS, UNSEEN_TASKS

FIRST_SEED = 1000  # the constants were chosen on other seeds
PEERS = ("tpe", "gp", "asha")
N_BOOTSTRAPS = 50

Results = dict[str, dict[str, list[searches.Result]]]  # by row and problem, for each seed


class Job(NamedTuple):
    row: str
    problem: str
    seed: int


def subjects(arguments: argparse.Namespace) -> dict[str, Any]:
    """The group's problems by name: each a task, a table's path, or None for the digits."""
    if arguments.group == "tables":
        return {path.name.partition(".")[0]: path for path in sorted(arguments.tables.glob("*.gz"))}
    return {"arena": TASKS, "unseen": UNSEEN_TASKS, "digits": {"digits": None}}[arguments.group]


def cached_search(arguments: argparse.Namespace, job: Job) -> dict[str, searches.Result]:
    file = arguments.cache / f"{job.row}.{job.problem}.{job.seed}.json"
    if not file.exists():
        with tempfile.TemporaryDirectory() as scratch:
            results = search(job.row, subjects(arguments)[job.problem], job.seed, Path(scratch))
        file.write_text(json.dumps(results))
    return {row: searches.Result(*stored) for row, stored in json.loads(file.read_text()).items()}


def search(row: str, subject: Any, seed: int, scratch: Path) -> dict[str, searches.Result]:
    """One search's results by row. A peer's gives those of smaller budgets too."""
    method, _, limit = row.partition(":")
    if subject is None:
        problem = problems.of_digits()
    elif isinstance(subject, Path):
        problem = problems.of_table(subject)
    else:
        problem = problems.of_task(subject)

    if method in PEERS:
        results = searches.peer(problem, seed, method, int(limit))
        return {f"{method}:{at}": result for at, result in results.items()}

    settings: dict[str, Any] = {"trials": 40}
    if limit != "trials":
        settings = {"budget": f"{int(limit) * problem.epochs} epochs"}
    if method in ("warm", "misled"):
        earlier = problems.like(subject) if method == "warm" else problems.misleading(subject)
        budget = f"{10 * earlier.epochs} epochs"
        searches.ours(earlier, seed + 500, scratch / "earlier", budget=budget)
        settings["warm_start"] = [scratch / "earlier"]
    workers = 4 if method == "workers" else 1
    return {row: searches.ours(problem, seed, scratch / "study", workers, **settings)}


def regrets(
    arguments: argparse.Namespace, results: Results, row: str, seeds: np.ndarray
) -> list[float]:
    """A row's regret on each problem, over these seeds. For the digits, it is the loss itself.

    0 is the best result known. 1 is Optuna's default after 10 trainings, or a table's median row.
    """

    def values(row: str, name: str) -> np.ndarray:
        return np.array([result.value for result in results[row][name]])

    known = baseline.load()
    by_problem = []
    for name, subject in subjects(arguments).items():
        losses = values(row, name)[seeds]
        if arguments.group == "tables":
            by_problem.append(float(np.fmin(tables.load(subject).regret(losses), 2).mean()))
            continue
        if arguments.group == "digits":
            by_problem.append(float(losses.mean()))
            continue
        if arguments.group == "arena":
            floor = known[name]["floor"]
            optunas = known[name]["trainings"]["10"]
        else:
            floor = min(np.nanmin(values(each, name)) for each in results)
            optunas = baseline.typical(values("tpe:10", name))
        by_problem.append((baseline.typical(losses) - floor) / (optunas - floor))
    return by_problem


def run_all(arguments: argparse.Namespace) -> Results:
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    names = list(subjects(arguments))
    jobs = [Job(row, name, seed) for row in arguments.rows for seed in seeds for name in names]
    results: Results = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool,
    ):
        arguments.cache = arguments.cache or Path(scratch)
        arguments.cache.mkdir(exist_ok=True)
        answers = pool.map(partial(cached_search, arguments), jobs)
        for job, by_row in zip(jobs, answers, strict=True):
            for row, result in by_row.items():
                results.setdefault(row, {}).setdefault(job.problem, []).append(result)
    return results


def print_table(arguments: argparse.Namespace, results: Results) -> None:
    """Print a Markdown table. The standard error is by the bootstrap, over seeds."""
    names = list(subjects(arguments))
    print(f"| Search | Trainings spent | Mean ± its error | {' | '.join(names)} |")
    print("|---" * (len(names) + 3) + "|")
    seeds = np.arange(arguments.seeds)
    resamples = np.random.default_rng(0).choice(seeds, (N_BOOTSTRAPS, len(seeds)))
    for row, by_problem in results.items():
        spent = np.mean([result.trainings for each in by_problem.values() for result in each])
        each = regrets(arguments, results, row, seeds)
        error = np.std([np.mean(regrets(arguments, results, row, some)) for some in resamples])
        plus_or_minus = f" ± {error:.2g}" if len(seeds) > 1 else ""
        cells = [row, f"{spent:.1f}", f"{np.mean(each):.3g}{plus_or_minus}"]
        cells += [f"{regret:.3g}" for regret in each]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("group", choices=["arena", "unseen", "tables", "digits"])
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--tables", type=Path, help="a folder of *.csv.gz")
    parser.add_argument("--seeds", type=int, default=36)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--cache", type=Path, help="a folder that keeps searches between runs")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    if arguments.group == "tables" and not arguments.tables:
        parser.error("the group `tables` needs --tables FOLDER")
    if arguments.group == "unseen" and not any(row.startswith("tpe:") for row in arguments.rows):
        parser.error("regret on `unseen` is relative to Optuna's default, so add the row tpe:10")
    os.environ["OMP_NUM_THREADS"] = "1"
    print_table(arguments, run_all(arguments))


if __name__ == "__main__":
    main()
