"""What a release stored must open in every later one. Never write these folders again.

format1 is a study of 5a8f759, whose launch was killed in the third epoch of trial 3.
format1_command is one of f7a2e59, killed in the third epoch of trial 2, and then rerun. Their
databases are dumped as SQL, with relative paths and the host's name as `host`.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch


def unpack(name, project):
    shutil.copytree(Path(__file__).parent / name, project.folder, dirs_exist_ok=True)
    project.location = project.folder / "stored/study.db"
    with closing(sqlite3.connect(project.location)) as database:
        database.executescript((project.folder / "study.sql").read_text())
        database.execute("UPDATE trial_heartbeats SET heartbeat = '2000-01-01 00:00:00'")
        database.commit()


def test_format_1_opens_lists_and_resumes(project):
    unpack("format1", project)

    def listed(command):
        return json.loads(project.run(command, "study.yaml", "--json").stdout)

    before = project.trials()
    assert project.states() == {"COMPLETE": 1, "PRUNED": 1, "FAIL": 1, "RUNNING": 1}
    assert listed("status")["failures"][0]["reason"] == "ValueError: too fast"
    (best,) = listed("best")
    assert best["params"] == {"lr": 0.0625, "layers": [8], "epochs": 4}
    weights = torch.load(Path(best["directory"], "best.pt"), weights_only=True)
    assert weights["model"]["weight"].shape == (1, 1)
    assert len(project.run("export", "study.yaml", "--epochs").stdout.splitlines()) == 1 + 8

    # The lines that killed the launch are no longer in train.py, and its stored hash shows that.
    assert "source has changed" in project.run(status=2).stderr
    project.run("study.yaml", "changed=same")
    *untouched, resumed = project.trials()
    assert untouched == before[:3]
    assert (resumed.state.name, resumed.user_attrs["mine"]) == ("COMPLETE", 1)
    weights = [1, 3 / 4, 7 / 16, 11 / 64]  # with the optimizer's momentum restored
    assert resumed.intermediate_values == {epoch: w**2 for epoch, w in enumerate(weights)}
    log = project.folder / "stored/trials" / resumed.user_attrs["uid"] / "output.log"
    assert log.read_text().count("trains epoch 1") == 1


def test_a_commands_study_opens_lists_and_resumes(project):
    unpack("format1_command", project)
    before = project.trials()
    assert project.states() == {"COMPLETE": 2, "RUNNING": 1}
    best, _ = json.loads(project.run("best", "study.yaml", "--json").stdout)
    assert Path(best["directory"], "model.pt").read_text() == "trained with 0.25"

    reruns = project.trials("study.rerun")
    (repeats,) = json.loads(
        project.run("rerun", "study.yaml", "-n", 1, "--seeds", 2, "--json").stdout
    )
    assert repeats["values"] == [1.03125] * 2 and project.trials("study.rerun") == reruns

    project.run()
    *untouched, resumed = project.trials()
    assert untouched == before[:2]
    assert resumed.intermediate_values == {epoch: 1 + 0.125 / 2**epoch for epoch in range(4)}
    log = project.folder / "stored/trials" / resumed.user_attrs["uid"] / "output.log"
    assert log.read_text().count("epoch=1 ") == 1


@pytest.mark.parametrize(
    ("file", "addition", "cause"),
    [
        ("data.py", "FLOOR = 0\n", "a module that it imports has changed"),
        ("config.yaml", "more: 1\n", "source has changed"),
    ],
)
def test_an_old_study_is_judged_by_what_it_stored(project, file, addition, cause):
    unpack("format1_command", project)
    with (project.folder / file).open("a") as opened:
        opened.write(addition)
    assert cause in project.run(status=2).stderr


def test_a_key_that_an_old_study_stored_is_not_shown(project):
    unpack("format1_command", project)
    words = [["best", "--json"], ["show", "0"], ["export"], ["export", "--epochs"], ["report"]]
    shown = [project.run(command, "stored", *more).stdout for command, *more in words]
    shown.append((project.folder / "stored/report.html").read_text())
    assert "api_key" in shown[0] and not [text for text in shown if "not-a-real-key" in text]
