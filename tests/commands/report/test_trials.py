"""The page accounts for every trial."""

import pytest

from tests.commands.report.reading import page_data, page_markup, rows, section, texts
from trialwatch._commands.report import plots, source, trials

EVERY_END = """
import optuna
def train(run, x):
    if x == 0:
        raise optuna.TrialPruned
    if x == 1:
        raise ValueError("no good")
    for epoch in run.epochs(2):
        run.log("val", loss=float("nan") if x == 2 else x, size=100 * (x == 3))
"""


def test_each_trial_has_its_row_and_its_reason(project, monkeypatch):
    monkeypatch.setattr(source, "MAX_LEADERS", 1)
    grid = {"sampler": "grid", "space": {"x": list(range(7))}, "trials": 6}
    project.write(EVERY_END, constraints={"val/size": {"max": 1}}, **grid).run()
    project.run("exclude", "study.yaml", 4)
    for number in (5, 6):
        project.run("retry", "study.yaml", number)
    project.run("stop", "study.yaml", 7)
    page = page_markup(project)

    assert [row[0][:4] for row in rows(section(page, "Best trials"))[1:]] == ["0005"]
    assert "0001-" in section(page, "Failures")
    others = {row[0][:4]: row[1:-1] for row in rows(section(page, "The other trials"))}
    assert others["0000"] == ["pruned", "pruned after 0 epochs, by a TrialPruned with no message"]
    assert others["0002"] == ["pruned", "at epoch 0, val/loss is nan"]
    assert others["0003"][0] == "infeasible" and "val/size" in others["0003"][1]
    assert others["0004"][0] == "excluded" and "val/loss 4" in others["0004"][1]
    assert others["0006"] == ["6"]
    assert others["0007"] == ["pruned", "stopped by hand, before it began"]
    assert others["0008"] == ["waiting", "it waits for a worker"]
    assert "leave out 1 excluded trial" in page and "evenly sampled" not in page


def test_what_is_too_much_to_list_is_counted(project, monkeypatch):
    monkeypatch.setattr(trials, "MAX_LISTED", 2)
    monkeypatch.setattr(plots, "MAX_TRIALS", 2)
    project.write(EVERY_END.replace("x == 0", "True"), trials=4).run(status=1)
    page = page_markup(project)
    assert texts(page, "summary") == ["Why 4 trials did not rank: 4 pruned"]
    assert len(rows(section(page, "The other trials"))) == 1 + 2
    assert "2 of 4 trials, evenly sampled" in page


@pytest.mark.parametrize("constraints", [None, {"val/size": {"max": 1}}])
def test_it_says_so_if_the_only_trial_that_could_rank_is_excluded(project, constraints):
    choices = [3, 4] if constraints else [2, 4]
    project.write(EVERY_END, space={"x": choices}, sampler="grid", constraints=constraints).run()
    project.run("exclude", "study.yaml", 1)
    page = page_markup(project)
    assert texts(section(page, "The verdict"), "p")[0].endswith("but for excluded ones.")
    assert "evenly sampled" not in page and "winner." not in page


@pytest.mark.parametrize(
    ("value", "stands_at", "legend"), [("best", 1, "the best value"), ("last", 9, "had then")]
)
def test_a_pruned_trial_stands_where_the_legend_says(project, value, stands_at, legend):
    code = """
    def train(run, x):
        for epoch in run.epochs(3):
            run.log("val", loss=[1, x, 0][epoch])
    """
    pruner = {"name": "threshold", "upper": 5}
    project.write(code, space={"x": [2, 9]}, sampler="grid", pruner=pruner, value=value).run()
    assert page_data(project)["trials"][1]["values"] == [stands_at]
    assert legend in section(page_markup(project), "Parameters")


def test_the_other_columns_are_of_the_epoch_that_scored(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(2):
            run.log("val", loss=epoch, acc=[0.72, 0.93][epoch])
    """
    project.write(code, best={"val/acc": "max"}, trials=1).run()
    header, row = rows(section(page_markup(project), "Best trials"))
    assert (header[1:3], row[1:3]) == (["val/loss", "val/acc"], ["0", "0.72"])
