"""What both formats say of how a search was made."""

import platform
from importlib import metadata

import optuna
import pytest

from tests.commands.report.reading import appendix_markup, facts, page_markup, rows, section
from tests.support import SIMPLE, plain_storage


def test_both_formats_state_the_space_the_budget_and_the_rules(project):
    code = """
    import yaml
    def train(run, lr, width, optimizer, epochs, token, momentum=0):
        run.trial.suggest_int("depth", 1, 4)
        for epoch in run.epochs(epochs):
            run.log("val", loss=lr, size=1)
    """
    space = {
        "lr": {"low": 1.23456e-4, "high": 0.1, "log": True},
        "width": {"low": 16, "high": 64, "step": 16},
        "optimizer": ["adam", "sgd"],
        "momentum": {"low": 0.0, "high": 0.9, "when": {"optimizer": "sgd"}},
        "epochs": 2,
        "token": "H1DDEN-secret",
    }
    project.write(
        code,
        space=space,
        budget="60 epochs",
        sampler={"name": "tpe", "n_startup_trials": 5},
        pruner="median",
        prune_after=2,
        patience=4,
        constraints={"val/size": {"max": 10}},
    ).run()
    project.run("exclude", "study.yaml", 1)
    page, appendix = page_markup(project), appendix_markup(project)

    assert facts(page) == facts(appendix)
    for title in ("The search space", "Best trials", "Versions"):
        assert rows(section(page, title)) == rows(section(appendix, title))
    assert {row[0]: row[1] for row in rows(section(page, "The search space"))[1:]} == {
        "lr": "0.000123456 to 0.1, on a log scale",
        "width": "whole numbers from 16 to 64, in steps of 16",
        "optimizer": "one of adam, sgd",
        "momentum": "0.0 to 0.9, only when optimizer is sgd",
        "epochs": "fixed at 2",
        "token": "fixed at ***",
        "depth": "whole numbers from 1 to 4",
    }
    expected = {
        "Limit": "3 complete or pruned trials or 60 epochs of training, whichever came first",
        "Budget spent": "6 of 60 epochs",
        "Goal": "minimize val/loss",
        "Sampler": "tpe with n_startup_trials=5",
        "Pruner": "median, not before a trial had trained 2 epochs",
        "Other stops": "a trial completed after 4 reports with no better value",
        "Constraints": "val/size at most 10",
        "Excluded by hand": "trial 1",
    }
    assert expected.items() <= facts(page).items()
    assert ["python", platform.python_version()] in rows(section(page, "Versions"))
    assert metadata.version("PyYAML") in dict(rows(section(page, "Versions"))).values()
    assert "H1DDEN" not in page + appendix


def test_the_settings_are_those_under_which_the_trials_ran(project):
    project.write(SIMPLE).run("study.yaml", "sampler=random", "trials=2")
    project.run("study.yaml", "sampler=tpe", "space.x.high=2.0")
    project.run("study.yaml", "sampler=qmc", "space.x.high=3.0")  # it trains nothing
    markup = appendix_markup(project)
    assert facts(markup)["Sampler"] == "random (2 trials); tpe (1 trial)"
    ranges = rows(section(markup, "The search space"))[1][1]
    assert ranges == "0.0 to 1.0 (2 trials); 0.0 to 2.0 (1 trial)"


@pytest.mark.parametrize(
    ("ending", "settings", "rule"),
    [
        ("", {}, "that of its best epoch"),
        ("", {"value": {"last": 2}}, "the mean of its last 2 epochs"),
        ("return 7", {"value": "last"}, "what the function returned"),
        ("run.log('test', loss=1)", {"metric": "final/test/loss"}, "after its last epoch"),
    ],
)
def test_it_says_what_gave_a_trial_its_value(project, ending, settings, rule):
    project.write(f"{SIMPLE}    {ending}", trials=1, **settings).run()
    assert facts(appendix_markup(project))["A trial's value"].endswith(rule)


@pytest.mark.lengthy
def test_a_study_of_plain_optuna(project):
    storage = plain_storage(project.folder / "plain.db")
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler(0))
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1 + trial.number), n_trials=5)
    study.tell(study.ask(), state=optuna.trial.TrialState.PRUNED)
    markup = appendix_markup(project, "plain.db")
    assert facts(markup)["Sampler"] == "not recorded"
    ranges = rows(section(markup, "The search space"))[1][1]
    assert ranges == "0.0 to 1.0; 0.0 to 2.0; 0.0 to 3.0; and 2 more, by trial"
    page = page_markup(project, "plain.db")
    assert "keeps no reason" in page
    assert "trialwatch try" not in page and "trialwatch rerun" not in page
