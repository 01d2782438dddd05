"""Measures the default search beside its peers.

    python -m benchmarks.search unseen tpe:30 auto:5 auto:7.5 auto:10 auto:15
    python -m benchmarks.search unseen tpe:30 priorband:10 auto:10 --baseline fair
    python -m benchmarks.search arena auto:trials workers:10 warm:5 misled:12 gp:10 asha:30
    python -m benchmarks.search lora auto:10 auto:all random:10 --seeds 12 --tables FOLDER
    python -m benchmarks.search tables tpe:30 auto:10 --seeds 12 --tables FOLDER
    python -m benchmarks.search digits tpe:30 auto:10

Each row is a method and a limit. The limit is a budget in whole trainings' worth of epochs, or
`trials` for 40 trials, or `all` for a whole grid. No trial starts once a budget is spent, and none
is cut off. A peer's row brings the smaller budgets 5, 10 and 15 with it.

Our methods are `auto`, `workers` (four of them), and `warm` and `misled` (after a good and a bad
warm start). The peers are `tpe` (Optuna's default), `gp`, `asha`, `random` (with no pruning),
`priorband` (from NePS) and `cqr` (Syne Tune's ASHACQR). The last two need the `peers` extra.

A search is scored by its true result: the median value of its winner under five new seeds. On real
trainings, regret is 0 at the best result known, and 1 at Optuna's default after 10 trainings. On a
table, it is 0 at the best row and 1 at the median row. For the digits, it is the loss itself.
"""

import argparse
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks import groups, peers, searches
from benchmarks.problems import BASELINE_DRAWS
from benchmarks.rows import FIRST_SEED, N_SEEDS, Result, Row
from benchmarks.summary import RowResults, Summary
from trialwatch._core.seeds import derive_seed

SMALLER_BUDGETS = (5, 10, 15)  # that a peer's search passes on its way


@dataclass(frozen=True)
class Job:
    """One search, of one problem under one seed. A peer's may give several rows."""

    group: str
    folder: Path | None
    name: str  # of the problem
    rows: tuple[Row, ...]
    seed: int
    baseline: str | None  # its quality
    cache: Path | None

    @property
    def member(self) -> groups.Member:
        return groups.load(self.group, self.folder)[self.name]

    def run(self) -> tuple[dict[Row, Result], float | None]:
        """The result of each row, and the CPU seconds that they took, unless they were cached."""
        # Our own results are never cached, since they change with the code.
        uses_cache = self.cache is not None and self.rows[0].method in peers.PEERS
        if uses_cache and all(self._cache_file(row).exists() for row in self.rows):
            return {row: self._read_cache(row) for row in self.rows}, None

        problem = self.member.problem
        # Many tables have the same points. Under one seed, all would get the same lucky start.
        seed = derive_seed(self.seed, self.name) if problem.is_recorded else self.seed
        started = time.process_time()
        baseline = problem.baseline(self.baseline, seed) if self.baseline else None
        if self.rows[0].method in peers.PEERS:
            results = peers.search(problem, self.rows, seed, baseline)
        else:
            (row,) = self.rows
            results = {row: searches.search(problem, row, seed, baseline, self.member.task)}
        seconds = time.process_time() - started

        if uses_cache:
            for row, result in results.items():
                self._write_cache(row, result)
        return results, seconds

    def _cache_file(self, row: Row) -> Path:
        problem, task = self.member.problem, self.member.task
        # A problem whose definition is edited gets a new folder.
        digest = derive_seed(problem.space, problem.epochs, task and (task.fixed, task.metric))
        start = self.baseline or "none"
        return self.cache / f"{self.name}-{digest:x}" / f"{row}.{start}.{self.seed}.json"

    def _read_cache(self, row: Row) -> Result:
        return Result(**json.loads(self._cache_file(row).read_text()))

    def _write_cache(self, row: Row, result: Result) -> None:
        """Write the file whole or not at all, since another run may be reading the cache."""
        file = self._cache_file(row)
        file.parent.mkdir(parents=True, exist_ok=True)
        scratch = file.with_suffix(f".{os.getpid()}")
        scratch.write_text(json.dumps(result._asdict()))
        scratch.replace(file)


