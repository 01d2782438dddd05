"""Runs our own search on a problem, through a real launch with a database.

auto      the default search, on one worker
workers   the same on four workers, which train an epoch each in turn
warm      after a warm start from a similar task
misled    after a warm start from that task with every range turned round
"""

import io
import math
import tempfile
from collections.abc import Iterator
from contextlib import closing, redirect_stderr
from pathlib import Path
from typing import Any
from unittest import mock

from optuna.trial import TrialState

from benchmarks import problems
from benchmarks.arena.training import Task
from benchmarks.problems import Point, Problem
from benchmarks.rows import Result, Row
from trialwatch._commands.progress import LineProgress
from trialwatch._config import study_file
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._launch.in_process import InProcess
from trialwatch._launch.launch import launch_on
from trialwatch._objectives.prepare import prepare
from trialwatch._storage.database import Database
from trialwatch._storage.leases import Next, Owner
from trialwatch._storage.records import StoredTrial
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._study.changes import CurrentSetup
from trialwatch._study.code.fingerprint import fingerprint
from trialwatch._study.open import open_study
from trialwatch._study.results import Results
from trialwatch._study.scheduling.scheduler import Scheduler

WARM_SOURCES = {"warm": problems.similar_to, "misled": problems.opposite_of}
METHODS = ("auto", "workers", *WARM_SOURCES)

N_WORKERS = 4
WARM_SOURCE_ROW = Row("auto", trainings=10)  # the search that a warm start learns from
WARM_SOURCE_SEED_OFFSET = 500  # so that the two searches do not begin with the same points
LEASE_SECONDS = 600  # nothing renews the leases of simulated workers


def search(
    problem: Problem, row: Row, seed: int, baseline: Point | None = None, task: Task | None = None
) -> Result:
    """The result of one search. A warm start needs the `task` that the problem is made of."""
    trials = trials_of_a_search(problem, row, seed, baseline, task)
    trainings = sum(trial.epochs for trial in trials) / problem.epochs
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    if not complete:
        return Result(None, math.inf, problem.worst, trainings)
    winner = min(complete, key=lambda trial: trial.values[0])
    true_value = problem.true_value(winner.params, seed)
    return Result(winner.params, winner.values[0], true_value, trainings)


def trials_of_a_search(
    problem: Problem, row: Row, seed: int, baseline: Point | None = None, task: Task | None = None
) -> list[StoredTrial]:
    """Run one search in a temporary folder, and return its trials."""
    with tempfile.TemporaryDirectory() as scratch:
        settings: dict[str, Any] = {"baseline": baseline} if baseline else {}
        if row.method in WARM_SOURCES:
            source = WARM_SOURCES[row.method](task)
            source_seed = seed + WARM_SOURCE_SEED_OFFSET
            _launch(_study(source, WARM_SOURCE_ROW, source_seed, Path(scratch, "earlier")))
            settings["warm_start"] = [Path(scratch, "earlier")]

        study = _study(problem, row, seed, Path(scratch, "study"), **settings)
        if row.method == "workers":
            _simulate_workers(problem, study)
        else:
            _launch(study)
        results = Results(study)
        with closing(results.database):
            return results.trials


def _study(problem: Problem, row: Row, seed: int, folder: Path, **settings: Any) -> StudyFile:
    if row.has_budget:
        settings["budget"] = f"{row.epochs(problem)} epochs"
    elif row.has_limit:
        settings["trials"] = row.trials
    else:
        settings["timeout"] = "100h"  # a study must have some limit, and no search sees this one
    return study_file.load(
        {
            "name": "search",
            "objective": problem.train,
            "metric": "val/loss",
            "direction": "min",
            "space": problem.space,
            "seed": seed,
            "output": folder,
            **settings,
        }
    )


def _launch(study: StudyFile) -> None:
    with redirect_stderr(io.StringIO()):
        error = launch_on(InProcess, study, LineProgress(study)).error
    if error is not None:
        raise RuntimeError(f"The search failed: {error}")


def _simulate_workers(problem: Problem, study: StudyFile) -> None:
    """Run real schedulers on one database. Each trains one epoch when its turn comes."""
    with closing(Database(study.location)) as database:
        setup = CurrentSetup(study, prepare(study).definition, fingerprint(study))
        plan, _ = open_study(setup, database)
    launch = Owner.of_new_launch(LEASE_SECONDS)

    def turns_of_a_worker() -> Iterator[bool]:
        storage = WorkerStorage(Database(study.location), plan.study_id, launch.another_worker())
        scheduler = plan.scheduler(plan, prepare(study).strategy, storage)
        while (claimed := storage.claim(scheduler.next)) not in (Next.DONE, Next.USED_UP):
            if claimed is Next.WAIT:
                yield True
            else:
                yield from _turns_of_a_trial(problem, scheduler, claimed)
        storage.close()

    # An epoch takes no time here, so each must be committed at once for the others to see it.
    with mock.patch("trialwatch._storage.worker_storage.COMMIT_INTERVAL", -1):
        workers = [turns_of_a_worker() for _ in range(N_WORKERS)]
        while workers:
            workers = [worker for worker in workers if next(worker, False)]


def _turns_of_a_trial(problem: Problem, scheduler: Scheduler, held: HeldTrial) -> Iterator[bool]:
    """Train a claimed trial, and let the other workers have their turn before each report."""
    start = scheduler.start(held)
    if problem.is_missing(start.params):
        held.end(TrialState.PRUNED, None)
        return
    if problem.announces_length:
        held.set_system_attr(keys.LAST_STEP, int(problem.epochs) - 1)

    for epoch, value in enumerate(problem.curve(start.params, start.seed)):
        held.commit(now=True)
        yield True
        held.set_user_attr("epochs", epoch + 1)
        start.trial.report(value, epoch)
        has_diverged = not math.isfinite(value)
        may_be_pruned = not problem.is_last(epoch) and not keys.is_baseline(held.trial)
        if has_diverged or (may_be_pruned and scheduler.judge(start.trial, [value]).prunes):
            held.end(TrialState.PRUNED, None)
            return
    held.end(TrialState.COMPLETE, [min(held.trial.intermediate_values.values())])
