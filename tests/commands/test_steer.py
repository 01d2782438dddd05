import json
import os
import shutil
import signal

import pytest

import trialwatch
from tests.support import wait_for

STEERED = """
import os, sys
from trialwatch._commands.main import main
def train(run, x):
    if x == 9 and not os.path.exists("mended"):
        raise ValueError("broken")
    for epoch in run.epochs(10):
        if (run.trial.number, epoch) == (int(os.environ.get("AT", -1)), 1):
            assert main(os.environ["DO"].split()) == 0
        run.log("val", loss=x)
"""


def steered(project, points, **settings):
    queue, space = [{"x": x} for x in points], {"x": {"low": 0.0, "high": 9.0}}
    return project.write(STEERED, space=space, enqueue=queue, **{"trials": len(points)} | settings)


def test_stop_prunes_at_the_next_report_and_the_search_goes_on(project, monkeypatch):
    monkeypatch.setenv("AT", "1")
    monkeypatch.setenv("DO", "stop runs/study 1")
    steered(project, [3, 1, 2]).run()
    first, stopped, last = project.trials()
    assert (stopped.user_attrs["reason"], stopped.user_attrs["epochs"]) == ("stopped by hand", 2)
    assert [t.state.name for t in (first, stopped, last)] == ["COMPLETE", "PRUNED", "COMPLETE"]


def test_stop_from_another_process_and_of_an_interrupted_trial(forked, location):
    code = "import time\nwhile not time.sleep(0.05): print('val/loss=1')"
    launch = forked.write_script(code, storage=location).start()

    def running():
        found = json.loads(forked.run("status", "study.yaml", "--json").stdout)
        return [trial["number"] for trial in found["running"] if trial["epochs"]]

    wait_for(lambda: list(forked.folder.glob("runs/study/trials/0000-*/history.csv")))
    wait_for(running)
    forked.run("stop", "study.yaml", 0)
    wait_for(lambda: list(forked.folder.glob("runs/study/trials/0001-*/history.csv")))
    wait_for(lambda: running() == [1])
    launch.send_signal(signal.SIGINT)
    forked.finish(launch, 130)
    forked.run("stop", "runs/study", 1, f"storage={location}")
    assert [(t.state.name, t.value) for t in forked.trials()] == [("PRUNED", 1)] * 2


@pytest.mark.parametrize("pruner", ["auto", {"name": "median", "n_startup_trials": 1}])
def test_an_excluded_leader_is_no_bar_at_once(project, monkeypatch, pruner):
    steered(project, [0, 5], pruner=pruner).run("study.yaml", "name=calm", "output=runs/study")
    assert project.trials("calm")[1].state.name == "PRUNED"
    monkeypatch.setenv("AT", "1")
    monkeypatch.setenv("DO", "exclude study.yaml best")
    (project.folder / "train.py").write_text(STEERED.replace("-1)), 1)", "-1)), 0)"))
    project.run()
    assert project.states() == {"COMPLETE": 2}


@pytest.mark.parametrize("sampler", ["auto", "tpe", "gp", "cmaes"])
@pytest.mark.lengthy
def test_the_sampler_does_not_see_an_excluded_trial(project, sampler):
    drawn, space = [], {name: {"low": 0.0, "high": 1.0} for name in "xy"}
    for name, leak in (("a", -50), ("b", 50)):
        code = f"def train(run, x, y): return {leak} if run.trial.number == 6 else x + y"
        words = ("study.yaml", f"name={name}", "output=runs/study")
        project.write(code, metric=None, space=space, sampler=sampler, trials=7).run(*words)
        project.run("exclude", *words, 6)
        project.run(*words, "trials=13")
        drawn.append([trial.params for trial in project.trials(name)])
    assert drawn[0] == drawn[1]


def test_exclude_changes_every_ranking_and_deletes_nothing(project):
    steered(project, [0, 1, 2], keep_best=1).run()
    before = project.trials()
    (weights := project.directory(before[0]) / "best.pt").touch()
    assert "best is now 0001" in project.run("exclude", "runs/study", "best").stdout
    project.run()
    assert weights.exists() and project.trials()[1:] == before[1:]
    assert json.loads(project.run("best", "runs/study", "--json").stdout)[0]["number"] == 1
    assert trialwatch.load(project.folder / "runs/study").best_value == 1
    assert "1 excluded" in project.run("status", "runs/study").stdout
    project.run("exclude", "runs/study", before[0].user_attrs["uid"], "--undo")
    assert trialwatch.load(project.folder / "study.yaml").best_value == 0
    assert project.trials() == before


def test_retry_runs_a_failed_point_once_even_past_the_total(project):
    steered(project, [9, 1], trials=1).run()
    (project.folder / "mended").touch()
    assert "is queued." in project.run("retry", "runs/study").stdout
    assert "already" in project.run("retry", "runs/study", 0).stdout
    project.run()
    assert [(t.params["x"], t.value) for t in project.trials()] == [(9, None), (1, 1), (9, 9)]
    assert "No failed point" in project.run("retry", "runs/study").stdout


@pytest.mark.parametrize(
    "words",
    [
        "stop runs/study 0",
        "stop runs/study",
        "exclude runs/study 0 99",
        "exclude runs/study 0 --undo",
        "retry runs/study 0 0000-00000000",
        "show runs/study first",
        "try study.yaml --trial 99",
        "rerun runs/study",
        "clean runs --yes",
        "best train.py",
        "best nowhere",
        "best runs/study trials=3",
        "compare runs/study",
    ],
)
@pytest.mark.lengthy
def test_a_mistake_gets_one_line_and_changes_nothing(finished, words):
    before = finished.trials(), finished.study().user_attrs
    assert finished.run(*words.split(), status=2).stderr.count("\n") == 1
    assert (finished.trials(), finished.study().user_attrs) == before


