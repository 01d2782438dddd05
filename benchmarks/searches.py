"""One search of one problem: ours through a launch, and the peers in plain Optuna."""

import io
import math
import random
import warnings
from contextlib import closing, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import optuna
from optuna import pruners, samplers
from optuna.trial import TrialState

import trialwatch
from benchmarks.problems import Problem
from benchmarks.tables import QUIET
from trialwatch._commands.progress import LineProgress
from trialwatch._config import study_file
from trialwatch._core import keys
from trialwatch._launch.in_process import InProcess
from trialwatch._launch.launch import launch_on
from trialwatch._objectives.prepare import prepare
from trialwatch._storage.database import Database
from trialwatch._storage.leases import Next, Owner
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch._study.changes import CurrentSetup
from trialwatch._study.code.fingerprint import fingerprint
from trialwatch._study.open import open_study
from trialwatch._study.results import Results


class Result(NamedTuple):
    value: float
    trainings: float  # what it really spent


def ours(problem: Problem, seed: int, folder: Path, workers: int = 1, **settings: Any) -> Result:
    """Its value is that of its best complete trial."""
    study = {"name": "search", "objective": problem.train, "metric": "val/loss", "direction": "min"}
    study = study_file.load(
        study | {"space": problem.space, "seed": seed, "output": folder} | settings
    )
    if workers > 1:
        with mock.patch("trialwatch._storage.worker_storage.COMMIT_INTERVAL", -1):
            _in_turn(problem, study, workers)
    else:
        with redirect_stderr(io.StringIO()):
            error = launch_on(InProcess, study, LineProgress(study)).error
        assert error is None, error
    with closing((results := Results(study)).database):
        best = next((trial.values[0] for trial in results.ranked()), math.inf)
        return Result(best, sum(trial.epochs for trial in results.trials) / problem.epochs)


def _in_turn(problem: Problem, study: study_file.StudyFile, workers: int) -> None:
    """Real schedulers on one database, each of which trains an epoch when its turn comes."""
    with closing(Database(study.location)) as database:
        setup = CurrentSetup(study, prepare(study).definition, fingerprint(study))
        plan, _ = open_study(setup, database)
    launch = Owner.of_new_launch(60)

    def work() -> Any:
        storage = WorkerStorage(Database(study.location), plan.study_id, launch.another_worker())
        scheduler = plan.scheduler(plan, prepare(study).strategy, storage)
        while (held := storage.claim(scheduler.next)) is not Next.DONE:
            if held is Next.WAIT:
                yield True
                continue
            trial, params, seed, _ = scheduler.start(held)
            held.set_system_attr(keys.LAST_STEP, problem.epochs - 1)
            for epoch, loss in zip(
                range(problem.epochs), problem.curve(params, seed), strict=False
            ):
                held.commit(now=True)
                yield True
                held.set_user_attr("epochs", epoch + 1)
                trial.report(loss, epoch)
                if math.isnan(loss) or (
                    epoch + 1 < problem.epochs and scheduler.judge(trial, [loss]).prunes
                ):
                    held.end(TrialState.PRUNED, None)
                    break
            else:
                held.end(TrialState.COMPLETE, [min(held.trial.intermediate_values.values())])
        storage.close()

    working = [work() for _ in range(workers)]
    while working := [worker for worker in working if next(worker, False)]:
        pass


def peer(problem: Problem, seed: int, method: str, trainings: int) -> dict[str, Result]:
    """The lowest value in any epoch, which flatters it: by trainings spent, and after 40 trials."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    sampler = (samplers.GPSampler if method == "gp" else samplers.TPESampler)(seed=seed)
    asha = pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(sampler=sampler, pruner=asha if method == "asha" else None)
    objective = trialwatch.watch(
        problem.train, metric="val/loss", space=problem.space, observers=[QUIET]
    )
    curves: list[list[float]] = []
    with mock.patch("os.urandom", random.Random(seed).randbytes):  # `watch` draws each run's seed
        while sum(map(len, curves)) < trainings * problem.epochs or (
            method == "tpe" and len(curves) < 40
        ):
            study.optimize(objective, n_trials=1)
            curves.append(list(study.get_trials(deepcopy=False)[-1].intermediate_values.values()))
    lowest, forty = np.fmin.accumulate(np.concatenate(curves)), sum(map(len, curves[:40]))
    found = {str(n): Result(lowest[n * problem.epochs - 1], n) for n in range(5, trainings + 1, 5)}
    if method == "tpe":
        found["40 trials"] = Result(lowest[forty - 1], forty / problem.epochs)
    return found
