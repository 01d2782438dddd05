import json

import pytest

from tests.support import Project

CODE = "def train(run, **params):\n  run.log('val', loss=params['x'], acc=1)"
SPACE = {"x": {"low": 0.1, "high": 1.0}, "c": ["b", 1], "fixed": 1}


def test_ranges_move_and_choices_and_parameters_are_added(project, location):
    project.write(CODE, storage=location, space=SPACE, trials=12, enqueue=[{"c": 1}]).run()
    before = [trial.params for trial in project.trials()]
    space = {"x": {"low": 2.0, "high": 3.0}, "c": ["a", True, "b", 1], "fixed": 1, "new": [1, 2]}
    queue = [{"c": 1}, {"c": "a"}]
    project.write(CODE + "\n", storage=location, space=space, trials=18, enqueue=queue).run()
    listed = json.loads(project.run("best", "study.yaml", "-n", "99", "--json").stdout)
    params = [entry["params"] for entry in sorted(listed, key=lambda entry: entry["number"])]
    assert params[:12] == [earlier | {"fixed": 1} for earlier in before]
    assert [str(trial.params["c"]) for trial in project.trials()[:12]] == [
        str(p["c"]) for p in before
    ]
    assert params[12]["c"] == "a"
    assert all(later["x"] >= 2 and "new" in later for later in params[12:])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("edits"))
    project.write(CODE, space=SPACE, enqueue=[{"c": "b"}]).run()
    return project


@pytest.mark.parametrize(
    "change",
    [
        "metric=val/acc",
        "direction=max",
        "space.x.log=true",
        "space.x={low: 1, high: 5}",
        "space.c=[1, 2]",
    ],
)
@pytest.mark.lengthy
def test_a_change_that_makes_trials_incomparable_is_refused(finished, change):
    before = finished.study().user_attrs
    for command in ("check", "run"):
        refused = finished.run(command, "study.yaml", "enqueue=[]", change, status=2)
        assert "name=study-2" in refused.stderr
    assert finished.study().user_attrs == before
