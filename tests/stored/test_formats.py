"""What a release stored must open in every later one. Never write these folders again.

format1 is a study whose launch was killed in the third epoch of trial 3.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import torch


def test_format_1_opens_lists_and_resumes(project):
    shutil.copytree(Path(__file__).parent / "format1", project.folder, dirs_exist_ok=True)
    project.location = project.folder / "stored/study.db"
    with closing(sqlite3.connect(project.location)) as database:
        database.executescript((project.folder / "study.sql").read_text())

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

    project.run()
    *untouched, resumed = project.trials()
    assert untouched == before[:3]
    assert (resumed.state.name, resumed.user_attrs["mine"]) == ("COMPLETE", 1)
    weights = [1, 3 / 4, 7 / 16, 11 / 64]  # with the optimizer's momentum restored
    assert resumed.intermediate_values == {epoch: w**2 for epoch, w in enumerate(weights)}
    log = project.folder / "stored/trials" / resumed.user_attrs["uid"] / "output.log"
    assert log.read_text().count("trains epoch 1") == 1
