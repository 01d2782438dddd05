import numpy as np
import pytest

from tests.support import SIMPLE

TEN = SIMPLE.replace("epochs(3)", "epochs(10)")


def spent(project):
    return sum(trial.user_attrs["epochs"] for trial in project.trials())


@pytest.mark.parametrize("sampler", ["auto", "tpe"])
@pytest.mark.lengthy
def test_a_budget_is_a_total_that_cuts_off_no_trial(project, sampler):
    project.write(TEN, budget="55 epochs", trials=None, pruner="auto", sampler=sampler).run()
    assert 55 <= (first := spent(project)) < 65
    assert set(project.states()) == {"COMPLETE", "PRUNED"}
    assert f"{first} of 55 epochs" in project.run().stderr and spent(project) == first
    project.run("study.yaml", "budget=1,00 epochs", status=2)
    project.run("study.yaml", "budget=90 epochs")
    assert 90 <= spent(project) < 100
    assert "of 90 epochs" in project.run("status", "study.yaml").stdout
    lowest = min(min(trial.intermediate_values.values()) for trial in project.trials())
    assert project.study().best_value == lowest


def test_the_first_limit_that_is_reached_ends_the_search(project):
    project.write(TEN, budget="900 epochs", trials=2).run()
    assert spent(project) == 20
    project.run("study.yaml", "budget=25 epochs", "trials=9")
    assert spent(project) == 30


def test_an_interrupted_trial_is_finished_and_its_epochs_count_once(project):
    code = """
    import os
    from trialwatch._core.errors import Interrupted
    def train(run, x):
        for epoch in run.epochs(10):
            if run.trial.number == 1 and epoch == 8 and not os.path.exists("once"):
                open("once", "w").close()
                raise Interrupted
            run.log("val", loss=x)
    """
    project.write(code, budget="15 epochs", trials=None).run(status=130)
    project.run()
    assert project.states() == {"COMPLETE": 2} and spent(project) == 20


def test_workers_share_it(forked):
    forked.write(TEN, budget="200 epochs", trials=None, workers=3, pruner="auto").launch()
    assert 200 <= spent(forked) < 230 and set(forked.states()) == {"COMPLETE", "PRUNED"}


def test_trials_that_train_nothing_still_end_it(project):
    code = "import optuna\ndef train(run, x): raise optuna.TrialPruned"
    project.write(code, budget="7 epochs", trials=None).run(status=1)
    assert project.states() == {"PRUNED": 7}


@pytest.mark.lengthy
@pytest.mark.slow
def test_a_time_and_cheap_points_while_it_is_scarce(project, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("trialwatch._launch.leased_record.perf_counter", lambda: now[0])
    monkeypatch.setattr("time.passes", lambda s: now.__setitem__(0, now[0] + s), raising=False)
    code = """
    import time
    def train(run, x, y, size):
        for epoch in run.epochs(10):
            time.passes(size)
            run.log("val", loss=(x - 0.3) ** 2 + (y - 0.6) ** 2 + 1 / (epoch + 1))
            run.log("val", loss=run.seed % 100 / 1e4)
    """
    space = {name: {"low": 0.0, "high": 1.0} for name in "xy"}
    space["size"] = {"low": 5.0, "high": 100.0, "log": True}
    project.write(code, space=space, budget="1h", trials=None, pruner="auto").run()
    assert 3600 <= now[0] < 4600
    project.run("study.yaml", "budget=150 epochs", "name=epochs", "output=runs/study")
    sizes = ([t.params["size"] for t in project.trials(name)[6:]] for name in ("study", "epochs"))
    by_time, by_epochs = (np.exp(np.log(each).mean()) for each in sizes)
    assert by_time < by_epochs * 2 / 3


@pytest.mark.parametrize("written", [600, "600", "0 epochs", "6 trials", "-1h"])
def test_a_budget_needs_a_unit(project, written):
    assert "budget: " in project.write(budget=written).run(status=2).stderr


def test_status_shows_a_budget_that_infeasible_trials_have_spent(project):
    code = SIMPLE.replace("    for epoch", "    run.log(size=9)\n    for epoch")
    limits = {"budget": "5 epochs", "trials": None, "constraints": {"size": {"max": 1}}}
    project.write(code, **limits).run(status=1)
    assert project.states() == {"PRUNED": 5}
    assert "Budget: 5 of 5 epochs" in project.run("status", "runs/study").stdout
