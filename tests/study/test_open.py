"""What is noticed between two launches, and under one."""

import os
import shutil
from unittest import mock

import pytest

from tests.support import SIMPLE

LOGGED = """
import optuna, os, shutil
from trialwatch._core.errors import Interrupted
def train(run, x, y=0):
    for epoch in run.epochs(3, state={}):
        run.log("val", loss=x, other=x)
        if run.trial.number == epoch == 1 and not os.path.exists("once"):
            open("once", "w").close()
            HARM
"""


def harmed(project, harm, **settings):
    return project.write(LOGGED.replace("HARM", harm), **settings)


@pytest.mark.parametrize(
    "harm",
    [
        "shutil.rmtree('runs')",
        "os.rename('runs', 'moved')",
        "os.remove('runs/study/study.db')",
        "shutil.rmtree('runs/study/trials')",
        "shutil.rmtree(run.directory)",
        "optuna.delete_study(study_name='study', storage='sqlite:///runs/study/study.db')",
    ],
)
@pytest.mark.lengthy
def test_what_vanishes_under_a_launch_stops_it(project, harm):
    assert "was deleted" in harmed(project, harm).run(status=1).stderr
    project.run()
    assert project.states() == {"COMPLETE": 3}


def test_what_vanishes_between_launches_is_said(project):
    project.write().run()
    project.location.unlink()
    assert "not in the database" in project.run().stderr
    shutil.rmtree(project.location.parent / "trials")
    assert "is missing" in project.run().stderr


def test_an_unfinished_trial_keeps_the_metric(project):
    code = LOGGED.replace("HARM", "raise Interrupted").replace("run.trial.number == ", "")
    project.write(code).run(status=130)
    assert "new name" in project.run("study.yaml", "metric=val/other", status=2).stderr


def test_a_resumed_trial_stores_no_parameter_that_has_left(project):
    space = dict.fromkeys("xy", {"low": 0.0, "high": 1.0})
    harmed(project, "raise Interrupted", space=space).run(status=130)
    folder = project.directory(project.trials()[1])
    (folder / "checkpoint.pt.0a1b.partial").touch()
    harmed(project, "assert not list(run.directory.glob('*.partial'))")
    (project.folder / "once").unlink()
    assert "the search space has changed" in project.run("study.yaml", "changed=same").stderr
    resumed = project.trials()[1]
    assert resumed.state.name == "COMPLETE"
    assert list(resumed.params) == list(resumed.system_attrs["trialwatch:params"]) == ["x"]


def test_a_queued_point_that_failed_is_tried_again(project):
    project.write(SIMPLE.replace("0.3", "typo"), enqueue=[{"x": 0.25}]).run(status=1)
    project.write(enqueue=[{"x": 0.25}]).run()
    project.run("study.yaml", "trials=5")
    assert [t.state.name for t in project.trials() if t.params["x"] == 0.25] == ["FAIL", "COMPLETE"]


def test_check_compares_with_the_stored_study(project, location):
    project.write(storage=location).run()
    assert "new name" in project.run("check", "study.yaml", "direction=max", status=2).stderr


def test_another_disks_want_of_space_fails_only_its_trial(project):
    harmed(project, "raise OSError(28, 'No space left on device', '/dev/shm/a')").run()
    assert project.states() == {"COMPLETE": 3, "FAIL": 1}


def test_a_step_that_the_database_cannot_hold_fails_only_its_trial(project, location):
    code = "def train(trial):\n  trial.report(1, 0 if trial.number else 2**63)\n  return 1"
    project.write(code, storage=location, metric=None, space=None).run()
    assert project.states() == {"COMPLETE": 3, "FAIL": 1}


def test_a_trial_that_stops_three_launches_fails(project):
    project.write(LOGGED.replace("HARM", "os.remove('once'); shutil.rmtree(run.directory)"))
    for _ in range(3):
        project.run(status=1)
    project.run()
    assert project.states() == {"COMPLETE": 3, "FAIL": 1}


def test_a_read_only_study_is_read(project):
    project.write().run()
    before = sorted(os.listdir(project.location.parent))
    with mock.patch("os.access", return_value=False):  # root may write anywhere
        assert "Best trials" in project.run("best", "study.yaml").stdout
        assert "can be written to" in project.run(status=2).stderr
    assert sorted(os.listdir(project.location.parent)) == before
