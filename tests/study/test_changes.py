"""Trials are ranked together only if the same code and constants trained them."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import trialwatch
from tests.support import Project, wait_for
from trialwatch._storage import writes

CODE = """
import os, time
import data
from trialwatch._core.errors import Interrupted

def train(run, x, epochs=2, token=None, log_dir=None, folder=None):
    model = {"trained": 0}
    for epoch in run.epochs(epochs, model=model):
        if epoch == 1 and os.path.exists("interrupt"):
            os.remove("interrupt")
            raise Interrupted
        while os.path.exists("hold"):
            open(f"held-{run.trial.number}", "w").close()
            time.sleep(0.02)
        if os.path.exists("edit"):
            os.replace("edit", "data.py")
        model["trained"] += 1
        run.log("val", loss=data.FLOOR + x + 1 / model["trained"])
"""
SPACE = {"x": {"low": 0.0, "high": 0.5}}


def study(project, floor=0, **settings):
    project.write(CODE, **{"space": SPACE, "checkpoint_every": 1} | settings)
    return set_floor(project, floor)


def light_study(project, **settings):
    """For real workers. With no model to checkpoint, they need not import torch."""
    project.write(CODE.replace(", model=model", ""), space=SPACE, **settings)
    return set_floor(project, 0)


def set_floor(project, floor):
    (project.folder / "data.py").write_text(f"FLOOR = {floor}")
    return project


def best(project, *words):
    return json.loads(project.run("best", *words, "--json").stdout)[0]


def test_a_mended_leak_stops_the_launch_and_nothing_is_written(project):
    study(project).run()
    before = project.study().user_attrs
    for command in ("run", "check", "rerun"):
        said = set_floor(project, 10).run(command, "study.yaml", "trials=6", status=2).stderr
        assert all(part in said for part in ("data.py has changed", "=fresh", "=same"))
    assert project.study().user_attrs == before and project.states() == {"COMPLETE": 3}
    set_floor(project, "0  # as it was").run("study.yaml", "trials=4")


@pytest.mark.parametrize(
    ("first", "then", "cause"),
    [
        ("space.epochs=1", "space.epochs=3", "epochs was 1, and is 3"),
        ("space.epochs=1", "seed=0", "epochs was 1, and is 2"),
        ("seed=0", "space.epochs=3", "epochs was 2, and is 3"),
        ("seed=0", "objective=other.py:train", "was train.py:train, and is other.py:train"),
    ],
)
def test_a_smoke_test_does_not_become_the_answer(project, first, then, cause):
    (project.folder / "other.py").write_text(CODE.replace("+ x", "- x"))
    study(project, trials=1).run("study.yaml", first)
    assert cause in project.run("study.yaml", then, status=2).stderr


def test_what_is_no_change(project, tmp_path_factory):
    constants = {"token": "abcdef1", "log_dir": "a", "folder": f"{project.folder}/data"}
    study(project, space=SPACE | constants).run()
    moved = Project(tmp_path_factory.mktemp("moved"))
    shutil.copytree(project.folder, moved.folder, dirs_exist_ok=True)
    constants = {"token": "abcdef2", "log_dir": "b", "folder": f"{moved.folder}/data", "epochs": 2}
    study(moved, space={"x": {"low": 0.0, "high": 9.0}} | constants, trials=4)
    (moved.folder / "train.py").rename(moved.folder / "renamed.py")
    moved.run("study.yaml", "objective=renamed.py:train")
    assert moved.states() == {"COMPLETE": 4}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("command=python train.py -v", "now runs `python train.py -v`"),
        ("read=loss={val/loss}", "`read` has changed"),
        ("arguments=spaced", "`arguments` has changed"),
        ("command=python train.py --token abcdef2 --log-dir b", None),
        ("resume=--again", None),
    ],
)
@pytest.mark.lengthy
def test_a_change_of_a_command(project, override, cause):
    command = "python train.py --token abcdef1 --log-dir a"
    project.write_script("print('val/loss=1')", command=command, trials=1).run()
    override = override.replace("loss={val/loss}", "'loss={val/loss}'")
    assert (cause or "") in project.run("study.yaml", override, status=2 if cause else 0).stderr


def test_a_typo_is_mended_unasked_before_anything_has_completed(project):
    study(project, floor="'text'").run(status=1)
    set_floor(project, 0).run()
    assert project.states()["COMPLETE"] == 3


def test_same_goes_on_and_is_not_asked_again(project):
    study(project).run()
    set_floor(project, "0 + 0").run("study.yaml", "changed=same", "trials=4")
    project.run("study.yaml", "trials=5")
    set_floor(project, 1).run(status=2)


@pytest.mark.lengthy
def test_fresh_sets_the_trials_aside_and_starts_warm(project, location):
    study(project, storage=location).run()
    project.run("rerun", "study.yaml", "-n", 1, "--seeds", 1)
    leaky = best(project, "study.yaml")
    project.run("study.yaml", "changed=fresh")  # with no change, nothing happens
    assert best(project, "study.yaml") == leaky

    assert "name=study.1" in set_floor(project, 10).run("study.yaml", "changed=fresh").stderr
    assert project.study().best_value > 10 and len(project.trials()) == 3
    assert project.trials()[0].params == {"x": leaky["params"]["x"]}
    assert best(project, "study.yaml", "name=study.1") == leaky
    assert len(project.trials("study.1.rerun")) == 1
    for winner in (leaky, best(project, "study.yaml")):
        assert Path(winner["directory"], "best.pt").exists()

    set_floor(project, 20).run("study.yaml", "changed=fresh")
    assert [int(project.study(n).best_value) for n in ("study.1", "study.2", "study")] == [
        0,
        10,
        20,
    ]


@pytest.mark.lengthy
def test_every_command_reaches_a_study_that_was_set_aside(project):
    study(project, keep_best=1).run()
    old = best(project, "study.yaml")
    set_floor(project, 10).run("study.yaml", "changed=fresh")
    assert best(project, "runs/study")["value"] > 10
    for where in (["study.yaml", "name=study.1"], ["runs/study", "name=study.1"], ["runs/study.1"]):
        assert best(project, *where) == old
    for command, *more in map(str.split, ["status", "export", "replay", "clean --yes", "retry"]):
        project.run(command, "study.yaml", "name=study.1", *more)
    assert old["uid"] in project.run("show", "runs/study.1", "best").stdout
    assert "report.1.html" in project.run("report", "runs/study.1").stdout
    assert "data.py" in project.run("compare", "runs/study", "runs/study.1").stdout
    assert trialwatch.load(project.folder / "study.yaml", name="study.1").best_value == old["value"]
    assert "data.py has changed" in project.run("study.yaml", "name=study.1", status=2).stderr

    set_floor(project, 0).run("study.yaml", "name=study.1", "trials=4")
    project.run("rerun", "study.yaml", "name=study.1", "-n", 1, "--seeds", 1)
    assert best(project, "study.yaml", "name=study.1.rerun")["value"] < 10
    project.run("exclude", "study.yaml", "name=study.1", 0)
    project.run("study.yaml", "name=next", "warm_start=runs/study.1", "trials=1")
    assert sorted(os.listdir(project.folder / "runs")) == ["next", "study"]


def test_a_name_that_only_looks_set_aside_is_a_study_of_its_own(project):
    study(project, trials=1).run()
    project.run("study.yaml", "name=study.1")
    assert "name=study.2" in set_floor(project, 1).run("study.yaml", "changed=fresh").stderr
    assert "/runs/study.1/" in best(project, "study.yaml", "name=study.1")["directory"]


def test_fresh_also_answers_a_new_direction_but_not_warm(project):
    study(project).run()
    project.run("study.yaml", "direction=max", "changed=fresh")
    assert "trialwatch:warm_from" not in project.study().user_attrs


def test_fresh_is_done_whole_or_not_at_all(project, location, monkeypatch):
    study(project, storage=location).run()
    before, rename = project.trials(), writes.rename_study

    def killed(*arguments):
        rename(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(writes, "rename_study", killed)
        set_floor(project, 10).run("study.yaml", "changed=fresh", status=130)
    assert project.trials() == before
    (project.folder / "interrupt").touch()
    project.run("study.yaml", "changed=fresh", status=130)
    project.run("study.yaml", "changed=fresh")
    assert project.trials("study.1") == before
    assert project.trials()[1].params == sorted(before, key=lambda t: t.value)[1].params


@pytest.mark.parametrize(
    ("words", "edit", "curve"),
    [
        ((), 10, [11, 10.5]),
        (("space.epochs=3",), 0, [1, 0.5, 1 / 3]),
        (("changed=same",), 10, [1, 10.5]),
    ],
)
def test_a_checkpoint_resumes_only_under_the_same_code(project, words, edit, curve):
    (project.folder / "interrupt").touch()
    study(project, trials=1, space={"x": [0]}).run(status=130)
    said = set_floor(project, edit).run("study.yaml", *words).stderr
    assert list(project.trials()[0].intermediate_values.values()) == curve
    assert ("starts over" in said) == ("changed=same" not in words)


def test_a_trial_that_started_over_under_new_code_then_resumes(project):
    for floor in (0, 10):
        (project.folder / "interrupt").touch()
        study(project, floor, trials=1).run(status=130)
    assert "starts over" not in project.run().stderr


@pytest.mark.parametrize(("edit", "status", "trials"), [("10", 2, 1), ("0 # why", 0, 3)])
def test_no_trial_begins_on_code_that_was_edited_meanwhile(project, edit, status, trials):
    (project.folder / "edit").write_text(f"FLOOR = {edit}")
    said = study(project).run(status=status).stderr
    assert project.states() == {"COMPLETE": trials}
    assert ("data.py has changed" in said and "changed=fresh" in said) == bool(status)


def test_an_edit_during_the_last_trial_stops_nothing(project):
    (project.folder / "edit").write_text("FLOOR = 10")
    study(project, trials=1).run()
    project.run("study.yaml", "trials=2", status=2)


@pytest.mark.parametrize(
    "cluster", [None, pytest.param("distributed:LocalCluster", marks=pytest.mark.slow)]
)
def test_running_trials_end_and_keep_others_off_meanwhile(project, cluster):
    (project.folder / "hold").touch()
    launch = light_study(project, workers=2, trials=6, cluster=cluster).start()
    wait_for(lambda: len(list(project.folder.glob("held-*"))) == 2)
    alone = ("study.yaml", "workers=1", "cluster=null")
    project.run("check", *alone)  # a second launch would go on unasked
    set_floor(project, 10).run(*alone, status=2)  # although nothing has completed yet
    assert "another launch" in project.run(*alone, "changed=fresh", status=2).stderr
    (project.folder / "hold").unlink()
    assert "data.py has changed" in project.finish(launch, 2).stderr
    assert project.states() == {"COMPLETE": 2} and project.study().best_value < 10


def test_fresh_after_a_kill_on_this_host(project):
    study(project, trials=1).run()
    (project.folder / "hold").touch()
    launch = project.start("study.yaml", "trials=2")
    wait_for((project.folder / "held-1").exists)
    launch.send_signal(signal.SIGKILL)
    project.finish(launch, -9)
    (project.folder / "hold").unlink()
    set_floor(project, 10).run("study.yaml", "changed=fresh")
    assert project.study().best_value > 10


@pytest.mark.lengthy
def test_reruns_of_old_and_new_code_are_never_compared(project):
    def values(*words):
        done = project.run("rerun", "study.yaml", "--seeds", 2, "--json", *words)
        return [value for entry in json.loads(done.stdout) for value in entry["values"]]

    study(project).run()
    values("-n", 1)
    set_floor(project, 10).run("rerun", "study.yaml", status=2)
    assert min(values("-n", 2, "changed=fresh")) > 10
    project.run(status=2)  # the search is still of the old code
    set_floor(project, "0 + 0")
    assert values("-n", 2, "changed=same") == values("-n", 2) and max(values()) < 10
    project.run()


def test_sqlite_on_a_network_serves_one_host_at_a_time(project, monkeypatch):
    (project.folder / "hold").touch()
    light_study(project).start()
    wait_for((project.folder / "held-0").exists)
    monkeypatch.setattr("trialwatch._storage.database.network_file_system", lambda path: "nfs")
    project.run("check", "study.yaml")
    monkeypatch.setattr("socket.gethostname", lambda: "another-host")
    assert "PostgreSQL" in project.run(status=2).stderr


def test_another_time_per_trial_is_a_change(project):
    study(project, trials=1, time_per_trial=1).run()
    assert "time_per_trial" in project.run("study.yaml", "time_per_trial=60", status=2).stderr


LATE_IMPORT = """
import os

def train(run, x):
    if os.path.exists("edit"):
        os.replace("edit", "data.py")
    import data
    for epoch in run.epochs(2):
        run.log("val", loss=data.FLOOR + x)
"""


@pytest.mark.parametrize("answer", ["exclude study.yaml 0", "study.yaml changed=same"])
def test_a_trial_that_may_have_read_an_edit_is_asked_about(project, answer):
    project.write(LATE_IMPORT)
    (project.folder / "edit").write_text("FLOOR = -10")
    set_floor(project, 0).run(status=2)
    said = set_floor(project, 0).run(status=2).stderr
    assert "trial 0 was starting while data.py was edited" in said
    project.run(*answer.split())
    project.run()
