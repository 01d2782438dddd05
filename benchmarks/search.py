"""Measures the default search beside its peers.

    python -m benchmarks.search ARENA arena auto:10 auto:trials workers:10 warm:5 misled:12 gp:10
    python -m benchmarks.search ARENA unseen tpe:30 auto:15
    python -m benchmarks.search ARENA tables tpe:30 auto:10 --tables FOLDER
    python -m benchmarks.search ARENA digits tpe:30 auto:10

After the colon is the budget, in whole trainings' worth of epochs; `trials` is `trials: 40`. The
peers are `tpe` (Optuna's default), `gp` (GPSampler with the median pruner) and `asha`.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import problems, searches, tables

FIRST_SEED = 1000  # the constants were chosen on other seeds
Found = dict[str, dict[str, list[searches.Result]]]  # by row and problem, for each seed


def subjects(arguments: argparse.Namespace) -> dict[str, Any]:
    sys.path.insert(0, str(arguments.arena))
    import arena

    if arguments.group == "tables":
        return {path.name.partition(".")[0]: path for path in sorted(arguments.tables.glob("*.gz"))}
    return {"arena": arena.TASKS, "unseen": problems.unseen_tasks(), "digits": {"digits": None}}[
        arguments.group
    ]


def search(arguments: argparse.Namespace, job: tuple[str, str, int]) -> dict[str, searches.Result]:
    row, name, seed = job
    file = arguments.cache / f"{row}.{name}.{seed}.json"
    if not file.exists():
        with tempfile.TemporaryDirectory() as scratch:
            file.write_text(
                json.dumps(_search(row, subjects(arguments)[name], seed, Path(scratch)))
            )
    return {title: searches.Result(*found) for title, found in json.loads(file.read_text()).items()}


def _search(row: str, subject: Any, seed: int, scratch: Path) -> dict[str, searches.Result]:
    method, _, limit = row.partition(":")
    kind = problems.of_table if isinstance(subject, Path) else problems.of_task
    problem = kind(subject) if subject else problems.of_digits()
    if method in ("tpe", "gp", "asha"):
        found = searches.peer(problem, seed, method, int(limit))
        return {f"{method}:{at}": r for at, r in found.items() if method == "tpe" or at.isdecimal()}
    settings: dict[str, Any] = (
        {"trials": 40} if limit == "trials" else {"budget": f"{int(limit) * problem.epochs} epochs"}
    )
    if method in ("warm", "misled"):
        source = (problems.like if method == "warm" else problems.misleading)(subject)
        searches.own_attrs(
            source, seed + 500, scratch / "earlier", budget=f"{10 * source.epochs} epochs"
        )
        settings["warm_start"] = [scratch / "earlier"]
    workers = 4 if method == "workers" else 1
    return {row: searches.own_attrs(problem, seed, scratch / "study", workers, **settings)}


def regrets(
    arguments: argparse.Namespace, found: Found, row: str, seeds: np.ndarray
) -> dict[str, float]:
    """0 is the floor. 1 is Optuna's default after 10 trainings, or a table's median row."""

    def values(title: str, name: str) -> np.ndarray:
        return np.array([result.value for result in found[title][name]])

    def typical(losses: np.ndarray) -> float:
        return float(np.exp(np.log(losses + 1e-3).mean()) - 1e-3)

    known, each = json.loads((arguments.arena / "baseline.json").read_text()), {}
    for name, subject in subjects(arguments).items():
        losses = values(row, name)[seeds]
        if arguments.group == "tables":
            each[name] = float(np.fmin(tables.load(subject).regret(losses), 2).mean())
        elif arguments.group == "digits":
            each[name] = float(losses.mean())
        else:
            floor = (
                known[name]["floor"]
                if name in known
                else min(np.nanmin(values(r, name)) for r in found)
            )
            unit = (
                known[name]["trainings"]["10"] if name in known else typical(values("tpe:10", name))
            )
            each[name] = (typical(losses) - floor) / (unit - floor)
    return each


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("arena", type=Path)
    parser.add_argument("group", choices=["arena", "unseen", "tables", "digits"])
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--tables", type=Path)
    parser.add_argument("--seeds", type=int, default=36)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--cache", type=Path, help="a folder that keeps searches between runs")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    names, seeds, found = list(subjects(arguments)), np.arange(arguments.seeds), Found()
    jobs = [
        (row, name, arguments.first_seed + int(s))
        for row in arguments.rows
        for s in seeds
        for name in names
    ]
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool,
    ):
        arguments.cache = arguments.cache or Path(scratch)
        arguments.cache.mkdir(exist_ok=True)
        for (_, name, _), results in zip(
            jobs, pool.map(partial(search, arguments), jobs), strict=True
        ):
            for row, result in results.items():
                found.setdefault(row, {}).setdefault(name, []).append(result)
    print(f"| Search | Trainings spent | Mean ± its error | {' | '.join(names)} |")
    print("|---" * (len(names) + 3) + "|")
    draws = np.random.default_rng(0).choice(seeds, (50, len(seeds)))
    for row, results in found.items():
        spent = np.mean([result.trainings for each in results.values() for result in each])
        each = list(regrets(arguments, found, row, seeds).values())
        error = np.std([np.mean(list(regrets(arguments, found, row, d).values())) for d in draws])
        cells = [
            row,
            f"{spent:.1f}",
            f"{np.mean(each):.3g} ± {error:.2g}",
            *(f"{r:.3g}" for r in each),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
