import importlib
import json

import pytest

import trialwatch
from trialwatch import observers, pruning
from trialwatch._config import study_file
from trialwatch._core import keys, serialization
from trialwatch._core.serialization import as_stored, normalize_stored

PUBLIC = [
    f"{module.__name__}.{name}"
    for module in (trialwatch, observers, pruning)
    for name in module.__all__
    if name not in ("observers", "Metric")  # a module, and another name for Observer
]


@pytest.mark.parametrize("path", PUBLIC)
def test_our_own_objects_are_stored_by_their_public_names(path):
    module, _, name = path.rpartition(".")
    assert as_stored(getattr(importlib.import_module(module), name)) == path


def test_so_are_their_methods_and_instances():
    assert as_stored(trialwatch.Run.log) == "trialwatch.Run.log"
    assert as_stored(pruning.OutlookPruner()) == "<trialwatch.pruning.OutlookPruner object>"


@pytest.mark.parametrize(
    ("stored", "today"),
    [
        ("trialwatch._evaluation.steps.classification", "trialwatch.classification"),
        ("trialwatch._objectives.watch.watch", "trialwatch.watch"),
        ("trialwatch.observers._tensorboard.TensorBoard", "trialwatch.observers.TensorBoard"),
        ("trialwatch.pruning._forecast.pair.ForecastPruner", "trialwatch.pruning.ForecastPruner"),
        (
            "<trialwatch._run.built_in.best.Best object at 0x7f01>",
            "<trialwatch.observers.Best object>",
        ),
        ("trialwatch._objectives.watch.Other", "trialwatch._objectives.watch.Other"),
        ("mine.trialwatch._run.Best", "mine.trialwatch._run.Best"),
        ("my_trialwatch._run.Best", "my_trialwatch._run.Best"),
    ],
)
def test_the_paths_that_earlier_releases_stored(stored, today):
    assert normalize_stored({"value": [stored]}) == {"value": [today]}


def test_reruns_with_an_earlier_path_are_of_the_same_kind():
    earlier = {"constants": {"step": "trialwatch._evaluation.steps.regression"}}
    today = {"constants": {"step": as_stored(trialwatch.regression)}}
    assert keys.kind_of_rerun(earlier) == keys.kind_of_rerun(today)


STUDY = """
import trialwatch

def train(run, step, fixed):
    assert step in (trialwatch.classification, trialwatch.regression), step
    run.log("val", loss=1)
"""


def test_a_study_is_unchanged_after_our_modules_have_moved(project, monkeypatch):
    read_space = study_file.read_space
    steps = [trialwatch.classification, trialwatch.regression]
    space = {"step": steps, "fixed": trialwatch.regression}  # objects, as given from Python
    monkeypatch.setattr(study_file, "read_space", lambda _, document: read_space(space, document))
    project.write(STUDY, trials=1)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(serialization, "with_public_names", str)
        for step in steps:
            earlier_release.setattr(step, "__module__", "trialwatch._evaluation.steps")
        project.run()
    assert "_evaluation" in project.trials()[0].params["step"]

    project.run("rerun", "study.yaml", "-n", 1, "--seeds", 1)
    assert [trial.state.name for trial in project.trials("study.rerun")] == ["COMPLETE"]
    project.run("study.yaml", "trials=2")
    assert project.states() == {"COMPLETE": 2}
    assert {json.loads(trial.params["step"]) for trial in project.trials()} == {
        "trialwatch.classification",
        "trialwatch.regression",
    }
