"""The baseline, the verdict and the reruns in `compare`, `export`, `results` and a pipe's lines."""

import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest

from tests.support import Project
from trialwatch._commands.study_results import results

NOISY = """
def train(run, x, act):
    for epoch in run.epochs(2):
        run.log("val", loss=abs(x - 0.5) * (1 + run.seed % 97 / 1e4) + 1 / (epoch + 1))
"""
# Trial 1 is lucky in the search, and under new seeds falls behind trial 2 but not the baseline.
LUCKY = """
def train(run, x):
    is_rerun = "rerun_of" in run.trial.user_attrs
    return (0 if x == 2 and not is_rerun else x) + run.seed % 97 / 1e4
"""


@pytest.fixture(scope="module")
def confirmed(tmp_path_factory):
    """A study whose baseline lies outside the space, and is beaten by trial 1."""
    project = Project(tmp_path_factory.mktemp("confirmed"))
    space = {"x": {"low": 0.1, "high": 9.0, "log": True}, "act": ["relu"]}
    points = [{"x": 0.4}, {"x": 8.0}]
    baseline = {"x": 0, "act": "gelu"}
    project.write(NOISY, space=space, baseline=baseline, enqueue=points, confirm=3)
    project.progress = project.run().stderr.splitlines()
    return project


@pytest.fixture(scope="module")
def contradicted(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("contradicted"))
    settings = {"metric": None, "baseline": {"x": 3}, "enqueue": [{"x": 2}, {"x": 1}]}
    project.write(LUCKY, space={"x": [1, 2, 3]}, **settings).run()
    project.run("rerun", "study.yaml", 1, 2, "--seeds", 2)
    return project


def test_the_lines_of_a_search_mark_the_baseline_and_what_leads_it(confirmed):
    baseline, better, worse = [line for line in confirmed.progress if re.match(r"\[\d/3]", line)]
    assert "(baseline)" in baseline and "x=0 act=gelu" in baseline and "leads" not in baseline
    assert better.endswith("(leads the baseline: +0.4; unconfirmed)")
    assert "baseline" not in worse


def test_the_lines_of_reruns_name_the_trial_and_the_seed(confirmed):
    start = next(line for line in confirmed.progress if "reruns" in line)
    assert "reruns under 3 new seeds, of trials 1, 0 (baseline); 0 of 6 done" in start
    lines = confirmed.progress[confirmed.progress.index(start) + 1 :]
    assert [
        re.match(r"\[(\d)/6] \S+  rerun of trial (.*?)  ", line).groups() for line in lines
    ] == [
        (str(2 * seed - behind), f"{trial}, seed {seed}")
        for seed in (1, 2, 3)
        for behind, trial in ((1, "1"), (0, "0 (baseline)"))
    ]


def test_only_the_reruns_that_were_asked_for_are_counted(project):
    code = """
    def train(run, x):
        assert run.trial.number != 4
        return x + run.seed / 1e12
    """
    project.write(code, metric=None).run()
    project.run("rerun", "study.yaml", 0, 1, "--seeds", 2)
    lines = project.run("rerun", "study.yaml", 2, "--seeds", 2).stderr.splitlines()
    assert [line.split()[0] for line in lines if line.startswith("[")] == ["[1/2]", "[2/2]"]


@pytest.mark.parametrize("options", [[], ["--epochs"]])
def test_export_marks_the_baseline_and_has_its_true_values(confirmed, options):
    rows = csv.DictReader(io.StringIO(confirmed.run("export", "study.yaml", *options).stdout))
    assert {(row["baseline"], float(row["params/x"]), row["params/act"]) for row in rows} == {
        ("true", 0, "gelu"),
        ("false", 0.4, "relu"),
        ("false", 8, "relu"),
    }
    assert "user/baseline" not in rows.fieldnames


def test_compare_has_the_verdict_of_status(confirmed, finished):
    words = ["compare", "study.yaml", finished.location]
    status = json.loads(confirmed.run("status", "study.yaml", "--json").stdout)
    ours, other = json.loads(confirmed.run(*words, "--json").stdout)
    assert ours["baseline"] == status["baseline"] and ours["baseline"]["verdict"] == "better"
    assert ours["confirmation"] == status["confirmation"] and other["baseline"] is None
    text = confirmed.run(*words).stdout
    assert re.search(
        r"^  gain +\+0\.4 under new seeds +-\n  verdict +better +-$", text, re.MULTILINE
    )
    assert "Trial 1 beats your baseline" in text and "x 0 → 0.4, act gelu → relu" in text
    assert "baseline" not in finished.run("compare", "study.yaml", "runs/study").stdout


def test_results_has_the_verdict_of_status(confirmed):
    found = results(confirmed.folder / "study.yaml")
    status = json.loads(confirmed.run("status", "study.yaml", "--json").stdout)
    assert found.baseline == status["baseline"]
    page = ElementTree.fromstring(found._repr_html_())
    for text in (repr(found), "".join(page.itertext())):
        assert text.startswith("Trial 1 beats your baseline")
        assert "x 0 → 0.4" in text and " (baseline)" in text
    dashed = page.findall(".//{*}polyline[@stroke-dasharray]")
    assert ["".join(line.itertext()) for line in dashed] == ["Trial 0"]
    trials = found.trials()
    assert list(trials[trials.baseline]["params/x"]) == [0] and trials["params/x"].dtype == float
    reruns = results(confirmed.location, name="study.rerun").trials()
    assert list(reruns.baseline) == [False, True] * 3


def test_they_say_where_reruns_contradict_the_ranking(contradicted):
    found = results(contradicted.location)
    compared = contradicted.run("compare", "study.yaml", "runs/study").stdout
    for text in (repr(found), found._repr_html_(), compared):
        assert "Reruns contradict the ranking: trial 2" in text and "unconfirmed" in text
    as_json = json.loads(contradicted.run("compare", "study.yaml", "runs/study", "--json").stdout)
    assert as_json[0]["contradicted_by"] == 2
