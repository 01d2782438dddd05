"""What the training wrote is the user's. Only `clean` deletes it."""

import json
from pathlib import Path

import pytest
import torch

import trialwatch
from trialwatch._core.errors import Notice

NAMES = ["best.pt", "checkpoint.pt", "history.csv", "params.json", "readings.jsonl", "a.partial"]
GRID = {"sampler": "grid", "space": {"x": [1, 2, 3]}, "keep_best": 1, "checkpoint_every": 1}


def texts(folder, pattern):
    return [path.read_text() for path in sorted(folder.rglob(pattern))]


@pytest.mark.parametrize("when", ["epoch == 0", "epoch == 1", "True"])
@pytest.mark.lengthy
def test_a_functions_own_files_under_our_names(project, when):
    code = f"""
    def train(run, x):
        for epoch in run.epochs(3, state={{"x": x}}):
            run.log("val", loss=x)
            for name in {NAMES} if {when} else ():
                (run.directory / name).write_text("mine")
    """
    project.write(code, **GRID).run()
    for name in NAMES:
        assert texts(project.folder / "runs", name) == ["mine"] * 3
    (ours,) = project.folder.rglob("trialwatch-best.pt")
    assert torch.load(ours, weights_only=True, mmap=True) == {"state": {"x": 1}}
    assert [len(project.history(trial)) for trial in project.trials()] == [3] * 3
    assert len(project.run("export", "study.yaml", "--epochs").stdout.splitlines()) == 10
    assert not list(project.folder.rglob("trialwatch-checkpoint.pt"))


def test_a_trial_resumes_beside_a_checkpoint_of_its_own(project):
    code = """
    import os
    from trialwatch._core.errors import Interrupted
    def train(run, x):
        for epoch in run.epochs(3, state={}):
            print(epoch, file=open("epochs", "a"))
            if epoch == 2 and not os.path.exists("once"):
                open("once", "w")
                raise Interrupted
            (run.directory / "checkpoint.pt").write_text("mine")
            run.log("val", loss=1)
    """
    project.write(code, trials=1, checkpoint_every=1).run(status=130)
    project.run()
    assert project.lines("epochs") == list("0122")


@pytest.mark.processes
def test_a_programs_files_stay_until_clean(project):
    code = f"""
    import os, sys
    print("val/loss", sys.argv[1][3:], flush=True)
    for name in {NAMES[:4]}:
        open(os.environ["TRIALWATCH_DIRECTORY"] + "/" + name, "w").write("mine")
    """
    said = project.write_script(code, **GRID).run().stdout
    for name in NAMES[:4]:
        assert texts(project.folder / "runs", name) == ["mine"] * 3
    assert "To free 16 B in 4 files" in said and "trialwatch clean study.yaml --yes" in said
    assert "Freed 16 B in 4 files" in project.run("clean", "study.yaml", "--yes").stdout
    assert "To free" not in project.run().stdout


@pytest.mark.parametrize("resume", [None, "--resume"])
@pytest.mark.processes
def test_a_busy_gpu_costs_a_program_no_checkpoint(project, resume):
    code = """
    import os, pathlib, sys
    out = pathlib.Path(os.environ["TRIALWATCH_DIRECTORY"])
    if os.path.exists("busy"):
        sys.exit(f"CUDA error: all devices are busy; found {len(list(out.rglob('*.ckpt')))}")
    for epoch in range(4):
        (out / f"{epoch}.ckpt").write_text("hours")
        print(f"epoch={epoch} val/loss=1")
    open("busy", "w")
    os.kill(os.getpid(), 9)
    """
    project.write_script(code, resume=resume, max_failures=1).run(status=130)
    assert "What it had written is in" in project.run(status=1).stderr
    assert texts(project.folder / "runs/study/set-aside", "*.ckpt") == ["hours"] * 4
    assert "found 0" in (project.directory(project.trials()[0]) / "output.log").read_text()
    assert "Freed 20 B in 4 files" in project.run("clean", "study.yaml", "--yes").stdout


INTERRUPTED = """
import os
from trialwatch._core.errors import Interrupted
def train(run, x):
    assert not os.path.exists("busy")
    assert NAMED or not list(run.directory.rglob("*.ckpt"))
    for epoch in run.epochs(3, **NAMED):
        (run.directory / f"{epoch}.ckpt").write_text("hours")
        run.log("val", loss=1)
        if epoch == 1 and not os.path.exists("once"):
            open("once", "w")
            raise Interrupted
"""


def test_a_resumed_function_that_fails_at_its_top_keeps_its_checkpoint(project):
    code = INTERRUPTED.replace("NAMED", "{'state': {}}")
    project.write(code, checkpoint_every=1, max_failures=1).run(status=130)
    (project.folder / "busy").touch()
    project.run(status=1)
    assert project.states() == {"FAIL": 1}
    assert (project.directory(project.trials()[0]) / "checkpoint.pt").exists()


def test_a_function_that_starts_over_does_not_find_its_old_weights(project):
    project.write(INTERRUPTED.replace("NAMED", "{}"), trials=1).run(status=130)
    project.run()
    assert project.states() == {"COMPLETE": 1}
    assert texts(project.folder / "runs/study/set-aside", "*.ckpt") == ["hours"] * 2


def train_into(folder, mark, **options):
    run = trialwatch.Run(directory=folder, best={"loss": "min"}, params={"mark": mark}, **options)
    for _ in run.epochs(1, state={"mark": mark}):
        run.log(loss=mark)


def test_a_second_run_sets_the_first_aside(project):
    out = project.folder / "out"
    for mark in (1, 2, 3):
        train_into(out, mark)
    for mark, folder in enumerate([out / "set-aside/1", out / "set-aside/2", out], 1):
        assert torch.load(folder / "best.pt")["state"] == {"mark": mark}
        assert trialwatch.read_history(folder)[0]["loss"] == mark
        assert json.loads((folder / "params.json").read_text())["params"] == {"mark": mark}
    assert "in 2 files" in project.run("clean", "out", "--yes").stdout
    assert list(out.rglob("*.pt")) == [out / "best.pt"]


def test_a_run_leaves_the_users_files_where_they_are(tmp_path):
    for name in NAMES:
        (tmp_path / name).write_text("mine")
    with pytest.warns(Notice, match=r"trialwatch-best\.pt"):
        train_into(tmp_path, 1)
    assert [(tmp_path / name).read_text() for name in NAMES] == ["mine"] * len(NAMES)
    assert trialwatch.read_history(tmp_path)[0]["loss"] == 1


def test_two_runs_that_append_to_one_history_keep_each_others_rows(tmp_path):
    history = {"filename": tmp_path / "all", "append": True}
    runs = [trialwatch.Run(observers=[trialwatch.observers.History(**history)]) for _ in "ab"]
    for turn in range(4):
        runs[turn % 2].log(**{f"key{turn}": turn})
        runs[turn % 2].end_epoch()
    rows = trialwatch.read_history(tmp_path / "all.csv")
    assert [row[f"key{turn}"] for turn, row in enumerate(rows)] == [0, 1, 2, 3]


def test_a_report_replaces_only_a_report(project):
    project.write().run()
    page = Path(project.run("report", "study.yaml").stdout.strip())
    project.run("report", "study.yaml")
    page.write_text("mine")
    assert "-o FILE" in project.run("report", "study.yaml", status=2).stderr
    assert page.read_text() == "mine"
