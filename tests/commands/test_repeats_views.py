"""What each command shows of a study with `repeats`."""

import csv
import json
import re
import subprocess
from statistics import stdev

import pytest
import torch

import trialwatch
from benchmarks.importances import estimate
from tests.launch.test_repeats import COMMAND, SCRIPT, points
from tests.support import Project

TRAINING = """
import torch

def train(run, x):
    model = torch.nn.Linear(1, 1)
    for epoch in run.epochs(3, model=model):
        model.bias.data.fill_(10 * run.repeat + epoch)
        noise = torch.rand(()).item() * x / 100
        run.log("val", loss=x + noise + run.repeat / 10 + abs(epoch - 1), acc=run.repeat)
"""


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """Trial 0 is the baseline, trial 1 wins, and trial 2 is stopped after its first repeat."""
    settings = {"repeats": 3, "baseline": {"x": 0.1}, "confirm": 2, **points(0.0, 1.0), "trials": 3}
    project = Project(tmp_path_factory.mktemp("repeats"))
    project.write(TRAINING, pruner={"name": "threshold", "upper": 100}, **settings)
    project.output = project.run()
    return project


def printed(project, command, *words):
    return project.run(command, "study.yaml", *words).stdout


def test_every_view_has_the_mean_and_the_spread(searched):
    views = [printed(searched, "best"), printed(searched, "status"), searched.output.stderr]
    views += [printed(searched, "show", "1"), printed(searched, "compare", "study.yaml")]
    searched.run("report", "study.yaml", "-o", "report.md")
    views.append((searched.folder / "report.md").read_text())
    views.append(repr(trialwatch.results(searched.folder / "study.yaml")))
    for view in views:
        assert "0.1 (sd 0.1)" in view.replace("\\", "")
    assert "mean over 3 repeats" in views[-2]
    assert "0.1 (sd 0.1)     1 " in views[0]  # the accuracy is a mean too


def test_the_weights_are_those_that_scored_in_each_repeat(searched):
    best = json.loads(printed(searched, "best", "--json"))[0]
    assert best["repeats"] == pytest.approx([0, 0.1, 0.2])
    assert best["std"] == stdev(best["repeats"])
    for key in ("weights", "scored"):
        assert best[key] == best["runs"][0][key]
    for repeat, run in enumerate(best["runs"]):
        assert torch.load(run["weights"])["model"]["bias"] == 10 * repeat + 1
        assert run["scored"]["val/loss"] == run["value"] == best["repeats"][repeat]
    assert "The weights of its first repeat: " in searched.output.stdout


def test_a_whole_rerun_is_one_sample_of_the_verdict(searched):
    reruns = searched.trials("study.rerun")
    assert [len(rerun.user_attrs["repeats"]) for rerun in reruns] == [3] * 4
    assert "over 2 new seeds" in searched.output.stdout


def test_show_says_why_a_trial_was_stopped(searched):
    text = " ".join(printed(searched, "show", "2").split())
    assert "1 of 3 repeats why after 1 of 3 repeats, it has 1.00" in text
    assert "where trial 1 had 0 on the same" in text
    history = json.loads(printed(searched, "show", "1", "--json"))["history"]
    assert [row["repeat"] for row in history] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_the_tables_have_every_repeat(searched):
    trials = list(csv.DictReader(printed(searched, "export").splitlines()))
    assert [len(json.loads(row["repeats"])) for row in trials] == [3, 3, 1]
    assert (float(trials[1]["std"]), trials[2]["std"]) == (pytest.approx(0.1), "")
    epochs = list(csv.DictReader(printed(searched, "export", "--epochs").splitlines()))
    assert len(epochs) == 21
    assert all(float(row["repeat"]) == float(row["val/acc"]) for row in epochs)
    frame = trialwatch.results(searched.folder / "study.yaml").epochs()
    assert list(frame.columns) == list(epochs[0])
    assert (frame["repeat"] == frame["val/acc"]).all()


def test_the_page_and_the_dashboard_have_the_curves(searched):
    searched.run("report", "study.yaml", "-o", "report.html")
    assert '"val/acc":[0.0,0.0,0.0]' in (searched.folder / "report.html").read_text()
    attrs = searched.trials()[1].system_attrs
    metas = [json.loads(meta) for key, meta in attrs.items() if key.startswith("artifacts:")]
    histories = {f"repeat-{repeat}-history.csv" for repeat in range(3)}
    assert {meta["filename"] for meta in metas} == {"curves.svg", *histories}


def test_the_report_allows_for_an_easy_first_fold(project):
    code = "def train(run, x, idle): run.log('val', loss=x + run.repeat / 4)"
    space = {name: {"low": 0.0, "high": 1.0} for name in ("x", "idle")}
    enqueue = [{"x": x} for x in (0.9, 0.7, 0.5, 0.3, 0.1, 0.01)]
    settings = {"repeats": 3, "trials": 20, "sampler": "random", "pruner": "auto"}
    project.write(code, space=space, enqueue=enqueue, **settings).run()
    project.run("report", "study.yaml", "-o", "report.html")
    page = (project.folder / "report.html").read_text()
    plotted = re.findall(r'"pruned":true,[^[]*"values":\[([^]]+)\]', page)
    pruned = [trial for trial in project.trials() if trial.state.name == "PRUNED"]
    assert len(pruned) > 5
    assert list(map(float, plotted)) == pytest.approx([each.params["x"] + 0.25 for each in pruned])
    assert estimate(project.location.parent)[0]["x"] > 0.9


def test_replay_counts_the_first_repeats(searched):
    unpruned = json.loads(printed(searched, "replay", "--json"))[0]
    assert (unpruned["epochs_unpruned"], unpruned["cut_short"]) == (9, 0)


def test_try_gives_a_trials_value_again(searched):
    value = searched.trials()[0].value
    text = printed(searched, "try", "--trial", "0", "--keep", "again")
    assert f"complete: {value!r}; in the search it had {value!r}" in text
    assert len(list(searched.folder.glob("again/repeat-*/best.pt"))) == 3


@pytest.mark.processes
def test_a_programs_repeats_have_a_command_each_and_are_cleaned(project):
    project.write_script(SCRIPT, repeats=2, keep_best=1, **COMMAND | points(0.5, 0.7)).run()
    best = json.loads(printed(project, "best", "--json"))[0]
    assert best["weights"] == best["directory"] + "/repeat-0"
    lines = printed(project, "show", "0", "--command")
    subprocess.run(["sh", "-ec", lines], cwd=project.folder, check=True, capture_output=True)
    assert (project.folder / "trial-0-repeat-1/model-epoch-1.pt").read_text() == "1"

    printed(project, "clean", "--yes")
    kept = [len(list(project.directory(trial).rglob("*.pt"))) for trial in project.trials()]
    assert kept == [6, 0]


def test_a_logged_key_named_repeat_is_kept(project):
    code = "def train(run, x): run.log('val', loss=x + run.repeat); run.log(repeat=77)"
    project.write(code, repeats=2, trials=1).run()
    rows = json.loads(printed(project, "show", "0", "--json"))["history"]
    assert [(row["repeat"], row["row/repeat"]) for row in rows] == [(0, 77), (1, 77)]
