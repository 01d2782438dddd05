"""The benchmark's job as people write it today, on each of the peers' storages."""

import csv
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial

from trialwatch._storage.database import Database, ensure_schema, sqlalchemy_url
from trialwatch._storage.storage import Storage

NAMES = "abcdef"


def per_trial(
    kind: str, trials: int, pruner: str, sampler: str = "random", past: Sequence[FrozenTrial] = ()
) -> float:
    """Seconds a trial. `kind` names a storage, or is a PostgreSQL URL."""

    def objective(trial: optuna.Trial) -> float:
        level = sum(trial.suggest_float(name, 0, 1) for name in NAMES)
        best = float("inf")
        with open(f"{folder}/{trial.number}.csv", "w", newline="") as file:
            writer = csv.writer(file)
            for epoch in range(20):
                loss = level + 1 / (epoch + 1)
                writer.writerow([epoch, loss])
                file.flush()
                if loss < best:
                    best = loss
                    trial.set_user_attr("best", best)
                    trial.set_user_attr("best_epoch", epoch)
                trial.report(loss, epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned
        return best

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        samplers = {"random": optuna.samplers.RandomSampler, "tpe": optuna.samplers.TPESampler}
        pruners = {"median": optuna.pruners.MedianPruner, "none": optuna.pruners.NopPruner}
        study = optuna.create_study(
            storage=_storage(kind, folder),
            sampler=samplers[sampler](seed=0),
            pruner=pruners[pruner](),
        )
        study.add_trials(past)
        study.optimize(objective, n_trials=1)
        started = time.perf_counter()
        study.optimize(objective, n_trials=trials)
        return (time.perf_counter() - started) / trials


def _storage(kind: str, folder: str) -> Any:
    if kind == "rustuna":
        import rustuna
        from rustuna.converter import ToOptunaStorage

        return ToOptunaStorage(rustuna.storages.SQLite3Storage(f"{folder}/study.db"))
    if kind == "journal":
        return optuna.storages.JournalStorage(JournalFileBackend(f"{folder}/journal.log"))
    if kind == "sqlite":
        return f"sqlite:///{folder}/study.db"
    return None if kind == "memory" else sqlalchemy_url(kind).render_as_string(hide_password=False)


def past_trials(count: int) -> list[FrozenTrial]:
    """Complete trials of the job, to start a large study from."""
    dice, kinds = (
        random.Random(0),
        dict.fromkeys(NAMES, optuna.distributions.FloatDistribution(0, 1)),
    )
    trials = []
    for _ in range(count):
        params = {name: dice.random() for name in NAMES}
        curve = {epoch: sum(params.values()) + 1 / (epoch + 1) for epoch in range(20)}
        trials.append(
            optuna.create_trial(
                params=params, distributions=kinds, intermediate_values=curve, value=curve[19]
            )
        )
    return trials


def stored(trials: Sequence[FrozenTrial], file: Path) -> Path:
    database = Database(file)
    ensure_schema(database)
    optuna.create_study(study_name="study", storage=Storage(database)).add_trials(trials)
    database.close()
    return file