def test_an_old_leader_that_prunes_every_new_trial_is_named(project):
    steered(project, [0], pruner="auto").run()
    moved = ("study.yaml", "enqueue=[]", "space.x.low=5.0", "sampler=random", "trials=7")
    for said in (project.run(*moved).stderr, project.run("status", "runs/study").stdout):
        assert said.count("`trialwatch exclude`") == said.count("`warm_start`") == 1


def test_clean(project, tmp_path):
    steered(project, [0, 1, 2, 3], keep_best=1).run()
    kept, beaten, linked, _ = map(project.directory, project.trials())
    (outside := tmp_path / "outside").mkdir()
    (beaten / "checkpoint-5").mkdir()
    gone = [beaten / "last.ckpt", beaten / "checkpoint-5/model.safetensors"]
    stay = [kept / "last.ckpt", outside / "model.pt", beaten / "checkpoint-5/state.json"]
    for path in gone + stay:
        path.write_bytes(b"x" * 1500)
    (beaten / "folder").symlink_to(outside)
    (beaten / "link.pt").symlink_to(stay[1])
    linked.rename(tmp_path / "moved")
    linked.symlink_to(outside)
    assert "would free 3 kB in 2 files" in project.run("clean", "runs/study").stdout
    assert all(path.exists() for path in gone)
    assert "Freed 3 kB" in project.run("clean", "study.yaml", "--yes").stdout
    assert [path for path in gone + stay if path.exists()] == stay
    assert (beaten / "link.pt").exists() and (beaten / "history.csv").exists()


def test_a_copied_project_is_cleaned_and_not_its_original(project, tmp_path_factory):
    steered(project, [0, 1], keep_best=1).run("study.yaml", "storage=other.db")
    for folder in project.folder.glob("runs/study/trials/*"):
        (folder / "model.ckpt").touch()
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("copy") / "project")
    project.run("clean", copy / "other.db", "--yes")
    assert [len(list(folder.rglob("*.ckpt"))) for folder in (project.folder, copy)] == [2, 1]


def test_a_retry_stands_for_a_half_drawn_failure_and_can_be_withdrawn(project):
    code = """
    def train(trial, x):
        assert trial.number
        return trial.suggest_float("y", 0, 1)
    """
    project.write(code, metric=None, trials=1).run()
    project.run("retry", "runs/study")
    project.run()
    assert "No failed point" in project.run("retry", "runs/study").stdout
    project.run("retry", "runs/study", 1)
    project.run("stop", "runs/study", 3)
    project.run()
    assert project.states() == {"FAIL": 1, "COMPLETE": 2, "PRUNED": 1}


def test_clean_frees_the_reruns_too_and_a_search_says_the_same(project):
    code = """
    def train(run, x):
        (run.directory / "model.ckpt").write_bytes(b"x" * 1000)
        return x + run.seed % 100 / 1e4
    """
    project.write(code, metric=None, trials=1, keep_best=1).run()
    project.run("rerun", "study.yaml", "--seeds", 3)
    assert "To free 2 kB in 2 files" in project.run().stdout
    assert "would free 2 kB in 2 files" in project.run("clean", "runs/study").stdout
    assert "1 trial and 1 rerun" in project.run("clean", "study.yaml", "--yes").stdout
    best = json.loads(project.run("best", "study.yaml", "name=study.rerun", "--json").stdout)[0]
    left = project.folder.glob("runs/study/reruns/*/model.ckpt")
    assert [path.parent.name for path in left] == [best["uid"]]


def test_clean_counts_hard_links_once_and_only_if_all_of_them_go(project):
    steered(project, [0, 1], keep_best=1).run()
    kept, beaten = map(project.directory, project.trials())
    for first, second in [(beaten / "a.pt", beaten / "b.pt"), (kept / "c.pt", beaten / "c.pt")]:
        first.write_bytes(b"x" * 2000)
        os.link(first, second)
    assert "would free 2 kB in 3 files" in project.run("clean", "runs/study").stdout
    assert "Freed 2 kB in 3 files" in project.run("clean", "runs/study", "--yes").stdout


def test_exclude_says_how_the_new_best_stands_against_the_baseline(project):
    steered(project, [1, 2], baseline={"x": 5.0}, trials=3).run()
    said = project.run("exclude", "study.yaml", "best").stdout.splitlines()
    assert "baseline" in said[-1] and "Trial 2" in said[-1]
    assert said[-1] in project.run("status", "study.yaml").stdout
    assert project.study().user_attrs["trialwatch:verdict"] == said[-1]


def test_clean_spares_the_baseline_and_a_finalist_that_is_not_among_the_best(project):
    code = """
    def train(run, x):
        (run.directory / "model.ckpt").touch()
        return x + run.seed % 100 / 1e4
    """
    points = {"enqueue": [{"x": x} for x in (0.1, 0.2, 0.3)], "baseline": {"x": 0.9}}
    project.write(code, metric=None, trials=4, keep_best=1, **points).run()
    project.run("rerun", "study.yaml", 3, "baseline", "--seeds", 2)
    project.run("clean", "study.yaml", "--yes")
    left = [t.params["x"] for t in project.trials() if any(project.directory(t).glob("*.ckpt"))]
    assert left == [0.9, 0.1, 0.3]
