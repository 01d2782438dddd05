import pickle

import pytest

import trialwatch

CODE = """
def train(run, x):
    for epoch in run.epochs(2 + run.trial.number):
        run.log(loss=x, size=x)
"""


def loaded(project):
    return trialwatch.load(project.folder / "study.yaml")


@pytest.mark.parametrize("metric", ["loss", ["loss", "size"]], ids=str)
def test_the_best_are_neither_excluded_nor_infeasible(project, metric):
    queue = [{"x": x} for x in (0.1, 0.4, 0.6)]
    direction = "min" if metric == "loss" else ["min", "min"]
    limits = {"size": {"min": 0.2}}
    project.write(CODE, metric=metric, direction=direction, enqueue=queue, constraints=limits).run()
    study = pickle.loads(pickle.dumps(loaded(project)))
    assert [trial.number for trial in study.best_trials] == [1]

    project.run("exclude", "study.yaml", 1)
    assert [trial.number for trial in study.best_trials] == [2]
    assert metric != "loss" or study.best_trial.number == 2
    assert len(study.trials) == 3

    project.run("exclude", "study.yaml", 2)
    assert study.best_trials == []


def test_the_frame_gains_no_columns_with_its_trials(project):
    two = {"metric": ["loss", "size"], "direction": ["min", "max"], "sampler": "random"}
    project.write(CODE, trials=2, **two).run()
    few = loaded(project).trials_dataframe()
    project.run("study.yaml", "trials=5")
    study = loaded(project)
    many = study.trials_dataframe()
    assert list(many.columns) == list(few.columns) and len(many) == 5
    assert list(study.trials_dataframe(attrs=("number",)).columns) == ["number"]
    assert any(key.startswith("artifacts:") for key in study.trials[0].system_attrs)
