import shutil

import pytest

from tests.support import Project

RANGE = {"low": 0.0, "high": 1.0}
CODE = """
def train(run, x, y, z=0.5, scale=1):
    for epoch in run.epochs(6):
        run.log("val", loss=scale * (abs(x - 0.1) + abs(y - 0.9) + 0.1 / (epoch + 1)))
"""


@pytest.fixture(scope="module")
def earlier_folder(tmp_path_factory):
    """On another scale and in the other direction, with a parameter that is then dropped."""
    project = Project(tmp_path_factory.mktemp("earlier"))
    space = dict.fromkeys("xyz", RANGE) | {"scale": -100}
    project.write(
        CODE, space=space, direction="maximize", name="old", trials=30, pruner="auto"
    ).run()
    (project.folder / "study.yaml").rename(project.folder / "old.yaml")
    return project.folder


@pytest.fixture
def earlier(project, earlier_folder):
    shutil.copytree(earlier_folder, project.folder, dirs_exist_ok=True)
    return project


@pytest.mark.parametrize("source", ["runs/old", "old.yaml", "runs/old/study.db"])
@pytest.mark.parametrize("sampler", ["auto", "random"])
@pytest.mark.lengthy
def test_the_best_point_is_tried_first_and_nothing_is_copied(earlier, source, sampler):
    file = earlier.folder / "runs/old/study.db"
    before, space = file.read_bytes(), {"x": RANGE, "y": {"low": 0.0, "high": 0.6}}
    earlier.write(CODE, space=space, warm_start=[source], sampler=sampler, pruner="auto").run()
    first = earlier.trials()[0]
    assert first.params == pytest.approx({"x": 0.1, "y": 0.6}, abs=0.07)
    assert first.state.name == "COMPLETE" and len(earlier.trials()) == 3
    assert file.read_bytes() == before


def test_the_sampler_learns_from_the_rest(project):
    """The warm points lie in the first bowl. Only the earlier study's others show the second."""
    code = """
    import math
    def train(run, x, y, floor):
        first = math.dist((x, y), (0.2, 0.8)) + floor
        second = math.dist((x, y), (0.8, 0.25)) + 0.1
        run.log("val", loss=min(first, second))
    """
    space = dict.fromkeys("xy", RANGE)
    project.write(code, space=space | {"floor": 0.0}, name="old", trials=60, sampler="random").run()
    project.write(code, space=space | {"floor": 0.2}, warm_start="runs/old", trials=7).run()
    values = [trial.value for trial in project.trials()]
    assert min(values[:2]) > 0.2 > min(values)


@pytest.mark.lengthy
def test_a_study_that_misleads_is_overcome(earlier):
    turned = CODE.replace("x - 0.1", "x - 0.8").replace("y - 0.9", "y - 0.2")
    settings = {"space": dict.fromkeys("xy", RANGE), "pruner": "auto", "trials": 30}
    earlier.write(turned, warm_start="runs/old", **settings).run()
    assert earlier.study().best_value < 0.1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"warm_start": "runs/none"}, "there is no study"),
        ({"warm_start": "train.py"}, "not a database"),
        ({"warm_start": "runs/old", "name": "old"}, "that is this study"),
        ({"warm_start": "runs/old", "space": {"other": RANGE}}, "none of this study's"),
    ],
)
@pytest.mark.lengthy
def test_what_cannot_be_learnt_from_is_refused(earlier, settings, cause):
    earlier.write("def train(run): pass", direction="maximize", **settings)
    for command in ("check", "run"):
        assert cause in earlier.run(command, "study.yaml", status=2).stderr
    assert not (earlier.folder / "runs/study").exists()


def test_a_database_of_several_studies_is_refused_with_advice_that_fits(earlier):
    earlier.run("old.yaml", "name=other", "output=runs/old", "trials=1")
    assert "old, other. Choose with name=…." in earlier.run("best", "runs/old", status=2).stderr
    earlier.write(CODE, space=dict.fromkeys("xy", RANGE), warm_start="runs/old")
    assert "old, other. Name the study file of one." in earlier.run(status=2).stderr


@pytest.mark.parametrize("warm_start", [[], ["runs/old"]], ids=["cold", "warm"])
@pytest.mark.lengthy
def test_a_launch_that_only_failed_uses_up_no_starting_point(earlier, warm_start):
    settings = {"space": dict.fromkeys("xy", RANGE), "warm_start": warm_start, "trials": 4}
    earlier.write(CODE.replace("run.log", "run.lgo"), **settings).run(status=1)
    n_failed = len(earlier.trials())
    earlier.write(CODE, **settings).run("study.yaml", "trials=1")
    earlier.run()
    failed, mended = earlier.trials()[:n_failed], earlier.trials()[n_failed:]
    assert {trial.state.name for trial in failed} == {"FAIL"} and len(mended) == 4
    if warm_start:
        assert [trial.params for trial in mended[:2]] == [trial.params for trial in failed[:2]]
        assert mended[0].params == pytest.approx({"x": 0.1, "y": 0.9}, abs=0.07)
    else:
        assert mended[0].params == pytest.approx({"x": 0.5, "y": 0.5}, abs=0.05)
        thirds = sorted(int((trial.params["x"] - 0.25) * 6) for trial in mended[1:])
        assert thirds == [0, 1, 2]
