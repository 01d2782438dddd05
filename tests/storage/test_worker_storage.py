import time
from dataclasses import replace

import pytest
from optuna.study import StudyDirection
from optuna.trial import TrialState

from tests.support import plain_storage, wait_for
from trialwatch._config.space import Space
from trialwatch._core.errors import LeaseLost
from trialwatch._core.optuna_private import trial_id
from trialwatch._core.ranking import Ranking
from trialwatch._storage import worker_storage
from trialwatch._storage.database import Database, ensure_schema
from trialwatch._storage.leases import Next, Owner
from trialwatch._storage.storage import Storage
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch._study.scheduling.scheduler import Plan, Strategy
from trialwatch._study.scheduling.search import SearchScheduler


@pytest.fixture
def worker(location):
    ensure_schema(Database(location))
    study_id = Storage(Database(location)).create_new_study([StudyDirection.MINIMIZE], "s")
    made = []

    def make(launch, **owner):
        owner = replace(Owner.of_new_launch(60), launch=launch, **owner)
        made.append(WorkerStorage(Database(location), study_id, owner))
        return made[-1]

    yield make
    for storage in made:
        storage.close()


def claim(storage, total=1):
    plan = Plan(SearchScheduler, 1, "s", 0, total, None, ("value",), Ranking((False,)), 0)
    held = storage.claim(SearchScheduler(plan, Strategy(Space(), None, None, False), storage).next)
    return getattr(held, "trial", held)


def test_the_budget_counts_running_trials_and_not_failed_ones(worker):
    one, other = worker("a"), worker("b")
    first = claim(one)
    assert claim(other) is Next.WAIT
    one.set_trial_state_values(trial_id(first), TrialState.FAIL)
    second = claim(other)
    other.set_trial_state_values(trial_id(second), TrialState.PRUNED)
    assert (second.number, claim(one)) == (1, Next.DONE)


def test_a_worker_given_up_for_dead_can_write_nothing(worker, location):
    old, new = worker("a", machine="elsewhere", seconds=0.2), worker("b")
    with old.database.lock:  # which keeps its heartbeat from running
        trial = claim(old)
        time.sleep(0.3)
        taken = claim(new)
    assert (taken.number, taken.user_attrs) == (0, trial.user_attrs)
    with pytest.raises(LeaseLost):
        old.set_trial_intermediate_value(trial_id(trial), 0, 1.0)
        old.set_trial_state_values(trial_id(trial), TrialState.COMPLETE, [1.0])
    with pytest.raises(LeaseLost):
        old._held.guard()
    stored = plain_storage(location).get_trial(trial_id(trial))
    assert (stored.state, stored.intermediate_values) == (TrialState.RUNNING, {})


@pytest.mark.lengthy
def test_a_live_workers_lease_is_renewed(worker):
    holder = worker("a", machine="elsewhere", seconds=2)
    claim(holder)
    time.sleep(2.5)
    assert claim(worker("b")) is Next.WAIT


def test_a_reused_process_id_does_not_keep_a_trial(worker):
    claim(worker("a", born=-100.0))
    assert claim(worker("b")).number == 0


def test_a_write_arrives_without_a_commit(worker, location):
    storage = worker("a")
    trial = claim(storage)
    storage.set_trial_user_attr(trial_id(trial), "late", 1)
    plain = plain_storage(location)
    assert wait_for(lambda: plain.get_trial(trial_id(trial)).user_attrs.get("late"), 10) == 1


def test_an_epoch_takes_at_most_one_transaction(project, location, monkeypatch):
    code = """
    def train(run, x):
        statements, sql = [], run.trial.storage.database._sql
        run_it = sql.run
        sql.run = lambda text, *values: statements.append(text) or run_it(text, *values)
        for epoch in run.epochs(6):
            print(statements.count("COMMIT"), file=open("commits", "a"))
            statements.clear()
            run.batch("val", 2, loss=1 / (epoch + 1), acc=epoch)
            run.trial.set_user_attr("mine", epoch)
    """
    monkeypatch.setattr(worker_storage, "COMMIT_INTERVAL", -1)  # as if every epoch were long
    monkeypatch.setattr(worker_storage, "MAX_WRITE_DELAY", 99)
    project.write(code, storage=location, pruner="median", trials=1).run()
    assert project.lines("commits")[1:] == ["1"] * 5
