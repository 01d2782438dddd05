"""Optuna cannot delete a trial, so people do it by SQL."""

import json
import re

import optuna
import optuna_dashboard
import pytest

import trialwatch
from trialwatch._storage import writes
from trialwatch._storage.database import Database

RETURNS_X = "def train(run, x): return x"


def run_sql(project, *statements):
    database = Database(project.location)
    database.write(lambda sql: [sql.run(statement) for statement in statements])
    database.close()


def delete(project, number, tables=(*writes._TABLES_OF_A_TRIAL, "trials")):
    trial_id = next(trial._trial_id for trial in project.trials() if trial.number == number)
    run_sql(project, *(f"DELETE FROM {table} WHERE trial_id = {trial_id}" for table in tables))


def test_new_trials_get_numbers_of_their_own(project, location):
    project.write(RETURNS_X, metric=None, sampler="random", storage=location, trials=4).run()
    project.run("exclude", "study.yaml", 0)
    delete(project, 0)
    delete(project, 2)
    project.run("retry", "study.yaml", 1)
    project.run("study.yaml", "trials=5")
    assert [trial.number for trial in project.trials()] == [1, 3, 4, 5, 6]

    status = json.loads(project.run("status", "study.yaml", "--json").stdout)
    assert "excluded" not in status and sum(status["counts"].values()) == 5
    assert json.loads(project.run("show", "study.yaml", 3, "--json").stdout)["number"] == 3
    assert len(project.run("export", "study.yaml").stdout.splitlines()) == 1 + 5
    study = trialwatch.load(project.folder / "study.yaml")
    assert study.ask().number == 7
    assert study.tell(7, 0.5).number == 7


@pytest.mark.parametrize(
    "sampler", ["auto", "grid", {"name": "nsga2", "population_size": 2}], ids=str
)
def test_a_sampler_goes_on_past_a_gap(project, sampler):
    space = {"x": {"low": 0, "high": 20}}
    project.write(RETURNS_X, metric=None, space=space, sampler=sampler, trials=4).run()
    delete(project, 1)
    project.run("study.yaml", "trials=8")
    assert project.states() == {"COMPLETE": 8}


def test_a_new_trial_inherits_nothing_from_a_deleted_last_one(project):
    code = """
    def train(run, x):
        if x == 1:
            run.trial.set_user_attr("old", True)
        return x
    """
    for tables in (["trials"], [*writes._TABLES_OF_A_TRIAL, "trials"]):
        project = type(project)(project.folder / str(len(tables)))
        project.write(code, metric=None, sampler="random", enqueue=[{"x": 1}], trials=1).run()
        project.run("exclude", "study.yaml", 0)
        delete(project, 0, tables)
        project.write(code, metric=None, sampler="random", trials=1).run()
        study = project.study()
        (trial,) = study.trials
        assert "old" not in trial.user_attrs
        assert optuna_dashboard.get_note(optuna.Trial(study, trial._trial_id)) == ""
        assert json.loads(project.run("best", "study.yaml", "--json").stdout)[0]["number"] == 0


def test_trials_that_share_a_number_are_refused_with_the_mend(project, location):
    project.write(RETURNS_X, metric=None, sampler="random", storage=location).run()
    delete(project, 1)
    project.study().optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=1)
    for words in (["study.yaml", "trials=4"], ["best", "study.yaml"]):
        error = project.run(*words, status=2).stderr
        assert "Two trials have the number 2" in error
    run_sql(project, *re.findall("UPDATE.*;", error))
    project.run("study.yaml", "trials=4")
    assert [trial.number for trial in project.trials()] == [0, 2, 3, 4]


def test_a_launch_does_not_wait_for_a_trial_that_is_deleted_meanwhile(project):
    code = """
    import sqlite3
    def train(run, x):
        if run.trial.number == 0:
            with sqlite3.connect("runs/study/study.db") as database:
                database.execute("DELETE FROM trials WHERE number = 1")
        return x
    """
    project.write(code, metric=None, sampler="random", enqueue=[{"x": 0}, {"x": 1}])
    assert "Trial 1 was deleted" in project.run(status=1).stderr
    project.run()
    assert project.states() == {"COMPLETE": 3}
