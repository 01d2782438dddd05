"""`prune_after`, and the baseline's freedom from the pruner."""

import optuna
import pytest
from optuna.trial import TrialState

import trialwatch
from trialwatch._core import keys

FLAT = """
def train(run, x):
    for epoch in run.epochs(20):
        for batch in range(2):
            run.batch("train", 1, loss=x + 1 / (epoch + 1))
        run.log("val", loss=x + 1 / (epoch + 1))
"""
PLAIN = """
import optuna
def train(trial, x):
    for epoch in range(20):
        trial.report(x + 1 / (epoch + 1), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x
"""
ALWAYS = {"name": "threshold", "upper": -1}


def epochs_of(project):
    return [trial.user_attrs["epochs"] for trial in project.trials()]


@pytest.mark.parametrize(
    ("code", "settings"),
    [(FLAT, {}), (PLAIN, {"metric": None}), (FLAT, {"metric": "train/loss", "report_every": 1})],
    ids=["by epoch", "plain", "by step"],
)
def test_no_pruner_stops_a_trial_before_prune_after(project, code, settings):
    project.write(code, pruner=ALWAYS, prune_after=4, trials=1, **settings).run(status=1)
    assert project.states() == {"PRUNED": 1}
    assert epochs_of(project) == [4]


def test_divergence_does_not_wait_for_prune_after(project):
    project.write(FLAT.replace("x + 1", "float('nan') + 1"), prune_after=4, trials=1).run(status=1)
    assert project.trials()[0].user_attrs["reason"] == "diverged"
    assert epochs_of(project) == [1]


def test_asha_compares_spared_trials_at_the_epoch_of_each_rung(project):
    points = [{"x": 0.1}, {"x": 0.9}]
    project.write(FLAT, pruner="asha", prune_after=6, trials=2, enqueue=points).run()
    worse = project.trials()[1]
    rungs = [worse.system_attrs[f"{keys.RUNG}{rung}"] for rung in range(3)]
    assert rungs == [worse.intermediate_values[step] for step in (1, 4, 16)]
    assert epochs_of(project) == [20, 17]


def test_auto_makes_up_for_the_judgements_that_prune_after_kept_from_it(project):
    project.write(FLAT, pruner="auto", prune_after=16, trials=6).run()
    assert set(epochs_of(project)) == {16, 20}


def study_with_a_baseline(pruner):
    """A study in memory, whose next trial is marked as the baseline."""
    study = optuna.create_study(pruner=pruner)
    marks = {"user_attrs": {keys.BASELINE: True}, "system_attrs": {keys.BASELINE_POINT: {}}}
    study.add_trial(optuna.create_trial(state=TrialState.WAITING, **marks))
    return study


def by_number(run):
    for epoch in run.epochs(6):
        run.log("val", loss=run.trial.number + 1 / (epoch + 1))


def plain_by_number(trial):
    for epoch in range(6):
        trial.report(trial.number + 1 / (epoch + 1), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return trial.number


@pytest.mark.parametrize("function", [by_number, plain_by_number])
@pytest.mark.parametrize(
    "pruner",
    [optuna.pruners.ThresholdPruner(upper=-1), optuna.pruners.SuccessiveHalvingPruner(1)],
    ids=["threshold", "asha"],
)
def test_the_baseline_is_never_pruned_and_is_a_bar_for_others(function, pruner):
    study = study_with_a_baseline(pruner)
    study.optimize(trialwatch.watch(function, metric="val/loss"), n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]


def test_a_baseline_that_breaks_a_constraint_trains_in_full():
    def train(run):
        run.trial.set_constraint("size", 1)
        by_number(run)

    study = study_with_a_baseline(optuna.pruners.NopPruner())
    study.optimize(trialwatch.watch(train, metric="val/loss"), n_trials=2)
    baseline, other = study.trials
    assert (baseline.state, baseline.user_attrs["epochs"]) == (TrialState.COMPLETE, 6)
    assert baseline.user_attrs["feasible"] is False
    assert other.user_attrs["reason"] == "infeasible"
