"""The verdict, the baseline and the reruns, in both formats."""

import pytest

from tests.commands.report.reading import (
    appendix_markup,
    facts,
    page_data,
    page_markup,
    rows,
    section,
    texts,
)
from trialwatch._commands.report import plots, source

# x is its loss, but for 1, which is only lucky in the search.
NOISY = """
def train(run, x):
    is_a_rerun = "rerun_of" in run.trial.user_attrs
    for epoch in run.epochs(1):
        run.log("val", loss=(9 if x == 1 and is_a_rerun else x) + run.seed % 7 / 100 * x)
"""


def verdict_in(markup):
    verdict = section(markup, "The verdict")
    return [texts(verdict, "p")[0], *texts(verdict, "pre")[0].splitlines()]


def verdict_of_status(project):
    last_part = project.run("status", "study.yaml").stdout.rpartition("\n\n")[2]
    return [line.strip() for line in last_part.splitlines()]


def test_the_verdict_is_that_of_status_before_and_after_it_is_confirmed(project, monkeypatch):
    monkeypatch.setattr(source, "MAX_LEADERS", 1)
    monkeypatch.setattr(plots, "MAX_TRIALS", 1)
    project.write(NOISY, space={"x": [2, 3]}, sampler="grid", baseline={"x": 5}).run()
    assert verdict_in(page_markup(project)) == verdict_of_status(project)
    assert "unconfirmed" in verdict_of_status(project)[0]

    project.run("study.yaml", "confirm=3")
    baseline, winner, _ = [trial.user_attrs["uid"] for trial in project.trials()]
    for markup in (page_markup(project), appendix_markup(project)):
        assert verdict_in(markup) == verdict_of_status(project)
        assert verdict_in(markup)[0].startswith("Trial 1 beats your baseline")
        assert "The baseline has 2 trials ahead of it" in markup
        assert "do not correct for overfitting the validation set" in markup
        for title in ("Best trials", "Reruns"):
            labels = [row[0] for row in rows(section(markup, title))[1:]]
            assert labels == [winner, f"{baseline} (baseline)"]
        assert rows(section(markup, "The search space"))[1] == ["x", "one of 2, 3", "5", "2"]
        assert facts(markup)["Reruns"].startswith("6 trainings beyond the search, with 6 epochs")
    assert page_data(project)["parameters"][0]["order"] == ["2", "3", "5"]


def test_it_says_when_the_reruns_contradict_the_ranking(project):
    project.write(NOISY, space={"x": [1]}, sampler="grid", baseline={"x": 5}, confirm=3).run()
    page = page_markup(project)
    assert "worse than your baseline, though it was ahead in the search" in verdict_in(page)[0]
    assert "The reruns contradict it" in section(page, "Best trials")
    assert "trialwatch try study.yaml --trial 0" in texts(section(page, "Reproducing"), "pre")


def test_a_rerun_that_failed_has_no_dot_and_gives_no_verdict(project):
    code = NOISY + "    assert not is_a_rerun or run.trial.number != 2\n"
    project.write(code, space={"x": [2]}, sampler="grid", baseline={"x": 5}, confirm=2).run()
    page = page_markup(project)
    assert verdict_in(page) == verdict_of_status(project)
    assert "no verdict" in verdict_in(page)[0] and "t-test" not in page
    assert [None in each["values"] for each in page_data(project)["seeds"]] == [True, False]


def test_a_baseline_is_not_taken_for_a_member_of_the_front(project):
    several = {"metric": ["val/loss", "size"], "direction": ["min", "min"]}
    code = NOISY + "        run.log(size=x)\n"
    project.write(code, space={"x": [2]}, sampler="grid", baseline={"x": 5}, **several).run()
    front = section(appendix_markup(project), "The Pareto front")
    assert rows(front)[-1][0].endswith("(baseline)") and "is not on the front" in front


@pytest.mark.parametrize("state", ["infeasible", "excluded"])
def test_a_baseline_that_does_not_rank_is_in_the_table(project, state):
    code = NOISY + "        run.log(size=x)\n"
    limit = {"size": {"max": 4 if state == "infeasible" else 9}}
    project.write(code, space={"x": [2]}, sampler="grid", baseline={"x": 5}, constraints=limit)
    project.run()
    if state == "excluded":
        project.run("exclude", "study.yaml", "baseline")
    label, value, *_ = rows(section(page_markup(project), "Best trials"))[-1]
    assert label.endswith("(baseline)") and value.endswith(f"({state})")