def rows_by_search(rows: list[Row]) -> list[tuple[Row, ...]]:
    """Gather the rows that one search can give: all of a peer's, with its smaller budgets."""
    gathered: dict[str | Row, set[Row]] = {}
    for row in rows:
        if row.method not in peers.PEERS:
            gathered[row] = {row}
            continue
        of_the_peer = gathered.setdefault(row.method, set())
        of_the_peer.add(row)
        if row.has_budget:
            smaller = [budget for budget in SMALLER_BUDGETS if budget < row.trainings]
            of_the_peer.update(Row(row.method, budget) for budget in smaller)
    return [tuple(sorted(each)) for each in gathered.values()]


@contextmanager
def mapper(n_processes: int | None) -> Iterator[Callable]:
    """A function like `map`, whose calls run in this many processes of one thread each."""
    os.environ["OMP_NUM_THREADS"] = "1"  # for the libraries that are loaded later
    if n_processes == 1:
        with threadpool_limits(1):
            yield map
    else:
        with ProcessPoolExecutor(n_processes, get_context("spawn")) as pool:
            yield pool.map


def measure(
    arguments: argparse.Namespace, rows: tuple[Row, ...], map_jobs: Callable
) -> dict[Row, RowResults]:
    """Run one search for each problem and seed. What it cost is printed on standard error."""
    group, folder = arguments.group, arguments.tables
    jobs = [
        Job(group, folder, name, rows, seed, arguments.baseline, arguments.cache)
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        for name in groups.load(group, folder)
    ]
    by_row: dict[Row, RowResults] = {row: {} for row in rows}
    costs = []
    for job, (results, seconds) in zip(jobs, map_jobs(Job.run, jobs), strict=True):
        for row, result in results.items():
            by_row[row].setdefault(job.name, []).append(result)
        if seconds is not None:
            costs.append(seconds)
    if costs:
        print(f"({rows[-1]}: {sum(costs) / len(costs):.2g} s of CPU a search)", file=sys.stderr)
    return by_row


def check_row(row: Row, group: str) -> None:
    """Raise `ValueError` if the row cannot be measured on the group."""
    methods = [*searches.METHODS, *peers.PEERS]
    if row.method not in methods:
        raise ValueError(f"there is no method '{row.method}'. Choose from: {', '.join(methods)}")
    if not row.has_limit and group != "lora":
        raise ValueError(f"{row} would never end: only the group lora has a grid to go through")
    if row.method in searches.WARM_SOURCES and group not in groups.TASK_GROUPS:
        raise ValueError(f"{row} needs the group arena or unseen, to make a similar task from")
    if row.method in peers.MULTI_FIDELITY_MODULES:
        if group == "lora":
            raise ValueError(f"{row} must know a training's length, which lora does not announce")
        if row.has_limit and not row.has_budget:
            raise ValueError(f"{row} has no count of trials. Give it a budget: {row.method}:10")
        if importlib.util.find_spec(peers.MULTI_FIDELITY_MODULES[row.method]) is None:
            raise ValueError(f"{row} needs the `peers` extra: pip install -e '.[peers]'")


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("group", choices=groups.GROUPS)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--tables", type=Path, help="the folder of the group tables or lora")
    parser.add_argument(
        "--baseline",
        choices=BASELINE_DRAWS,
        help="start every row from the best of 1, 5 or 25 random points",
    )
    parser.add_argument("--seeds", type=int, default=N_SEEDS)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the peers' results")
    parser.add_argument("--jobs", type=int, help="how many processes; by default, one to a core")
    arguments = parser.parse_args(words)

    if arguments.seeds < 1 or (arguments.jobs is not None and arguments.jobs < 1):
        parser.error("--seeds and --jobs must be 1 or more")
    pattern = groups.FILE_PATTERNS.get(arguments.group)
    if pattern and not (arguments.tables and any(arguments.tables.glob(pattern))):
        parser.error(f"the group {arguments.group} needs --tables FOLDER, with {pattern} in it")
    try:
        arguments.rows = [Row.parse(text) for text in arguments.rows]
        for row in arguments.rows:
            check_row(row, arguments.group)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def main(words: list[str] | None = None) -> None:
    arguments = parse_arguments(words)
    summary = Summary(groups.load(arguments.group, arguments.tables), arguments.seeds)
    print(summary.header(), flush=True)
    with mapper(arguments.jobs) as map_jobs:
        for rows in rows_by_search(arguments.rows):
            for row, results in measure(arguments, rows, map_jobs).items():
                print(summary.add(row, results), flush=True)
    for sentence in summary.savings():
        print(f"\n{sentence}")


if __name__ == "__main__":
    main()
