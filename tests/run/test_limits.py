"""Constraints, from the study file and from Optuna, through every user of the ranking."""

import json

import optuna
import pytest
import torch

import trialwatch

SIZED = """
import torch
def train(run, width):
    model = torch.nn.Linear(1, 1)
    {before}
    for epoch in run.epochs(8, model=model, optimizer=torch.optim.SGD(model.parameters())):
        run.log("val", loss=1 / width + 0.01 / (epoch + 1))
        {inside}
    {after}
def limit(trial):
    return [trial.params["width"] - 40]
"""
OWN = "run.trial.set_constraint('size', width - 40)"
KEY = {"constraints": {"size": {"max": 40}}}
WAYS = {
    "a constant": ({"before": "run.log(size=width)"}, KEY),
    "each epoch": ({"inside": "run.log(size=width)"}, KEY),
    "after the loop": ({"after": "run.log(size=width)"}, KEY),
    "set before": ({"before": OWN}, {}),
    "set after": ({"after": OWN}, {}),
    "a function": ({}, {"sampler": {"name": "tpe", "constraints_func": "train.py:limit"}}),
}


def sized(project, way, widths=(100, 40, 30), **settings):
    lines, own = WAYS[way]
    code = SIZED.format(**dict.fromkeys(["before", "inside", "after"], "") | lines)
    usual = {"space": {"width": {"low": 10, "high": 100}}, "trials": len(widths)}
    return project.write(code, enqueue=[{"width": w} for w in widths], **usual | own | settings)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("pruner", ["auto", {"name": "median", "n_startup_trials": 1}])
@pytest.mark.lengthy
def test_an_infeasible_trial_neither_wins_nor_prunes_nor_keeps_weights(project, way, pruner):
    shown = sized(project, way, pruner=pruner, keep_best=1).run()
    large, winner, _ = project.trials()
    assert winner == project.study().best_trial
    (best, *_) = json.loads(project.run("best", "study.yaml", "--json").stdout)
    assert best["params"] == {"width": 40}
    assert (large.user_attrs["feasible"], winner.user_attrs["feasible"]) == (False, True)
    assert "60" in large.user_attrs["detail"] or "100" in large.user_attrs["detail"]
    assert [p.parent for p in project.folder.rglob("best.pt")] == [project.directory(winner)]
    assert torch.load(project.directory(winner) / "best.pt")["model"]
    assert "(infeasible: " in shown.stderr and "1 infeasible" in shown.stdout
    assert "high edge" not in shown.stdout
    stopped = way in ("a constant", "set before")
    assert large.user_attrs.get("reason") == ("infeasible" if stopped else None)
    assert large.user_attrs.get("epochs", 0) == (0 if stopped else 8)


def test_with_no_feasible_trial_the_nearest_is_named(project):
    sized(project, "each epoch", (90, 50, 70)).run(status=1)
    nearest = project.trials()[1].user_attrs["uid"]
    for words, status in [(["best"], 1), (["best", "--json"], 1), (["status"], 0), (["rerun"], 2)]:
        shown = project.run(*words, "study.yaml", status=status)
        assert f"The nearest is {nearest} (width=50): size is 50" in shown.stdout + shown.stderr
    assert ",false" in project.run("export", "study.yaml").stdout


def test_a_key_is_read_at_the_best_epoch(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(3):
            run.log("val", loss=[2, 1, 3][epoch], recall=[0.95, 0.5, 0.99][epoch])
    """
    project.write(code, trials=1, constraints={"val/recall": {"min": 0.9}}).run(status=1)
    assert project.trials()[0].constraints == {"val/recall": pytest.approx(0.4)}


def test_a_key_that_is_never_logged_stops_the_launch(project):
    error = project.write(constraints={"val/los": {"max": 1}}).run(status=1).stderr
    assert "Did you mean 'val/loss'" in error


def test_the_front_and_reruns_are_feasible(project):
    several = {"metric": ["val/loss", "size"], "direction": ["min", "min"], "pruner": "auto"}
    sized(project, "each epoch", **several).run()
    for words in (["best"], ["rerun", "--seeds", "1"]):
        listed = json.loads(project.run(*words, "study.yaml", "--json").stdout)
        assert [entry["params"]["width"] for entry in listed] == [40, 30]


def test_changed_constraints_are_refused(project):
    sized(project, "each epoch").run()
    assert "new name" in project.run("study.yaml", "constraints.size.max=99", status=2).stderr


@pytest.mark.parametrize("sampler", ["tpe", "gp", "cmaes"])
@pytest.mark.lengthy
def test_samplers_steer_away(project, sampler):
    code = """
    def train(run, x, y):
        for epoch in run.epochs(4):
            run.log("val", loss=(1 - x) + (y - 0.5) ** 2 + 1 / (epoch + 1))
        run.trial.set_constraint("x", x - 0.3)
    """
    space = dict.fromkeys("xy", {"low": 0.0, "high": 1.0})
    trials = 14 if sampler == "gp" else 60
    project.write(code, space=space, sampler=sampler, pruner="auto", trials=trials).run()
    assert "FAIL" not in project.states()
    late = sorted(trial.params["x"] for trial in project.trials()[-trials // 4 :])
    assert late[len(late) // 2] < 0.6


def test_under_watch():
    def train(run, x):
        run.trial.set_constraint("x", x - 0.5)
        for _ in run.epochs(2):
            run.log(loss=-x)

    study = optuna.create_study()
    for x in (0.9, 0.1):
        study.enqueue_trial({"x": x})
    study.optimize(trialwatch.watch(train, metric="loss", space={"x": [0.1, 0.9]}), 2)
    assert [trial.user_attrs["feasible"] for trial in study.trials] == [False, True]


@pytest.mark.parametrize("as_script", [False, True])
@pytest.mark.lengthy
def test_time_per_trial_completes_a_trial_once_it_has_a_value(project, as_script):
    settings = {"time_per_trial": "1ms", "trials": 2, "pruner": {"name": "threshold", "upper": 0}}
    if as_script:
        project.write_script("import time; print('val/loss=1'); time.sleep(60)", **settings)
    else:
        code = """
        import time
        def train(run, x):
            for epoch in run.epochs(1000):
                time.sleep(0.002)
                run.log("val", loss=1 if epoch > 1 else None)
        """
        project.write(code, **settings)
    project.run()
    ends = {(t.value, t.user_attrs["reason"], t.user_attrs["epochs"]) for t in project.trials()}
    assert ends == {(1, "time", 1 if as_script else 3)}
